"""What a project's files declare, whatever their format."""

import json
import re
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
from torchkiln.matrix.requirements import OWN_DOCKERFILE, requirement
from torchkiln.reading import MAX_BYTES, read_text
from torchkiln.row import ProjectIndex
from torchkiln.target import AMD64, Architecture
from torchkiln.wording import quoted, size_text

MAX_LOCK_BYTES = 20_000_000
OWN_CODE = "is the project's own code. Copy it in a `FROM torchkiln` Dockerfile, or name it in `test_files`"
NEVER = 'sys_platform == "never"'

_Model = TypeVar("_Model", bound=BaseModel)


class FileTable(BaseModel):
    """Checks only what torchkiln reads of another tool's file."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), defer_build=True)


@dataclass(frozen=True)
class Selection:
    """What a row takes from the files. Names are canonical."""

    python: str = "3.12"
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    leave_out: tuple[str, ...] = ()
    architecture: Architecture = AMD64

    @property
    def full_python(self) -> str:
        """As the lock is resolved: for the newest patch release."""
        return self.python if self.python.count(".") == 2 else f"{self.python}.99"

    def suits(self, marker: str | None) -> bool:
        if not (marker and marker.strip()):
            return True
        unknown = {"platform_release": "6.0.0", "platform_version": "", "implementation_version": self.full_python}
        try:
            return Marker(marker.strip()).evaluate(marker_environment(self.full_python, self.architecture) | unknown)
        except (ValueError, KeyError, SyntaxError, RecursionError):
            raise ConfigError(f"The marker {quoted(marker.strip())} cannot be evaluated.") from None

    def check_environments(self, path: Path, markers: list[str]) -> None:
        if markers and not any(map(self.suits, markers)):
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
    """Requirements are as `requirement` gives them."""

    selection: Selection
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    overridable: set[str] = field(default_factory=set)  # the requirements that a pyproject.toml itself has
    indirect: set[str] = field(default_factory=set)  # the names that a lock has only for another package's sake
    locked: dict[str, str] = field(default_factory=dict)  # a lock's pins by name, those of other groups too
    forked: set[str] = field(default_factory=set)  # the names that it has several pins of, for different extras
    needs: dict[str, set[str]] = field(default_factory=dict)  # what each of them depends on
    hashes: dict[str, set[str]] = field(default_factory=dict)  # of a lock's files, by "name==version"
    unhashed: dict[str, str] = field(default_factory=dict)  # the index of each package that it has no hash of
    indexes: dict[str, str] = field(default_factory=dict)  # other than the usual one: why each is needed, by its URL
    other_hashes: dict[str, set[str]] = field(default_factory=dict)  # where it has only other platforms' wheels
    origins: dict[str, str] = field(default_factory=dict)  # the index that it names for each package
    sources: dict[str, ProjectIndex] = field(default_factory=dict)  # of the packages that the project lists
    unlisted_sources: dict[str, ProjectIndex] = field(default_factory=dict)  # uv applies these to no other package
    project_indexes: list[ProjectIndex] = field(default_factory=list)
    index_strategy: str = ""
    uv_options: list[str] = field(default_factory=list)
    extras: set[str] = field(default_factory=set)  # those that the files offer
    groups: set[str] = field(default_factory=set)
    is_project: bool = False  # read from a pyproject.toml or a lock
    left_out: list[str] = field(default_factory=list)  # each says what, and why
    unlockable: list[str] = field(default_factory=list)  # the names of git sources and local files, each a mistake
    mistakes: list[ConfigError] = field(default_factory=list)

    def require(self, typed: str) -> None:
        """ConfigError for one that cannot be locked, unless the row does not need it."""
        name = name_in(typed)
        if name in self.selection.leave_out:
            self.left_out.append(f"{name} is in `leave_out`")
            return
        try:
            self.requirements.append(requirement(typed))
        except ConfigError as error:
            if not self.selection.suits(split_marker(typed)[1]):
                return
            if name and error.hint.startswith(OWN_DOCKERFILE):
                self.unlockable.append(name)
                raise ConfigError(error.message, self.advice_on_unlockable([name])) from None
            raise

    def add_indexes_of(self, other: "Declared") -> None:
        """Take over where the other files' packages come from. What is already known of a package holds."""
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

    def require_if_it_suits(self, path: Path, line: str) -> None:
        """For a project's files, whose markers tell the platforms and Pythons of one lock apart."""
        typed, marker = split_marker(line)
        try:
            if self.selection.suits(marker):
                self.require(typed)
        except ConfigError as error:
            self.mistakes.append(ConfigError(f"{path.name}: {error.message}", error.hint))


def split_marker(line: str) -> tuple[str, str]:
    """A URL may hold a semicolon, but not one beside a space."""
    typed, *marker = re.split(r"\s;|;\s" if "://" in line else ";", line, maxsplit=1)
    return typed.strip(), "".join(marker).strip()


def name_in(typed: str) -> str:
    """Of anything that pip takes, as well as it can be told."""
    found = re.match(r"([A-Za-z0-9][\w.-]*)\s*(?:[\[@;<>=!~(]|$)", typed) or re.search(r"[#&]egg=([\w.-]+)", typed)
    if found:
        return canonicalize_name(found[1])
    last = re.split("[@#?]", typed.partition(" ")[0].rstrip("/").rpartition("/")[2])[0]
    name = last.partition("-")[0] if last.endswith(".whl") else last.removesuffix(".git")
    return canonicalize_name(name) if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name) else ""


def pin_in(requirement: Requirement) -> str | None:
    """The one version that it allows, if it names one."""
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
    """A lock is often larger than a file that people write may be. Programs save those as UTF-8."""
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
