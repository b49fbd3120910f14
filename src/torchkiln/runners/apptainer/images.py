"""Converts images to Apptainer's format once, and keeps the most recently used."""

import fcntl
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln.errors import MachineError, is_disk_full
from torchkiln.files import remove_folder
from torchkiln.progress import Progress
from torchkiln.runners.apptainer.folders import this_host
from torchkiln.runners.apptainer.program import Apptainer, refusal_in
from torchkiln.runners.processes import run_process

KEPT = 3  # besides those in use
# Compressing takes minutes, and the gate would then spend more on undoing it.
UNCOMPRESSED = "--mksquashfs-args=-noI -noD -noF -noX"


class Images:
    """Caches converted images. Each has a folder named after its digest, which appears only when it is complete."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "images"

    @contextmanager
    def using(
        self,
        digest: str,
        source: Callable[[Path], str],
        apptainer: Apptainer,
        progress: Progress,
        stop: threading.Event,
    ) -> Iterator[Path]:
        """Yield the path of a converted image, and keep it from being removed meanwhile.

        If it is not cached, `source` is called with a scratch folder, and returns what Apptainer is to convert.
        """
        entry = self._entry(digest)
        self._folder.mkdir(exist_ok=True)
        with entry.with_suffix(".lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            if not entry.exists():
                with self._conversion_lock(stop) as work:
                    if not entry.exists():
                        self.remove(keep=KEPT - 1)
                        converted = _convert(source(work), work, apptainer, progress, stop)
                        if not entry.exists():  # another host, whose locks we may not see, was quicker
                            converted.rename(entry)
            os.utime(entry)
            yield next(entry.iterdir())

    def remove(self, keep: int = 0) -> int:
        """Remove the unused images except the `keep` most recent, and return how many were removed."""
        entries = [path for path in self._folder.glob("sha*") if path.is_dir()]
        entries.sort(key=os.path.getmtime, reverse=True)
        return sum(map(_remove_if_unused, entries[keep:]))

    def remove_one(self, digest: str) -> None:
        if self._entry(digest).exists():
            _remove_if_unused(self._entry(digest))

    def _entry(self, digest: str) -> Path:
        return self._folder / digest.replace(":", "-")

    @contextmanager
    def _conversion_lock(self, stop: threading.Event) -> Iterator[Path]:
        """Wait until no other conversion runs, as a cluster's login node is shared, and yield a scratch folder."""
        lock, work = FileLock(self._folder / "converting.lock"), self._folder / f"converting-{this_host()}"
        with ExitStack() as stack:
            while not lock.is_locked:
                if stop.is_set():
                    raise KeyboardInterrupt
                with suppress(Timeout):
                    stack.enter_context(lock.acquire(timeout=0.2))
            stack.callback(remove_folder, work)
            remove_folder(work)  # a killed run's
            work.mkdir()
            yield work


def _convert(source: str, work: Path, apptainer: Apptainer, progress: Progress, stop: threading.Event) -> Path:
    """Convert an image, and return a folder that contains only the result."""
    result = work / "result"
    result.mkdir()
    if apptainer.can_mount_sif:
        options = [UNCOMPRESSED] if "--mksquashfs-args" in apptainer.output("build", "--help") else []
        target, form = result / "image.sif", "a SIF file"
    else:
        options = ["--sandbox"]
        target, form = result / "image", "a folder, as Apptainer cannot mount a SIF file here"
    temporary = os.environ.get("APPTAINER_TMPDIR") or os.environ.get("SINGULARITY_TMPDIR") or str(work)
    command = [apptainer.path, "build", "--disable-cache", f"--tmpdir={temporary}", *options, str(target), source]
    with progress.step("convert") as step:
        ended = run_process(command, work, apptainer.env, stop)
        if is_disk_full(ended.output):
            advice = "It takes three times the image's size for a while. See `torchkiln clean` and APPTAINER_TMPDIR."
            raise MachineError(f"There is no room to convert the image in {temporary}.", advice, output=ended.output)
        if ended.exit_code:
            raise apptainer.failure(refusal_in(ended.output) or "it could not convert the image", ended.output)
        step.summary = f"to {form}"
    return result


def _remove_if_unused(entry: Path) -> bool:
    with entry.with_suffix(".lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renamed first, so that half an image is never taken for one.
            doomed = entry.rename(entry.with_suffix(f".{secrets.token_hex(4)}"))
        except (BlockingIOError, FileNotFoundError):
            return False
        remove_folder(doomed)
    return True
