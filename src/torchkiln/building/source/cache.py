"""Compiled wheels on this machine, by their keys. They cost hours, so they do not share the layers' size limit.

A pull request's run has a folder of its own, which no other run reads.
"""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln.building.source.spec import WheelSpec
from torchkiln.building.source.trust import is_pull_request
from torchkiln.errors import MachineError
from torchkiln.files import remove_folder, state_dir
from torchkiln.layers.cache import file_digest

UNUSED_DAYS = 90
TRUSTED, OF_PULL_REQUESTS = "kept", "pull-requests"


def wheel_lock(key: str) -> FileLock:
    """So that two runs do not compile one wheel, and none removes it while another takes it."""
    return FileLock(state_dir("wheels", "locks") / key, thread_local=False)


def find_wheel(key: str) -> Path | None:
    """A damaged one counts as missing."""
    for parent in dict.fromkeys([TRUSTED, _own_folder()]):
        folder = state_dir("wheels", parent) / key
        for wheel in folder.glob("*.whl"):
            with suppress(FileNotFoundError):
                if (folder / "digest").read_bytes() == file_digest(wheel).encode():
                    os.utime(folder)
                    return wheel
    return None


def find_wheels(wheels: Iterable[WheelSpec]) -> dict[str, Path]:
    """By name, for a build that needs them all."""
    found = {}
    for wheel in wheels:
        path = find_wheel(wheel.key)
        if path is None:
            advice = "`torchkiln build` compiles it, or takes it from the registry."
            raise MachineError(f"This machine has no wheel of {wheel.name} for this row.", advice)
        found[wheel.name] = path
    return found


def keep_wheel(key: str, wheel: Path) -> Path:
    """Moves it into the cache. The caller holds its lock."""
    folder = state_dir("wheels", _own_folder()) / key
    remove_folder(folder)
    folder.mkdir()
    kept = Path(shutil.move(wheel, folder / wheel.name))
    (folder / "digest").write_text(file_digest(kept))
    return kept


def forget_wheel(wheel: Path) -> None:
    """Remove one that `find_wheel` gave. The caller holds its lock."""
    remove_folder(wheel.parent)


def remove_wheels(unused_days: float) -> int:
    """Those that no run has taken for so long. Counts them."""
    removed = 0
    for folder in [each for parent in (TRUSTED, OF_PULL_REQUESTS) for each in state_dir("wheels", parent).iterdir()]:
        with suppress(Timeout, FileNotFoundError), wheel_lock(folder.name).acquire(timeout=0):
            if time.time() - folder.stat().st_mtime >= unused_days * 86400:
                remove_folder(folder)
                removed += 1
    return removed


def _own_folder() -> str:
    return OF_PULL_REQUESTS if is_pull_request() else TRUSTED
