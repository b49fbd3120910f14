"""Imports the packages that an image is there for, each in a process of its own: alone, and after torch."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import time
from typing import Any, Callable, Iterable, Iterator

from .distributions import Distribution, name_in, text_of
from .isolation import Child

_REACHED_TORCH = 117  # an exit code
_AT_ONCE = int(os.environ.get("TORCHKILN_IMPORTS_AT_ONCE", "2"))  # scripts/gpu-trial has a machine to itself
# torch and torchvision are put to use elsewhere. The others are never imported by their users.
_LEFT_OUT = {"torch", "torchvision", "pip", "setuptools", "wheel"}


def asked_for(installed: dict[str, Distribution], named: Iterable[str]) -> list[str]:
    """Return the packages that the row names, or that were installed by name and not as a dependency."""
    dependencies, parts = set(), set()
    for each in installed.values():
        for line in each.requires():
            if name_in(line).startswith(f"{each.name}-"):  # such as psycopg-binary, which only psycopg may import
                parts.add(name_in(line))
            if "extra" not in line:
                dependencies.add(name_in(line))
    # Only pip, from 20.2, marks what was asked for and nothing else. With the others, it is what nothing depends on.
    by_pip = {name for name, each in installed.items() if each.installer == "pip"}
    marked = {name for name in by_pip if os.path.exists(f"{installed[name].folder}/REQUESTED")}
    unknown = {name for name, each in installed.items() if each.installer} - (by_pip if marked else set())
    by_name = (marked | (unknown - dependencies)) - parts
    return sorted(by_name.union(named).intersection(installed))


def chosen(installed: dict[str, Distribution], asked: Iterable[str]) -> list[Distribution]:
    """Return the packages to import: those that were asked for, those that depend on torch, and Triton."""
    wanted = {*asked, "triton", "pytorch-triton"}
    for name, each in installed.items():
        if any(name_in(line) == "torch" and _is_for_users(line) for line in each.requires()):
            wanted.add(name)
    return [each for name, each in installed.items() if name in wanted and name not in _LEFT_OUT]


def requirements_of(distribution: Distribution) -> list[str]:
    """Return a package's requirements. Those of extras can run to hundreds, so only the ones on torch are kept."""
    return [line for line in distribution.requires() if "extra" not in line or name_in(line) == "torch"]


def try_each_alone(modules: dict[str, str], seconds: float) -> Iterator[dict[str, Any]]:
    """Import each module as `try_each` does, from a process that has not imported torch."""
    return _try_each(_import_alone, modules, seconds)


def try_each(modules: dict[str, str], seconds: float) -> Iterator[dict[str, Any]]:
    """Import each module for at most `seconds`, and yield the results last. `modules` gives each one's distribution."""
    return _try_each(_import, modules, seconds)


def _try_each(
    load: Callable[[str], list[dict[str, Any]]], modules: dict[str, str], seconds: float
) -> Iterator[dict[str, Any]]:
    results = []
    running: list[tuple[str, Child]] = []
    waiting = list(modules)
    while waiting or running:
        while waiting and len(running) < _AT_ONCE:
            module = waiting.pop(0)
            running.append((module, Child(functools.partial(load, module))))
        module, child = running.pop(0)
        yield {"trying": f"`import {module}`"}
        _, error, traceback = child.wait(time.monotonic() + seconds)
        if error and error.startswith(f"it exited with code {_REACHED_TORCH}"):
            error = None
        results.append({"module": module, "package": modules[module], "error": error, "traceback": traceback})
    yield {"imports": results}


def _is_for_users(requirement: str) -> bool:
    """Return whether a requirement applies to users, and not only to an extra such as `dev` or `test`."""
    marker = requirement.partition(";")[2]
    return "extra" not in marker or "torch" in marker


def _import(module: str) -> list[dict[str, Any]]:
    sys.argv = [""]  # some read it as they load
    importlib.import_module(module)
    return []


def _import_alone(module: str) -> list[dict[str, Any]]:
    """Import a module. If it imports torch before any other compiled package, the rest has been tried after torch."""
    harmless = _compiled_packages() | {"numpy"}

    def exit_at_torch(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[0].partition(".")[0] == "torch" and _compiled_packages() <= harmless:
            os._exit(_REACHED_TORCH)

    if sys.version_info >= (3, 8):
        sys.addaudithook(exit_at_torch)
    return _import(module)


def _compiled_packages() -> set[str]:
    return set(re.findall(r"-packages/(\w+)\S*\.so", text_of("/proc/self/maps")))
