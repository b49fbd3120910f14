"""Writes a row's lock, and verifies an existing one. This is the entry point; `resolver.py` chooses the pins."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from torchkiln import compat
from torchkiln.errors import ConfigError, KilnError
from torchkiln.files import write_atomically
from torchkiln.lock.file import (
    INDEXES,
    Lock,
    Pin,
    current_lock,
    indexes_digest,
    lock_fault,
    lock_path,
    parse_lock,
    read_lock,
    request_of,
)
from torchkiln.lock.index import Index, open_index
from torchkiln.lock.network import Network, host_network, place_of
from torchkiln.lock.resolver import Resolver, check_indexes, with_located_pins
from torchkiln.lock.uv import Conflict, run_uv, uv_platform
from torchkiln.matrix.dependencies.declared import hashes_of
from torchkiln.parallel import parallel_map
from torchkiln.row import Row
from torchkiln.source_packages.locking import find_sources, lock_source, with_sources_of
from torchkiln.source_packages.reading import run_time_requirements
from torchkiln.wording import listed


def write_lock(row: Row, *, upgrade: bool = False) -> Lock:
    """Resolve the row and write its lock. Without `upgrade`, existing pins are kept where possible."""
    earlier = None if upgrade else read_lock(lock_path(row)) or _neighbouring_lock(row)
    network = host_network(row)
    check_indexes(row.dependencies, network)
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as name, open_index(network, Path(name)) as index:
        network = with_located_pins(row.dependencies, network, index)
        found = find_sources(Resolver(row, earlier, network, index, Path(name)), earlier)
        network = with_sources_of(found, network, index)
        new_resolver = partial(Resolver, row, earlier, network, index, Path(name))
        resolver = new_resolver()
        needs = {each.package.name: run_time_requirements(each, row) for each in found}
        try:
            pins = resolver.pins([line for lines in needs.values() for line in lines])
        except Conflict as error:
            limits = [limit for each, limit in compat.limits(str(row.torch)).items() if each in error.output]
            if limits:  # uv says that "you require" them
                error.hint += f"\ntorchkiln adds {listed(limits)}, which torch {row.torch} needs and does not declare."
            for package, lines in needs.items():
                if lines:
                    error.hint += f"\n{package} needs {listed(lines)}, unless its entry has `requires`."
            raise
        sources = tuple(lock_source(new_resolver(), each, pins) for each in found)
        lock = Lock(request_of(row), pins, test_pins=resolver.test_pins(pins), sources=sources)
    try:
        parse_lock(str(lock))  # never write a lock that later runs would refuse
    except ConfigError as error:
        advice = "Check `packages`, `torch_index` and the indexes in your pip or uv settings."
        raise ConfigError(f"The new lock {error.message}", advice) from None
    write_atomically(lock_path(row), str(lock))
    return lock


def newest_torch(row: Row) -> str | None:
    """Return the newest torch release on the row's default index, or None if the index cannot be queried."""
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as name, suppress(KilnError):
        Path(name, "torch.in").write_text("torch")
        python = compat.releases()[compat.newest_release()].newest_python
        target = ["--python-version", python, "--python-platform", uv_platform(row, "2_40")]
        options = ["--no-deps", "--no-header", "--no-annotate", *target]
        return (
            run_uv(["pip", "compile", "torch.in", *options], host_network(row), Path(name)).partition("==")[2].strip()
        )
    return None


def _neighbouring_lock(row: Row) -> Lock | None:
    """Return the lock of the most similar row. A new row starts from its pins, so that the two can share layers."""
    request, alike, same = request_of(row), [], {}
    for path in [*map(lock_path, row.siblings), *sorted(lock_path(row).parent.glob("*.txt"))]:
        with suppress(ConfigError):
            lock = read_lock(path)
            if lock and all(lock.request.get(key) == request[key] for key in ("cuda", "python")):
                alike.append(lock)
            if lock and lock.request == request:
                same[path.stem] = lock
    if same:  # the row may only have been renamed. It must keep its pins, or a rollback's hold on them would end.
        return same[get_close_matches(row.id, same, n=1, cutoff=0)[0]]
    # Rows with the same sources and the same torch can also share compiled wheels.
    asked = {package.requirement for package in row.source_packages}

    def wheels_in_common(lock: Lock) -> tuple[int, bool]:
        shared = sum(source.requirement in asked for source in lock.sources)
        return shared, bool(shared) and lock.request["torch"] == row.torch

    return max(alike, key=wheels_in_common, default=None)


def audited_lock(row: Row) -> tuple[Lock | None, str]:
    """Return the row's lock if it is current. Otherwise return None, and the reason if the row itself is unchanged.

    An older lock that records no pin count or no indexes is verified against the package indexes.
    """
    lock = current_lock(row)
    if lock is None:
        stale = read_lock(row.lock_file) if row.has_lock else None
        return None, lock_fault(row, stale) if stale else ""
    lacks_indexes = INDEXES not in lock.request and indexes_digest(row)
    if lock.is_counted and not lacks_indexes:
        return lock, ""
    network = host_network(row)
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as name, open_index(network, Path(name)) as index:
        fault = _from_another_index(row, lock, network, index) if lacks_indexes else ""
        if not (fault or lock.is_counted):
            fault = _lost_pins(lock, Resolver(row, lock, network, index, Path(name)))
    return (None, fault) if fault else (lock, "")


def _from_another_index(row: Row, lock: Lock, network: Network, index: Index) -> str:
    def is_wrong(pin: Pin) -> bool:
        for url in _project_indexes(row, network, index, pin.name):
            if (links := index.links(url, pin.name)) or pin.name in network.sources:
                return not index.has_file(links, pin.version, pin.hashes)
        return pin.name in network.sources

    pins = [pin for pin in lock.every_pin if not (pin.variant or "://" in pin.version)]
    pins = [pin for pin in pins if not hashes_of(row.dependencies.hashes, pin.requirement)]
    wrong = [pin.requirement for pin, found in zip(pins, parallel_map(is_wrong, pins), strict=True) if found]
    if not wrong:
        return ""
    return f"It took {listed(wrong)} from another index than the project's, so that may be a stranger's package."


def _project_indexes(row: Row, network: Network, index: Index, name: str) -> Iterator[str]:
    """Yield the indexes that uv searches for this package, up to the last that the project declares."""
    urls = index.indexes_for(name)
    if name in network.sources:
        yield from urls
    elif network.index_strategy == "first-index":
        own = {place_of(each.url) for each in row.dependencies.project_indexes if not each.explicit}
        last = max((number for number, url in enumerate(urls) if place_of(url) in own), default=-1)
        yield from urls[: last + 1]


def _lost_pins(lock: Lock, resolver: Resolver) -> str:
    try:
        lost = resolver.missing_packages(lock)
    except ConfigError as error:
        return f"Its pins no longer resolve. {error.message}"
    return f"It has lost {listed(lost)}, which its other packages need." if lost else ""
