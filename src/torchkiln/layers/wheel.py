"""Lists the files that installing a wheel gives.

It accepts what pip or uv accepts. Like them, it does not compare files with RECORD: the lock's hash covers the wheel.
Where they differ, it does as uv does, to the byte, because uv installs the same lock when the builder makes the layers.
dockerfiles/install.py corrects uv in the two exceptions: a URL's query, and a .data folder with another spelling.
"""

import base64
import csv
import hashlib
import io
import json
import lzma
import posixpath
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.parser import HeaderParser
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name
from zlib_ng import zlib_ng

from torchkiln.errors import ImageError, MachineError
from torchkiln.layers.tar import File
from torchkiln.oci import deflate
from torchkiln.wording import quoted

PREFIX = "opt/torchkiln"
SHEBANG = f"#!/{PREFIX}/bin/python\n"
LAUNCHER = """\
# -*- coding: utf-8 -*-
import sys
from {module} import {name}
if __name__ == "__main__":
    if sys.argv[0].endswith("-script.pyw"):
        sys.argv[0] = sys.argv[0][:-11]
    elif sys.argv[0].endswith(".exe"):
        sys.argv[0] = sys.argv[0][:-4]
    sys.exit({function}())
"""
WHITEOUT = ".wh."  # in a layer, such a name deletes another file
SCRIPT_SECTIONS = ("console_scripts", "gui_scripts")
ENTRY_POINT = re.compile(r"(?P<name>[^=]+?)\s*=\s*(?P<module>[\w.-]+)\s*:\s*(?P<function>[\w.-]+)")
SIGNATURES = ("RECORD.jws", "RECORD.p7s")  # RECORD does not list these
ZSTANDARD = 93  # a zip's compression method, which zipfile reads from Python 3.14
LARGEST_TO_READ = 50_000_000  # metadata and scripts, which are held in memory
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
# zipfile raises RuntimeError for a password, NotImplementedError for a method, and ValueError for a name or an offset.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError)


class UnreadableWheel(MachineError):
    """Says that this machine's Python cannot unpack a wheel, which uv in the builder can."""


def site_packages(python: str) -> str:
    return f"{PREFIX}/lib/python{python}/site-packages"


def package_of(filename: str) -> str:
    """Return the normalised name of the package that a wheel's file name gives."""
    return canonicalize_name(filename.partition("-")[0])


def installed_files(file: BinaryIO, filename: str, python: str, url: str | None = None) -> list[File]:
    """Return the wheel's files, whose contents are read from `file` later. Of two with one path, the later counts.

    `python` is a version such as "3.10". `url` is given for a wheel that the row asks for by its URL.
    """
    try:
        return _Wheel(file, filename, python).install(url)
    except (*ZIP_ERRORS, csv.Error) as error:
        raise BadWheel(filename, f"it is damaged ({type(error).__name__})") from None


class BadWheel(ImageError):
    def __init__(self, wheel: str, problem: str) -> None:
        advice = "Choose another release in `packages`, and tell the package's authors."
        super().__init__(f"The wheel {wheel} is refused: {problem}.", advice)


@dataclass(frozen=True)
class Member:
    """Reads one file of a wheel, and checks it against the size and the CRC that the zip gives."""

    wheel: str  # the file's name
    file: BinaryIO
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def size(self) -> int:
        return self.info.file_size

    @property
    def crc(self) -> int:
        return self.info.CRC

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


class _Row(NamedTuple):
    """Holds one line of RECORD."""

    path: str
    hash: str = ""
    size: str = ""


