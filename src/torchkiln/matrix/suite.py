"""Collects what a row's tests get besides the image: `test_files`, and the lock's pins of `test_packages`."""

import glob
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.files import find
from torchkiln.git import git
from torchkiln.row import Row, SuiteFile
from torchkiln.wording import quoted

MAX_BYTES = 100_000_000
MAX_FILES = 20_000
TEST_PINS_LINE = "# The rest is for test_packages, and not in the image.\n"
# Running tests by hand leaves these behind. They are skipped even in a folder that git does not track.
LEFTOVERS = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".git", ".venv", ".nox", ".DS_Store"}


def read_test_files(root: Path, names: Iterable[str], secrets: Iterable[Path]) -> tuple[SuiteFile, ...]:
    """Read the files that `test_files` names into memory, so that the files that are hashed are the ones that run."""
    withheld = {os.path.realpath(path) for path in [*secrets, root / "locks"]}
    sources: dict[str, Path] = {}
    size = 0
    try:
        for place, path in (each for name in names for each in _named(root, name, withheld)):
            if place not in sources:
                size += path.stat().st_size
            if not sources.setdefault(place, path).samefile(path):
                raise ConfigError(f"Two files would be copied to {quoted(place)}.", "Leave one out.")
            if size > MAX_BYTES or len(sources) > MAX_FILES:
                raise ConfigError(
                    f"It comes to more than {MAX_BYTES // 10**6} MB or {MAX_FILES:,} files, at {quoted(place)}.",
                    "Name only what the tests read.",
                )
        return tuple(
            SuiteFile(place, path.read_bytes(), bool(path.stat().st_mode & stat.S_IXUSR))
            for place, path in sorted(sources.items())
        )
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _named(root: Path, name: str, withheld: set[str]) -> list[tuple[str, Path]]:
    """Return the files that a name or a glob matches, each as its path in the tests' folder and its path here."""
    name = posixpath.normpath(name.replace("\\", "/"))
    if name.startswith(("/", "~")):
        raise ConfigError(f"{quoted(name)} is not relative to versions.toml.", 'Write it as "tests".')
    matches = [name]
    if not (root / name).exists():
        matches = _matches(root, name, withheld)
    if not matches and not glob.has_magic(name):
        matches = [os.path.relpath(find(root, name, folder=not Path(name).suffix), root)]
    found = []
    for match in matches:
        top = root / match
        place = re.sub(r"^(\.\.(/|$))+", "", match)
        for path in _files_in(top, withheld, ignored_by_git(top), ()):
            found.append((posixpath.normpath(posixpath.join(place, path.relative_to(top).as_posix())), path))
    if not found:
        raise ConfigError(
            f"{quoted(name)} has no file to copy.",
            "A secret's file is never copied, and what git ignores only by its name.",
        )
    return found


def _matches(root: Path, pattern: str, withheld: set[str]) -> list[str]:
    """Return the matches of a glob, without secret files, leftovers and what git ignores."""
    top = root.joinpath(*takewhile(lambda part: not glob.has_magic(part), pattern.split("/")))
    ignored = ignored_by_git(top)
    matches = []
    for match in sorted(glob.glob(pattern, root_dir=root, recursive=True)):
        steps = [root / match, *(folder for folder in (root / match).parents if folder.is_relative_to(top))]
        is_withheld = not withheld.isdisjoint(map(os.path.realpath, steps))
        if not is_withheld and ignored.isdisjoint(steps) and LEFTOVERS.isdisjoint(match.split("/")):
            matches.append(match)
    return matches


def ignored_by_git(folder: Path) -> set[Path]:
    """Return the paths in a folder that git ignores. If it ignores the whole folder, return none: the user named it."""
    if not folder.is_dir() or git(folder, "check-ignore", "."):
        return set()
    listed = git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {folder / name for name in listed.split("\0") if name} - {folder}


def _files_in(path: Path, withheld: set[str], ignored: set[Path], above: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files at or below a path. Symlinks are followed, unless they form a cycle."""
    real = os.path.realpath(path)
    if real in withheld or real in above or path in ignored:
        return
    mode = path.stat().st_mode
    if stat.S_ISREG(mode):
        yield path
    elif stat.S_ISDIR(mode):
        for child in sorted(path.iterdir()):
            if child.name not in LEFTOVERS:
                yield from _files_in(child, withheld, ignored, (*above, real))


def with_test_pins(row: Row) -> Row:
    """Return the row with the pins of its `test_packages` read from its current lock file."""
    if not (row.claims.suite and row.dependencies.test_packages):
        return row
    try:
        text = row.lock_file.read_text("utf-8", errors="replace")
    except OSError:  # the code that needs the lock reports this
        text = ""
    pins = re.sub(r"(?m)^\s*#.*", "", text.partition(TEST_PINS_LINE.strip())[2])
    suite = replace(row.claims.suite, pins=" ".join(pins.split()))
    return replace(row, claims=replace(row.claims, suite=suite))
