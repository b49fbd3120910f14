"""Runs in a build: installs /run/pins.txt under /out, so that the same wheels always make the same layer.

install.py small                         everything in /out/files
install.py large NAME==VERSION [VARIANT] bytecode apart, in /out/bytecode; VARIANT is a folder of the torch index
"""

from __future__ import annotations

import compileall
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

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


def settle(root: Path) -> None:
    """Fixes the times and modes of everything under `root`."""
    for path in [root, *root.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o111 else 0o644)
        os.utime(path, (FIXED_TIME, FIXED_TIME), follow_symlinks=False)


def move(path: Path, part: str) -> None:
    target = OUT / part / path.relative_to(FILES)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def main(kind: str, pin: str = "", variant: str | None = None) -> None:
    for part in ("files", "bytecode", "largest"):
        (OUT / part).mkdir(parents=True)
    install(variant)
    settle(FILES)  # before compiling, as bytecode records its source's time
    # Some packages ship files that do not compile, on purpose. pip passes over those too.
    compileall.compile_dir(f"{FILES}{SITE}", ddir=SITE, rx=re.compile("/tests/"), quiet=2, workers=0)
    if kind == "large":
        # Bytecode differs between builds of one Python, and must not take the libraries' layer with it.
        for cache in list(FILES.rglob("__pycache__")):
            move(cache, "bytecode")
    if pin.startswith("torch=="):
        # Docker compresses a layer on one core, and torch's is the one that every new release uploads.
        move(max(sorted(FILES.rglob("*")), key=lambda path: path.lstat().st_size), "largest")
    settle(OUT)


if __name__ == "__main__":
    main(*sys.argv[1:])
