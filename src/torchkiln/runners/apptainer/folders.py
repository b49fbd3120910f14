"""Manages the folder that contains a user's converted images and running jobs."""

import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln.errors import ConfigError, MachineError
from torchkiln.files import remove_folder, state_root
from torchkiln.wording import quoted

# Some shared filesystems keep each host's locks apart, so another host's job is left until it must be over.
OTHER_HOSTS_SECONDS = 7 * 24 * 3600


def this_host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


def own_folder(shared_folder: str | None = None) -> Path:
    """Return the path of this user's folder, without creating it. `shared_folder` is the row's setting."""
    if shared_folder is None:
        return state_root().absolute() / "apptainer"
    path = os.path.expanduser(os.path.expandvars(shared_folder))
    if "$" in path or not os.path.isdir(path):
        advice = "Name a folder that exists here and on the compute nodes, and set any variable that it uses."
        raise MachineError(f"slurm.shared_folder is {quoted(path)}, and there is no such folder.", advice)
    return Path(path).absolute() / f"torchkiln-{os.getuid()}"


def make_private(folder: Path) -> Path:
    """Create the folder for this user alone, as whoever can change an image in it can make a bad one pass."""
    if re.search(r'[:,%"\\\n]', str(folder)):
        advice = "Choose another with TORCHKILN_STATE, or with slurm.shared_folder."
        raise ConfigError(f"Apptainer and Slurm cannot take {quoted(str(folder))}, for its punctuation.", advice)
    folder.mkdir(parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise MachineError(f"{folder} belongs to another user.", "Choose another folder, or have it removed.")
    folder.chmod(0o700)
    return folder


@contextmanager
def job_folder(jobs: Path) -> Iterator[Path]:
    """Create a folder for one job, and keep it locked until the block ends or this process dies."""
    jobs.mkdir(exist_ok=True)
    folder = jobs / f"torchkiln-{this_host()}-{secrets.token_hex(6)}"
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir()
        yield folder


def remove_job_folder(folder: Path) -> None:
    remove_folder(folder)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def remove_dead_jobs(jobs: Path, remove: Callable[[Path], None]) -> None:
    """Remove the folders of jobs whose torchkiln process was killed."""
    for folder in filter(Path.is_dir, jobs.glob("torchkiln-*")):
        with suppress(FileNotFoundError):
            if f"-{this_host()}-" not in folder.name and time.time() - folder.stat().st_mtime < OTHER_HOSTS_SECONDS:
                continue
        with suppress(Timeout), FileLock(folder.with_suffix(".lock"), blocking=False):
            remove(folder)
