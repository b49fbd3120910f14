"""Formats values, lists, sizes and suggestions for messages."""

import difflib
import re
from collections.abc import Iterable

from torchkiln.masking import HOST, mask

NOT_ON_GPU = "not tested on a GPU"

_LONGEST_VALUE = 160
# `mask` does not know the login in a value that was refused, so this finds it. An @ after a host is part of the path.
_LOGIN = re.compile(rf"(?<=://)(?!{HOST.pattern}/).*@|(?<![^\s=,])[^\s/:]*:(?!//).*@(?!sha256:)", re.DOTALL)
_QUERY = re.compile(r"\?\S*=.*", re.DOTALL)


def quoted(text: str) -> str:
    """Return a user's value in quotes for a message: shortened, on one line, and with any login or token masked."""
    shown = _QUERY.sub("?***", _LOGIN.sub("***@", mask(text))) if len(text) < 2000 else "..."
    shown = shown if len(shown) <= _LONGEST_VALUE else f"{shown[:_LONGEST_VALUE]}..."
    return f'"{printable(shown)}"'


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:_LONGEST_VALUE], sorted(choices), n=1, cutoff=0.7)), None)


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    near = nearest(word, choices)
    return f'Did you mean "{near}"?' if near else otherwise


def listed(words: Iterable[str], last: str = "and") -> str:
    *most, final = words
    return f"{', '.join(most)} {last} {final}" if most else final


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.0f} kB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 600 else f"{seconds / 60:.0f} min"