class _Wheel:
    def __init__(self, file: BinaryIO, filename: str, python: str) -> None:
        self.filename, self.python, self.site = filename, python, site_packages(python)
        self.name = package_of(filename)
        self.members: dict[str, Member] = {}  # by their normalised paths
        self.folders: list[str] = []
        self._read_zip(file)
        self.dist_info = self._find_dist_info()
        self.rows = self._read_record()  # by the paths of their members
        self.added_rows: list[_Row] = []

    def install(self, url: str | None) -> list[File]:
        version = HeaderParser().parsestr(self._text("WHEEL")).get("Wheel-Version", "")
        if version.strip().partition(".")[0] not in ("0", "1"):
            raise BadWheel(self.filename, "its Wheel-Version is not 1")
        launchers = self._launchers()
        data = [name for name in self.members if self._is_data(name)]
        files = [File(path, None) for name in self.folders if (path := self._folder_destination(name))]
        for name, member in self.members.items():
            if not self._is_data(name):
                files.append(File(f"{self.site}/{name}", member, _is_executable(member)))
        files += [self._add(File(f"{PREFIX}/bin/{name}", text, True)) for name, text in launchers.items()]
        files += [file for name in data if (file := self._move_data(name, launchers))]

        folder = f"{self.site}/{self.dist_info}"
        notes = {"INSTALLER": "uv", "REQUESTED": ""}
        if url:
            notes["direct_url.json"] = _direct_url(url)
        files += [self._add(File(f"{folder}/{name}", text.encode())) for name, text in notes.items()]
        record = io.StringIO()
        csv.writer(record, lineterminator="\n").writerows(sorted([*self.rows.values(), *self.added_rows]))
        return [*files, File(f"{folder}/RECORD", record.getvalue().encode())]

    def _read_zip(self, file: BinaryIO) -> None:
        archive = zipfile.ZipFile(file)
        for info in archive.infolist():
            member = Member(self.filename, file, archive, info)
            if info.header_offset < 0:
                raise member.refusal("is damaged")
            if info.compress_type == ZSTANDARD and not hasattr(zipfile, "ZIP_ZSTANDARD"):
                raise UnreadableWheel(f"{self.filename} is compressed with Zstandard")
            if not info.filename.endswith("/"):
                self.members[self._safe_path(info.filename)] = member
            elif posixpath.normpath(info.filename) != ".":
                self.folders.append(self._safe_path(info.filename))

    def _safe_path(self, name: str) -> str:
        """Return the normalised path, unless it leaves the wheel's root or its own folder of .data."""
        path = posixpath.normpath(name)
        written, parts = name.split("/"), path.split("/")
        leaves_data = ".." in written and written[0].lower().endswith(".data") and written[:2] != parts[:2]
        if parts[0] in ("", "..") or leaves_data:
            raise BadWheel(self.filename, f"{quoted(name)} leaves its folder")
        if path == "." or "\0" in name or any(part.startswith(WHITEOUT) for part in parts):
            raise BadWheel(self.filename, f"{quoted(name)} is not a name that a layer can hold")
        return path

    def _find_dist_info(self) -> str:
        found = {name.partition("/")[0] for name in self.members if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)}
        if len(found) != 1 or not canonicalize_name(min(found)).startswith(self.name):
            raise BadWheel(self.filename, "it must have one .dist-info folder, of its own name")
        return found.pop()

    def _text(self, name: str) -> str:
        if f"{self.dist_info}/{name}" not in self.members:
            raise BadWheel(self.filename, f"it has no {name}")
        return self.members[f"{self.dist_info}/{name}"].read().decode("utf-8-sig")

    def _read_record(self) -> dict[str, _Row]:
        """Return a row for each member. Rows of missing files are dropped, and an unlisted file gets its size."""
        rows: dict[str, _Row] = {}
        for fields in csv.reader(io.StringIO(self._text("RECORD"), newline="")):
            if fields:
                row = _Row(fields[0].lstrip("/"), *fields[1:3])
                rows.setdefault(posixpath.normpath(row.path), row)
        signatures = [f"{self.dist_info}/{name}" for name in SIGNATURES]
        for name, member in self.members.items():
            if name not in signatures:
                rows.setdefault(name, _Row(name, "", str(member.info.file_size)))
        return {name: row for name, row in rows.items() if name in self.members}

    def _launchers(self) -> dict[str, bytes]:
        if f"{self.dist_info}/entry_points.txt" not in self.members:
            return {}
        launchers = {}
        for line in _script_lines(self._text("entry_points.txt")):
            entry = ENTRY_POINT.match(line)
            if not entry:
                raise BadWheel(self.filename, "its entry_points.txt is not valid")
            name, module, function = entry.groups()
            if "/" in self._safe_path(name):
                raise BadWheel(self.filename, f"its script {quoted(name)} is not a plain name")
            code = LAUNCHER.format(module=module, name=function.partition(".")[0], function=function)
            if not re.fullmatch(r"pip3\.\d+", name):  # that is the Python which built the wheel
                launchers[self._safe_path(name)] = (SHEBANG + code).encode()
        if "pip3" in launchers:
            launchers[f"pip{self.python}"] = launchers["pip3"]
        return launchers

    def _is_data(self, name: str) -> bool:
        """Say whether the path is in the wheel's .data folder, however that spells the name and the version."""
        top, slash, _ = name.partition("/")
        if not (slash and top.lower().endswith(".data")):
            return False
        stem = canonicalize_name(top[: -len(".data")])
        is_like_dist_info = stem == canonicalize_name(self.dist_info.removesuffix(".dist-info"))
        return is_like_dist_info or re.match(rf"{re.escape(self.name)}-\d", stem) is not None

    def _data_destination(self, name: str) -> str | None:
        """Return where a path in .data is installed, or None if it is in no folder that installers know."""
        folders = {
            "purelib": self.site,
            "platlib": self.site,
            "scripts": f"{PREFIX}/bin",
            "headers": f"{PREFIX}/include/site/python{self.python}/{self.name}",
            "data": PREFIX,
        }
        _, kind, *rest = name.split("/")
        return "/".join([folders[kind], *rest]) if kind in folders else None

    def _folder_destination(self, name: str) -> str | None:
        if not self._is_data(f"{name}/"):
            return f"{self.site}/{name}"
        if name.split("/")[1:2] in ([], ["scripts"]):
            return None
        return self._data_destination(name)

    def _move_data(self, name: str, launchers: dict[str, bytes]) -> File | None:
        """Return a member of .data as it is installed, and update its row. A launcher replaces a script of its name."""
        member, path = self.members[name], self._data_destination(name)
        if path is None or name.count("/") < 2:
            raise member.refusal("is in no folder of .data that installers know")
        _, kind, rest = name.split("/", 2)
        is_script = kind == "scripts"
        if is_script and re.sub(r"(-script\.py|\.exe|\.pya)$", "", rest) in launchers:
            return None
        row = self.rows.pop(name)
        if is_script and member.starts_with(b"#!python"):
            body = re.sub(rb"\A[^\r\n]*\r?\n?", b"", member.read())
            return self._add(File(path, SHEBANG.encode() + body, is_executable=True))
        self.added_rows.append(row._replace(path=self._from_site(path)))
        return File(path, member, is_script or _is_executable(member))

    def _add(self, file: File) -> File:
        """Give a generated file its row in RECORD, and return it."""
        assert isinstance(file.content, bytes)
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.content).digest()).decode().rstrip("=")
        self.added_rows.append(_Row(self._from_site(file.path), f"sha256={digest}", str(file.size)))
        return file

    def _from_site(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{self.site}")


def _is_executable(member: Member) -> bool:
    return bool(member.info.external_attr >> 16 & 0o111)


def _script_lines(text: str) -> list[str]:
    """Return the lines of entry_points.txt that define scripts. configparser refuses files that pip accepts."""
    lines, section = [], ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            section = line[1:].partition("]")[0].strip()
        elif section in SCRIPT_SECTIONS and line and not line.startswith(("#", ";")):
            lines.append(line)
    return lines


def _direct_url(url: str) -> str:
    """Return the text of direct_url.json. It has no login and no query, because either may be a credential."""
    parts = urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
    return json.dumps({"url": bare, "archive_info": {}}, separators=(",", ":"))
