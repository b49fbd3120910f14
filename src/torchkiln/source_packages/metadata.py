"""Reads a source package's name and dependencies from its files, without running any of its code."""

import ast
import configparser
import posixpath
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import tomli
from packaging.metadata import parse_email
from packaging.utils import canonicalize_name

from torchkiln.errors import ConfigError
from torchkiln.files import MAX_BYTES

BUILD_FILES = ("setup.py", "pyproject.toml")
# CUDA files in these folders are not the package's own kernels.
_NOT_ITS_OWN = re.compile(r"(^|/)(third[_-]?party|3rdparty|tests?|examples?|benchmarks?|docs?)/")

_CONSTANTS = (str, list, tuple, dict)


@dataclass(frozen=True)
class Tree:
    """Gives access to the files of a source package, in a folder or in an archive."""

    paths: tuple[str, ...]
    read: Callable[[str], bytes]  # returns empty bytes for a missing file

    @classmethod
    def of_folder(cls, folder: Path, paths: Iterable[str] = ()) -> "Tree":
        def read(path: str) -> bytes:
            with suppress(OSError, ValueError):
                if (folder / path).is_file() and (folder / path).resolve().is_relative_to(folder.resolve()):
                    with (folder / path).open("rb") as file:
                        return file.read(MAX_BYTES)
            return b""

        return cls(tuple(paths), read)

    def below(self, folder: str) -> "Tree":
        prefix = f"{folder}/" if folder else ""
        paths = tuple(path.removeprefix(prefix) for path in self.paths if path.startswith(prefix))
        return Tree(paths, lambda path: self.read(prefix + path))

    def text(self, path: str) -> str:
        return self.read(posixpath.normpath(path)).decode("utf-8-sig", "replace")


@dataclass(frozen=True)
class Metadata:
    name: str  # canonical; empty if the files do not declare it
    requires: list[str] | None  # in the form of Requires-Dist; None if only running setup.py would reveal them
    build_requires: list[str]
    likely_requires: list[str]  # the lines of its requirements.txt
    has_cuda_files: bool
    requires_python: str
    needs_torch_to_build: bool


class SetupPy:
    """Reads the constants in a setup.py without running it, because most need torch or nvcc to run."""

    def __init__(self, text: str) -> None:
        self._module = ast.Module([], [])
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those about invalid escapes in strings
            self._module = ast.parse(text)
        calls = (node for node in ast.walk(self._module) if isinstance(node, ast.Call))
        self._calls = [call for call in calls if _name_of(call.func) == "setup"]

    def uses(self, name: str) -> bool:
        """Return whether the code uses this name. Only importing it does not count."""
        return any(_name_of(node) == name for node in ast.walk(self._module))

    @property
    def imports_torch(self) -> bool:
        """Return whether torch is imported at the top level, so that setup.py cannot run at all without it."""
        names = [alias.name for node in self._module.body if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in self._module.body if isinstance(node, ast.ImportFrom)]
        return any(name.partition(".")[0] == "torch" for name in names)

    def argument(self, name: str, absent: object = None) -> object:
        """Return the constant that every setup() call passes for this argument, `absent` if none does, or else None."""
        found = [self._argument(call, name, absent) for call in self._calls]
        return found[0] if found and all(each == found[0] for each in found) else None

    def _argument(self, call: ast.Call, name: str, absent: object) -> object:
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        if name not in given:
            return None if None in given else absent  # the key of a **dict is None
        node = given[name]
        return self._variable(node.id) if isinstance(node, ast.Name) else _constant(node)

    def _variable(self, name: str) -> object:
        """Return the constant of a variable that is assigned once, at the top level, or else None.

        A list or a dict counts only if nothing but setup() uses it, because other code could change it.
        """
        uses = [node for node in ast.walk(self._module) if isinstance(node, ast.Name) and node.id == name]
        if sum(not isinstance(use.ctx, ast.Load) for use in uses) != 1:
            return None
        for node in self._module.body:
            if isinstance(node, ast.Assign) and any(target in uses for target in node.targets):
                value = _constant(node.value)
                return value if isinstance(value, str) or len(uses) == 1 + len(self._calls) else None
        return None


