"""Starts a runner's programs on this machine, and writes the files that they need."""

import os
import platform
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln.errors import MachineError
from torchkiln.runners.base import Outcome
from torchkiln.target import Architecture

OUTPUT_TAIL = 8 * 1024 * 1024
LOG = "output.log"


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def run_process(
    command: Sequence[str], folder: Path, env: Mapping[str, str], stop: threading.Event, timeout: float | None = None
) -> Outcome:
    """Run a command in `folder`, which gets its log, and then end all that it started.

    Setting `stop` raises KeyboardInterrupt.
    """
    with (folder / LOG).open("wb") as log:
        try:
            process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:  # as a shell would answer
            return Outcome(127 if isinstance(error, FileNotFoundError) else 126, str(error))
    started = time.monotonic()
    try:
        while process.poll() is None and (timeout is None or time.monotonic() - started < timeout):
            if stop.wait(0.02):
                raise KeyboardInterrupt
        code = process.returncode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if code is not None and code < 0:
        code = 128 - code
    return Outcome(code, read_log(folder / LOG))


def read_log(path: Path) -> str:
    """Return the end of a log, which has the reports."""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - OUTPUT_TAIL))
        return log.read().decode(errors="replace")


def require_own_architecture(architecture: Architecture) -> None:
    if platform.machine() != architecture.uname:
        raise MachineError(
            f"This machine is {platform.machine()}, and cannot gate {architecture.platform}.",
            f"Run this on an {architecture.uname} machine. --only takes an architecture, and `check` takes --platform.",
        )
