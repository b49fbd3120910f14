"""Defines what is collected from a project's dependency files, and the helpers that their readers share."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import tomli
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import BaseModel, ConfigDict, ValidationError

from torchkiln.compat.markers import marker_environment
from torchkiln.errors import ConfigError
from torchkiln.files import MAX_BYTES, read_text
from torchkiln.matrix.requirements import OWN_DOCKERFILE, requirement
from torchkiln.row import ProjectIndex
from torchkiln.target import AMD64, Architecture
from torchkiln.wording import quoted, size_text

MAX_LOCK_BYTES = 20_000_000
OWN_CODE = "is the project's own code. Copy it in a `FROM torchkiln` Dockerfile, or name it in `test_files`"
NEVER = 'sys_platform == "never"'

_Model = TypeVar("_Model", bound=BaseModel)


class FileTable(BaseModel):
    """Validates only the keys that torchkiln reads in another tool's file. The models of those files derive from it."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), defer_build=True)


@dataclass(frozen=True)
class Selection:
    """Describes what a row selects from a project's files: its Python, platform, extras and groups.

    Names are canonical.
    """

    python: str = "3.12"
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    leave_out: tuple[str, ...] = ()
    architecture: Architecture = AMD64

    @property
    def full_python(self) -> str:
        """Return the full Python version that markers are evaluated with. "3.12" means its newest patch release."""
        return self.python if self.python.count(".") == 2 else f"{self.python}.99"

    def marker_applies(self, marker: str | None, **sets: frozenset[str]) -> bool:
        """Return whether an environment marker is true in the row's image. An empty marker is true.

        `sets` gives the `extras` and `dependency_groups` that the markers in a pylock.toml can test.
        """
        if not (marker and marker.strip()):
            return True
        unknown = {"platform_release": "6.0.0", "platform_version": "", "implementation_version": self.full_python}
        environment = marker_environment(self.full_python, self.architecture) | unknown
        try:
            return Marker(marker.strip()).evaluate({**environment, **sets})
        except (ValueError, KeyError, SyntaxError, RecursionError):
            raise ConfigError(f"The marker {quoted(marker.strip())} cannot be evaluated.") from None

    def check_environments(self, path: Path, markers: list[str]) -> None:
        if markers and not any(map(self.marker_applies, markers)):
            others = quoted(" or ".join(markers))
            raise ConfigError(
                f"{path.name} is not for {self.architecture.uname} Linux with Python {self.python}, but for {others}.",
                "Lock the project for that too, or set another `python`.",
            )

    def check_python(self, path: Path, specifier: str | None) -> None:
        try:
            allowed = SpecifierSet(specifier or "")
        except ValueError:
            raise ConfigError(f"{path.name}: requires-python is not a range of versions.") from None
        if self.full_python not in allowed and self.python not in allowed:
            raise ConfigError(
                f"{path.name} is for Python {allowed}, and the row has {self.python}.", "Set `python` to one of those."
            )


@dataclass
class Declared:
    """Collects what a project's files declare, in any format. Requirements are normalised by `requirement`."""

    selection: Selection
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    overridable: set[str] = field(default_factory=set)  # the requirements from a pyproject.toml, which overrides beat
    indirect: set[str] = field(default_factory=set)  # the names that are in a lock only as dependencies of others
    locked: dict[str, str] = field(default_factory=dict)  # a lock's pins by name, including unselected groups
    forked: set[str] = field(default_factory=set)  # the names that a lock pins differently for different extras
    needs: dict[str, set[str]] = field(default_factory=dict)  # the dependencies of each package in a lock
    hashes: dict[str, set[str]] = field(default_factory=dict)  # of a lock's files, by "name==version"
    unhashed: dict[str, str] = field(default_factory=dict)  # the index of each package that a lock has no hash for
    indexes: dict[str, str] = field(default_factory=dict)  # why each index other than the default is needed, by URL
    other_hashes: dict[str, set[str]] = field(default_factory=dict)  # where a lock has only other platforms' wheels
    origins: dict[str, str] = field(default_factory=dict)  # the index that a lock names for each package
    sources: dict[str, ProjectIndex] = field(default_factory=dict)  # for the packages that the project lists
    unlisted_sources: dict[str, ProjectIndex] = field(default_factory=dict)  # for the others, which uv ignores
    project_indexes: list[ProjectIndex] = field(default_factory=list)
    index_strategy: str = ""
    uv_options: list[str] = field(default_factory=list)
    extras: set[str] = field(default_factory=set)  # those that the files offer
    groups: set[str] = field(default_factory=set)
    is_project: bool = False  # read from a pyproject.toml or a lock
    left_out: list[str] = field(default_factory=list)  # a sentence for each ignored item, with the reason
    unlockable: list[str] = field(default_factory=list)  # the names of git sources and local files, each a mistake
    mistakes: list[ConfigError] = field(default_factory=list)

    def require(self, typed: str) -> None:
        """Add a requirement.

        Raise ConfigError if it cannot be locked, unless the row leaves it out or does not need it.
        """
        name = guess_name(typed)
        if name in self.selection.leave_out:
            self.left_out.append(f"{name} is in `leave_out`")
            return
        try:
            self.requirements.append(requirement(typed))
        except ConfigError as error:
            if not self.selection.marker_applies(split_marker(typed)[1]):
                return
            if name and error.hint.startswith(OWN_DOCKERFILE):
                self.unlockable.append(name)
                raise ConfigError(error.message, self.advice_on_unlockable([name])) from None
            raise

    def add_indexes_of(self, other: "Declared") -> None:
        """Add the index settings of another file. Settings that this one already has take precedence."""
        self.indexes = other.indexes | self.indexes
        self.sources = other.sources | self.sources
        self.unlisted_sources = other.unlisted_sources | self.unlisted_sources
        self.project_indexes += other.project_indexes
        self.index_strategy = self.index_strategy or other.index_strategy
        self.uv_options = self.uv_options or other.uv_options

    def advice_on_unlockable(self, names: list[str]) -> str:
        line = f"leave_out = {json.dumps([*self.selection.leave_out, *names])}"
        them = "them" if names[1:] else "it"
        return (
            f"Name {them} in source_packages, with the git URL or the folder.\n"
            f"Or set {line}, and install {them} in a Dockerfile that starts `FROM torchkiln`."
        )

    def require_if_applicable(self, path: Path, line: str) -> None:
        """Add a requirement without its marker, if the marker is true for the row. Errors are added to `mistakes`."""
        typed, marker = split_marker(line)
        try:
            if self.selection.marker_applies(marker):
                self.require(typed)
        except ConfigError as error:
            self.mistakes.append(ConfigError(f"{path.name}: {error.message}", error.hint))


