"""Reads a pyproject.toml, including uv's sources and workspaces, without running any of the project's code."""

# pydantic copies a field's default.
# ruff: noqa: RUF012

from collections.abc import Collection, Iterable, Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Literal, TypeVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import (
    NEVER,
    OWN_CODE,
    Declared,
    FileTable,
    Selection,
    guess_name,
    is_pypi,
    is_torch_index,
    read_model,
    split_marker,
)
from torchkiln.matrix.requirements import requirement
from torchkiln.row import ProjectIndex
from torchkiln.wording import quoted

NAME = "pyproject.toml"
_Value = TypeVar("_Value")


class _Source(FileTable):
    marker: str | None = None
    extra: str | None = None
    group: str | None = None
    index: str | None = None
    git: str | None = None
    url: str | None = None
    path: str | None = None
    workspace: bool | str = False


class _Index(FileTable):
    url: str
    name: str = ""
    explicit: bool = False
    default: bool = False
    format: str = "simple"

    @property
    def declared(self) -> ProjectIndex:
        return ProjectIndex(self.url, self.name, self.explicit, self.default, self.format == "flat")


class _Workspace(FileTable):
    members: list[str] = []


class _Places(FileTable):
    index: list[_Index] = []
    index_url: str = ""
    extra_index_url: list[str] = []
    index_strategy: str = ""
    find_links: list[str] = []


class _Uv(_Places):
    pip: _Places | None = None
    exclude_newer: str | date | datetime | Literal[False] = False
    exclude_newer_package: dict[str, str | date | datetime | Literal[False]] = {}
    prerelease: str = ""
    resolution: str = "highest"
    sources: dict[str, _Source | list[_Source]] = {}
    workspace: _Workspace | None = None
    dev_dependencies: list[str] = []
    constraint_dependencies: list[str] = []
    override_dependencies: list[str | dict[str, object]] = []
    exclude_dependencies: list[str | dict[str, object]] = []


class _Files(FileTable):
    file: str | list[str] = []


class _Dynamic(FileTable):
    dependencies: _Files | None = None
    optional_dependencies: dict[str, _Files] = {}


class _Setuptools(FileTable):
    dynamic: _Dynamic | None = None


class _Tools(FileTable):
    uv: _Uv | None = None
    setuptools: _Setuptools | None = None
    poetry: dict[str, object] = {}


class _Metadata(FileTable):
    name: str = ""
    requires_python: str | None = None
    dynamic: list[str] = []
    dependencies: list[str] | None = None
    optional_dependencies: dict[str, list[str]] = {}


class _Include(FileTable):
    include_group: str


class _BuildSystem(FileTable):
    requires: list[str] = []


class Pyproject(FileTable):
    project: _Metadata | None = None
    build_system: _BuildSystem | None = None
    dependency_groups: dict[str, list[str | _Include]] = {}
    tool: _Tools | None = None

    @property
    def name(self) -> str:
        return canonicalize_name(self.project.name) if self.project else ""

    @property
    def uv(self) -> _Uv:
        return (self.tool and self.tool.uv) or _Uv()

    @property
    def dynamic(self) -> _Dynamic:
        return (self.tool and self.tool.setuptools and self.tool.setuptools.dynamic) or _Dynamic()

    @property
    def extras(self) -> dict[str, list[str] | _Files]:
        return _canonical({**self.dynamic.optional_dependencies, **(self.project or _Metadata()).optional_dependencies})

    @property
    def groups(self) -> dict[str, list[str | _Include]]:
        groups = _canonical(self.dependency_groups)
        if self.uv.dev_dependencies:
            groups["dev"] = [*groups.get("dev", []), *self.uv.dev_dependencies]
        return groups

    @property
    def listed(self) -> set[str]:
        """Return the names that uv applies a source to: all that the project requires anywhere, on any platform."""
        project = self.project or _Metadata()
        lists: list[Iterable[object]] = [project.dependencies or [], *project.optional_dependencies.values()]
        lists += [*self.groups.values(), self.uv.override_dependencies, (self.build_system or _BuildSystem()).requires]
        return {guess_name(line.strip()) for lines in lists for line in lines if isinstance(line, str)}


