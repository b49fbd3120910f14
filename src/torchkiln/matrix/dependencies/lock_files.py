"""Reads a project's own lock file: a uv.lock or a pylock.toml."""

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
    Selection,
    guess_name,
    pin_in,
    read_model,
    split_marker,
)
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch, is_torch_build
from torchkiln.matrix.requirements import name_of
from torchkiln.wording import quoted

_OWN_SOURCES = ("editable", "virtual", "directory")
_PIN = re.compile(r"[a-z0-9-]+==[\w.!+]+")


class _Named(FileTable):
    name: str


class _UvRequirement(_Named):
    extras: list[str] = []


class _UvMetadata(FileTable):
    requires_dist: list[_UvRequirement] = []
    requires_dev: dict[str, list[_UvRequirement]] = {}


class _UvFile(FileTable):
    hash: str = ""


class _UvPackage(FileTable):
    name: str
    version: str = ""
    source: dict[str, str]
    resolution_markers: list[str] = []
    dependencies: list[_Named] = []
    optional_dependencies: dict[str, list[_Named]] = {}
    dev_dependencies: dict[str, list[_Named]] = {}
    metadata: _UvMetadata | None = None
    sdist: _UvFile | None = None
    wheels: list[_UvFile] = []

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


class _UvLock(FileTable):
    version: int
    requires_python: str | None = None
    supported_markers: list[str] = []
    package: list[_UvPackage] = []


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
    extras = set(document.extras)
    if not document.project:  # a workspace root without a [project] table means all of its members
        extras = {name for each in own for name in each.optional_dependencies}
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


def _read_pins(path: Path, declared: Declared) -> _UvLock:
    """Parse the lock, and record the pins of all extras and groups. A package with several versions is only marked."""
    lock = read_model(path, _UvLock)
    versions: dict[str, set[str]] = {}
    for package in lock.package:
        declared.needs.setdefault(package.name, set()).update(package.needs)
        forks = package.resolution_markers
        if "registry" in package.source and (
            not forks or any("extra" in fork or declared.selection.marker_applies(fork) for fork in forks)
        ):
            versions.setdefault(package.name, set()).add(package.version)
            _note_uv_origin(package, declared)
        elif "url" in package.source and package.hashes:
            declared.hashes[f"{package.name} @ {package.source['url']}"] = package.hashes
    for name, found in versions.items():
        if len(found) > 1:
            declared.forked.add(name)
        elif _PIN.fullmatch(pin := f"{name}=={min(found)}"):
            declared.locked[name] = pin
    return lock


def _check_current(path: Path, own: list[_UvPackage], now: Declared, declared: Declared) -> None:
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


def _note_uv_origin(package: _UvPackage, declared: Declared) -> None:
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


# packaging.pylock is not used: it refuses a file without a hash, which uv 0.9 writes for an index that lists none.
class _PylockFile(FileTable):
    name: str | None = None
    url: str | None = None
    path: str | None = None
    hashes: dict[str, str] = {}


class _PylockPackage(FileTable):
    name: str
    version: str | None = None
    marker: str = ""
    index: str = ""
    vcs: _PylockFile | None = None
    directory: _PylockFile | None = None
    archive: _PylockFile | None = None
    sdist: _PylockFile | None = None
    wheels: list[_PylockFile] = []


class _Pylock(FileTable):
    lock_version: str
    requires_python: str | None = None
    environments: list[str] = []
    extras: list[str] = []
    dependency_groups: list[str] = []
    default_groups: list[str] = []
    packages: list[_PylockPackage] = []


def read_pylock(path: Path, declared: Declared) -> None:
    """Add the pins of a pylock.toml (PEP 751) that apply to the row. uv cannot resolve against such a file itself."""
    lock, selection = read_model(path, _Pylock), declared.selection
    if lock.lock_version.partition(".")[0] != "1":
        raise ConfigError(f"{path.name} has lock-version {quoted(lock.lock_version)}.", "Upgrade torchkiln.")
    selection.check_python(path, lock.requires_python)
    selection.check_environments(path, lock.environments)
    declared.is_project = True
    declared.extras.update(map(canonicalize_name, lock.extras))
    declared.groups.update(map(canonicalize_name, lock.dependency_groups))
    groups = {*selection.groups, *map(canonicalize_name, lock.default_groups)}
    chosen = {"extras": frozenset(selection.extras), "dependency_groups": frozenset(groups)}

    for package in lock.packages:
        name = canonicalize_name(package.name)
        if not selection.marker_applies(package.marker, **chosen):
            continue
        if package.directory:
            declared.left_out.append(f"{name} {OWN_CODE}")
            continue
        line = _pylock_requirement(name, package)
        declared.require_if_applicable(path, line)
        if package.archive and "sha256" in package.archive.hashes:
            declared.hashes[line] = {package.archive.hashes["sha256"].lower()}
        elif not (package.vcs or package.archive):
            _note_pylock_origin(path, line, package, declared)


def _note_pylock_origin(path: Path, pin: str, package: _PylockPackage, declared: Declared) -> None:
    name, files = canonicalize_name(package.name), [*package.wheels, *filter(None, [package.sdist])]
    if any(is_torch_build(name, url or "") for url in [package.index, *(file.url for file in files)]):
        return
    if package.index:
        declared.origins[name] = package.index
    if hashes := {file.hashes["sha256"].lower() for file in files if "sha256" in file.hashes}:
        # `pip lock` records only the wheel for the machine that it ran on.
        if package.sdist or any(_runs_on(declared.selection, file) for file in package.wheels):
            declared.hashes[pin] = hashes
        elif not goes_with_torch(name):
            declared.other_hashes[pin] = hashes
    elif files and not goes_with_torch(name) and name not in declared.selection.leave_out:
        if not package.index:
            advice = f'Lock it again, or set leave_out = ["{name}"] and give its wheel\'s URL in `packages`.'
            raise ConfigError(f"{path.name} has neither a SHA-256 hash nor an index for {name}.", advice)
        declared.indexes.setdefault(package.index, f"{path.name} takes {name} from it, with no hash")


def _runs_on(selection: Selection, wheel: _PylockFile) -> bool:
    tag, machine = "cp" + "".join(selection.python.split(".")[:2]), selection.architecture.uname
    suitable = rf"-none-any\.whl|-(abi3|none|{tag}m?)-manylinux[^/]*{machine}"
    return bool(re.search(suitable, wheel.name or wheel.url or wheel.path or ""))


def _pylock_requirement(name: str, package: _PylockPackage) -> str:
    if package.vcs:
        return f"{name} @ git+{package.vcs.url or package.vcs.path}"
    if package.archive:
        return f"{name} @ {package.archive.url or f'file:{package.archive.path}'}"
    return f"{name}=={package.version}" if package.version else name
