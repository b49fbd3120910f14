"""Commands that cannot start, as after an environment was copied from another stage of a build."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from typing import Iterable

from .distributions import Distribution

# The commands that users type most, with the package that each needs.
_ESSENTIAL = {"torchrun": "torch", "pip": "pip", "pip3": "pip"}
_HAS_PACKAGE = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"


def dead_scripts(installed: Iterable[Distribution]) -> dict[str, str]:
    """Why each cannot start, by its path. Only those of packages: Debian ships scripts for a Python that is absent."""
    names = {*_ESSENTIAL, *(name for each in installed for name in each.commands())}
    found = {}
    for name in sorted(names):
        path = shutil.which(name) or shutil.which(name, mode=os.F_OK)
        obstacle = path and (why_not_runnable(path) or _lacks_its_package(path, _ESSENTIAL.get(name)))
        if path and obstacle:
            found[path] = obstacle
    return found


def why_not_runnable(command: str) -> str | None:
    path = shutil.which(command)
    if path is None:
        return "is not executable" if shutil.which(command, mode=os.F_OK) else "is not there"
    interpreter = interpreter_of(path)
    if interpreter and not shutil.which(interpreter):
        return f"names {interpreter!r}, which is not there"
    return None


def interpreter_of(script: str) -> str | None:
    """Return the program that a script's first lines name."""
    try:
        with open(script, "rb") as file:
            start = os.fsdecode(file.read(1024))
    except OSError:
        return None
    # pip and uv go through a shell where the path is long or has a space.
    through_shell = re.match(r"#!/bin/sh\n'''exec' (?:'(/[^']+)'|\"(/[^\"$]+)\"|(/\S+)) ", start)
    direct = re.match(r"#! *(?:\S*/env +(?:-S +)?)?([^ \t\n]+)", start)
    match = through_shell or direct
    return next(filter(None, match.groups())) if match else None


def _lacks_its_package(script: str, package: str | None) -> str | None:
    python = shutil.which(interpreter_of(script) or "")
    if not package or not python or python == sys.executable or not os.path.basename(python).startswith("python"):
        return None
    try:
        done = subprocess.run([python, "-c", _HAS_PACKAGE, package], cwd="/", capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return f"names {python}, which does not start"
    return f"names {python}, which has no {package}" if done.returncode else None
