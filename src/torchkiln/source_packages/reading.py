"""Reads each source package's files, and works out what it needs to build and to run in a row."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import compat
from torchkiln.compat.torch_extra import requirements_on_linux
from torchkiln.errors import ConfigError, KilnError
from torchkiln.lock.file import toolkit_wheels
from torchkiln.lock.index import Index
from torchkiln.matrix.dependencies import pyproject
from torchkiln.matrix.dependencies.declared import Selection, guess_name
from torchkiln.matrix.dependencies.merging import bound_by_project
from torchkiln.matrix.requirements import name_of, requirement
from torchkiln.row import ProjectIndex, Row, SourcePackage
from torchkiln.source_packages.entries import ARCHIVES, check_target, entry_line
from torchkiln.source_packages.fetching import check_out, content_hash, read_archive, source_files
from torchkiln.source_packages.known_packages import needs_of
from torchkiln.source_packages.metadata import BUILD_FILES, Metadata, Tree, read_metadata
from torchkiln.wording import quoted


@dataclass(frozen=True)
class FetchedSource:
    """Describes a source package whose files have been fetched and read."""

    package: SourcePackage
    hash: str
    metadata: Metadata
    version: str = ""
    sources: Mapping[str, ProjectIndex] = field(default_factory=dict)  # what a repository binds to an index


def find_in_folder(package: SourcePackage) -> FetchedSource:
    tree = Tree.of_folder(Path(package.location), source_files(package))
    return FetchedSource(package, content_hash(package), _metadata(package, tree))


def find_in_repository(package: SourcePackage, revision: str, row: Row) -> FetchedSource:
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as name:
        folder = Path(name, "source")
        commit = check_out(package, revision, folder, submodules=False)
        paths = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        metadata = _metadata(package, Tree.of_folder(folder, paths))
        selection = Selection(str(row.python), architecture=row.target.architecture)
        sources = pyproject.read_sources(folder / package.subdirectory / pyproject.NAME, selection)
        used = [*build_requirements(FetchedSource(package, commit, metadata), row), *(metadata.requires or ())]
        names = {guess_name(line) for line in [*used, *(package.requires or ())]}
        sources = {name: index for name, index in bound_by_project(sources).items() if name in names}
        return FetchedSource(package, commit, metadata, sources=sources)


def find_in_archive(package: SourcePackage, index: Index, file: Mapping[str, Any], version: str = "") -> FetchedSource:
    """Download and read a source archive. `file` is a file entry in pylock.toml form."""
    digest, tree = download_tree(package.name, index, file)
    return FetchedSource(package, digest, _metadata(package, tree), version)


def download_tree(name: str, index: Index, file: Mapping[str, Any]) -> tuple[str, Tree]:
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
        digest = index.download(file, path := Path(folder, "archive"))
        return digest, read_archive(name, path)


def _metadata(package: SourcePackage, tree: Tree) -> Metadata:
    tree = tree.below(package.subdirectory)
    if not set(BUILD_FILES).intersection(tree.paths):
        if package.kind == "folder":
            advice = "Take them out of its .dockerignore and .gitignore."
        else:
            advice = "If they are further down, add #subdirectory=PATH to its URL."
        raise ConfigError(f"The source of {package.name} has no setup.py or pyproject.toml.", advice)
    metadata = read_metadata(tree)
    check_name(package, metadata.name or package.name)
    return metadata


def check_name(package: SourcePackage, name: str) -> None:
    if name != package.name:
        place = package.requirement.partition(" @ ")[2]
        advice = f'Write "{name} @ {place}".' if place else "Tell the package's authors."
        raise ConfigError(f"The source of {package.name} says that its name is {name}.", advice)


def check_fits(found: FetchedSource, row: Row) -> None:
    check_target(found.package, row.target, row.claims.target_gpus, found.version)
    python = Selection(str(row.python))
    with suppress(InvalidSpecifier):
        allowed = SpecifierSet(found.metadata.requires_python)
        if python.python not in allowed and python.full_python not in allowed:
            message = f"{found.package.name} is for Python {allowed}, and the row has {row.python}."
            raise ConfigError(message, "Set another `python`, or name another release.")


def run_time_requirements(found: FetchedSource, row: Row) -> list[str]:
    """Return what a source package needs in the image, apart from torch and the row's other source packages."""
    package, metadata = found.package, found.metadata
    lines = metadata.requires if package.requires is None else package.requires
    if lines is None:
        line = entry_line(package.requirement, requires=[each for each in metadata.likely_requires if each != "torch"])
        raise ConfigError(
            f"{package.name} does not declare its dependencies without being run.",
            f"List them in its entry of source_packages:\n{line}",
        )
    needed = applying(lines, row, package.extras)
    supplied = {"torch", *(other.name for other in row.source_packages)}
    others = _lockable(package, [each for each in needed if each.name not in supplied], "requires")
    build = f"{row.torch}+{compat.variant(row.cuda)}"
    for each in needed:
        if each.name == "torch" and not each.specifier.contains(build, prereleases=True):
            line = entry_line(package.requirement, requires=others)
            raise ConfigError(
                f"{f'{package.name} {found.version}'.strip()} needs {each}, and the row has torch {row.torch}.",
                f"Name another release of it. If it works anyway, write:\n{line}",
            )
    links = needs_of(package.name).links
    if links and toolkit_wheels(row):
        others.append(f"cuda-toolkit[{','.join(links)}]=={row.cuda}.*")
    return others


