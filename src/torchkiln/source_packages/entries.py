"""Parses the entries of `source_packages` in versions.toml, and turns each into a row's SourcePackage."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from torchkiln import compat
from torchkiln.errors import ConfigError
from torchkiln.files import find
from torchkiln.matrix import requirements, templates, values
from torchkiln.matrix.dependencies import pyproject
from torchkiln.matrix.dependencies.declared import Selection, split_marker
from torchkiln.matrix.dependencies.merging import Merged, as_constraints, bound_by_project
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch
from torchkiln.matrix.requirements import name_of, requirement
from torchkiln.row import SourcePackage
from torchkiln.source_packages.known_packages import needs_of
from torchkiln.source_packages.metadata import BUILD_FILES, Tree, read_metadata
from torchkiln.target import Target
from torchkiln.wording import did_you_mean, listed, quoted

_OTHER_WORDS = {
    **dict.fromkeys(["name", "url", "git", "path", "source"], "package"),
    **dict.fromkeys(["dependencies", "install_requires"], "requires"),
    **dict.fromkeys(["build_dependencies", "setup_requires"], "build_requires"),
    "environment": "env",
}

ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_NAMED = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?:\[(?P<extras>[^\]]*)\])?\s*@\s*(?P<place>.+)", re.ASCII)
_GIT_SCHEMES = ("https", "http", "ssh", "git", "file")
_FORMS = 'Write "name==1.2", "name @ git+https://host/repository@tag", "name @ https://host/x.tar.gz" or "./folder".'


@dataclass(frozen=True)
class SourceEntry:
    """Describes an entry of `source_packages` as it is written, before its templates are filled in."""

    package: str
    env: Mapping[str, str] = field(default_factory=dict)
    requires: tuple[str, ...] | None = None
    build_requires: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    config_settings: tuple[str, ...] = ()
    kernels: bool | None = None
    network: bool = False

    def templates(self) -> Iterator[str]:
        yield from (self.package, *self.env.values(), *(self.requires or ()), *self.build_requires)
        yield from self.config_settings


def source_entry(value: object) -> SourceEntry:
    table = _normalised_keys(value) if isinstance(value, dict) else {"package": value}
    if "package" not in table:
        raise ConfigError("An entry has no package.", 'Write it as { package = "flash-attn", env = { ... } }.')
    entry = SourceEntry(
        package=values.text(table["package"]),
        env=_variables(table.get("env", {})),
        requires=_each(values.text, table["requires"]) if "requires" in table else None,
        build_requires=_each(values.text, table.get("build_requires", [])),
        apt=_each(values.apt_package, table.get("apt", [])),
        config_settings=_config_settings(table.get("config_settings", {})),
        kernels=values.switch(table["kernels"]) if "kernels" in table else None,
        network=values.switch(table.get("network", False)),
    )
    for template in entry.templates():
        templates.parse(template)
    return entry


def entry_line(package: str, **keys: object) -> str:
    """Format an entry as a TOML inline table, for a message that the user can paste into versions.toml."""
    pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in {"package": package, **keys}.items())
    return f"{{ {', '.join(pairs)} }}"


def _normalised_keys(table: Mapping[str, object]) -> dict[str, object]:
    keys = [each.name for each in fields(SourceEntry)]
    result = {}
    for typed, value in table.items():
        key = templates.field_name(typed)
        if key not in keys:
            hint = did_you_mean(_OTHER_WORDS.get(key, key), keys, f"Its keys are {listed(keys)}.")
            raise ConfigError(f"An entry has no key {quoted(typed)}.", hint)
        if key in result:
            raise ConfigError(f"An entry sets {key} twice.", "Keep one.")
        result[key] = value
    return result


def _each(read: Callable[[object], str], value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(read, value if isinstance(value, list) else [value])))


def _config_settings(table: object) -> tuple[str, ...]:
    if not isinstance(table, dict):
        example = 'Write it as config_settings = { "--build-option" = ["--cpp_ext", "--cuda_ext"] }.'
        raise ConfigError("An entry's config_settings must be a table.", example)
    return tuple(f"{values.text(key)}={each}" for key, value in table.items() for each in _each(values.line, value))


def _variables(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ConfigError("An entry's env must be a table.", 'Write it as env = { FORCE_CUDA = "1" }.')
    if any(isinstance(value, bool) for value in table.values()):
        raise ConfigError("A variable cannot be true or false.", 'Write the text that setup.py looks for, such as "1".')
    return {values.variable_name(name): values.line(value) for name, value in table.items()}


def source_package(
    entry: SourceEntry, render: Callable[[str], str], root: Path, selection: Selection
) -> SourcePackage | None:
    """Return the source package that an entry gives for one row, or None if its marker excludes that row."""

    def requirements(templates: Iterable[str]) -> tuple[str, ...]:
        return tuple(requirement(render(template)) for template in templates)

    typed, marker = split_marker(render(entry.package))
    if not selection.marker_applies(marker):
        return None
    located = locate(typed, root)
    if goes_with_torch(located.name):
        raise ConfigError(f"{located.name} goes with the row's torch.", "Take it out of the list.")
    if located.kind == "index" and (repository := needs_of(located.name).repository):
        advice = f'Write "{located.name} @ git+{repository}@TAG".'
        raise ConfigError(f"The index's {located.name} is another project.", advice)
    return replace(
        located,
        env={name: render(template) for name, template in entry.env.items()},
        requires=None if entry.requires is None else requirements(entry.requires),
        build_requires=requirements(entry.build_requires),
        apt=entry.apt,
        config_settings=tuple(map(render, entry.config_settings)),
        kernels=entry.kernels,
        network=entry.network,
    )


def check_target(package: SourcePackage, target: Target, target_gpus: Sequence[str], version: str = "") -> None:
    """Raise ConfigError if a known package cannot be compiled for the row's GPUs, before hours are spent on trying."""
    needs = needs_of(package.name)
    if needs.needs_cuda and not target.has_cuda:
        raise ConfigError(f"{package.name} cannot be compiled for the CPU.", "Give that row a table without it.")
    unsupported = [gpu for gpu in target_gpus if not needs.supports(compat.capability(gpu), version)]
    if unsupported and target.has_cuda:
        raise ConfigError(
            f"{package.name} has no kernels for {listed(unsupported, 'or')}, which target_gpus names.",
            f"It needs compute capability {needs.oldest_gpu} or later. Give older GPUs a row without it.",
        )


