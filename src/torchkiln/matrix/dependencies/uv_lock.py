"""Reads a uv.lock. `uv export` picks the pins, as only uv knows its forks, conflicts and workspaces."""

# pydantic copies a field's default.
# ruff: noqa: RUF012

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import uv
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies import pyproject
from torchkiln.matrix.dependencies.declared import (
    OWN_CODE,
    Declared,
    FileTable,
    guess_name,
    pin_in,
    read_model,
    split_marker,
)
from torchkiln.matrix.dependencies.torch_pins import is_torch_build
from torchkiln.matrix.requirements import name_of
from torchkiln.wording import quoted

_OWN_SOURCES = ("editable", "virtual", "directory")
_PIN = re.compile(r"[a-z0-9-]+==[\w.!+]+")


class _Named(FileTable):
    name: str


class _Asked(_Named):
    extras: list[str] = []


class _Metadata(FileTable):
    requires_dist: list[_Asked] = []
    requires_dev: dict[str, list[_Asked]] = {}


class _File(FileTable):
    hash: str = ""


class _Package(FileTable):
    name: str
    version: str = ""
    source: dict[str, str]
    resolution_markers: list[str] = []
    dependencies: list[_Named] = []
    optional_dependencies: dict[str, list[_Named]] = {}
    dev_dependencies: dict[str, list[_Named]] = {}
    metadata: _Metadata | None = None
    sdist: _File | None = None
    wheels: list[_File] = []

    @property
    def is_own(self) -> bool:
        return not self.source.keys().isdisjoint(_OWN_SOURCES)

    @property
    def hashes(self) -> set[str]:
        files = [*self.wheels, *filter(None, [self.sdist])]
        return {file.hash.removeprefix("sha256:") for file in files if file.hash.startswith("sha256:")}

    @property
    def needs(self) -> set[str]:
        lists = [self.dependencies, *self.optional_dependencies.values(), *self.dev_dependencies.values()]
        return {each.name for entries in lists for each in entries}


class _Lock(FileTable):
    version: int
    requires_python: str | None = None
    supported_markers: list[str] = []
    package: list[_Package] = []


def read_uv_lock(path: Path, declared: Declared) -> None:
    """Add the pins of a uv.lock that the row needs. `uv export` selects them, as only uv understands its forks."""
    lock, selection = _read_pins(path, declared), declared.selection
    if not path.with_name(pyproject.NAME).is_file():
        raise ConfigError(f"uv reads {path.name} only with its {pyproject.NAME} beside it.", "Put that there.")
    document = read_model(path.with_name(pyproject.NAME), pyproject.Pyproject)
    selection.check_python(path, lock.requires_python)
    selection.check_environments(path, lock.supported_markers)
    declared.is_project = True
    own = [package for package in lock.package if package.is_own]
    # A workspace root without a [project] table means all of its members.
    extras = set(document.extras) if document.project else {name for each in own for name in each.optional_dependencies}
    declared.extras |= extras
    declared.groups |= document.groups.keys()
    pyproject.read_uv_rules(document, declared)

    options = [f"--extra={name}" for name in selection.extras if name in extras]
    options += [f"--group={name}" for name in selection.groups if name in document.groups]
    archives = {package.source.get("path"): package.name for package in lock.package}
    for line in _export(path, options):
        typed, marker = split_marker(line)
        local = typed.removeprefix("-e ")
        if not local.startswith((".", "/", "file:")):
            declared.require_if_applicable(path, line)
        elif name := archives.get(local.removeprefix("./")):
            declared.require_if_applicable(path, f"{name} @ file:{local} ; {marker}")
        elif selection.marker_applies(marker):
            declared.left_out.append(f"The folder {quoted(local)} {OWN_CODE}")

    names = set(map(name_of, declared.requirements))
    direct = {name for package in own for name in package.needs}
    declared.indirect |= names - direct
    _choose_forked_pins(declared.requirements, declared)
    now = _read_project(path, declared)
    if not declared.mistakes:
        _check_current(path, own, now, declared)


def read_as_constraints(path: Path, declared: Declared) -> None:
    """Read a uv.lock that is named in `constraints`: its pins limit versions, but install nothing."""
    lock, selection = _read_pins(path, declared), declared.selection
    if declared.forked:
        own = [package for package in lock.package if package.is_own]
        extras = {name for package in own for name in package.optional_dependencies}
        groups = {name for package in own for name in package.dev_dependencies}
        options = [f"--extra={name}" for name in selection.extras if name in extras]
        options += [f"--group={name}" for name in selection.groups if name in groups]
        with suppress(ConfigError):  # `merge` reports the pins that are then missing
            lines = map(split_marker, _export(path, ["--all-packages", *options]))
            _choose_forked_pins([typed for typed, marker in lines if selection.marker_applies(marker)], declared)
    declared.requirements += declared.locked.values()
    _read_project(path, declared)


