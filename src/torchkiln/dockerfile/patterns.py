"""Docker's path patterns, as in .dockerignore.

They are not turned into regular expressions, which take exponential time on a pattern with many stars. Instead each
token of each pattern is one bit of a number, and a bit is set while the path so far can have led up to that token.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchkiln.errors import ConfigError
from torchkiln.wording import quoted

_TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^\]\\])*\]?|\\?.", re.DOTALL)
_RANGE = re.compile(r"(\\.|[^\\\]-])(?:-(\\.|[^\\\]-]))?", re.DOTALL)
_CLASS = re.compile(rf"\[\^?(?!\])(?:{_RANGE.pattern})+\]", re.DOTALL)
_FOLDERS, _ANYTHING, _END = "**/", "**", ""


@dataclass(frozen=True)
class Match:
    """Records how far the patterns have matched a path, so that the paths below it can continue from there."""

    pending: int  # a bit for each token that may match the next character
    ended: int  # a bit for each pattern that matches the path or a folder above it


class Patterns:
    """Matches paths against Docker's patterns, as in .dockerignore, one name at a time.

    The last matching pattern decides, and one that starts with `!` is an exception.

    Regular expressions would take exponential time on a pattern with many stars. Instead, all patterns run together as
    one automaton: each token is one bit of an integer, and a bit is set while the path so far can lead up to that
    token.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._positions: dict[str, list[int]] = defaultdict(list)
        self._size = 0
        starts: list[int] = []
        of_exceptions: list[int] = []
        for pattern in patterns:
            starts.append(self._size)
            for token in [*_tokens(pattern), _END]:
                self._positions[token].append(self._size)
                self._size += 1
            if pattern.startswith("!"):
                of_exceptions += range(starts[-1], self._size)
        self._exceptions = self._bits(of_exceptions)
        self._ends = self._bits_of([_END])
        self._double_stars = self._bits_of([_FOLDERS, _ANYTHING])
        self._stars = self._bits_of([_FOLDERS, _ANYTHING, "*"])
        self._classes = {token: _ranges(token) for token in self._positions if token.startswith("[")}
        self._tokens_matching: dict[str, int] = {}  # by character
        self.top = Match(self._past_stars(self._bits(starts)), 0)

    def enter(self, folder: Match, name: str) -> Match:
        """Return the match of an entry in a folder, given the match of that folder."""
        pending = folder.pending
        for char in name:
            pending = self._step(pending, char)
        return Match(self._step(pending, "/"), folder.ended | pending & self._ends)

    def matches(self, match: Match) -> bool:
        """Return whether the last pattern that matches the path is not an exception. Later ones have higher bits."""
        return (match.ended & ~self._exceptions) > (match.ended & self._exceptions)

    def may_except_below(self, match: Match) -> bool:
        """Return whether a `!` pattern could still match a path below this folder."""
        return bool(match.pending & self._exceptions)

    def _step(self, pending: int, char: str) -> int:
        """Return the tokens that are pending after one more character."""
        if char not in self._tokens_matching:
            wildcards = [_FOLDERS] if char == "/" else ["*", "?"]
            classes = [token for token in self._classes if self._is_in_class(char, token)]
            self._tokens_matching[char] = self._bits_of([f"\\{char}", _ANYTHING, *wildcards, *classes])
        staying = pending & (self._double_stars if char == "/" else self._stars)
        return staying | self._past_stars((pending & self._tokens_matching[char]) << 1)

    def _is_in_class(self, char: str, token: str) -> bool:
        is_listed = any(low <= char <= high for low, high in self._classes[token])
        return is_listed != token.startswith("[^")

    def _past_stars(self, reached: int) -> int:
        """Add the tokens that are reached when stars match nothing. The addition's carry skips a whole run of stars."""
        return reached | ((self._stars + (reached & self._stars)) ^ self._stars)

    def _bits_of(self, tokens: Iterable[str]) -> int:
        return self._bits(position for token in tokens for position in self._positions.get(token, ()))

    def _bits(self, positions: Iterable[int]) -> int:
        bits = bytearray(self._size // 8 + 1)
        for position in positions:
            bits[position // 8] |= 1 << position % 8
        return int.from_bytes(bits, "little")


def _tokens(pattern: str) -> list[str]:
    """Split a pattern into wildcards, character classes and literal characters. A literal starts with a backslash."""
    typed = _TOKEN.findall(posixpath.normpath(pattern.removeprefix("!").strip()).lstrip("/"))
    tokens = []
    for token in typed:
        if pattern == "!" or token == "\\" or (token.startswith("[") and not _CLASS.fullmatch(token)):
            advice = r"Write \[, \\ or \! for those characters themselves."
            raise ConfigError(f"The pattern {quoted(pattern)} is not valid.", advice)
        if token.startswith("**"):
            tokens.append(_FOLDERS)
        elif token[0] in "*?[\\":
            tokens.append(token)
        else:
            tokens.append(f"\\{token}")
    # Docker lets `**` match part of a name only at the end, or at the start of a pattern that is otherwise plain.
    if typed[-1:] == ["**"]:
        tokens[-1] = _ANYTHING
    elif typed[:1] == ["**"] and not any(token[0] in "*?[]\\" for token in typed[1:]):
        tokens[0] = _ANYTHING
    return tokens


def _ranges(token: str) -> set[tuple[str, str]]:
    return {(low[-1], (high or low)[-1]) for low, high in _RANGE.findall(token[1:-1].removeprefix("^"))}
