"""Validates and normalises one requirement, as plain PEP 508 that pip cannot mistake for an option."""

import re
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from packaging.markers import UndefinedComparison
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from torchkiln import compat
from torchkiln.compat.markers import marker_environment
from torchkiln.errors import ConfigError
from torchkiln.target import AMD64, Architecture
from torchkiln.wording import quoted

MAX_LENGTH = 8000  # of one requirement; web servers take no longer URL

OWN_DOCKERFILE = "Install it in a Dockerfile that starts `FROM torchkiln`."
_FROM_SOURCE = "Name the package alone, in source_packages."
_INDEXES = "Indexes come from your pip or uv settings, and from torch_index."
_OPTION_HINTS = {
    **dict.fromkeys(["-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host"], _INDEXES),
    **dict.fromkeys(["-r", "--requirement"], "Name the file in requirements."),
    **dict.fromkeys(["-c", "--constraint"], "Name the file in constraints."),
    **dict.fromkeys(["-e", "--editable"], OWN_DOCKERFILE),
    **dict.fromkeys(["--no-build-isolation", "--no-binary"], _FROM_SOURCE),
}


@lru_cache(maxsize=4096)
def requirement(typed: str) -> str:
    """Return a requirement in normal form. Raise ConfigError if it is invalid or cannot be locked by hash."""
    if len(typed) > MAX_LENGTH:
        raise ConfigError(f"A requirement is longer than {MAX_LENGTH:,} characters.", "Give one package an entry.")
    if option := re.search(r"(?:^|\s)(--[a-z-]*|-[A-Za-z]?)", typed):
        raise ConfigError(
            f"{option[1]} is an option of pip, not a package.", _OPTION_HINTS.get(option[1], "Leave it out.")
        )
    if any(map(_has_login, typed.split())):
        raise ConfigError(
            "A URL has a login in it, which the lock would keep.",
            "Put the package on an index, and that index's login in your pip or uv settings.",
        )
    if re.match(r"([^@/]*@\s*)?(git|hg|svn|bzr)\+", typed):
        raise ConfigError(f"{quoted(typed)} is a source checkout, which has no hash to lock.", _or_from_source(typed))
    parsed = _parse(_named(typed) if re.match(r"https?://", typed, re.IGNORECASE) else typed)
    if parsed.url is not None and not re.fullmatch(r"https?://[^/]+/.+", parsed.url, re.IGNORECASE):
        raise ConfigError(f"{quoted(typed)} is not an http or https URL of a file.", OWN_DOCKERFILE)
    parsed.name = canonicalize_name(parsed.name)
    result = str(parsed)
    if re.search(r"\$\{|\\|\s#", result):
        raise ConfigError(f"{quoted(typed)} has a variable, a backslash or a comment in it.", "Write it out plainly.")
    return result


def _or_from_source(typed: str) -> str:
    if re.search(r"\b(hg|svn|bzr)\+|\.(whl|zip|tar\.gz)$", typed):
        return OWN_DOCKERFILE
    return f"{OWN_DOCKERFILE} Or have it locked and compiled: source_packages = [{quoted(typed)}]"


def _has_login(word: str) -> bool:
    """Return whether a URL has a login. A password may contain a slash, so a colon without a port number counts."""
    before_at = word.rpartition("@")[0]
    for url in re.finditer(r"https?://(?=([^/]*)(/?))", before_at, re.IGNORECASE):
        host, slash = url.groups()
        if "@" in host or not slash or ":" in re.sub(r":[0-9]+$", "", host):
            return True
    return False


def _parse(typed: str) -> Requirement:
    name = re.split(r"[\s@;\[<>=!~]", typed, maxsplit=1)[0]
    if name.endswith(".txt"):
        raise ConfigError(f"{quoted(typed)} is a file, not a package.", _OPTION_HINTS["-r"])
    if typed.startswith((".", "~")) or re.search(r"[/\\]|\.(whl|zip|tar\.gz)$", name):
        raise ConfigError(f"{quoted(typed)} is a local path.", _or_from_source(typed))
    try:
        return Requirement(typed)
    except (ValueError, SyntaxError, RecursionError):
        raise ConfigError(
            f"{quoted(typed)} is not a requirement.", 'Give one package an entry: "name", "name==1.2" or "name @ URL".'
        ) from None


def _named(address: str) -> str:
    wheel = wheel_at(address.split()[0])
    if wheel is None:
        raise ConfigError(f"{quoted(address)} is not the URL of a wheel.", 'Name the package too: "name @ URL".')
    return f"{wheel[0]} @ {address}"


def wheel_at(address: str) -> tuple[str, Version] | None:
    """Return the package name and version in a wheel's URL, or None if it is not a wheel's URL."""
    try:
        name, version, *_ = parse_wheel_filename(unquote(urlsplit(address).path.rpartition("/")[2]))
    except (InvalidWheelFilename, ValueError):
        return None
    return name, version


def plain_name(typed: str) -> str:
    """Return the canonical form of the name of a package, an extra or a group."""
    try:
        return canonicalize_name(typed, validate=True)
    except ValueError:
        raise ConfigError(f"{quoted(typed)} is not a name.", "Give one name an entry, with no version.") from None


def is_requirement(entry: str) -> bool:
    """Return whether an entry of `constraints` is a requirement, and not a file name."""
    return bool(re.search(r"[<>=]|@\s*\w+:", entry))


def name_of(wanted: str) -> str:
    """Return the package name of a requirement that is in normal form."""
    return re.split(r"[^\w.-]", wanted, maxsplit=1)[0]


@lru_cache(maxsize=4096)
def unversioned(wanted: str) -> str:
    """Return a requirement's name, extras and marker."""
    parsed = Requirement(wanted)
    parsed.url, parsed.specifier = None, SpecifierSet()
    return str(parsed)


def reconcile_with_torch(
    wanted: str, torch: str, cuda: str, python: str, architecture: Architecture = AMD64
) -> str | None:
    """Check a requirement of torch against the row's torch, and return what it adds: a URL, extras, or None.

    Raise ConfigError if it contradicts the row. A requirement of any other package is returned unchanged.
    """
    if not re.match(r"torch(?![\w.-])", wanted):
        return wanted
    parsed = Requirement(wanted)
    try:
        if parsed.marker and not parsed.marker.evaluate(marker_environment(python, architecture)):
            return None
    except (UndefinedComparison, ValueError, KeyError):
        raise ConfigError(f"The marker of {quoted(wanted)} cannot be evaluated.") from None
    build = Version(f"{torch}+{compat.variant(cuda)}")
    if parsed.url:
        agrees = wheel_at(parsed.url) in (("torch", build), ("torch", Version(torch)))
    else:
        agrees = parsed.specifier.contains(build, prereleases=True)
    if not agrees:
        raise ConfigError(
            f"{quoted(wanted)} contradicts the row, which is torch {build}.",
            "Change the row's torch, or leave this out: torch and cuda choose the wheel.",
        )
    if parsed.url:
        return wanted
    return f"torch[{','.join(sorted(parsed.extras))}]" if parsed.extras else None
