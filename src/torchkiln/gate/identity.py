"""Names a gate, so that a receipt from another one is not taken for a pass of this one."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

from torchkiln.gate.rig import portable_bytes
from torchkiln.gate.training import training_files
from torchkiln.matrix.row import Claims

PACKAGE = Path(__file__).resolve().parents[1]
SUFFIXES = (".py", ".sh", ".cu", ".cpp", ".toml", ".json")
# A verdict is the same on every runner, so a change to one retests nothing. Any other new file counts by default.
RUNNERS = ("devices.py", "docker", "kubernetes")


def gate_id(claims: Claims) -> str:
    claimed = {**asdict(claims), "waive": sorted(set(claims.waive)), "target_gpus": sorted(set(claims.target_gpus))}
    return hashlib.sha256((code_id(PACKAGE) + json.dumps(claimed, sort_keys=True)).encode()).hexdigest()


@cache
def code_id(package: Path) -> str:
    files = {f"train/{name}": content for name, content in training_files().items()}
    for path in [*(package / "gate").rglob("*"), package / "matrix/compat.py", package / "matrix/check_names.py"]:
        name = path.relative_to(package)
        if path.suffix in SUFFIXES and not path.name.startswith(".") and name.parts[1] not in RUNNERS:
            files[name.as_posix()] = portable_bytes(path)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
