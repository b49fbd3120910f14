"""What would take a vulnerability out of a row's image, as far as the checkout tells. Pure."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln import compat
from torchkiln.lock.file import Lock, Pin, Source
from torchkiln.row import Row
from torchkiln.sbom.scanners import Vulnerability

# The release of torch determines the release of each of these.
TIED_TO_TORCH = ("torch", "torchvision", "torchaudio", "triton", "cuda-toolkit", "cuda-bindings")
NOT_TIED = ("nvidia-ml-py",)


@dataclass(frozen=True)
class Remedy:
    action: Literal["upgrade", "rebuild", "edit", "none"]
    advice: str


def remedy(found: Vulnerability, row: Row, lock: Lock | None, locked: Collection[str]) -> Remedy:
    """Return how to remove a vulnerability from a row's image.

    `lock` is the lock in the checkout. `locked` names the packages that the scanned image installed from its own lock.
    """
    if not found.fixed_in:
        return Remedy("none", "no fix is out")
    name = canonicalize_name(found.package)
    if found.kind != "pypi":
        return Remedy("rebuild", "a rebuild, once the base or its mirror has the fix")
    for package in row.source_packages:
        if package.name == name and package.kind != "index":
            return Remedy("edit", f"a newer source: the row compiles it from its own {package.kind}")
    if name not in locked:
        return Remedy("rebuild", "a rebuild, if the base or the Dockerfile then brings the fix: it is not in the lock")

    fixes = _later_versions(found.fixed_in, found.version)
    pins: list[Pin | Source] = [*lock.pins, *lock.sources] if lock else []
    pinned = [pin.version for pin in pins if pin.name == name] if lock else [found.version]
    if not pinned or (fixes and any(version >= fixes[0] for version in _later_versions(pinned, found.version))):
        return Remedy("rebuild", "a rebuild: the lock has moved on already")
    if name in TIED_TO_TORCH or (name.startswith("nvidia-") and name not in NOT_TIED):
        return Remedy("edit", f"a newer torch than {row.torch}: see `torchkiln add`")
    for source, requirement in _limits(row):
        if canonicalize_name(requirement.name) == name and _rules_out(requirement, fixes):
            return Remedy("edit", f"not `lock --upgrade`: {source} has {requirement}")
    return Remedy("upgrade", "`torchkiln lock --upgrade`, unless another package prevents that")


def _limits(row: Row) -> Iterator[tuple[str, Requirement]]:
    asked = row.dependencies
    sources = {
        "the row": [*row.packages, *asked.constraints, *asked.overrides],
        "`source_packages`": [each.requirement for each in row.source_packages if each.kind == "index"],
        "the project's own lock": asked.preferred,
        f"torch {row.torch}": compat.limits(str(row.torch)).values(),
    }
    return ((source, Requirement(line)) for source, lines in sources.items() for line in lines)


def _rules_out(requirement: Requirement, fixes: Collection[Version]) -> bool:
    """Return whether the requirement excludes every fixed version.

    Lower bounds never do: later releases have the fix.
    """
    bounds = [each for each in requirement.specifier if each.operator in ("<", "<=", "==", "===", "~=")]
    is_allowed = any(all(bound.contains(fix, prereleases=True) for bound in bounds) for fix in fixes)
    return bool(requirement.url) or (bool(fixes) and not is_allowed)


def _later_versions(versions: Collection[str], installed: str) -> list[Version]:
    later = []
    for text in versions:
        with suppress(InvalidVersion):
            if Version(text) > Version(installed):
                later.append(Version(text))
    return sorted(later)
