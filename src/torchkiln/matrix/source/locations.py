"""Where a source package comes from: an index, an archive's URL, a git repository or a folder."""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from torchkiln.errors import ConfigError
from torchkiln.files import find
from torchkiln.matrix import requirements
from torchkiln.matrix.source.metadata import BUILD_FILES, Tree, read_metadata
from torchkiln.row import SourcePackage
from torchkiln.wording import quoted

ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_NAMED = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?:\[(?P<extras>[^\]]*)\])?\s*@\s*(?P<place>.+)", re.ASCII)
_GIT_SCHEMES = ("https", "http", "ssh", "git", "file")
_FORMS = 'Write "name==1.2", "name @ git+https://host/repository@tag", "name @ https://host/x.tar.gz" or "./folder".'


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
