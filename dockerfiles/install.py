"""Runs in a build: installs /run/pins.txt under /out, so that the same wheels always make the same layer.

install.py small                         everything in /out/files
install.py large NAME==VERSION [VARIANT] bytecode apart, in /out/bytecode; VARIANT is a folder of the torch index
"""

from __future__ import annotations

import contextlib
import gc
import json
import multiprocessing
import os
import py_compile
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Iterator

OUT = Path("/out")
FILES = OUT / "files"
SITE = sysconfig.get_path("purelib")
# Not zero: a zip file cannot hold a date before 1980, and people zip installed packages.
FIXED_TIME = 946684800


def install(variant: str | None) -> None:
    secret, ca = Path("/run/secrets/torchkiln-index"), Path("/run/secrets/torchkiln-ca")
    settings = json.loads(secret.read_text()) if secret.exists() else {}
    # The base's own uv settings would change what is installed.
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env.update(settings.get("env", {}))
    if variant:
        env.update(UV_DEFAULT_INDEX=f"{settings['torch_index']}/{variant}", UV_INDEX="")
    if ca.exists():
        env["SSL_CERT_FILE"] = str(ca)
    command = ["/run/torchkiln/uv", "pip", "install", "--no-config", "--no-cache", "--no-deps", "--require-hashes"]
    # Every file is held to its hash, so it is safe to take it from whichever index has it.
    command += [
        "--index-strategy",
        "unsafe-first-match",
        "--python",
        sys.executable,
        "--prefix",
        f"{FILES}{sys.prefix}",
    ]
    if subprocess.run([*command, "-r", "/run/pins.txt"], env=env).returncode:
        sys.exit(1)
    for leftover in FILES.glob(f"{sys.prefix[1:]}/.lock"):
        leftover.unlink()


def tree(root: Path) -> Iterator[os.DirEntry[str]]:
    """As Path.rglob("*"), which takes seconds over torch's headers."""
    for entry in list(os.scandir(root)):
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from tree(Path(entry))


def settle(entry: os.DirEntry[str]) -> None:
    if not entry.is_symlink():
        mode = entry.stat().st_mode & 0o7777
        usual = 0o755 if mode & 0o111 else 0o644
        if mode != usual:
            os.chmod(entry, usual)
    os.utime(entry, (FIXED_TIME, FIXED_TIME), follow_symlinks=False)


def compile_source(path: str) -> None:
    os.utime(path, (FIXED_TIME, FIXED_TIME))  # bytecode records its source's time
    # Some packages ship files that do not compile, on purpose. pip passes over those too.
    with contextlib.suppress(py_compile.PyCompileError):
        py_compile.compile(path, dfile=path[len(str(FILES)) :], doraise=True)


def compile_sources() -> None:
    sources = [entry.path for entry in tree(FILES) if entry.name.endswith(".py") and entry.is_file()]
    sources = sorted(path for path in sources if path.startswith(f"{FILES}{SITE}/") and "/tests/" not in path)
    gc.disable()  # the compiler leaves no cycles
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), len(sources) // 100 + 1)) as pool:
        pool.map(compile_source, sources, chunksize=25)


def move(entry: os.DirEntry[str], part: str) -> None:
    target = OUT / part / Path(entry).relative_to(FILES)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.rename(entry, target)


def main(kind: str, pin: str = "", variant: str | None = None) -> None:
    for part in ("files", "bytecode", "largest"):
        (OUT / part).mkdir(parents=True)
    install(variant)
    compile_sources()
    installed = list(tree(FILES))
    if pin.startswith("torch=="):
        # Docker compresses a layer on one core, and torch's is the one that every new release uploads.
        files = (entry for entry in installed if entry.is_file() and not entry.name.endswith(".pyc"))
        move(max(files, key=lambda entry: (entry.stat(follow_symlinks=False).st_size, entry.path)), "largest")
    if kind == "large":
        # Bytecode differs between builds of one Python, and must not take the libraries' layer with it.
        for cache in (entry for entry in installed if entry.name == "__pycache__"):
            move(cache, "bytecode")
    for entry in tree(OUT):
        settle(entry)


if __name__ == "__main__":
    main(*sys.argv[1:])
