"""Writes files as a gzip layer, so that the same files always make the same bytes."""

import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from torchkiln.errors import ImageError
from torchkiln.oci.deflate import Gzip
from torchkiln.wording import quoted

FIXED_TIME = 946684800  # as in dockerfiles/install.py: bytecode records its source's time
END = bytes(2 * tarfile.BLOCKSIZE)


class Stream(Protocol):
    """Provides a file's content without holding it in memory."""

    @property
    def size(self) -> int: ...

    @property
    def crc(self) -> int: ...

    def write_to(self, gzip: Gzip) -> None: ...


@dataclass(frozen=True)
class File:
    path: str  # from the image's root, with no leading slash
    content: Stream | bytes | None  # None for a folder
    is_executable: bool = False

    @property
    def size(self) -> int:
        return len(self.content or b"") if isinstance(self.content, bytes | None) else self.content.size

    @property
    def crc(self) -> int:
        return zlib.crc32(self.content or b"") if isinstance(self.content, bytes | None) else self.content.crc


def write_tar(files: Iterable[File], gzip: Gzip, raise_if_cancelled: Callable[[], None] = lambda: None) -> None:
    """Write the files and the folders that contain them. Of two files with one path, the later wins."""
    before = b""
    for file in _with_folders(files):
        raise_if_cancelled()
        entry = tarfile.TarInfo(file.path)
        entry.size, entry.mtime = file.size, FIXED_TIME
        entry.mode = 0o755 if file.is_executable or file.content is None else 0o644
        if file.content is None:
            entry.type = tarfile.DIRTYPE
        gzip.store(before + header(entry))
        if isinstance(file.content, bytes):
            gzip.store(file.content)
        elif file.content:
            file.content.write_to(gzip)
        before = padding(file.size)
    gzip.store(before + END)


def header(entry: tarfile.TarInfo) -> bytes:
    """Return the short header where it fits. Most paths in torch would get a pax header, of three times the size."""
    try:
        return entry.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    except ValueError:
        return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _with_folders(files: Iterable[File]) -> list[File]:
    """Return each path once, after the folders that contain it."""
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