def build_requirements(found: FetchedSource, row: Row) -> list[str]:
    """Return what a source package needs to build, apart from torch, which is always the row's.

    The entry's `build_requires` replace the source's own requirements of the same name.
    """
    package = found.package
    replaced = {"torch", *map(name_of, package.build_requires)}
    declared = applying([*found.metadata.build_requires, *needs_of(package.name).build_requires], row)
    lines = _lockable(package, [each for each in declared if each.name not in replaced], "build_requires")
    lines += [line for line in package.build_requires if name_of(line) != "torch"]
    from_index = {name_of(line) for line in lines if "://" not in line}
    if others := from_index.intersection(other.name for other in row.source_packages):
        raise ConfigError(
            f"{package.name} needs {min(others)} to build, and both are source packages.",
            f'Each is compiled alone. Give its build a wheel: build_requires = ["{min(others)} @ URL"]',
        )
    return lines


def applying(lines: Sequence[str], row: Row, extras: Sequence[str] = ()) -> list[Requirement]:
    """Return the requirements whose markers are true in the row's image, with the markers removed."""
    python, architecture = str(row.python), row.target.architecture
    found = [each for extra in ("", *extras) for each in requirements_on_linux(lines, python, extra, architecture)]
    for each in found:
        each.marker, each.name = None, canonicalize_name(each.name)
    return list(dict.fromkeys(found))


def _lockable(package: SourcePackage, needed: Iterable[Requirement], key: str) -> list[str]:
    lines = []
    for each in needed:
        try:
            lines.append(requirement(str(each)))
        except ConfigError:
            advice = f"Name a release of {each.name} in the entry's `{key}`, or add it to source_packages."
            raise ConfigError(f"{package.name} needs {quoted(str(each))}, which cannot be locked.", advice) from None
    return lines


def refuse_extensions(row: Row, index: Index, releases: Iterable[Mapping[str, Any]]) -> None:
    """Raise ConfigError for a release that has no wheel and needs torch to build, as it belongs in `source_packages`.

    `releases` are package entries in pylock.toml form.
    """
    for release in releases:
        name, file = release["name"], release.get("sdist") or release.get("archive")
        if release.get("wheels") or not file or not urlsplit(file.get("url", "")).path.endswith(ARCHIVES):
            continue
        if _needs_torch(name, index, file):
            asked = next((line for line in row.packages if name_of(line) == name), name)
            raise ConfigError(
                f"{name} has no wheel for this row, and needs torch to build.",
                f"Have it compiled against the row's torch: source_packages = [{json.dumps(asked)}]",
            )


def _needs_torch(name: str, index: Index, file: Mapping[str, Any]) -> bool:
    try:
        return read_metadata(download_tree(name, index, file)[1]).needs_torch_to_build
    except KilnError:  # the build may still succeed, and otherwise reports why not
        return False
