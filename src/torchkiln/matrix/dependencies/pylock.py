"""Reads a pylock.toml, the lock of PEP 751. uv can install from one, but not resolve against it."""

# pydantic copies a field's default.
# ruff: noqa: RUF012

import re
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import OWN_CODE, Declared, FileTable, Selection, read_model
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch, is_torch_build
from torchkiln.wording import quoted


# packaging.pylock is not used: it refuses a file without a hash, which uv 0.9 writes for an index that lists none.
class _File(FileTable):
    name: str | None = None
    url: str | None = None
    path: str | None = None
    hashes: dict[str, str] = {}


class _Package(FileTable):
    name: str
    version: str | None = None
    marker: str = ""
    index: str = ""
    vcs: _File | None = None
    directory: _File | None = None
    archive: _File | None = None
    sdist: _File | None = None
    wheels: list[_File] = []


class _Lock(FileTable):
    lock_version: str
    requires_python: str | None = None
    environments: list[str] = []
    extras: list[str] = []
    dependency_groups: list[str] = []
    default_groups: list[str] = []
    packages: list[_Package] = []


def read_pylock(path: Path, declared: Declared) -> None:
    """Add the pins of a pylock.toml (PEP 751) that apply to the row. uv cannot resolve against such a file itself."""
    lock, selection = read_model(path, _Lock), declared.selection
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
        line = _requirement(name, package)
        declared.require_if_applicable(path, line)
        if package.archive and "sha256" in package.archive.hashes:
            declared.hashes[line] = {package.archive.hashes["sha256"].lower()}
        elif not (package.vcs or package.archive):
            _note_origin(path, line, package, declared)


def _note_origin(path: Path, pin: str, package: _Package, declared: Declared) -> None:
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


def _runs_on(selection: Selection, wheel: _File) -> bool:
    tag, machine = "cp" + "".join(selection.python.split(".")[:2]), selection.architecture.uname
    suitable = rf"-none-any\.whl|-(abi3|none|{tag}m?)-manylinux[^/]*{machine}"
    return bool(re.search(suitable, wheel.name or wheel.url or wheel.path or ""))


def _requirement(name: str, package: _Package) -> str:
    if package.vcs:
        return f"{name} @ git+{package.vcs.url or package.vcs.path}"
    if package.archive:
        return f"{name} @ {package.archive.url or f'file:{package.archive.path}'}"
    return f"{name}=={package.version}" if package.version else name