def _canonical(table: dict[str, _Value]) -> dict[str, _Value]:
    return {canonicalize_name(name): value for name, value in table.items()}


class PyprojectReader:
    """Reads a project's dependencies, and those of the local projects that it depends on.

    Afterwards, `files` lists the requirements files that they refer to, for the caller to read.
    """

    def __init__(self, path: Path, declared: Declared, named: Collection[str] = ()) -> None:
        """Open the project.

        Its folder, URL and git sources are ignored for the `named` packages, which another file supplies.
        """
        self.path, self.declared, self.named = path, declared, named
        self.document = read_model(path, Pyproject)
        self.top, self.top_document, self.members = _workspace_of(path, self.document)
        self.files: list[Path] = []
        self._seen: set[tuple[Path, str]] = set()

    def read(self, extras: Iterable[str], groups: Iterable[str] = ()) -> None:
        path, document, declared = self.path, self.document, self.declared
        declared.is_project = True
        declared.extras |= document.extras.keys()
        declared.groups |= document.groups.keys()
        declared.selection.check_python(path, (document.project or _Metadata()).requires_python)
        groups = [group for group in groups if group in document.groups]
        if document.project or not (groups or self.members):
            self._read_project(path, document, extras)
        else:  # a workspace root without a [project] table means all of its members
            for name, member in self.members.items():
                declared.extras |= read_model(member, Pyproject).extras.keys()
                self._follow(name, member, extras)
        for group in groups:
            self._require(path, document, _group(document, group, ()), group)
        read_uv_rules(self.top_document, declared)
        self.read_indexes()

    def read_indexes(self) -> None:
        """Record the project's indexes, and the sources of its whole workspace, which uv resolves together."""
        for file, each in {self.top: self.top_document, self.path: self.document}.items():
            if (settings := file.with_name("uv.toml")).is_file():
                self._note_places(settings.name, read_model(settings, _Uv))
            self._note_places(NAME, each.uv)
        self.read_sources()

    def read_sources(self) -> None:
        self._note_sources(self.path, self.document)
        for member in dict.fromkeys([self.top, *self.members.values()]):
            if member != self.path:
                self._note_sources(member, read_model(member, Pyproject))

    def why_unlisted(self) -> str | None:
        """Return why the project's dependencies cannot be read without building it, or None if they can be."""
        try:
            if self.document.project or not self.members:
                _dependencies(self.path, self.document)
        except ConfigError as error:
            return error.message
        return None

    def _note_sources(self, path: Path, document: Pyproject) -> None:
        declared, listed = self.declared, document.listed
        for name in _canonical({**self.top_document.uv.sources, **document.uv.sources}):
            if index := self._source(path, document, name, "")[1].index:
                sources = declared.sources if name in listed else declared.unlisted_sources
                sources.setdefault(name, self._index_named(index, document))

    def _index_named(self, name: str, document: Pyproject) -> ProjectIndex:
        indexes = [*document.uv.index, *self.top_document.uv.index]
        return next((index.declared for index in indexes if index.name == name), ProjectIndex("", name))

    def _note_places(self, file_name: str, uv: _Uv) -> None:
        """Record the indexes and resolver options of one table of uv settings."""
        declared = self.declared
        declared.uv_options = declared.uv_options or _options(uv)
        if uv.resolution != "highest":
            declared.left_out.append(f"resolution in {file_name} is not used. Name its uv.lock to keep those releases")
        for table in filter(None, [uv, uv.pip]):
            indexes = [index.declared for index in table.index] + list(map(ProjectIndex, table.extra_index_url))
            if table.index_url:
                indexes.append(ProjectIndex(table.index_url, default=True))
            declared.project_indexes += indexes
            declared.index_strategy = declared.index_strategy or table.index_strategy
            for index in indexes:
                if not (index.explicit or index.default):
                    self._need_index(index, f"{file_name} looks for packages in it first")
            if not all(map(is_torch_index, table.find_links)):
                self.declared.left_out.append(f"find-links in {file_name} is not used. Give wheels' URLs in `packages`")

    def _read_project(self, path: Path, document: Pyproject, extras: Iterable[str]) -> None:
        for extra in ["", *extras]:
            if (path.resolve(), extra) in self._seen:
                continue
            self._seen.add((path.resolve(), extra))
            lines = document.extras.get(extra, []) if extra else _dependencies(path, document)
            if isinstance(lines, _Files):
                names = [lines.file] if isinstance(lines.file, str) else lines.file
                self.files += [path.parent / name for name in names]
            else:
                self._require(path, document, lines, extra)

    def _require(self, path: Path, document: Pyproject, lines: Iterable[str], part: str) -> None:
        """Add these requirements, applying [tool.uv.sources]. `part` is the extra or the group that lists them."""
        for line in lines:
            typed, marker = split_marker(line)
            if not self.declared.selection.marker_applies(marker):
                continue
            name = guess_name(typed)
            folder, source = self._source(path, document, name, part)
            if name in self.declared.selection.leave_out:
                pass  # `require` records that it was left out
            elif name == document.name:
                self._read_project(path, document, _extras_in(typed))
                continue
            elif name in self.named and (source.workspace or source.path or source.git or source.url or "@" in typed):
                continue
            elif source.workspace or (source.path and (folder / source.path).is_dir()):
                other = folder / source.path / NAME if source.path else self.members.get(name)
                self._follow(name, other, _extras_in(typed))
                continue
            elif source.git or source.url or source.path:
                if source.git:
                    address = f"git+{source.git.removeprefix('git+')}"
                else:
                    address = source.url or f"file:{source.path}"
                typed = f"{name}[{','.join(_extras_in(typed))}] @ {address}".replace("[]", "")
            elif source.index:
                index = self._index_named(source.index, document)
                if source.extra or source.group or name not in self.declared.sources:
                    self.declared.sources[name] = index
                self._need_index(index, f"{NAME} takes {name} from it")
            self.declared.require_if_applicable(path, typed)

    def _source(self, path: Path, document: Pyproject, name: str, part: str) -> tuple[Path, _Source]:
        """Return the folder that a package's source is relative to, and its entry in [tool.uv.sources]."""
        selection = self.declared.selection
        for file, each in ((path, document), (self.top, self.top_document)):
            sources = _canonical(each.uv.sources).get(name, [])
            for source in sources if isinstance(sources, list) else [sources]:
                only_in = source.extra or source.group
                if selection.marker_applies(source.marker) and (not only_in or canonicalize_name(only_in) == part):
                    return file.parent, source
        return path.parent, _Source()

    def _follow(self, name: str, path: Path | None, extras: Iterable[str]) -> None:
        if path is None or not path.is_file():
            advice = f'Check it out, or set leave_out = ["{name}"] and add what it needs to `packages`.'
            raise ConfigError(f"{NAME} takes {name} from a folder, and no {NAME} for it is there.", advice)
        self.declared.left_out.append(f"{name} {OWN_CODE}")
        document = read_model(path, Pyproject)
        self._read_project(path, document, extras)
        self._note_sources(path, document)

    def _need_index(self, index: ProjectIndex, why: str) -> None:
        if index.url and not (is_pypi(index.url) or is_torch_index(index.url)):
            self.declared.indexes.setdefault(index.url, why)


