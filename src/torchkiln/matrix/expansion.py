"""Multiplies a table's lists into points, one for each row, less the excluded ones."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torchkiln import compat
from torchkiln.matrix import templates
from torchkiln.matrix.exclusions import Exclusions
from torchkiln.matrix.schema import Table
from torchkiln.row import Flavor
from torchkiln.target import AMD64, ARCHITECTURES, Architecture


@dataclass(frozen=True)
class Point:
    """Gives one value for each axis of a table, as the user wrote it. Each point becomes one row."""

    cuda: str
    torch: str | None
    python: str | None
    flavor: Flavor
    vars: Mapping[str, str]
    architecture: Architecture = AMD64

    @property
    def effective_python(self) -> str | None:
        """Return the point's Python, or else the default Python of its torch release."""
        release = compat.release(self.torch) if self.torch else None
        return self.python or (release.default_python if release else None)


def size(table: Table) -> int:
    """Return the number of points in a table before exclusions, without creating them."""
    torches = sum(1 if flavor == "manylinux" else len(table.torch) or 1 for flavor in table.flavor)
    return torches * math.prod(
        len(axis) or 1 for axis in (table.cuda, table.python, table.platform, *table.vars.values())
    )


def points(table: Table, exclusions: Exclusions) -> Iterator[Point]:
    """Yield each combination of a table's lists that is not excluded."""
    entries = exclusions.within({*templates.AXES, "platform", *table.vars})
    names = sorted(table.vars)
    with_torch = [
        (torch, flavor) for torch in table.torch or [None] for flavor in table.flavor if flavor != "manylinux"
    ]
    builders = [(None, flavor) for flavor in table.flavor if flavor == "manylinux"]
    for cuda, (torch, flavor), python, chosen, platform in itertools.product(
        table.cuda,
        [*with_torch, *builders],
        table.python or [None],
        itertools.product(*(table.vars[name] for name in names)),
        table.platform or [AMD64.platform],
    ):
        point = Point(cuda, torch, python, flavor, dict(zip(names, chosen, strict=True)), ARCHITECTURES[platform])
        axes = {"cuda": cuda, "torch": torch, "python": point.effective_python, "flavor": flavor, "platform": platform}
        if not exclusions.match(entries, {**axes, **point.vars}):
            yield point