def read_metadata(tree: Tree) -> Metadata:
    """Return what a source declares in its pyproject.toml, PKG-INFO, setup.py and setup.cfg."""
    try:
        pyproject = tomli.loads(tree.text("pyproject.toml"))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"The source's pyproject.toml is not valid TOML: {error}") from None
    project, setup, config = _table(pyproject, "project"), SetupPy(tree.text("setup.py")), _setup_cfg(tree)
    info, _ = parse_email(tree.read("PKG-INFO"))
    names = [project.get("name"), info.get("name"), setup.argument("name"), config.get("metadata", {}).get("name")]

    requires = _from_pyproject(pyproject, tree)
    if requires is None:
        requires = _from_sdist(info, tree)
    if requires is None:
        requires = _from_setup(setup, config)
    build_requires = _lines(_table(pyproject, "build-system").get("requires")) or []
    build_requires += _lines(setup.argument("setup_requires") or config.get("options", {}).get("setup_requires")) or []
    pythons = [project.get("requires-python"), info.get("requires_python"), setup.argument("python_requires")]
    declares_torch = any(re.match(r"torch(?![\w.-])", line) for line in build_requires)
    own_files = [path for path in tree.paths if not _NOT_ITS_OWN.search(path)]
    return Metadata(
        name=next((canonicalize_name(name) for name in names if _is_name(name)), ""),
        requires=requires,
        build_requires=build_requires,
        likely_requires=[line for line in _lines(tree.text("requirements.txt")) or () if line[0].isalnum()],
        has_cuda_files=any(path.endswith(".cu") for path in own_files) or setup.uses("CUDAExtension"),
        requires_python=next((each for each in pythons if isinstance(each, str)), ""),
        needs_torch_to_build=setup.imports_torch
        or (declares_torch and any(path.endswith((".cu", ".cpp", ".cc")) for path in own_files)),
    )


def _from_pyproject(pyproject: Mapping[str, Any], tree: Tree) -> list[str] | None:
    project = _table(pyproject, "project")
    if not project:
        return None
    required = project.get("dependencies", [])
    if "dependencies" in (_lines(project.get("dynamic")) or ()):
        files = _lines(_table(pyproject, "tool", "setuptools", "dynamic", "dependencies").get("file"))
        required = files and "\n".join(map(tree.text, files))
    return _with_extras(required, project.get("optional-dependencies"))


def _from_sdist(info: Mapping[str, Any], tree: Tree) -> list[str] | None:
    """Return the dependencies that an sdist recorded when it was made. The compiled wheel is checked against them."""
    if "requires_dist" in info:
        return list(info["requires_dist"])
    eggs = [posixpath.dirname(path) for path in tree.paths if re.fullmatch(r"(\w+/)?[^/]+\.egg-info/PKG-INFO", path)]
    if info.get("name") and eggs:
        # Each heading is [extra], [:marker] or [extra:marker].
        plain, *rest = re.split(r"(?m)^\[(.*)\]\s*$", tree.text(f"{eggs[0]}/requires.txt"))
        return _with_extras(plain, dict(zip(rest[::2], rest[1::2], strict=True)))
    is_complete = info.get("metadata_version", "") >= "2.2" and "requires-dist" not in str(info.get("dynamic")).lower()
    return [] if is_complete else None


def _from_setup(setup: SetupPy, config: Mapping[str, Mapping[str, str]]) -> list[str] | None:
    in_config = config.get("options", {}).get("install_requires", "")
    if in_config.strip().startswith("file:"):
        return None
    extras = setup.argument("extras_require") or config.get("options.extras_require")
    return _with_extras(setup.argument("install_requires", absent=in_config), extras)


def _with_extras(required: object, extras: object) -> list[str] | None:
    lines = _lines(required)
    if lines is None or not isinstance(extras, Mapping):
        return lines
    for heading, entries in extras.items():
        extra, _, condition = str(heading).partition(":")
        for line in _lines(entries) or ():
            requirement, _, marker = line.partition(";")
            conditions = [f"({each})" for each in (marker, condition, extra and f'extra == "{extra}"') if each.strip()]
            lines.append(f"{requirement} ; {' and '.join(conditions)}")
    return lines


def _lines(value: object) -> list[str] | None:
    """Return the non-empty lines, without comments, of a string or a list of strings. Return None for other types."""
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(each, str) for each in entries):
        return None
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for entry in entries for line in entry.splitlines())
    return list(filter(None, lines))


def _table(document: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    for key in keys:
        document = document[key] if isinstance(document.get(key), dict) else {}
    return document


def _setup_cfg(tree: Tree) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read_string(tree.text("setup.cfg"))
        return {name: dict(parser.items(name)) for name in parser.sections()}
    return {}


def _is_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", name, re.ASCII))


def _name_of(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def _constant(node: ast.expr) -> object:
    with suppress(ValueError, TypeError, RecursionError):
        value = ast.literal_eval(node)
        return value if isinstance(value, _CONSTANTS) else None
    return None