def _options(uv: _Uv) -> list[str]:
    """Return uv's options for the settings that limit which releases it may choose."""

    def text(limit: str | date | Literal[False]) -> str:
        return limit.isoformat() if isinstance(limit, date) else limit or "false"

    options = [f"--exclude-newer-package={name}={text(limit)}" for name, limit in uv.exclude_newer_package.items()]
    if uv.exclude_newer:
        options.append(f"--exclude-newer={text(uv.exclude_newer)}")
    if uv.prerelease:
        options.append(f"--prerelease={uv.prerelease}")
    return options


def read_sources(path: Path, selection: Selection) -> dict[str, ProjectIndex]:
    """Return the index that this pyproject.toml assigns to each of its requirements. A missing file assigns none."""
    declared = Declared(selection)
    if path.is_file() and b"sources" in path.read_bytes():
        PyprojectReader(path, declared).read_sources()
    return declared.sources


def read_uv_rules(document: Pyproject, declared: Declared) -> None:
    """Add the constraints, overrides and exclusions of [tool.uv]. A uv.lock's pins conflict without its overrides."""
    uv = document.uv
    excluded = [f"{name} ; {NEVER}" for name in uv.exclude_dependencies if isinstance(name, str)]
    overrides = [each for each in uv.override_dependencies if isinstance(each, str)]
    for rules, lines in (
        (declared.constraints, uv.constraint_dependencies),
        (declared.overrides, overrides + excluded),
    ):
        for line in lines:
            try:
                if guess_name(line) not in declared.selection.leave_out:
                    rules.append(requirement(line.strip()))
            except ConfigError as error:
                declared.mistakes.append(ConfigError(f"{NAME}, [tool.uv]: {error.message}", error.hint))


