"""Asks the indexes about a lock that does not record enough to be trusted offline."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.lock.file import INDEXES, Lock, Pin, current_lock, indexes_digest, lock_fault, read_lock
from torchkiln.lock.index import Index, open_index
from torchkiln.lock.network import Network, host_network, place_of
from torchkiln.lock.resolver import Resolver
from torchkiln.matrix.dependencies.declared import hashes_of
from torchkiln.parallel import parallel_map
from torchkiln.row import Row
from torchkiln.wording import listed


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
