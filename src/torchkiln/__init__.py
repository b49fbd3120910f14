"""Builds a PyTorch image for each CUDA and torch pair, trains in it on the GPU, and publishes it if that passed."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln.errors import ConfigError, ImageError, KilnError, MachineError, RegistryError
from torchkiln.matrix import load, select
from torchkiln.row import Row

if TYPE_CHECKING:
    from invoke import Collection

__all__ = [
    "ConfigError",
    "ImageError",
    "KilnError",
    "MachineError",
    "RegistryError",
    "Row",
    "add_sessions",
    "load",
    "select",
    "task_collection",
]


# nox and invoke are slow to import, so each function imports its tool only when it is called.
def add_sessions(file: str | os.PathLike[str] = "versions.toml") -> None:
    """Register a `build-cudaX.Y` nox session for each CUDA version in the file. Call this in a noxfile."""
    from torchkiln.cli.sessions import register

    register(Path(file))


def task_collection() -> "Collection":
    """Return torchkiln's invoke tasks. In a tasks.py, write `ns = torchkiln.task_collection()`."""
    from torchkiln.cli.tasks import collection

    return collection()