def refuse_wheels_of(sources: Sequence[SourcePackage], packages: Iterable[str]) -> None:
    by_url = {name_of(line) for line in packages if "://" in line}
    if both := by_url.intersection(source.name for source in sources):
        raise ConfigError(f"{min(both)} has a URL here, and is in source_packages too.", "Keep one.")


def named_by(sources: Sequence[SourcePackage]) -> list[str]:
    """Return the source packages' names, and the requirements that their entries list."""
    return [line for each in sources for line in (each.name, *each.build_requires, *(each.requires or ()))]


def with_source_packages(merged: Merged, sources: Sequence[SourcePackage], selection: Selection) -> Merged:
    """Return `merged` with each other requirement of a source package turned into a constraint on its version."""
    names = [source.name for source in sources]
    limits = [line for line in merged.packages if name_of(line) in names and "://" not in line]
    reworded = {f"{name} is in `leave_out`.": f"{name} is in `source_packages`." for name in names}
    bound = dict(merged.dependencies.sources)
    for source in sources:
        if source.kind == "folder":
            path = Path(source.location, source.subdirectory, pyproject.NAME)
            bound = bound_by_project(pyproject.read_sources(path, selection)) | bound
    dependencies = replace(
        merged.dependencies,
        sources=bound,
        constraints=(*merged.dependencies.constraints, *as_constraints(limits)),
        left_out=tuple(reworded.get(note, note) for note in merged.dependencies.left_out),
    )
    packages = tuple(line for line in merged.packages if name_of(line) not in names)
    return Merged(packages, tuple(dict.fromkeys([*merged.direct, *names])), dependencies)


def locate(typed: str, root: Path) -> SourcePackage:
    """Parse where a package comes from: an index, an archive, a git repository or a folder. `typed` has no marker."""
    typed = re.sub(r"^(-e|--editable)[ =]\s*", "", typed)  # an image has no use for an editable install
    # git's short form for ssh has a colon where a URL has a slash.
    typed = re.sub(r"(^|[@ ])(?:git\+(?:ssh://)?)?(git@[\w.-]+):(?![0-9]+/)/?", r"\1git+ssh://\2/", typed)
    named = _NAMED.fullmatch(typed)
    place, name = (named["place"], requirements.plain_name(named["name"])) if named else (typed, "")
    if "://" in place:
        found = _at_url(place, name)
    elif named or re.match(r"[.~]|[^<>=!;]*[/\\]", place):
        found = _in_folder(place, name, root)
    else:
        return _on_index(typed, root)
    extras = tuple(sorted({*found.extras, *_extras(named["extras"] if named else None)}))
    head = f"{found.name}[{','.join(extras)}]" if extras else found.name
    return replace(found, requirement=f"{head} @ {found.requirement}", extras=extras)


def _extras(typed: str | None) -> tuple[str, ...]:
    return tuple(requirements.plain_name(each.strip()) for each in (typed or "").split(",") if each.strip())