def _dependencies(path: Path, document: Pyproject) -> list[str] | _Files:
    project = document.project
    if project and project.dependencies is not None:
        return project.dependencies
    if document.dynamic.dependencies:
        return document.dynamic.dependencies
    where = f"{path.parent.name}/{NAME}"
    if document.tool and "dependencies" in document.tool.poetry:
        advice = "Run `poetry export --output requirements.txt`, and name that file."
        raise ConfigError(f"{where} has its dependencies in Poetry's own table.", advice)
    if project is None or "dependencies" in project.dynamic:
        advice = "List them under [project], or name a requirements file, as `uv pip compile setup.py` writes one."
        raise ConfigError(f"{where} lists no dependencies, and torchkiln does not run a project's build.", advice)
    return []


def _group(document: Pyproject, name: str, above: tuple[str, ...]) -> Iterator[str]:
    """Yield the requirements of a dependency group, with its includes expanded.

    packaging.dependency_groups is not used, because it refuses a whole group for one line that `leave_out` may drop.
    """
    if name in above or name not in document.groups:
        raise ConfigError(f"{NAME}: the group {quoted(name)} is missing, or includes itself.", "Correct include-group.")
    for entry in document.groups[name]:
        if isinstance(entry, str):
            yield entry
        else:
            yield from _group(document, canonicalize_name(entry.include_group), (*above, name))


def _extras_in(typed: str) -> list[str]:
    try:
        return sorted(map(canonicalize_name, Requirement(typed).extras))
    except ValueError:
        raise ConfigError(f"{NAME}: {quoted(typed)} is not a requirement.", "Correct it.") from None


def _workspace_of(path: Path, document: Pyproject) -> tuple[Path, Pyproject, dict[str, Path]]:
    """Return the workspace's root pyproject.toml, its content, and its members' files by name.

    A project that is in no workspace is its own root, with no members.
    """
    for top in (folder / NAME for folder in path.parents):
        if not top.is_file() or b"workspace" not in top.read_bytes():
            continue
        top_document = document if top == path else read_model(top, Pyproject)
        patterns = top_document.uv.workspace.members if top_document.uv.workspace else []
        patterns = [pattern for pattern in patterns if not pattern.startswith("/")]
        files = sorted(file for pattern in patterns for file in top.parent.glob(f"./{pattern}/{NAME}"))
        if files and (top == path or path in files):
            members = {read_model(file, Pyproject).name: file for file in [*files, top]}
            return top, top_document, {name: file for name, file in members.items() if name}
    return path, document, {}
