"""Runs a row's `test` and `gpu_test`, among the files and packages that it brings for them."""

import gzip
import io
import tarfile
from collections.abc import Iterable, Mapping

from torchkiln.gate.launcher import Launcher, load_scripts
from torchkiln.row import Suite, SuiteFile
from torchkiln.runners.base import Outcome

PART_BYTES = 1_000_000  # a ConfigMap holds 1 MiB


def pack(suite: Suite | None) -> dict[str, bytes]:
    """Return the suite's files and its packages as two archives, each split into numbered parts for a job."""
    if suite is None:
        return {}
    parts = {}
    for name, files in (("files", suite.files), ("packages", suite.fetch_packages())):
        archive = _archive(files) if files else b""
        for number, start in enumerate(range(0, len(archive), PART_BYTES)):
            parts[f"{name}.{number:03}"] = archive[start : start + PART_BYTES]
    return parts


def run_test(launcher: Launcher, command: str, packed: Mapping[str, bytes]) -> Outcome:
    script = command.replace("\r\n", "\n").encode()
    if not packed:
        return launcher.run_shell(script)
    return launcher.run_shell(load_scripts("in_folder.sh")["in_folder.sh"], {"test.sh": script, **packed})


def advice_on_failure(packed: Mapping[str, bytes]) -> str:
    lacks = "only `test_files`" if "files.000" in packed else "none"
    return (
        f"It runs in the image, as the image's user, with no network and {lacks} of this machine's files. "
        "`test_files` and `test_packages` bring along what it needs."
    )


def _archive(files: Iterable[SuiteFile]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for file in files:
            entry = tarfile.TarInfo(file.name)
            entry.size, entry.mode = len(file.content), 0o755 if file.is_executable else 0o644
            tar.addfile(entry, io.BytesIO(file.content))
    return gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)
