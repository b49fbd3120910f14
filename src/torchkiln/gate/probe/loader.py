"""Finds libraries in glibc's search order, as ld.so(8) gives it. Without a GPU, torch would never open some."""

from __future__ import annotations

import glob
import os
import re
import struct
from typing import Mapping, NamedTuple

from . import elf

DEBIAN_FOLDER = f"/usr/lib/{elf.MACHINE}-linux-gnu"
SYSTEM_FOLDERS = (f"/lib/{elf.MACHINE}-linux-gnu", DEBIAN_FOLDER, "/lib64", "/usr/lib64", "/lib", "/usr/lib")
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"


class Loader(NamedTuple):
    library_path: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    cache: tuple[tuple[str, str], ...] = ()  # name and path, best first
    configured: tuple[str, ...] = ()  # the folders that the next `ldconfig` will put in the cache
    system: tuple[str, ...] = SYSTEM_FOLDERS

    def folders(self, opener: elf.Elf, inherited: tuple[str, ...]) -> list[tuple[str, str]]:
        """Return the folders that are searched for `opener` before the cache, each with the setting that names it.

        `inherited` is the RPATH of whatever loaded `opener`.
        """
        rpath = () if opener.runpath else opener.rpath + inherited
        order = (("RPATH", rpath), ("LD_LIBRARY_PATH", self.library_path), ("RUNPATH", opener.runpath))
        return [(source, os.path.normpath(folder)) for source, folders in order for folder in folders]

    def find(self, name: str, opener: elf.Elf, inherited: tuple[str, ...] = ()) -> str | None:
        paths = [os.path.join(folder, name) for _, folder in self.folders(opener, inherited)]
        paths += [path for cached, path in self.cache if cached == name]
        paths += [os.path.join(folder, name) for folder in self.system]
        return next((path for path in paths if os.path.isfile(path) and not elf.read(path).foreign), None)


def of_image(env: Mapping[str, str], etc: str = "/etc") -> Loader:
    preload = env.get("LD_PRELOAD", "") + " " + os.fsdecode(_contents(f"{etc}/ld.so.preload"))
    return Loader(
        library_path=tuple(filter(None, re.split("[:;]", env.get("LD_LIBRARY_PATH", "")))),
        preload=tuple(filter(None, re.split(r"[:\s]", preload))),
        cache=_cache(_contents(f"{etc}/ld.so.cache")),
        configured=tuple(_configured(f"{etc}/ld.so.conf", set())),
    )


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _cache(data: bytes) -> tuple[tuple[str, str], ...]:
    start = data.find(_CACHE_MAGIC)  # before glibc 2.32, a table in an older format comes first
    if start < 0:
        return ()

    def string(offset: int) -> str:
        return os.fsdecode(data[start + offset : data.find(b"\0", start + offset)])

    try:
        (count,) = struct.unpack_from("<I", data, start + 20)
        entries = [struct.unpack_from("<4xII", data, start + 48 + 24 * i) for i in range(count)]
    except struct.error:
        return ()
    return tuple((string(name), string(path)) for name, path in entries)


def _configured(path: str, seen: set[str]) -> list[str]:
    if path in seen:
        return []
    seen.add(path)
    folders = []
    for line in os.fsdecode(_contents(path)).splitlines():
        words = line.partition("#")[0].split()
        if words[:1] == ["include"]:
            for pattern in words[1:]:
                for included in sorted(glob.glob(os.path.join(os.path.dirname(path), pattern))):
                    folders += _configured(included, seen)
        elif words:
            folders.append(os.path.normpath(words[0]))
    return folders
