"""Reads the metadata of the installed distributions. It does so by hand, as Python 3.7 has no importlib.metadata."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
import sys
import urllib.parse
from collections import defaultdict
from typing import Any, Iterator, NamedTuple

_LIBRARY = re.compile(r"\.so(\.\d+)*$")
# Many wheels ship these by accident, beside the package that they are for.
_STRAYS = {"test", "tests", "testing", "docs", "doc", "examples", "example", "benchmarks", "scripts", "tools", "setup"}
# Every model needs this module, which is loaded only with the first one. So the package imports on any torch.
_LOADED_LATE = {"transformers": "transformers.modeling_utils"}


class Distribution(NamedTuple):
    name: str
    version: str
    folder: str  # its metadata

    @property
    def root(self) -> str:
        return os.path.dirname(self.folder)

    @property
    def installer(self) -> str:
        return text_of(f"{self.folder}/INSTALLER").strip()

    @property
    def is_editable(self) -> bool:
        return bool(re.search(r'"editable":\s*true', text_of(f"{self.folder}/direct_url.json")))

    @property
    def editable_folder(self) -> str | None:
        """Return the folder of its source, if it is an editable install."""
        url = re.search(r'"file://([^"]+)"', text_of(f"{self.folder}/direct_url.json"))
        return urllib.parse.unquote(url.group(1)) if url and self.is_editable else None

    def has_changed(self, path: str) -> bool:
        """Return whether one of its files has another size than it was installed with."""
        name = os.path.relpath(path, os.path.realpath(self.root))
        size = re.search(rf"(?m)^{re.escape(name)},.*,(\d+)$", text_of(f"{self.folder}/RECORD"))
        return size is not None and int(size.group(1)) != os.path.getsize(path)

    def files(self) -> dict[str, str]:
        """Return the hash of each file in its RECORD, by its path from `root`, even if the file is gone."""
        rows = (line.rsplit(",", 2) for line in text_of(f"{self.folder}/RECORD").splitlines())
        return {row[0]: row[1] for row in rows if len(row) == 3}

    def libraries(self) -> list[str]:
        return [os.path.join(self.root, path) for path in self.files() if _LIBRARY.search(path)]

    def requires(self) -> list[str]:
        headers = text_of(f"{self.folder}/METADATA").partition("\n\n")[0]
        # An egg lists its extras after the rest, each under a [heading].
        of_an_egg = text_of(f"{self.folder}/requires.txt").partition("\n[")[0]
        lines = re.findall(r"(?m)^Requires-Dist: *(.+)$", headers) + re.findall(r"(?m)^\w.*$", of_an_egg)
        return [line.strip() for line in lines]

    def commands(self) -> list[str]:
        section = text_of(f"{self.folder}/entry_points.txt").partition("[console_scripts]")[2].partition("\n[")[0]
        return re.findall(r"(?m)^\s*([\w.-]+)\s*=", section)

    def modules(self) -> list[str]:
        """Return the modules that its users import: the one that has its name, or else all of its public ones."""
        public = _public(_outermost_modules(self.files())) or _public(text_of(f"{self.folder}/top_level.txt").split())
        namesake = self.name.replace("-", "_")
        if not public and self.is_editable and importlib.util.find_spec(namesake):
            return [namesake]
        modules = [name for name in public if normalised(name) == self.name] or public
        late = _LOADED_LATE.get(self.name)
        if late and late.replace(".", "/") + ".py" in self.files():
            modules.append(late)
        return modules


def text_of(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    return normalised(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])


def every_distribution() -> Iterator[Distribution]:
    for root in dict.fromkeys(sys.path):
        for folder in sorted(glob.glob(f"{glob.escape(root)}/*-info")):
            match = re.fullmatch(r"(\w[^-]*)(?:-([^-]+).*)?\.(dist|egg)-info", os.path.basename(folder))
            if match:
                yield Distribution(normalised(match.group(1)), match.group(2) or "0", folder)


def installed() -> dict[str, Distribution]:
    """Return the installed distributions by name. Of two with one name, the first on sys.path counts, as on import."""
    found: dict[str, Distribution] = {}
    for each in every_distribution():
        found.setdefault(each.name, each)
    return found


def dependencies(installed: dict[str, Distribution], roots: list[str]) -> dict[str, list[str]]:
    """Return each distribution's requirements. Those of extras can run to hundreds, so unused ones are left out."""
    found = {name: each.requires() for name, each in installed.items()}
    lines = [*roots, *(line for own in found.values() for line in own)]
    with_extras = {name_in(line) for line in lines if "[" in line.partition(";")[0]}
    return {
        name: [line for line in own if name in with_extras or "extra" not in line.partition(";")[2]]
        for name, own in found.items()
    }


