"""Decides whose file an image gets when several wheels contain one path: the wheel that is installed last wins."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchkiln.errors import ImageError
from torchkiln.layers.tar import File
from torchkiln.wording import quoted

# For each package, the checksum of each of its files by the file's path.
Checksums = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Overlap:
    """Names the files that one package loses to another, which has different files at those paths."""

    loser: str
    winner: str
    paths: tuple[str, ...]


def checksums_of(files: Iterable[File]) -> dict[str, str]:
    """Return a value for each path that differs if the content or the mode does. No member is read for it."""
    return {file.path: f"{file.crc:x} {file.size} {file.is_executable:d}" for file in files if file.content is not None}


def find_overlaps(checksums: Checksums, install_order: Sequence[str]) -> list[Overlap]:
    """Return the overlaps between these packages. Identical files, such as a namespace's __init__.py, are none."""
    names = [name for name in install_order if name in checksums]
    winners = {path: name for name in names for path in checksums[name]}
    _refuse_files_in_files(winners)
    lost: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        for path, checksum in checksums[name].items():
            if checksum != checksums[winners[path]][path]:
                lost[name, winners[path]].append(path)
    return [Overlap(loser, winner, tuple(sorted(paths))) for (loser, winner), paths in lost.items()]


def _refuse_files_in_files(owners: Mapping[str, str]) -> None:
    """Raise if one package has a file where another has a folder. An upper layer would silently replace the lower."""
    folders = {posixpath.dirname(path): name for path, name in owners.items()}
    for folder, name in folders.items():
        while folder:
            if folder in owners:
                raise ImageError(
                    f"{quoted(folder)} is a file in {owners[folder]}, and a folder in {name}.",
                    "They cannot be installed together. Change `packages`.",
                )
            folder = posixpath.dirname(folder)
