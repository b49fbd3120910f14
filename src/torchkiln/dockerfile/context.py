"""Finds the files of a build context that a build may see: those that its Dockerfile reads and does not ignore."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from torchkiln.dockerfile.parser import (
    PLATFORM_ARGS,
    Instruction,
    Variables,
    directives,
    escape_of,
    instructions,
    split_words,
)
from torchkiln.dockerfile.secrets import secret_files
from torchkiln.errors import ConfigError
from torchkiln.files import read_text, state_root
from torchkiln.row import OwnDockerfile, Row
from torchkiln.wording import quoted

OWN_FILES = ("versions.toml", "locks", ".nox", "__pycache__")
MOST_LINKS = 40  # symlinks followed to reach one file, as in Linux

EVERYTHING = "."

_DOCKERS_FRONTEND = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")
_VARIABLE = re.compile(r"\$\{?(\w+)")
_REMOTE = re.compile(r"https?://|git@[\w.-]+:")
_JSON_FORM = TypeAdapter(list[str])

_PATTERN_TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^\]\\])*\]?|\\?.", re.DOTALL)
_RANGE = re.compile(r"(\\.|[^\\\]-])(?:-(\\.|[^\\\]-]))?", re.DOTALL)
_CLASS = re.compile(rf"\[\^?(?!\])(?:{_RANGE.pattern})+\]", re.DOTALL)
_FOLDERS, _ANYTHING, _END = "**/", "**", ""


def ignore_patterns(own: OwnDockerfile) -> tuple[str, ...]:
    for file in (own.path.with_name(own.path.name + ".dockerignore"), own.context / ".dockerignore"):
        if os.path.isfile(file):
            return read_ignore_file(file)
    return ()


def read_ignore_file(file: Path) -> tuple[str, ...]:
    lines = read_text(file, errors="surrogateescape").split("\n") if os.path.isfile(file) else []
    return tuple(line.strip() for line in lines if line.strip() and not line.startswith("#"))


def readable_files(
    row: Row, own: OwnDockerfile, dockerfile: str, ignore: Sequence[str], sources: Sequence[str]
) -> list[str]:
    """Return the files of the context that the build may read.

    Secret files are left out whatever .dockerignore says. So are torchkiln's own files, unless the Dockerfile names
    them.
    """
    steps = "\n".join(line for line in dockerfile.splitlines() if not line.lstrip().startswith("#"))
    withheld = [row.root / name for name in OWN_FILES if name not in steps]
    withheld += [state_root(), *secret_files(row.root, own.all_secrets)]
    names = list(context_files(own.context, ignore, sources, withheld))
    if has_other_frontend(dockerfile):
        names += context_files(own.context, ignore, [EVERYTHING], [*withheld, own.path])
    return names


def folders_of_secrets(row: Row, own: OwnDockerfile, ignore: Sequence[str]) -> set[str]:
    """Return the context's folders that contain a secret file. A step may copy one, though the secret is left out."""
    files = [Path(os.path.normpath(file)) for file in secret_files(row.root, own.secrets)]
    inside = [file.relative_to(own.context).as_posix() for file in files if file.is_relative_to(own.context)]
    return with_parents(map(posixpath.dirname, context_files(own.context, ignore, inside)))


def context_files(
    root: Path, ignore: Sequence[str], sources: Sequence[str] = (EVERYTHING,), withheld: Iterable[Path] = ()
) -> Iterator[str]:
    """Yield the files, symlinks and empty folders that `sources` match and `ignore` does not, in sorted order."""
    try:
        patterns = Patterns([_as_file_name(pattern) for pattern in ignore])
    except ConfigError as error:
        raise ConfigError(f".dockerignore: {error.message}", error.hint) from None
    named = _named_by(root, [_as_file_name(source) for source in sources])
    on_the_way = with_parents(named)
    # Compare inodes, so that a withheld file is not reached through a link or another spelling of its name.
    inodes = {_inode(path) for path in withheld} - {None}

    waiting: list[tuple[str, bool, Match, bool]] = [("", True, patterns.top, "" in named)] if named else []
    while waiting:
        path, is_folder, match, is_read = waiting.pop()
        if not is_folder:
            yield path
            continue
        is_ignored = patterns.matches(match)
        try:
            entries = sorted(os.scandir(root / path), key=lambda entry: entry.name, reverse=True)
        except PermissionError:
            if is_ignored:
                continue
            raise
        is_empty = True
        for entry in entries:
            name, below = posixpath.join(path, entry.name), patterns.enter(match, entry.name)
            is_folder, is_kept = entry.is_dir(follow_symlinks=False), not patterns.matches(below)
            if not (is_read or name in on_the_way):
                continue
            if not (is_kept or (is_folder and patterns.may_except_below(below))):
                continue
            if is_kept:  # a folder with only a secret in it does not count as empty: other clones lack it
                is_empty = False
            if _inode(entry.path) not in inodes:
                waiting.append((name, is_folder, below, is_read or name in named))
        if path and is_read and is_empty and not is_ignored:
            yield path


def with_parents(names: Iterable[str]) -> set[str]:
    found = set()
    for name in names:
        while name and name not in found:
            found.add(name)
            name = posixpath.dirname(name)
    return found


