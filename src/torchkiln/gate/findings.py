"""What a check says about an image."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """An error breaks the image for most users, and fails it. A warning breaks it in some settings."""

    check: str  # a stable name, from matrix.check_names
    level: Level
    seen: str
    fix: str
    waived: bool = False
