"""Locks each source package, with the pins that it is compiled with.

An sdist is locked by its hash, a repository by its commit, and a folder by its content.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchkiln.errors import ConfigError
from torchkiln.lock.file import Lock, Pin, Source, toolkit_wheels
from torchkiln.lock.index import Index
from torchkiln.lock.network import Network, place_of
from torchkiln.lock.resolver import Resolver, allowed_files, wrong_files_error
from torchkiln.masking import add_index_secrets
from torchkiln.matrix.dependencies.declared import is_pypi, is_pytorch_org
from torchkiln.matrix.requirements import name_of
from torchkiln.row import SourcePackage
from torchkiln.source_packages import reading
from torchkiln.source_packages.reading import FetchedSource
from torchkiln.wording import quoted

# Every source build has these. They do not affect the code in a wheel, so upgrading one recompiles nothing.
TOOLS = ("ninja", "packaging", "pip", "setuptools", "wheel")
OTHER_TOOLS = ("build", "cmake", "psutil", "setuptools-scm")
COMPILER_PARTS = re.compile(r"nvidia-(cuda-(nvcc|cccl|crt|runtime)|nvvm)")


def find_sources(resolver: Resolver, earlier: Lock | None) -> list[FetchedSource]:
    """Fetch and read each source package. The earlier lock's release or commit is kept while the entry is unchanged."""
    before = {source.requirement: source for source in earlier.sources} if earlier else {}
    found = [_find(resolver, package, before.get(package.requirement)) for package in resolver.row.source_packages]
    for each in found:
        reading.check_fits(each, resolver.row)
    return found


def _find(resolver: Resolver, package: SourcePackage, before: Source | None) -> FetchedSource:
    if package.kind == "folder":
        return reading.find_in_folder(package)
    if package.kind == "git":
        return reading.find_in_repository(package, before.hash if before else package.revision, resolver.row)
    if package.kind == "archive":
        found = reading.find_in_archive(package, resolver.index, {"url": package.location})
        if before and before.hash != found.hash:
            advice = "If you trust the new one, run `torchkiln lock --upgrade`."
            raise ConfigError(f"{package.location} is no longer the file that was locked.", advice)
        return found
    release = _release(resolver, package)
    found = reading.find_in_archive(package, resolver.index, release["sdist"], release["version"])
    pin = Pin(package.name, found.version, (found.hash,))
    if not allowed_files(resolver.row.dependencies, resolver.network, pin, {found.hash: 0}):
        raise wrong_files_error(pin)
    return found


def with_sources_of(found: Sequence[FetchedSource], network: Network, index: Index) -> Network:
    """Bind the requirements that a repository's own pyproject.toml takes from an index.

    A build does not read that file before it downloads them, so the index must be one that this machine searches.
    """
    sources = dict(network.sources)
    for each in found:
        for name, source in each.sources.items():
            if name in sources or is_pypi(source.url) or is_pytorch_org(source.url):
                continue
            add_index_secrets(source.url)
            known = [url for url in index.indexes_for(name) if place_of(url) == place_of(source.url)]
            if not known:
                raise ConfigError(
                    f"{each.package.name} takes {name} from the index {quoted(source.url or source.name)}, "
                    "which is not in this machine's settings.",
                    f"Set UV_INDEX to that index, or give {name} that source in a pyproject.toml in `requirements`.",
                )
            sources[name] = known[0]
    return replace(network, sources=sources)


def _release(resolver: Resolver, package: SourcePackage) -> dict[str, Any]:
    try:
        [release] = resolver.releases([package.requirement], "--no-binary", package.name)
    except ConfigError as error:
        if "source distribution" not in " ".join(error.output.split()):
            raise
        advice = f'Name its repository, as "{package.name} @ git+URL@TAG", or take its wheel in `packages`.'
        raise ConfigError(f"The index has no sdist of {package.requirement}.", advice, output=error.output) from None
    return release


def lock_source(resolver: Resolver, found: FetchedSource, image: Sequence[Pin]) -> Source:
    """Resolve the pins that a source package is compiled with, and return its record for the lock."""
    row, package = resolver.row, found.package
    declared = reading.build_requirements(found, row)
    names = set(map(name_of, declared))
    wanted = [*TOOLS, "numpy", *filter(None, [toolkit_wheels(row)]), *declared]
    # What is compiled against NumPy 2 works with NumPy 1 too, and not the other way round.
    preferred = [pin for pin in image if pin.name != "numpy" or "numpy" in names or not pin.version.startswith("1.")]
    try:
        pins = resolver.build_pins(wanted, image, preferred)
    except ConfigError as error:
        advice = "An entry's `build_requires` replace the source's own requirements of the same name."
        message = f"{package.name} cannot get what it needs to build. {error.message}"
        raise ConfigError(message, advice, output=error.output) from None
    shaping = {"torch", *names}.difference(TOOLS, OTHER_TOOLS)
    return Source(
        name=package.name,
        requirement=package.requirement,
        version=found.version,
        hash=found.hash,
        has_cuda_files=found.metadata.has_cuda_files,
        shaped_by=tuple(pin.name for pin in pins if pin.name in shaping or COMPILER_PARTS.fullmatch(pin.name)),
        image_pins=tuple(pin.name for pin in pins if pin in image),
        own_pins=tuple(pin for pin in pins if pin not in image),
    )
