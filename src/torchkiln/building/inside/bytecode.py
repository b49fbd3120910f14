"""Runs in a build: compiles the sources of a layer that the host has made, just as install.py would have.

It leaves /out/bytecode, and /out/outline as the host sent it.
"""

import importlib
import sys
import tarfile
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, "/run/torchkiln")
    install = importlib.import_module("install")
    for part in ("files", "bytecode", "outline"):  # so that no layer is empty, and left out
        Path(f"{install.OUT / part}{install.SITE}").mkdir(parents=True)
    with tarfile.open("/run/sources.tar.gz", "r|gz", encoding="utf-8") as sources:
        for entry in sources:
            path = install.OUT / entry.name
            content = sources.extractfile(entry)
            if content:
                path.write_bytes(content.read())
            else:
                path.mkdir(exist_ok=True)
    install.compile_sources()
    for cache in [entry for entry in install.tree(install.FILES) if entry.name == "__pycache__"]:
        install.move(cache, "bytecode")
    for part in ("bytecode", "outline"):
        for entry in install.tree(install.OUT / part):
            install.settle(entry)
