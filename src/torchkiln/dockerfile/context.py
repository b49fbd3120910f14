"""Which files of a build context a build may see: those that its Dockerfile reads, less those that must stay out."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln.dockerfile.context_paths import EVERYTHING, has_other_frontend
from torchkiln.dockerfile.patterns import Match, Patterns
from torchkiln.dockerfile.secrets import secret_files
from torchkiln.errors import ConfigError
from torchkiln.files import state_root
from torchkiln.reading import read_text
from torchkiln.row import OwnDockerfile, Row

OWN_FILES = ("versions.toml", "locks", ".nox", "__pycache__")
MOST_LINKS = 40  # symlinks followed to reach one file, as in Linux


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