def split_marker(line: str) -> tuple[str, str]:
    """Split a requirement from its marker. After a URL, only a semicolon next to a space starts the marker."""
    typed, *marker = re.split(r"\s;|;\s" if "://" in line else ";", line, maxsplit=1)
    return typed.strip(), "".join(marker).strip()


def guess_name(typed: str) -> str:
    """Return the package name in any form of requirement that pip accepts, or an empty string if it has none."""
    found = re.match(r"([A-Za-z0-9][\w.-]*)\s*(?:[\[@;<>=!~(]|$)", typed) or re.search(r"[#&]egg=([\w.-]+)", typed)
    if found:
        return canonicalize_name(found[1])
    last = re.split("[@#?]", typed.partition(" ")[0].rstrip("/").rpartition("/")[2])[0]
    name = last.partition("-")[0] if last.endswith(".whl") else last.removesuffix(".git")
    return canonicalize_name(name) if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name) else ""


def pin_in(requirement: Requirement) -> str | None:
    """Return the version that a requirement pins with `==`, or None."""
    pins = (each.version for each in requirement.specifier if each.operator == "==" and "*" not in each.version)
    return next(pins, None)


def is_pytorch_org(url: str) -> bool:
    return bool(re.match(r"(https?:)?//download(-r2)?\.pytorch\.org/", url))


def is_torch_index(url: str) -> bool:
    """Return whether this is PyTorch's own index, or has its layout, as a mirror does."""
    return is_pytorch_org(url) or bool(re.search(r"/(whl|pytorch[\w-]*)(/nightly|/test)?/(cu\d+|cpu)/?$", url))


def is_pypi(url: str) -> bool:
    return bool(re.fullmatch(r"https://pypi\.(python\.)?org/simple/?", url))


def _text_of(path: Path) -> str:
    """Return a TOML file's text. A generated lock may exceed the limit for hand-written files, and is always UTF-8."""
    size = path.stat().st_size
    if size > MAX_LOCK_BYTES:
        raise ConfigError(
            f"{path.name} is larger than {size_text(MAX_LOCK_BYTES)}.", "Check that it is the right file."
        )
    return path.read_text("utf-8-sig") if size > MAX_BYTES else read_text(path)


def read_model(path: Path, model: type[_Model]) -> _Model:
    try:
        return model.model_validate(tomli.loads(_text_of(path)))
    except ValidationError as error:  # its text may quote a password
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise ConfigError(f"{path.name}: {quoted(key)} is missing or not valid.", "Correct it.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path.name} is not valid TOML: {error}", "Correct it, or restore it from git.") from None


def hashes_of(hashes: Mapping[str, frozenset[str]], pin: str) -> frozenset[str] | None:
    """Return a project's hashes for "name==version" or "name @ URL".

    As in PEP 440, `==1.0` covers 1.0.0 and 1.0+local.
    """
    if pin in hashes:
        return hashes[pin]
    if "://" in pin:
        address = pin.partition("#")[0]
        return next((found for other, found in hashes.items() if other.partition("#")[0] == address), None)
    name, _, version = pin.partition("==")
    for other, found in hashes.items():
        with suppress(ValueError):
            if other.startswith(f"{name}==") and SpecifierSet(other[len(name) :]).contains(version, prereleases=True):
                return found
    return None