def module_owners(installed: dict[str, Distribution]) -> dict[str, str]:
    """Return the distribution of each top-level module. A namespace that several share has none."""
    owners = defaultdict(set)
    for each in installed.values():
        for path in each.files():
            top_level = re.match(r"(\w+)(/|\.py$|\..*so$)", path)
            if top_level and _is_public(top_level.group(1)):
                owners[top_level.group(1)].add(each.name)
    return {module: min(names) for module, names in owners.items() if len(names) == 1}


def editable_folders(installed: dict[str, Distribution]) -> dict[str, str]:
    """Return the source folder of each editable install, with those of `setup.py develop`."""
    folders = {name: each.editable_folder or "" for name, each in installed.items()}
    for root in sys.path:
        for link in glob.glob(f"{glob.escape(root)}/*.egg-link"):
            folders[normalised(os.path.basename(link)[: -len(".egg-link")])] = text_of(link).partition("\n")[0]
    return {name: folder for name, folder in folders.items() if folder}


def clashes() -> list[dict[str, Any]]:
    """Return the distributions in one folder that have the same name, or own one file with different contents."""
    namesakes: dict[tuple[str, str], list[Distribution]] = defaultdict(list)
    claims: dict[tuple[str, str], dict[str, Distribution]] = defaultdict(dict)
    for each in every_distribution():
        namesakes[each.root, each.name].append(each)
        for path, checksum in each.files().items():
            if checksum and _is_code_of_a_package(path):
                claims[each.root, path].setdefault(checksum, each)

    found: dict[tuple[str, ...], str | None] = {}
    for group in namesakes.values():
        # An egg's metadata often lies beside the wheel's that it was made into.
        versions = sorted({each.version for each in group if each.version != "0"})
        if len(versions) > 1:
            found[tuple(f"{group[0].name}=={version}" for version in versions)] = None
    for (_, path), owners in claims.items():
        if len({each.name for each in owners.values()}) > 1:
            found.setdefault(tuple(sorted(f"{each.name}=={each.version}" for each in owners.values())), path)
    return [{"distributions": names, "path": path} for names, path in found.items()]


def _is_code_of_a_package(path: str) -> bool:
    """Return whether a path is a package's code, other than the `__init__.py` that a namespace's parts share."""
    package, _, rest = path.partition("/")
    is_code = rest.endswith(".py") or bool(_LIBRARY.search(rest))
    return is_code and _is_public(package) and os.path.basename(rest) != "__init__.py"


def _public(modules: list[str]) -> list[str]:
    return [name for name in modules if all(map(_is_public, name.split(".")))]


def _is_public(name: str) -> bool:
    return name.isidentifier() and not name.startswith("_") and name not in _STRAYS


def _outermost_modules(files: dict[str, str]) -> list[str]:
    """Return the top-level modules among these files, and packages in a namespace, such as google.protobuf."""
    packages = {os.path.dirname(path) for path in files if path.endswith("/__init__.py")}
    found = set()
    for path in files:
        parts = path.split("/")
        folders = ["/".join(parts[:depth]) for depth in range(1, len(parts))]
        outermost = next((folder for folder in folders if folder in packages), None)
        if outermost:
            found.add(outermost.replace("/", "."))
        elif not folders and re.fullmatch(r"\w+\.(py|(cpython-[\w-]+|abi3)\.so)", path):
            found.add(path.partition(".")[0])
    return sorted(found)
