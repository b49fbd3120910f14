"""Reads what the loader and the CUDA driver would read from a shared library. Images seldom have binutils."""

from __future__ import annotations

import functools
import mmap
import os
import platform
import re
import struct
from typing import Iterator, NamedTuple

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 5, 14, 15, 29
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_FATBIN_KINDS = {1: "compute", 2: "sm"}
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 1 << 20, 1 << 21
MACHINE = platform.machine()  # an emulator gives that of the program that asks
_MACHINE_NUMBERS = {"x86_64": 62, "aarch64": 183}


class Elf(NamedTuple):
    path: str
    damage: str | None = None  # why the loader could not map it
    foreign: bool = False  # for another CPU: the loader passes over it
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    executable_stack: bool = False
    sections: tuple[tuple[str, int, int], ...] = ()  # name, start, end


@functools.lru_cache(maxsize=None)
def read(path: str) -> Elf:
    try:
        if os.path.getsize(path) == 0:
            return Elf(path, "empty")
        with _mapped(path) as data:
            return _parse(path, data)
    except PermissionError:
        return Elf(path)  # not damage: the file's permissions are a fact of their own
    except OSError as error:
        return Elf(path, f"unreadable ({error.strerror})")
    except (struct.error, ValueError, IndexError, OverflowError):
        return Elf(path, "cut short or corrupt")


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _parse(path: str, data: mmap.mmap) -> Elf:
    if data[:4] != b"\x7fELF":
        return Elf(path, "not a shared library")
    if data[4:6] != b"\x02\x01" or struct.unpack_from("<H", data, 18)[0] != _MACHINE_NUMBERS.get(MACHINE):
        return Elf(path, foreign=True)
    segments_at, sections_at = struct.unpack_from("<QQ", data, 32)
    segment_size, segment_count, section_size, section_count, names_index = struct.unpack_from("<5H", data, 54)
    segments = [struct.unpack_from("<IIQQ8xQ", data, segments_at + i * segment_size) for i in range(segment_count)]
    loads = [(offset, address, size) for kind, _, offset, address, size in segments if kind == _PT_LOAD]
    if any(offset + size > len(data) for offset, _, size in loads):
        return Elf(path, "cut short")

    tags: list[tuple[int, int]] = []
    for kind, _, offset, _, size in segments:
        if kind == _PT_DYNAMIC:
            tags = list(struct.iter_unpack("<qQ", data[offset : offset + size - size % 16]))
    table = dict(tags).get(_DT_STRTAB, -1)
    starts = [offset + table - address for offset, address, size in loads if address <= table < address + size]
    if not starts:
        return Elf(path, "not a shared library")

    def strings(wanted: int) -> tuple[str, ...]:
        return tuple(_string(data, starts[0] + value) for tag, value in tags if tag == wanted)

    def folders(wanted: int) -> tuple[str, ...]:
        origin = os.path.dirname(path)
        listed = [part for value in strings(wanted) for part in value.split(":") if part]
        return tuple(part.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for part in listed)

    sections: tuple[tuple[str, int, int], ...] = ()
    if section_count and sections_at + section_count * section_size <= len(data):  # the loader does without them
        headers = [struct.unpack_from("<I20xQQ", data, sections_at + i * section_size) for i in range(section_count)]
        sections = tuple((_string(data, headers[names_index][1] + name), at, at + size) for name, at, size in headers)

    stack_flags = [flags & 1 for kind, flags, *_ in segments if kind == _PT_GNU_STACK]
    return Elf(
        path,
        soname=next(iter(strings(_DT_SONAME)), None),
        needed=strings(_DT_NEEDED),
        rpath=folders(_DT_RPATH),
        runpath=folders(_DT_RUNPATH),
        # With no such segment at all, x86-64 defaults to an executable stack, and aarch64 does not.
        executable_stack=all(stack_flags) if stack_flags else MACHINE == "x86_64",
        sections=sections,
    )


def _string(data: mmap.mmap, start: int) -> str:
    return os.fsdecode(data[start : data.find(b"\0", start)])


def _sections(library: Elf, *names: str) -> Iterator[tuple[mmap.mmap, int, int]]:
    for name, start, end in library.sections:
        if name in names:
            with _mapped(library.path) as data:
                yield data, start, min(end, len(data))


def mentions(library: Elf, prefix: bytes, rest: bytes) -> list[str]:
    """Return the string constants in a library that start with `prefix` and go on with the pattern `rest`."""
    found = set()
    for data, start, end in _sections(library, ".rodata"):
        at = data.find(prefix, start, end)
        while at >= 0:
            match = re.match(re.escape(prefix) + rest, data[at : at + 200])
            if match:
                found.add(os.fsdecode(match.group()))
            at = data.find(prefix, at + 1, end)
    return sorted(found)


def exports(library: Elf) -> Iterator[str]:
    """Yield the names of the symbols that a library defines."""
    names_at = next((start for name, start, _ in library.sections if name == ".dynstr"), 0)
    for data, start, end in _sections(library, ".dynsym"):
        for name, section in struct.iter_unpack("<I2xH16x", data[start : end - (end - start) % 24]):
            if section:
                yield _string(data, names_at + name)


def gpu_archs(library: Elf) -> list[str]:
    """Return the GPUs that a library's kernels were compiled for, such as "sm_86", "sm_90a" or "compute_120"."""
    found: set[str] = set()
    for data, start, end in _sections(library, ".nv_fatbin"):
        at = data.find(_FATBIN_MAGIC, start, end)
        while 0 <= at <= end - 16:
            header_size, size = struct.unpack_from("<HQ", data, at + 6)
            stop = min(end, at + max(header_size, 16) + size)
            found.update(_fatbin_entries(data, at + header_size, stop))
            at = data.find(_FATBIN_MAGIC, stop, end)
    return sorted(found)


def _fatbin_entries(data: mmap.mmap, at: int, end: int) -> Iterator[str]:
    while at + 48 <= end:
        kind, header_size, size, arch, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, at)
        if header_size < 48:
            return
        if kind in _FATBIN_KINDS:
            suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
            yield f"{_FATBIN_KINDS[kind]}_{arch}{suffix}"
        at += header_size + size
