"""Finds the oldest torch that a package supports when only its `torch` extra says so, as with transformers."""

from collections.abc import Iterable, Sequence

from packaging.requirements import Requirement
from packaging.version import Version

from torchkiln.compat import numbers
from torchkiln.compat.markers import marker_environment
from torchkiln.target import AMD64, Architecture

EXTRAS = ("torch", "pytorch")


def unmet_floor(
    requires_dist: Sequence[str], torch: str, python: str, architecture: Architecture = AMD64
) -> tuple[str, str] | None:
    """Return the extra and its minimum torch version, if this torch is older than that.

    Upper bounds are ignored, because they usually only record the newest torch at the time of the package's release.
    """
    release = Version(".".join(map(str, numbers(torch))) or "0")  # a source build, such as 2.1.0a0, counts as 2.1.0
    for extra in EXTRAS:
        for requirement in requirements_on_linux(requires_dist, python, extra, architecture):
            if requirement.name.lower() != "torch" or "extra" not in str(requirement.marker):
                continue
            for specifier in requirement.specifier:
                floor = specifier.version.removesuffix(".*")
                is_below = specifier.operator in (">=", "~=", "==") and release < Version(Version(floor).base_version)
                if is_below or (specifier.operator == ">" and release <= Version(floor)):
                    return extra, f"torch{specifier}"
    return None


def requirements_on_linux(
    requires_dist: Iterable[str], python: str, extra: str = "", architecture: Architecture = AMD64
) -> list[Requirement]:
    """Return the parsed requirements whose markers apply in an image with this Python. Invalid lines are skipped."""
    environment = marker_environment(python, architecture) | {"extra": extra}
    found = []
    for line in requires_dist:
        try:
            requirement = Requirement(line)
            if requirement.marker is None or requirement.marker.evaluate(environment):
                found.append(requirement)
        except (ValueError, KeyError, SyntaxError, RecursionError):
            continue  # old packages have metadata that today's rules refuse
    return found
