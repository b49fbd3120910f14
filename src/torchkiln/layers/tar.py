"""Writes files as a gzip layer, so that the same files always make the same bytes."""

import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import BinaryIO

from torchkiln.errors import ImageError
from torchkiln.layers.deflate import Gzip
from torchkiln.layers.members import Member
from torchkiln.wording import quoted

FIXED_TIME = 946684800  # as in dockerfiles/install.py: bytecode records its source's time
BLOCK = 512
END = bytes(2 * BLOCK)


@dataclass(frozen=True)
class File:
    path: str  # from the image's root, with no slash before it
    content: Member | bytes | None  # None for a folder
    is_executable: bool = False

    @property
    def size(self) -> int:
        return self.content.info.file_size if isinstance(self.content, Member) else len(self.content or b"")

    @property
    def crc(self) -> int:
        return self.content.info.CRC if isinstance(self.content, Member) else zlib.crc32(self.content or b"")


@dataclass(frozen=True)
class Layer:
    diff_id: str  # of the tar
    digest: str  # of the blob, as a registry holds it
    size: int
    unpacked: int = 0  # 0 if it is not known
    media_type: str = ""  # empty for gzip

    @classmethod
    def of(cls, gzip: Gzip) -> "Layer":
        diff_id, digest = (f"sha256:{hasher.hexdigest()}" for hasher in (gzip.plain, gzip.packed))
        return cls(diff_id, digest, gzip.packed_size, gzip.plain_size)


def write_layer(files: Iterable[File], target: BinaryIO, check_in: Callable[[], None] = lambda: None) -> Layer:
    """Of two files with one path, the later wins. `check_in` is called before each, and may raise to stop."""
    gzip, before = Gzip(target), b""
    for file in _with_folders(files):
        check_in()
        entry = tarfile.TarInfo(file.path)
        entry.size, entry.mtime = file.size, FIXED_TIME
        entry.mode = 0o755 if file.is_executable or file.content is None else 0o644
        if file.content is None:
            entry.type = tarfile.DIRTYPE
        gzip.store(before + header(entry))
        if isinstance(file.content, Member):
            file.content.write_to(gzip)
        elif file.content:
            gzip.store(file.content)
        before = padding(file.size)
    gzip.store(before + END)
    gzip.close()
    return Layer.of(gzip)


def header(entry: tarfile.TarInfo) -> bytes:
    """The short form where it serves: a pax header is three times the size, and most paths in torch would need one."""
    try:
        return entry.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    except ValueError:
        return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def _with_folders(files: Iterable[File]) -> list[File]:
    """Each path once, after the folders that hold it."""
    by_path, folders = {}, set()
    for file in files:
        folder = file.path
        if file.content is not None:
            by_path[file.path] = file
            folder = posixpath.dirname(file.path)
        while folder and folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    if both := sorted(folders & by_path.keys()):
        raise ImageError(f"The wheels have {quoted(both[0])} both as a file and as a folder.", "Change `packages`.")
    by_path |= {folder: File(folder, None) for folder in folders}
    return [by_path[path] for path in sorted(by_path, key=lambda path: path.split("/"))]
