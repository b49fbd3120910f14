"""Runs in a build, and writes to /layers what torchkiln appends to an image that it composes.

layers.py facts     describes this Python, which decides which wheels suit the image.
layers.py bytecode  compiles the sources in each folder of /run/sources into a tar with that folder's name.
layers.py pack      packs the packages that install.py has installed.
layers.py unpack    unpacks /run/listings into the image, so that finish.py sees the names of the wheels' files.
layers.py diff      packs what differs between the trees /run/before and /run/after.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import stat
import sys
import sysconfig
import tarfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import install

LAYERS = Path("/layers")


def glibc() -> str:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (OSError, ValueError):
        return ""


def facts() -> None:
    found = {
        "implementation": sys.implementation.name,
        "version": sys.version,
        "minor": sys.version_info.minor,
        "abi_flags": sys.abiflags,
        "glibc": glibc(),
        "machine": platform.machine(),
        "folders": sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}),
    }
    output("facts.json").write_text(json.dumps(found))


def output(name: str) -> Path:
    LAYERS.mkdir(exist_ok=True)
    return LAYERS / name


def entries_of(root: Path) -> dict[str, os.DirEntry[str]]:
    """Return everything under a folder, by its path from there."""
    return {entry.path[len(str(root)) + 1 :]: entry for entry in install.tree(root)}


def with_parents(names: list[str]) -> set[str]:
    found = set()
    for name in names:
        while name and name not in found:
            found.add(name)
            name = os.path.dirname(name)
    return found


def write_tar(name: str, entries: dict[str, os.DirEntry[str] | None]) -> None:
    """Write a layer that depends on no clock. An entry of None becomes a whiteout, which deletes that path."""
    with tarfile.open(output(name), "w", format=tarfile.GNU_FORMAT) as archive:
        for path, entry in sorted(entries.items(), key=lambda item: item[0].split("/")):
            if entry is None:
                folder, file = os.path.split(path)
                archive.addfile(tarfile.TarInfo(os.path.join(folder, f".wh.{file}")))
                continue
            info = archive.gettarinfo(entry.path, path)
            info.mtime, info.uname, info.gname = install.FIXED_TIME, "", ""
            if entry.is_file(follow_symlinks=False):
                info.type, info.linkname, info.size = tarfile.REGTYPE, "", entry.stat().st_size  # not a hard link
                with open(entry, "rb") as content:
                    archive.addfile(info, content)
            else:
                archive.addfile(info)


def extract(folder: Path, root: Path) -> None:
    """Unpack the tars of a folder in the order of their names. torchkiln has written them, and checked each path."""
    for path in sorted(folder.iterdir()):
        with tarfile.open(path, "r|gz", encoding="utf-8") as archive:
            for entry in archive:
                target, content = root / entry.name, archive.extractfile(entry)
                if content:
                    target.write_bytes(content.read())
                else:
                    target.mkdir(exist_ok=True)
                    target.chmod(entry.mode)
                    os.chown(target, entry.uid, entry.gid)


def bytecode() -> None:
    LAYERS.mkdir()
    for folder in filter(Path.is_dir, Path("/run/sources").iterdir()):
        install.FILES.mkdir(parents=True)
        extract(folder, install.FILES)
        install.compile_sources()
        entries = entries_of(install.FILES)
        compiled = [name for name in entries if name.endswith(".pyc")]
        names = with_parents([install.SITE[1:], *compiled]) & entries.keys()
        for name in names:
            install.normalise(entries[name])
        write_tar(f"{folder.name}.tar", {name: entries[name] for name in names})
        shutil.rmtree(install.FILES)


def pack() -> None:
    write_tar("sdists.tar", {name: each for part in install.OUT.iterdir() for name, each in entries_of(part).items()})


def unpack() -> None:
    extract(Path("/run/listings"), Path("/"))


def state_of(entry: os.DirEntry[str]) -> tuple[object, ...]:
    status = entry.stat(follow_symlinks=False)
    owner = status.st_mode, status.st_uid, status.st_gid
    if stat.S_ISDIR(status.st_mode):
        return owner
    return (*owner, os.readlink(entry)) if entry.is_symlink() else (*owner, status.st_size, status.st_mtime_ns)


def diff() -> None:
    before, after = entries_of(Path("/run/before")), entries_of(Path("/run/after"))
    changed = [name for name in after if name not in before or state_of(before[name]) != state_of(after[name])]
    folders = {"", *(name for name, entry in after.items() if entry.is_dir(follow_symlinks=False))}
    deleted = [name for name in before if name not in after and os.path.dirname(name) in folders]
    write_tar("finish.tar", {name: after.get(name) for name in with_parents([*changed, *deleted])})


if __name__ == "__main__":
    {"facts": facts, "bytecode": bytecode, "pack": pack, "unpack": unpack, "diff": diff}[sys.argv[1]]()
