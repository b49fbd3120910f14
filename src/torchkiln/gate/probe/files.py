"""Walks the image's file system once, for files that are not what their names say and for owners that are too high."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct
import time
from typing import Any, Iterable, Iterator

_HIGHEST_ROOTLESS_ID = 65535  # a user's usual range in /etc/subuid
_MOST_REPORTED = 20
_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|onnx|gguf|engine|bin|h5|pb|tflite|pkl|joblib|npz|npy|model)$")
_POINTER_SIZES = range(126, 141)  # a Git LFS pointer varies only in the digits of its size
_MEDIA = re.compile(r"(?i)\.(png|jpe?g|gif|svg|webp|mp[34]|mov|wav|pdf|ipynb)$")  # mostly for a project's docs
_ONLY_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".gguf")  # the other suffixes have other uses too
_ERROR_PAGE = re.compile(
    rb"""(?i)\s*<(!doctype html|html|\?xml[^>]*>\s*<Error)|(Entry|Repository)? ?not found$|\{"(error|detail)":"""
    rb"|Invalid username or password|Access to model"
)
# Tests ship broken files on purpose, and Hugging Face's cache marks a file that does not exist with an empty one.
_NOT_MEANT_TO_LOAD = re.compile(r"/(tests?|test_?data|fixtures|\.no_exist|\.git)/|-packages/[^/]+\.pth$")


def walk(root: str, skipped: Iterable[str], deadline: float) -> dict[str, Any]:
    """Return the files that are damaged, those whose owner is too high, and whether the walk reached its end."""
    damaged: dict[str, str] = {}
    high_owners: dict[str, int] = {}
    for path, status in _entries(root, set(skipped)):
        if time.monotonic() > deadline:
            return {"damaged": damaged, "high_owners": high_owners, "is_complete": False}
        owner = max(status.st_uid, status.st_gid)
        if owner > _HIGHEST_ROOTLESS_ID and len(high_owners) < _MOST_REPORTED:
            high_owners[path] = owner
        may_be_a_pointer = status.st_size in _POINTER_SIZES and not _MEDIA.search(path)
        if (may_be_a_pointer or _WEIGHTS.search(path)) and not _NOT_MEANT_TO_LOAD.search(path[len(root) - 1 :]):
            with contextlib.suppress(OSError):
                damage = _damage(path, status)
                if damage and len(damaged) < _MOST_REPORTED:
                    damaged[path] = damage
    return {"damaged": damaged, "high_owners": high_owners}


def _entries(root: str, skipped: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    folders = [root]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:  # a folder may be closed to this user
            for entry in entries:
                if entry.path not in skipped:
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.path)


def _damage(path: str, status: os.stat_result) -> str | None:
    """Return what a file with the name of weights really is, if it cannot be weights."""
    if stat.S_ISLNK(status.st_mode):  # Hugging Face's cache is made of such links; any other may lead to a mount
        if not os.readlink(path).startswith("../"):
            return None
        if not os.path.exists(path):
            return "a link to nothing" if "/blobs/" in os.readlink(path) else None
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return None
    with open(path, "rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            return "a Git LFS pointer"
        if _WEIGHTS.search(path) and "-packages/" not in path and _ERROR_PAGE.match(start):  # .pt is a template there
            return "a server's error page"
        if not path.endswith(_ONLY_WEIGHTS):
            return None
        if not start:
            return "empty"
        if start.startswith(b"PK\x03\x04"):  # torch.save writes a zip file, which ends with its directory
            file.seek(max(0, status.st_size - 70_000))
            return None if b"PK\x05\x06" in file.read() else "cut short"
        if path.endswith(".safetensors") and start[8:9] == b"{":
            (header_size,) = struct.unpack_from("<Q", start)
            file.seek(8)
            ends = re.findall(rb'"data_offsets":\s*\[\s*\d+,\s*(\d+)', file.read(min(header_size, 100_000_000)))
            return "cut short" if 8 + header_size + max(map(int, ends), default=0) > status.st_size else None
    return None