def _as_file_name(text: str) -> str:
    """Return the text as a file name in this machine's locale. The builder always compares UTF-8 bytes."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def _inode(path: Path | str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


def _named_by(root: Path, sources: Sequence[str]) -> set[str]:
    """Return the paths that COPY sources refer to, expanding wildcards and following symlinks within the context."""
    named, seen = set(), set()
    waiting = [("", posixpath.normpath(f"/{source}").lstrip("/"), 0) for source in sources]
    while waiting:
        path, rest, links = waiting.pop()
        if (path, rest) in seen or links > MOST_LINKS:
            continue
        seen.add((path, rest))
        part, _, below = rest.partition("/")
        if not rest or "**" in part:
            named.add(path)
        elif part in ("", "."):
            waiting.append((path, below, links))
        elif part == "..":
            waiting.append((posixpath.dirname(path), below, links))
        else:
            try:
                children = [posixpath.join(path, name) for name in _matching(root / path, part)]
            except PermissionError:
                named.add(path)  # reported later, unless it is ignored
                continue
            for child in children:
                if os.path.islink(root / child):
                    named.add(child)
                    target = os.readlink(root / child)
                    waiting.append(("" if target.startswith("/") else path, f"{target}/{below}", links + 1))
                else:
                    waiting.append((child, below, links))
    return named


def _matching(folder: Path, part: str) -> set[str]:
    names = {part} if os.path.lexists(folder / part) else set()
    if re.search(r"[*?\[]", part) and os.path.isdir(folder):
        with suppress(ConfigError):  # if it is not a valid pattern, it can only be a literal name
            pattern = Patterns([f"./{part}"])
            names |= {name for name in os.listdir(folder) if pattern.matches(pattern.enter(pattern.top, name))}
    return names


def context_paths(text: str, build_args: Mapping[str, str]) -> list[str]:
    """Return the context paths that COPY, ADD and bind mounts read, with wildcards unexpanded.

    A path that cannot be determined is returned as EVERYTHING, the whole context.
    """
    reader = _PathReader(build_args, escape_of(text))
    return list(dict.fromkeys(path for step in instructions(text) for path in reader.read(step)))


def has_other_frontend(text: str) -> bool:
    """Return whether `# syntax=` names a frontend other than Docker's, which may read any part of the context."""
    return not _DOCKERS_FRONTEND.fullmatch(directives(text).get("syntax", "docker/dockerfile"))


class _PathReader:
    """Finds the context paths that each instruction reads, tracking ARG and ENV as it goes.

    A variable that the current stage has not set may come from the base image, so a path that uses one is unknown.
    """

    def __init__(self, build_args: Mapping[str, str], escape: str) -> None:
        self.build_args = build_args
        self.escape = escape
        self.global_args = Variables({name: build_args.get(name, value) for name, value in PLATFORM_ARGS.items()})
        self.known = self.global_args
        self.from_env: set[str] = set()

    def read(self, step: Instruction) -> list[str]:
        words = split_words(step.arguments, self.escape)
        flags = list(takewhile(lambda word: word.startswith("--"), words))
        match step.keyword:
            case "FROM":
                self.known = Variables({})
            case "ARG":
                self._arg(words)
            case "ENV":
                self._env(words)
            case "COPY" | "ADD" if not any(re.match(r"""--from=["']?\w""", flag) for flag in flags):
                sources = _operands(words[len(flags) :])[:-1]
                return [self._value(word) or EVERYTHING for word in sources if not _REMOTE.match(word)]
            case "RUN":
                return [path for flag in flags if (path := self._bound(flag))]
            case "ONBUILD":  # runs later, with another stage's variables
                return [EVERYTHING]
        return []

    def _value(self, word: str) -> str | None:
        if self.escape in word or any(name not in self.known.values for name in _VARIABLE.findall(word)):
            return None
        try:
            return self.known.expand(word, self.escape)
        except ConfigError:  # buildx reports the mistake
            return None

    def _arg(self, words: list[str]) -> None:
        for name, equals, default in (word.partition("=") for word in words):
            if name in self.from_env:  # builders differ on which of the two wins
                self.known.set(name, None)
            elif name in self.build_args:
                self.known.set(name, self.build_args[name])
            elif equals:
                self.known.set(name, self._value(default))
            else:
                self.known.set(name, self.global_args.values.get(name))

    def _env(self, words: list[str]) -> None:
        if words and "=" not in words[0]:
            words = [f"{words[0]}={' '.join(words[1:])}"]
        # The values of one ENV do not see each other.
        values = {name: self._value(value) for name, _, value in (word.partition("=") for word in words)}
        for typed, value in values.items():
            name = typed.strip("\"'")
            self.known.set(name, value)
            self.from_env.add(name)

    def _bound(self, flag: str) -> str | None:
        """Return the context path that a `--mount` flag of RUN binds, or None for any other flag."""
        if not flag.startswith("--mount="):
            return None
        fields = re.sub("[\"']", "", flag.removeprefix("--mount=")).split(",")
        mount = {key.lower(): value for key, _, value in (field.partition("=") for field in fields)}
        kind = self._value(mount.get("type", "")) or "bind"
        if kind.lower() != "bind" or self._value(mount.get("from", "")):
            return None
        return self._value(mount.get("source") or mount.get("src", "")) or EVERYTHING


def _operands(words: list[str]) -> list[str]:
    try:
        return _JSON_FORM.validate_json(" ".join(words))
    except ValidationError:
        return words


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
    typed = _PATTERN_TOKEN.findall(posixpath.normpath(pattern.removeprefix("!").strip()).lstrip("/"))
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
