"""From a row to its lock."""

import tempfile
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from torchkiln import compat
from torchkiln.errors import ConfigError, KilnError
from torchkiln.files import write_atomically
from torchkiln.lock.compiling import uv_platform
from torchkiln.lock.file import Lock, lock_path, parse_lock, read_lock, request_of
from torchkiln.lock.index import open_index
from torchkiln.lock.network import host_network
from torchkiln.lock.resolver import Resolver
from torchkiln.lock.sources import check_indexes, with_located_pins
from torchkiln.lock.uv import Conflict, run_uv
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
