"""Joins deflate streams into one gzip member, without compressing them again. zlib's gzjoin.c has the method.

Several members in a row would be valid gzip too, but some readers of layers stop after the first.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import IO, BinaryIO

from zlib_ng import zlib_ng

from torchkiln.oci.model import Layer

CHUNK = 1 << 20
HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # no name and no time
LONGEST_STORED_BLOCK = 0xFFFF
LEVEL = 5
Z_BLOCK, Z_MEM_ERROR, Z_BUF_ERROR = 5, -4, -5
# What `data_type` says after a call with Z_BLOCK.
SPARE_BITS, IN_LAST_BLOCK, AT_BLOCK_END = 7, 64, 128

Bytes = bytes | memoryview


class DamagedStream(Exception):
    pass


class _Stream(ctypes.Structure):
    """Mirrors zlib-ng's `zng_stream`."""

    _fields_ = (
        ("next_in", ctypes.c_char_p),
        ("avail_in", ctypes.c_uint32),
        ("total_in", ctypes.c_size_t),
        ("next_out", ctypes.c_void_p),
        ("avail_out", ctypes.c_uint32),
        ("total_out", ctypes.c_size_t),
        ("private", ctypes.c_void_p * 5),
        ("data_type", ctypes.c_int),
        ("adler", ctypes.c_uint32),
        ("reserved", ctypes.c_ulong),
    )


@dataclass(frozen=True)
class _Ending:
    flag_bit: int  # the position of the bit that marks the last block as such
    length: int
    spare_bits: int  # in the last byte


@cache
def inflater() -> ctypes.CDLL | None:
    """Return the C library inside zlib-ng's module, or None. No Python binding can stop at the end of a block."""
    stream = _Stream()
    try:
        library = ctypes.CDLL(zlib_ng.__file__)
        # This form of the call checks the structure's size.
        failed = library.zng_inflateInit2_(ctypes.byref(stream), -15, b"2", ctypes.sizeof(stream))
    except (OSError, AttributeError):
        return None
    library.zng_inflateEnd(ctypes.byref(stream))
    return None if failed else library


class Gzip:
    """Writes one member, and hashes it both as written and as it will be read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._buffer = ctypes.create_string_buffer(CHUNK)
        self._crc = 0
        self.packed, self.plain = hashlib.sha256(), hashlib.sha256()
        self.packed_size = self.plain_size = 0
        self._write(HEADER)

    def store(self, data: bytes) -> None:
        """Add data uncompressed, so that the bytes do not depend on the version of a compressor."""
        self._count(data)
        for start in range(0, len(data), LONGEST_STORED_BLOCK):
            block = data[start : start + LONGEST_STORED_BLOCK]
            self._write(struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF) + block)

    def compress(self, data: bytes) -> None:
        packer = zlib_ng.compressobj(LEVEL, wbits=-15)
        self._count(data)
        self._write(packer.compress(data) + packer.flush(zlib_ng.Z_SYNC_FLUSH))

    def compress_file(self, source: IO[bytes]) -> None:
        while chunk := source.read(CHUNK):
            self.compress(chunk)

    def splice(self, source: BinaryIO, length: int, see: Callable[[Bytes], None]) -> None:
        """Add the deflate stream that starts at the position of `source`. `see` gets the bytes that it inflates to."""
        start = source.tell()
        ending = self._inflate(source, length, see)
        source.seek(start)
        position, flag_byte, last_byte = 0, ending.flag_bit // 8, ending.length - 1
        for chunk in map(bytearray, read_exactly(source, ending.length)):
            if 0 <= flag_byte - position < len(chunk):
                chunk[flag_byte - position] &= ~(1 << ending.flag_bit % 8)
            if last_byte - position < len(chunk):
                chunk[last_byte - position] &= 0xFF >> ending.spare_bits
            self._write(memoryview(chunk))
            position += len(chunk)
        # An empty stored block, whose header takes three bits, brings the stream back to a whole byte.
        self._write(b"\0" * (ending.spare_bits < 3) + b"\0\0\xff\xff")

    def close(self) -> Layer:
        """End the member, and return it as a layer."""
        self._write(b"\1\0\0\xff\xff" + struct.pack("<II", self._crc, self.plain_size & 0xFFFFFFFF))
        diff_id, digest = (f"sha256:{hasher.hexdigest()}" for hasher in (self.plain, self.packed))
        return Layer(diff_id, digest, self.packed_size, self.plain_size)

    def _inflate(self, source: BinaryIO, length: int, see: Callable[[Bytes], None]) -> _Ending:
        library, stream = inflater(), _Stream()
        assert library, "the caller compresses instead"
        pointer, output = ctypes.byref(stream), memoryview(self._buffer).cast("B")
        chunks, flag_bit = read_exactly(source, length), 0
        if library.zng_inflateInit2(pointer, -15):
            raise MemoryError
        try:
            while True:
                if not stream.avail_in:
                    chunk = next(chunks, b"")
                    stream.next_in, stream.avail_in = chunk, len(chunk)
                stream.next_out, stream.avail_out = ctypes.addressof(self._buffer), CHUNK
                status = library.zng_inflate(pointer, Z_BLOCK)
                at_block_end = stream.data_type & AT_BLOCK_END
                if status == Z_MEM_ERROR:
                    raise MemoryError
                # A short block may lie wholly in bits that were read before, which zlib reports as no progress.
                if status < 0 and not (status == Z_BUF_ERROR and at_block_end):
                    raise DamagedStream
                plain = output[: CHUNK - stream.avail_out]
                see(plain)
                self._count(plain)
                if at_block_end and stream.data_type & IN_LAST_BLOCK:
                    return _Ending(flag_bit, stream.total_in, stream.data_type & SPARE_BITS)
                if at_block_end:
                    flag_bit = stream.total_in * 8 - (stream.data_type & SPARE_BITS)
        finally:
            library.zng_inflateEnd(pointer)

    def _count(self, plain: Bytes) -> None:
        self.plain.update(plain)
        self._crc = zlib_ng.crc32(plain, self._crc)
        self.plain_size += len(plain)

    def _write(self, packed: Bytes) -> None:
        self._file.write(packed)
        self.packed.update(packed)
        self.packed_size += len(packed)


def read_exactly(source: BinaryIO, length: int) -> Iterator[bytes]:
    while length:
        chunk = source.read(min(length, CHUNK))
        if not chunk:
            raise DamagedStream
        length -= len(chunk)
        yield chunk