def _read_project(path: Path, declared: Declared) -> Declared:
    """Return what the pyproject.toml beside the lock requires now, and copy its index settings to `declared`."""
    now = Declared(declared.selection)
    with suppress(ConfigError, OSError):
        reader = pyproject.PyprojectReader(path.with_name(pyproject.NAME), now)
        try:
            reader.read(now.selection.extras, now.selection.groups)
        except ConfigError:  # its dependencies cannot be read without building it
            reader.read_indexes()
    now.indexes.clear()  # the lock says which of them the row needs
    now.uv_options.clear()  # and it has chosen the releases
    declared.add_indexes_of(now)
    return now


def _choose_forked_pins(exported: list[str], declared: Declared) -> None:
    """Choose the exported pin for each package that the lock has in several versions."""
    for line in exported:
        if _PIN.fullmatch(line) and guess_name(line) in declared.forked:
            declared.locked[guess_name(line)] = line


def _read_pins(path: Path, declared: Declared) -> _Lock:
    """Parse the lock, and record the pins of all extras and groups. A package with several versions is only marked."""
    lock = read_model(path, _Lock)
    versions: dict[str, set[str]] = {}
    for package in lock.package:
        declared.needs.setdefault(package.name, set()).update(package.needs)
        forks = package.resolution_markers
        if "registry" in package.source and (
            not forks or any("extra" in fork or declared.selection.marker_applies(fork) for fork in forks)
        ):
            versions.setdefault(package.name, set()).add(package.version)
            _note_origin(package, declared)
        elif "url" in package.source and package.hashes:
            declared.hashes[f"{package.name} @ {package.source['url']}"] = package.hashes
    for name, found in versions.items():
        if len(found) > 1:
            declared.forked.add(name)
        elif _PIN.fullmatch(pin := f"{name}=={min(found)}"):
            declared.locked[name] = pin
    return lock


def _check_current(path: Path, own: list[_Package], now: Declared, declared: Declared) -> None:
    """Raise ConfigError if the lock lacks something that pyproject.toml now requires."""
    exported = {name_of(line): pin_in(Requirement(line)) for line in declared.requirements}
    skipped = {*map(name_of, declared.overrides), *(package.name for package in own)}
    recorded = [package.metadata for package in own if package.metadata]
    asked = [each for one in recorded for part in [one.requires_dist, *one.requires_dev.values()] for each in part]
    for line in now.requirements:
        name, wanted = name_of(line), Requirement(line)
        if name in skipped:
            continue
        pin, extras = exported.get(name), [set(each.extras) for each in asked if each.name == name]
        lacks_extra = extras and set(map(canonicalize_name, wanted.extras)).difference(*extras)
        if name not in exported or lacks_extra or (pin and not wanted.specifier.contains(pin, prereleases=True)):
            message = f"{path.name} is older than {pyproject.NAME}: it has nothing for {quoted(line)}."
            raise ConfigError(message, "Run `uv lock`.")


def _note_origin(package: _Package, declared: Declared) -> None:
    """Record the package's index and hashes.

    That index may be a mirror, so any index with the same files is accepted.
    """
    index = package.source["registry"]
    if is_torch_build(package.name, index):
        return
    declared.origins[package.name] = index
    if package.hashes:
        declared.hashes.setdefault(f"{package.name}=={package.version}", set()).update(package.hashes)
    elif package.wheels or package.sdist:
        declared.unhashed[package.name] = index


def _export(path: Path, options: list[str]) -> list[str]:
    """Return the requirements that `uv export` selects. With --frozen, uv contacts no index and builds nothing."""
    command = [uv.find_uv_bin(), "export", "--frozen", "--offline", "--no-config", "--no-cache", "--color=never"]
    command += ["--no-default-groups", "--no-hashes", "--no-header", "--no-annotate", "--python", sys.executable]
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")} | {"UV_NO_WRAP": "1"}
    done = subprocess.run(
        [*command, *options], cwd=path.parent, env=env, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        # The lines after the first may quote the file, and a password with it.
        output = next((line[7:] for line in done.stderr.splitlines() if line.startswith("error: ")), "no reason given")
        advice = "Check `extras` and `groups`, and that `uv lock` leaves the file as it is."
        raise ConfigError(f"uv cannot export {path.name}: {quoted(output)}.", advice)
    return [line for line in done.stdout.splitlines() if line.strip() and not line.startswith("#")]
