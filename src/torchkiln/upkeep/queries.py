"""Answers `diff`, `sbom`, `scan` and `status --package` from a row's history and its SBOMs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from packaging.utils import canonicalize_name

from torchkiln.errors import ConfigError, RegistryError
from torchkiln.lock.file import current_lock
from torchkiln.oci.manifest import short_digest
from torchkiln.parallel import parallel_map
from torchkiln.pipeline.differences import Described, Difference, compare
from torchkiln.pipeline.recording import describe
from torchkiln.records.entries import Entry
from torchkiln.records.sboms import fetch_sbom
from torchkiln.sbom.packages import Package, packages_in
from torchkiln.sbom.scanners import Remedy, Vulnerability, remedy, scan
from torchkiln.upkeep.history import Histories, History
from torchkiln.wording import quoted


@dataclass(frozen=True)
class PackageMatches:
    """Lists the packages in one published image that match a search."""

    digest: str
    is_current: bool
    tags: Sequence[str]
    packages: Sequence[Package] | None  # None if the image has no SBOM


@dataclass(frozen=True)
class Scanned:
    digest: str
    findings: Sequence[tuple[Vulnerability, Remedy]]


def difference_in(history: History, old: str, new: str) -> Difference | None:
    """Compare two images of a row, by default the current one and the one before.

    Return None if there is no such pair.
    """
    later = history.find(new) if new else history.current or next(reversed(history.own), None)
    if later is None:
        return None
    entries = history.own if later in history.own else history.entries
    before = [entry for entry in entries if entry.at < later.at and entry.digest != later.digest]
    earlier = history.find(old) if old else next(reversed(before), None)
    return compare(_described(history, earlier), _described(history, later)) if earlier else None


def sbom_in(history: History, image: str) -> tuple[str, bytes]:
    """Return the digest and the SBOM of the named image, or of the current one if `image` is empty."""
    entry = history.find(image) if image else history.current
    if entry is None:
        raise ConfigError(f"No image of {history.row.id} is published.", "Run `torchkiln push-all` first.")
    sbom = fetch_sbom(history.records, entry.digest)
    if sbom is None:
        raise RegistryError(
            f"The image {short_digest(entry.digest)} of {history.row.id} has no SBOM.",
            "An image gets one when `push-all` gates it. An older torchkiln wrote none.",
        )
    return entry.digest, sbom


def package_pattern(typed: str) -> str:
    if not re.fullmatch(r"[\w.+*?-]+", typed.strip()):
        raise ConfigError(f"--package is {quoted(typed)}.", "Give only a name, or a glob such as 'nvidia-*'.")
    return canonicalize_name(typed.strip())


def find_package(histories: Histories, history: History, pattern: str) -> list[PackageMatches]:
    """Search the SBOM of each published image that the registry still has, the newest image first."""
    current = history.current

    def search(digest: str) -> PackageMatches:
        sbom = fetch_sbom(history.records, digest)
        packages = [each for each in packages_in(sbom) or () if _is_called(each, pattern)] if sbom else None
        is_current = current is not None and digest == current.digest
        return PackageMatches(digest, is_current, history.tags_of(digest), packages)

    digests = dict.fromkeys(entry.digest for entry in reversed(history.entries))
    return parallel_map(search, [digest for digest in digests if histories.exists(history, digest)])


def scan_in(history: History, scanner: str, image: str) -> Scanned | None:
    """Scan the named image, or else the current one. Return None if the row has published nothing."""
    if not (image or history.entries):
        return None
    digest, sbom = sbom_in(history, image)
    row, lock = history.row, current_lock(history.row)
    locked = {package.name for package in packages_in(sbom) or () if package.is_locked}
    return Scanned(digest, [(each, remedy(each, row, lock, locked)) for each in scan(scanner, sbom, row.root)])


def _described(history: History, entry: Entry) -> Described:
    image = history.records.find_image(entry.digest)
    if image is None:
        advice = f"Name another with --from or --to. `torchkiln history --only {history.row.id}` lists them."
        raise RegistryError(f"The registry no longer has {short_digest(entry.digest)}.", advice)
    return describe(history.records, image, entry.tested)


def _is_called(package: Package, pattern: str) -> bool:
    """Return whether the pattern matches the package's name or its source's, so that "openssl" finds libssl3."""
    return any(fnmatchcase(canonicalize_name(name), pattern) for name in (package.name, package.source) if name)
