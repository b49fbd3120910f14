"""Keeps a package that a project takes from its own index from being mistaken for another of the same name."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from torchkiln.errors import ConfigError
from torchkiln.lock.file import Pin
from torchkiln.lock.index import Index, NotDownloaded
from torchkiln.lock.network import Network, is_valid_url, place_of
from torchkiln.masking import add_index_secrets
from torchkiln.matrix.dependencies.declared import hashes_of
from torchkiln.parallel import parallel_map
from torchkiln.row import Dependencies, ProjectIndex
from torchkiln.wording import quoted

_ADVICE = "Set UV_INDEX to that index, or name it under [[index]] in a uv.toml beside versions.toml."
_OWN_DOCKERFILE = "Put those packages in `leave_out`, and install them in a `FROM torchkiln` Dockerfile."


def check_indexes(asked: Dependencies, network: Network) -> None:
    """Refuse a row that needs an index which neither this machine's settings nor the project's declare."""
    known = [network.index or "", *network.extra_indexes, *network.sources.values()]
    known += [index.url for index in [*asked.project_indexes, *asked.sources.values()] if not index.is_flat]
    flat = {index.url for index in asked.project_indexes if index.is_flat}
    for url, why in asked.indexes.items():
        add_index_secrets(url)
        if not is_valid_url(url):
            raise ConfigError(f"The index {quoted(url)} is not an http or https URL, and {why}.", _OWN_DOCKERFILE)
        if url in flat:
            raise ConfigError(f"The index {quoted(url)} is a flat list of files, and {why}.", _OWN_DOCKERFILE)
        if place_of(url) not in map(place_of, known):
            raise ConfigError(f"The index {quoted(url)} is not in this machine's settings, and {why}.", _ADVICE)


def unusable_source(name: str, index: ProjectIndex) -> ConfigError:
    """Return the error for a needed package whose only index torchkiln cannot use."""
    if not index.url:
        message = f"The source of {name} names the index {quoted(index.name)}, which the project does not declare."
        return ConfigError(message, f"Add it under [[tool.uv.index]], or set UV_INDEX={index.name}=URL.")
    message = f"{name} comes from {quoted(index.url)}, which is not a simple index on http or https."
    return ConfigError(message, _OWN_DOCKERFILE)


def with_located_pins(asked: Dependencies, network: Network, index: Index) -> Network:
    """Bind each package of a project's lock to the first of this machine's indexes that has one of its files."""
    pins = {**(asked.hashes if network.extra_indexes else {}), **asked.other_hashes}
    unbound = [pin for pin in pins if "://" not in pin and pin.partition("==")[0] not in network.sources]

    def locate(pin: str) -> tuple[str, str | None]:
        name, _, version = pin.partition("==")
        for url in index.indexes_for(name):
            with suppress(NotDownloaded):  # uv reports an index that is down, if the row needs it
                if index.has_file(index.links(url, name), version, pins[pin]):
                    return name, url
        return name, None

    located = {name: url for name, url in parallel_map(locate, unbound) if url}
    return replace(network, sources={**located, **network.sources})


def allowed_files(asked: Dependencies, network: Network, pin: Pin, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes, by hash, of a pin's files that the project's lock allows.

    With no such lock, all are allowed.
    """
    hashes = None if pin.variant else hashes_of(asked.hashes, pin.requirement)
    if hashes is None and hashes_of(asked.other_hashes, pin.requirement) and pin.name not in network.sources:
        return {}
    return {digest: size for digest, size in sizes.items() if hashes is None or digest in hashes}


def wrong_files_error(pin: Pin) -> ConfigError:
    """Return the error for a pin whose files on the index are not the ones in the project's lock."""
    message = f"This machine's index has other files for {pin.requirement} than the project's lock does."
    return ConfigError(message, f"It may be another package of that name. Find the index that the lock used. {_ADVICE}")
