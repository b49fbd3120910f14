"""Reads a requirements file in pip's format, and the files that it includes."""

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.errors import MOST_MISTAKES, ConfigError
from torchkiln.files import find, read_text
from torchkiln.matrix.dependencies import pyproject
from torchkiln.matrix.dependencies.declared import (
    OWN_CODE,
    Declared,
    guess_name,
    is_torch_index,
    pin_in,
    split_marker,
)
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch
from torchkiln.matrix.requirements import name_of, requirement
from torchkiln.wording import quoted

_OPTION = re.compile(r"(--[a-z-]+|-[A-Za-z])[=\s]*(.*)")
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_SETTINGS = {"--index-url": "UV_DEFAULT_INDEX", "--extra-index-url": "UV_INDEX", "--trusted-host": "UV_INSECURE_HOST"}
_WITHOUT_EFFECT = ("--require-hashes", "--prefer-binary", "--only-binary", "--no-binary", "--pre", "--use-feature")
_FOLDER = re.compile(r"(?:[\w.-]+\s*@\s*)?(?:file:(?://)?)?(?P<path>[^\[\]:@]+?)(?:\[(?P<extras>[^\]]*)\])?(?:#.*)?")


class RequirementsReader:
    def __init__(self, root: Path, declared: Declared) -> None:
        """Prepare to read into `declared`. `root` is the folder that pip would run in."""
        self.root, self.declared = root, declared
        self._seen: set[tuple[Path, bool]] = set()
        self._unread: list[tuple[Path, bool]] = []  # each path, and whether it is a constraints file
        self._projects: list[tuple[Path, list[str]]] = []  # each with its extras

    def read(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._include(path, False)
        while self._unread or self._projects:  # each may name more
            if self._unread:
                self._read_file(*self._unread.pop(0))
            else:
                self._add_dependencies_of(*self._projects.pop(0))

    def _read_file(self, path: Path, constrains: bool) -> None:
        mistakes = self.declared.mistakes
        for number, line in _logical_lines(read_text(path)):
            if len(mistakes) >= MOST_MISTAKES:
                return
            try:
                self._read_line(path, line, constrains)
            except ConfigError as error:
                mistakes.append(ConfigError(f"{path.name}, line {number}: {error.message}", error.hint))

    def _include(self, path: Path, constrains: bool) -> None:
        if (path.resolve(), constrains) not in self._seen:
            self._seen.add((path.resolve(), constrains))
            self._unread.append((path.resolve(), constrains))

    def _read_line(self, path: Path, line: str, constrains: bool) -> None:
        typed, *options = re.split(r"(?:^|\s)(?=--[a-z]|-[A-Za-z])", line)
        hashes = set()
        for each in options:
            match = _OPTION.fullmatch(each.strip())
            assert match, "the line was split before it"
            option, value = _LONG_NAMES.get(match[1], match[1]), match[2].strip("\"'")
            if option == "--editable":
                typed = match[2] if ";" in value else value
            elif option in ("--requirement", "--constraint"):
                if "://" in value:
                    raise ConfigError(f"{match[1]} names a URL, whose content could change.", "Commit a copy of it.")
                self._include(find(path.parent, value), option == "--constraint")
            elif option == "--hash":
                hashes.update(re.findall(r"^sha256:([0-9a-f]{64})$", value.lower()))
            else:
                self._read_setting(option, value)
        typed = typed.strip()
        if not typed or self._read_folder(path, typed, constrains):
            return
        if not constrains:
            self.declared.require(typed)
        elif guess_name(typed) not in self.declared.selection.leave_out:
            self.declared.constraints.append(requirement(typed))
        if hashes:
            self._note_hashes(typed, hashes)

    def _note_hashes(self, typed: str, hashes: set[str]) -> None:
        """Record the hashes that a pin allows. Those of torch and its wheels are ignored, as the row chooses them."""
        name, selection = guess_name(typed), self.declared.selection
        if name in selection.leave_out or goes_with_torch(name) or not selection.marker_applies(split_marker(typed)[1]):
            return
        wanted = Requirement(requirement(typed))
        if wanted.url:
            self.declared.hashes.setdefault(f"{name} @ {wanted.url}", set()).update(hashes)
        elif version := pin_in(wanted):
            self.declared.hashes.setdefault(f"{name}=={version}", set()).update(hashes)

    def _read_setting(self, option: str, value: str) -> None:
        """Note a pip option that can be ignored, or raise ConfigError for one that a lock cannot honour."""
        line = quoted(f"{option} {value}".strip())
        url = value if "/" in value else f"//{value}/"  # --trusted-host has only a host
        if option in (*_SETTINGS, "--find-links") and is_torch_index(url):
            self.declared.left_out.append(f"{line} is PyTorch's index, and the row's `cuda` chooses the build")
        elif option in _WITHOUT_EFFECT:
            self.declared.left_out.append(f"{line} has no effect on the row's lock")
        elif option in _SETTINGS:
            raise ConfigError(
                f"{line} is a setting of the machine, as a lock names no index.",
                f"Delete the line, and set {_SETTINGS[option]} to that, or {option[2:]} in pip.conf. "
                "A mirror of PyTorch's index goes in `torch_index`.",
            )
        elif option == "--find-links":
            advice = "Delete the line, and give each wheel's URL in `packages`, or set UV_INDEX to an index with them."
            raise ConfigError(f"{line} is a list of files, which a lock cannot name.", advice)
        else:
            requirement(option)  # this raises the error for an unknown option

    def _read_folder(self, path: Path, line: str, constrains: bool) -> bool:
        """Handle a line that names a project's folder, such as the `-e .` of `uv export`. Return whether it was one."""
        typed, marker = split_marker(line)
        match = _FOLDER.fullmatch(typed) if len(typed) < 1000 else None
        if not match or re.search(r"\.(whl|zip|tar\.gz|tgz|txt)$", match["path"]):
            return False
        name = match["path"].replace("\\", "/")
        folders = [start / name for start in (path.parent, self.root)]
        if not (name.startswith(".") or (("/" in name or "file:" in typed) and any(map(Path.is_dir, folders)))):
            return False
        if self.declared.selection.marker_applies(marker) and not constrains:
            self.declared.left_out.append(f"The folder {quoted(typed)} {OWN_CODE}")
            extras = [str(canonicalize_name(extra)) for extra in re.findall(r"[\w.-]+", match["extras"] or "")]
            found = [folder / pyproject.NAME for folder in folders if (folder / pyproject.NAME).is_file()]
            self._projects += [(file.resolve(), extras) for file in found[:1]]
            if not found:
                self.declared.left_out.append(f"What {quoted(typed)} depends on is not read, with no {pyproject.NAME}")
        return True

    def _add_dependencies_of(self, path: Path, extras: list[str]) -> None:
        """Add a local project's dependencies, except those that a pin in the requirements files already satisfies."""
        declared, own = self.declared, Declared(self.declared.selection)
        lines = [line for line in declared.requirements if declared.selection.marker_applies(split_marker(line)[1])]
        named = {name_of(line): Requirement(line) for line in lines if line not in declared.overridable}
        try:
            reader = pyproject.PyprojectReader(path, own, named)
            if why := reader.why_unlisted():
                declared.left_out.append(f"What the project depends on is not read: {why.rstrip('.')}")
                reader.read_indexes()
                declared.add_indexes_of(own)
                return
            reader.read(extras)
        except ConfigError as error:
            declared.mistakes.append(error)
            return
        added = [line for line in own.requirements if not _is_met(Requirement(line), named.get(name_of(line)))]
        declared.overridable |= set(added).difference(declared.requirements)
        declared.requirements += added
        declared.mistakes += own.mistakes
        declared.unlockable += own.unlockable
        declared.add_indexes_of(own)
        declared.is_project = True
        pyproject.read_uv_rules(reader.top_document, declared)
        for file in reader.files:
            self._include(file, False)


def _is_met(wanted: Requirement, given: Requirement | None) -> bool:
    if given is None or not wanted.extras <= given.extras:
        return False
    pin = pin_in(given)
    return not wanted.specifier or bool(pin and wanted.specifier.contains(pin, prereleases=True))


def _logical_lines(text: str) -> list[tuple[int, str]]:
    """Return each non-empty line with its number, after removing comments and joining continuations."""
    lines, joined, first = [], "", 0
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        content = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].rstrip()
        first = first if joined else number
        joined += content.removesuffix("\\")
        if not content.endswith("\\"):
            lines += [(first, joined.strip())] if joined.strip() else []
            joined = ""
    return lines
