"""Describes the image's Python, and ranks a package's wheels for it."""

from dataclasses import dataclass
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchkiln.lock.file import Pin

OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Python:
    minor: int  # of CPython 3
    abi_flags: str
    glibc_minor: int
    machine: str

    @property
    def version(self) -> str:
        return f"3.{self.minor}"

    @cached_property
    def ranks(self) -> dict[Tag, int]:
        """Return a rank for each tag that this Python accepts. The best tag has the highest."""
        platforms = []
        for minor in range(self.glibc_minor, 4, -1):
            names = filter(None, [f"manylinux_2_{minor}", OLD_NAMES.get(minor)])
            platforms += [f"{name}_{self.machine}" for name in names]
        platforms.append(f"linux_{self.machine}")
        version, name = (3, self.minor), f"cp3{self.minor}"
        tags = [*cpython_tags(version, [name + self.abi_flags], platforms), *compatible_tags(version, name, platforms)]
        return {tag: rank for rank, tag in enumerate(reversed(tags))}


def wheel_rank(filename: str, pin: Pin, python: Python) -> tuple[object, ...] | None:
    """Return a higher value for a better wheel, and None for any file that is not a suitable wheel of this pin."""
    try:
        name, version, build, tags = parse_wheel_filename(filename)
        is_pinned = "://" in pin.version or SpecifierSet(f"=={pin.version}").contains(version, prereleases=True)
    except (InvalidWheelFilename, ValueError):
        return None
    ranks = [python.ranks[tag] for tag in tags if tag in python.ranks]
    return (version, max(ranks), build) if ranks and name == pin.name and is_pinned else None
