"""Defines a finding, which is what a check reports about an image."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """Describes one problem and its fix. An error breaks the image for most users, and a warning in some settings."""

    check: str  # a stable name, from matrix.check_names
    level: Level
    seen: str
    fix: str
    waived: bool = False


def listed(items: Iterable[str], most: int = 4) -> str:
    """Join distinct items for a sentence: "a, b and c", or "a, b, c, d and 3 more"."""
    shown = list(dict.fromkeys(items))
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
