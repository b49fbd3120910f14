import struct

import pytest

from torchkiln.gate.probe import elf


def shared_library(*, soname=None, needed=(), rpath=None, runpath=None, stack=6, machine=62, sections=None):
    """The bytes of a small ELF file. Its string table lies at an address other than its offset, as in real ones."""
    base, strings = 0x10000, bytearray(b"\0")

    def string(text):
        strings.extend(text.encode() + b"\0")
        return len(strings) - len(text) - 1

    named = [*((1, name) for name in needed), (14, soname), (15, rpath), (29, runpath)]
    tags = [(tag, string(text)) for tag, text in named if text]
    sections = {".shstrtab": b"", **(sections or {})}
    names = [string(name) for name in sections]
    strings_at = 64 + 3 * 56
    dynamic = b"".join(struct.pack("<qQ", *tag) for tag in [*tags, (5, base + strings_at), (0, 0)])
    body, headers = bytes(strings) + dynamic, b""
    for name, content in zip(names, sections.values(), strict=True):
        headers += struct.pack("<I20xQQ24x", name, strings_at + len(body) if headers else strings_at, len(content))
        body += content
    end = strings_at + len(body)
    segments = [(1, 5, 0, base, end), (2, 6, strings_at + len(strings), 0, len(dynamic)), (0x6474E551, stack, 0, 0, 0)]
    header = struct.pack("<6s10xHH12xQQ6x5H", b"\x7fELF\x02\x01", 3, machine, 64, end, 56, 3, 64, len(sections), 0)
    return header + b"".join(struct.pack("<IIQQ8xQ16x", *segment) for segment in segments) + body + headers


@pytest.fixture
def library(tmp_path):
    """Writes a shared library below `tmp_path`, and gives its path."""

    def write(relative, **fields):
        path = tmp_path / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(shared_library(**fields))
        elf.read.cache_clear()
        return str(path)

    return write