def _on_index(typed: str, root: Path) -> SourcePackage:
    if re.fullmatch(r"[\w.-]{1,200}", typed) and any(os.path.isfile(root / typed / name) for name in BUILD_FILES):
        advice = f'Write "./{typed}" for the folder, or "{typed}>=0" for the package of that name on the index.'
        raise ConfigError(f"{quoted(typed)} is also a folder here.", advice)
    if typed.endswith((*ARCHIVES, ".whl")):
        raise ConfigError(f"{quoted(typed)} is a local file.", _FORMS)
    wanted = requirements.requirement(typed)
    extras = re.search(r"\[(.*)\]", wanted)
    return SourcePackage(requirements.name_of(wanted), "index", wanted, extras=_extras(extras[1] if extras else None))


def _in_folder(typed: str, name: str, root: Path) -> SourcePackage:
    path, extras = typed, ""
    if re.search(r"\[.*\]$", typed):
        path, _, extras = typed.removesuffix("]").rpartition("[")
    path = posixpath.normpath(path.replace("\\", "/"))
    if re.match(r"[/~]|[A-Za-z]:", path):
        raise ConfigError(f"{quoted(typed)} is not relative to versions.toml.", 'Write it as "./kernels".')
    if path.endswith((*ARCHIVES, ".whl")):
        raise ConfigError(f"{quoted(typed)} is a local file.", _FORMS)
    folder = find(root, path, folder=True)
    path = path if re.match(r"\.\.?(/|$)", path) else f"./{path}"
    if not any(os.path.isfile(folder / each) for each in BUILD_FILES):
        advice = "Name the folder that has one. If it is a git submodule, check that out."
        raise ConfigError(f"{quoted(path)} has no setup.py or pyproject.toml.", advice)
    name = name or read_metadata(Tree.of_folder(folder)).name
    if not name:
        advice = f'Write its name too: "NAME @ {path}".'
        raise ConfigError(f"{quoted(path)} does not declare its package's name without being run.", advice)
    return SourcePackage(name, "folder", path, str(folder), extras=_extras(extras))


def _at_url(url: str, name: str) -> SourcePackage:
    is_git = url.startswith(("git+", "git://"))
    try:
        parts = urlsplit(url.removeprefix("git+"))
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise ConfigError(f"{quoted(url)} is not a valid URL.", _FORMS) from None
    if parts.password is not None or (parts.username and parts.scheme != "ssh") or parts.query:
        advice = "Give the login to git's credential helper, or put it in .netrc."
        raise ConfigError("A URL has a login or a query in it, which the lock would keep.", advice)
    is_known = parts.scheme in (_GIT_SCHEMES if is_git else ("https", "http"))
    if not (is_known and (has_host or parts.scheme == "file")) or re.search(r"\s|//-|@-", url):
        raise ConfigError(f"{quoted(url)} is not the URL of a git repository or an archive.", _FORMS)

    options = {key: found[0] for key, found in parse_qs(parts.fragment).items()}
    if unknown := options.keys() - {"egg", "subdirectory"}:
        raise ConfigError(f"The URL has {quoted(min(unknown))} after its #.", "It takes subdirectory and egg.")
    subdirectory = posixpath.normpath(options.get("subdirectory", ".")).strip("/")
    if ".." in subdirectory.split("/"):
        raise ConfigError(f"The subdirectory {quoted(subdirectory)} leaves its source.")
    subdirectory = "" if subdirectory == "." else subdirectory
    egg, _, extras = options.get("egg", "").removesuffix("]").partition("[")
    name, address = name or egg, url.removeprefix("git+").partition("#")[0]
    if is_git:
        path, _, revision = parts.path.partition("@")
        address = address.removesuffix(f"@{revision}")
        # This is a guess. Locking checks it against the name that the source declares.
        name = name or posixpath.basename(subdirectory or path.rstrip("/")).removesuffix(".git")
        revision = unquote(revision)
        if not re.fullmatch(r"(\w[\w./+@-]*)?", revision):
            raise ConfigError(f"{quoted(revision)} is not a branch, a tag or a commit.")
        return SourcePackage(
            requirements.plain_name(name), "git", url, address, revision, subdirectory, _extras(extras)
        )
    if parts.path.endswith(".whl"):
        raise ConfigError(f"{quoted(url)} is a wheel, which needs no compiling.", "Put it in `packages`.")
    if not parts.path.endswith(ARCHIVES):
        raise ConfigError(f"{quoted(url)} is not an archive.", "For a git repository, write git+ before it.")
    if not name:
        raise ConfigError(f"{quoted(url)} does not name its package.", 'Write "NAME @ URL".')
    return SourcePackage(requirements.plain_name(name), "archive", url, address, "", subdirectory, _extras(extras))
