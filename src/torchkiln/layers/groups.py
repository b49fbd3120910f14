"""Decides which wheels share a layer, in which order the layers lie, and whose file wins where two have one path."""

import posixpath
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.errors import ImageError
from torchkiln.layers.tar import File
from torchkiln.lock.file import Pin
from torchkiln.lock.resolver import TORCH_FAMILY
from torchkiln.wording import quoted

LARGE_WHEEL = 20_000_000
# The torch family changes from row to row, so its layers come last. Engines share only a common prefix of layers.
LAST = ("triton", *TORCH_FAMILY)
# There are several, so that one more package leaves most small wheels' layers unchanged.
SHARED_LAYERS = 4

# For each package, the checksum of each of its files by the file's path.
Checksums = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class CompiledWheel:
    """Points to a source package's wheel in the content store."""

    name: str
    label: str
    filename: str
    digest: str
    path: Path


@dataclass(frozen=True)
class Group:
    """Lists the wheels that share a layer."""

    pins: tuple[Pin, ...]  # in the order of installation
    is_large: bool  # then it has one wheel
    compiled: CompiledWheel | None = None  # in place of any pin
    left_out: tuple[str, ...] = ()  # paths for which a wheel in a lower layer has precedence

    @property
    def labels(self) -> list[str]:
        return [self.compiled.label] if self.compiled else [label_of(pin) for pin in self.pins]


@dataclass(frozen=True)
class Overlap:
    """Names the files that one package loses to another, which has different files at those paths."""

    loser: str
    winner: str
    paths: tuple[str, ...]


def label_of(pin: Pin) -> str:
    """Return the word that names a wheel in the image's history and in the content store."""
    return f"{pin.name}=={pin.hashes[0][:12] if '://' in pin.version else pin.version}"


def in_install_order(pins: Iterable[Pin]) -> list[Pin]:
    """Sort pins so that, where two packages contain one path, the later one wins. Source packages follow them all."""

    def rank(pin: Pin) -> tuple[int, bool, str]:
        return LAST.index(pin.name) if pin.name in LAST else -1, "nvidia" not in pin.name, pin.name

    return sorted(pins, key=rank)


def large_pins(pins: Iterable[Pin]) -> list[Pin]:
    """Return the wheels that get a layer each, in the order of those layers."""
    return [
        pin
        for pin in in_install_order(pins)
        if pin.size >= LARGE_WHEEL or pin.name in LAST or (pin.name.startswith("nvidia-") and not pin.size)
    ]


def groups_of(pins: Sequence[Pin], compiled: Sequence[CompiledWheel]) -> list[Group]:
    """Return the groups in the order of their layers."""
    large = large_pins(pins)
    groups = [Group((pin,), is_large=True) for pin in large]
    groups += [Group((), is_large=True, compiled=wheel) for wheel in compiled]
    small = [pin for pin in in_install_order(pins) if pin not in large]
    for number in range(SHARED_LAYERS):
        if shared := tuple(pin for pin in small if zlib.crc32(pin.name.encode()) % SHARED_LAYERS == number):
            groups.append(Group(shared, is_large=False))
    return groups


def without_lost_files(groups: Sequence[Group], overlaps: Sequence[Overlap]) -> list[Group]:
    """Return the groups, each without the files that would hide a winner's file in a lower layer.

    Only groups of small wheels change: the large ones lie lowest, and already in the order of installation.
    """
    layer_of = {pin.name: number for number, group in enumerate(groups) for pin in group.pins}
    layer_of |= {group.compiled.name: number for number, group in enumerate(groups) if group.compiled}
    left_out: list[set[str]] = [set() for _ in groups]
    for overlap in overlaps:
        if layer_of[overlap.loser] > layer_of[overlap.winner]:
            left_out[layer_of[overlap.loser]].update(overlap.paths)
    return [replace(group, left_out=tuple(sorted(paths))) for group, paths in zip(groups, left_out, strict=True)]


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
