"""Wheels whose zip is made as a test says, and the layers and folders that come of them."""

import base64
import csv
import gzip
import hashlib
import io
import os
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from torchkiln.layers.tar import write_tar
from torchkiln.layers.wheel import installed_files
from torchkiln.oci.deflate import Gzip

FILENAME = "my_pkg-1.0-py3-none-any.whl"
INFO, DATA = "My_Pkg-1.0.dist-info", "My_Pkg-1.0.data"


@dataclass
class Entry:
    content: bytes = b""
    mode: int = 0o100644
    method: int = zipfile.ZIP_DEFLATED
    level: int = 6
    zip64: bool = False
    recorded: bytes | None = None  # what RECORD describes, if not the content


def make_wheel(entries, edit_record=lambda text: text):
    """Return a wheel. `entries` maps names to an Entry or to bytes."""
    entries = {
        f"{INFO}/METADATA": b"Metadata-Version: 2.1\nName: My.Pkg\nVersion: 1.0\n",
        f"{INFO}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **entries,
    }
    data, record = io.BytesIO(), io.StringIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, entry in entries.items():
            entry = entry if isinstance(entry, Entry) else Entry(entry)
            info = zipfile.ZipInfo(name)
            info.external_attr, info.compress_type, info._compresslevel = entry.mode << 16, entry.method, entry.level
            with archive.open(info, "w", force_zip64=entry.zip64) as file:
                file.write(entry.content)
            if not name.endswith("/"):
                recorded = entry.content if entry.recorded is None else entry.recorded
                digest = base64.urlsafe_b64encode(hashlib.sha256(recorded).digest()).decode().rstrip("=")
                csv.writer(record).writerow([name, f"sha256={digest}", len(recorded)])
        archive.writestr(zipfile.ZipInfo(f"{INFO}/RECORD"), edit_record(f"{record.getvalue()}{INFO}/RECORD,,\n"))
    return data.getvalue()


def layer_of(wheel, python="3.10", url=None):
    """The layer, and its blob."""
    blob = io.BytesIO()
    return write_layer(installed_files(io.BytesIO(wheel), FILENAME, python, url), blob), blob.getvalue()


def files_in_blob(blob):
    """Each path's mode and content, which is None for a folder. A stream ends with the first gzip member."""
    gzip.decompress(blob)  # which checks the CRC
    with tarfile.open(fileobj=io.BytesIO(blob), mode="r|gz", encoding="utf-8") as archive:
        pairs = [
            (each.name, (each.mode, archive.extractfile(each).read() if each.isfile() else None)) for each in archive
        ]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def files_in_folder(folder):
    return {
        str(path.relative_to(folder)): (path.stat().st_mode & 0o7777, path.read_bytes() if path.is_file() else None)
        for path in Path(folder).rglob("*")
    }


EVERY_KIND = {
    "my_pkg/__init__.py": b"def main():\n    print('hello')\n",
    "my_pkg/empty.txt": b"",
    "my_pkg/folder/": Entry(mode=0o40755, method=zipfile.ZIP_STORED),
    "my_pkg/tool": Entry(b"#!/bin/sh\n", 0o100700),
    "my_pkg/stored": Entry(b"abc" * 50_000, method=zipfile.ZIP_STORED),
    "my_pkg/large": Entry(bytes(range(256)) * 9_000, zip64=True),
    'my_pkg/a, "b" é': b"odd",
    f"my_pkg/{'long' * 40}/{'name' * 40}": b"long",
    "my_pkg/__pycache__/shipped.cpython-39.pyc": b"kept",
    f"{INFO}/entry_points.txt": (
        b"[console_scripts]\nhello = my_pkg:main\nnested = my_pkg.a:b.c [extra]\npip3 = my_pkg:main\n"
        b"pip3.6 = my_pkg:main\n[gui_scripts]\nwindow = my_pkg:main\n[other]\na = 100%\n"
    ),
    f"{DATA}/scripts/rewritten": b"#!python -u\r\nprint()\n",
    f"{DATA}/scripts/shell": b"#!/bin/sh\n",
    f"{DATA}/headers/one.h": b"int one;",
    f"{DATA}/data/share/one.txt": b"one",
    f"{DATA}/purelib/pure.py": b"",
    f"{DATA}/platlib/plat.py": b"",
}


def write_huge_wheel(path, size):
    """With one member of `size` bytes, in whole megabytes. Gives its hash."""
    path.write_bytes(make_wheel({}))
    hasher, info = hashlib.sha256(), zipfile.ZipInfo("huge")
    info.compress_type, info._compresslevel = zipfile.ZIP_DEFLATED, 1
    with zipfile.ZipFile(path, "a") as archive, archive.open(info, "w", force_zip64=True) as file:
        for _ in range(size // 1_000_000):
            file.write(chunk := os.urandom(100_000).ljust(1_000_000))
            hasher.update(chunk)
    return hasher.hexdigest()


def write_layer(files, target):
    compressor = Gzip(target)
    write_tar(files, compressor)
    return compressor.close()
