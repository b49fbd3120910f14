"""Reads a file in a wheel's zip, and checks it against the size and the CRC that the zip gives."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from zlib_ng import zlib_ng

from torchkiln.errors import ImageError
from torchkiln.layers import deflate
from torchkiln.wording import quoted

LARGEST_TO_READ = 50_000_000  # metadata and scripts, which are held in memory
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
# zipfile raises RuntimeError for a password, NotImplementedError for a method, and ValueError for a name or an offset.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError)


class BadWheel(ImageError):
    def __init__(self, wheel: str, problem: str) -> None:
        advice = "Choose another release in `packages`, and tell the package's authors."
        super().__init__(f"The wheel {wheel} is refused: {problem}.", advice)


@dataclass(frozen=True)
class Member:
    wheel: str  # the file's name
    file: BinaryIO
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    def write_to(self, gzip: deflate.Gzip) -> None:
        with self._checking() as check, self.archive.open(self.info) as stream:  # opening checks the local header
            if self.info.compress_type == zipfile.ZIP_DEFLATED and deflate.inflater():
                self.file.seek(self.info.header_offset)
                self.file.seek(sum(LOCAL_HEADER.unpack(self.file.read(LOCAL_HEADER.size))), 1)
                gzip.splice(self.file, self.info.compress_size, check.see)
                return
            while chunk := stream.read(deflate.CHUNK):
                check.see(chunk)
                gzip.compress(chunk)

    def read(self) -> bytes:
        if self.info.file_size > LARGEST_TO_READ:
            raise self.refusal("is too large")
        with self._checking() as check, self.archive.open(self.info) as stream:
            data = stream.read(LARGEST_TO_READ)
            check.see(data)
        return data

    def starts_with(self, start: bytes) -> bool:
        with self._reading(), self.archive.open(self.info) as stream:
            return stream.read(len(start)) == start

    def refusal(self, problem: str) -> BadWheel:
        return BadWheel(self.wheel, f"{quoted(self.info.filename)} {problem}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (*ZIP_ERRORS, deflate.DamagedStream):
            raise self.refusal("is damaged") from None
        except OSError as error:
            if error.errno is not None:  # the disk's fault; bz2 gives no number
                raise
            raise self.refusal("is damaged") from None

    @contextmanager
    def _checking(self) -> Iterator["_Check"]:
        check = _Check(self.info.file_size)
        with self._reading():
            yield check
        if (check.size, check.crc) != (self.info.file_size, self.info.CRC):
            raise self.refusal("is damaged")


class _Check:
    def __init__(self, most: int) -> None:
        self.size = self.crc = 0
        self._most = most

    def see(self, data: deflate.Bytes) -> None:
        self.size += len(data)
        if self.size > self._most:
            raise deflate.DamagedStream
        self.crc = zlib_ng.crc32(data, self.crc)
