"""Reads an sdist where it is, without unpacking it."""

import lzma
import posixpath
import tarfile
import zipfile
import zlib
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.files import MAX_BYTES
from torchkiln.matrix.source.metadata import Tree

_METADATA = (".toml", ".cfg", ".txt", ".in", "PKG-INFO", "setup.py")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)


def read_archive(name: str, path: Path) -> Tree:
    """Return the files below an archive's top folder. Only the content of possible metadata files is read."""
    try:
        files = _zip_files(path) if zipfile.is_zipfile(path) else _tar_files(path)
    except _DAMAGE:
        raise ConfigError(
            f"The source of {name} is damaged, or is not a tar or zip archive.", "Check its URL."
        ) from None
    files = {posixpath.normpath(each): content for each, content in files.items()}
    tree = Tree(tuple(files), lambda each: files.get(each, b""))
    tops = {each.partition("/")[0] for each in files}
    return tree.below(min(tops)) if len(tops) == 1 and min(tops) not in files else tree


def _zip_files(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
        return {name: archive.open(name).read(MAX_BYTES) if name.endswith(_METADATA) else b"" for name in names}


def _tar_files(path: Path) -> dict[str, bytes]:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                files[member.name] = file.read(MAX_BYTES) if member.name.endswith(_METADATA) else b""
    return files
