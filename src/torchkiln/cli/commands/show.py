"""Implements `show`, which prints a row's Dockerfile and the buildx command that builds it."""

import shlex
from collections.abc import Sequence

from torchkiln.building.bases import Base, base_names
from torchkiln.building.builder import prepare
from torchkiln.building.spec import build_spec
from torchkiln.cli.terminal import Terminal
from torchkiln.files import remove_folder, state_dir
from torchkiln.lock.file import current_lock, missing_lock
from torchkiln.lock.network import host_network
from torchkiln.row import Row
from torchkiln.source_packages.wheel_cache import find_wheel


def show_builds(terminal: Terminal, rows: Sequence[Row]) -> int:
    documents = []
    for row in rows:
        lock = current_lock(row)
        if row.has_lock and lock is None:
            raise missing_lock(row)
        spec = build_spec(row, lock)
        state_dir("shown").chmod(0o700)  # the folder contains the logins of the host's indexes
        folder = state_dir("shown") / spec.recipe[:16]
        remove_folder(folder)
        # By name, not by digest, so that this needs no engine.
        bases = {name: Base("", name) for name in base_names(row)}
        workspace = prepare(spec, bases, host_network(row), folder)
        compiled = {wheel.name: find_wheel(wheel) for wheel in spec.wheels}
        if row.has_lock:
            workspace.add_packages(spec.pins, compiled)
        command = workspace.image_command()
        line = " \\\n  ".join([shlex.join(command[:3]), *map(shlex.quote, command[3:])])
        terminal.raw(f"# {row.id}: {folder / 'Dockerfile'}\n{spec.dockerfile}\n")
        for wheel in spec.wheels:
            variables = shlex.join(f"{name}={value}" for name, value in wheel.env.items()) or "no variables"
            lacking = "" if compiled[wheel.name] else " This machine lacks it: run `torchkiln build` first."
            terminal.raw(f"# The wheel {wheel.key} of {wheel.name} is compiled with {variables}.{lacking}\n")
        terminal.raw(f"# To build it by hand:\ncd {shlex.quote(str(row.root))} && {line}\n\n")
        documents.append({"id": row.id, "dockerfile": spec.dockerfile, "folder": str(row.root), "command": command})
    terminal.document({"rows": documents})
    return 0
