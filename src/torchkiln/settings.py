"""Reads the variables that set how this machine handles layers. None of them changes the files in an image."""

import os
import re

from torchkiln.errors import ConfigError
from torchkiln.wording import quoted


def engine_makes_layers() -> bool:
    return _setting("TORCHKILN_LAYERS", "host", "host|engine", '"host" or "engine"') == "engine"


def size_limit() -> float:
    """Return the size limit of the content store, in bytes."""
    return 1e9 * float(_setting("TORCHKILN_CACHE_GB", "20", r"[0-9]{1,9}(\.[0-9]+)?", "a number, such as 20"))


def uploads_at_once() -> int:
    return int(_setting("TORCHKILN_UPLOADS", "4", "[1-8]", "a number from 1 to 8"))


def _setting(name: str, default: str, pattern: str, wanted: str) -> str:
    text = os.environ.get(name, "").strip() or default
    if not re.fullmatch(pattern, text):
        raise ConfigError(f"{name} is {quoted(text)}.", f"Set it to {wanted}.")
    return text
