"""Imports the packages that an image is there for, each in a process of its own."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
from typing import Any, Iterable, Iterator

from .distributions import Distribution, name_in
from .isolation import Child

_AT_ONCE = int(os.environ.get("TORCHKILN_IMPORTS_AT_ONCE", "2"))  # scripts/gpu-trial has a machine to itself
# torch and torchvision are put to use elsewhere. The others are never imported by their users.
_LEFT_OUT = {"torch", "torchvision", "pip", "setuptools", "wheel"}


def asked_for(installed: dict[str, Distribution], named: Iterable[str]) -> list[str]:
    """Those that the row names, or that somebody installed by name."""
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
    """Those that were asked for, those that depend on torch, and Triton."""
    wanted = {*asked, "triton", "pytorch-triton"}
    for name, each in installed.items():
        if any(name_in(line) == "torch" and _is_for_users(line) for line in each.requires()):
            wanted.add(name)
    return [each for name, each in installed.items() if name in wanted and name not in _LEFT_OUT]


def requirements_of(distribution: Distribution) -> list[str]:
    """Less those of extras, which can run to hundreds, unless they are about torch."""
    return [line for line in distribution.requires() if "extra" not in line or name_in(line) == "torch"]


def try_each(modules: dict[str, str], seconds: float) -> Iterator[dict[str, Any]]:
    """`modules` gives the distribution of each. One that hangs is given up after `seconds`."""
    results = []
    running: list[tuple[str, Child]] = []
    waiting = list(modules)
    while waiting or running:
        while waiting and len(running) < _AT_ONCE:
            module = waiting.pop(0)
            running.append((module, Child(functools.partial(_import, module))))
        module, child = running.pop(0)
        yield {"trying": f"`import {module}`"}
        error = child.wait(time.monotonic() + seconds).error
        results.append({"module": module, "package": modules[module], "error": error})
    yield {"imports": results}


def _is_for_users(requirement: str) -> bool:
    """Not one of an extra such as `dev` or `test`."""
    marker = requirement.partition(";")[2]
    return "extra" not in marker or "torch" in marker


def _import(module: str) -> list[dict[str, Any]]:
    sys.argv = [""]  # some read it as they load
    importlib.import_module(module)
    return []
