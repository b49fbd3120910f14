"""Runs the gate's jobs on a Python of this machine, with no container. Only `check --here` uses it."""

import os
import shutil
import sys
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchkiln.errors import ConfigError, MachineError
from torchkiln.files import remove_folder
from torchkiln.oci.image import ImageConfig
from torchkiln.progress import Progress
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Gpus, Job, NoGpu, Outcome, Runner, Setup, Subject
from torchkiln.runners.local_cards import find_local_gpus
from torchkiln.runners.processes import require_own_architecture, run_process, write_files
from torchkiln.target import AMD64, Architecture
from torchkiln.wording import quoted

# They speak to NVIDIA's container runtime, which has had its say by now.
FOR_THE_RUNTIME = ("NVIDIA_REQUIRE_", "CUDA_VERSION")


class InPlaceRunner(Runner):
    is_in_place = True
    cannot_start = "it cannot be seen from inside"
    cannot_judge = (
        # The driver is the host's, and the platform sets these variables.
        "compat-driver-first",
        "devices-hidden",
        "devices-not-requested",
        "driver-baked-in",
        "driver-floor-too-high",
        "no-compute-capability",
        "no-kubernetes-driver-path",
        # The platform chooses the user, and what it may write.
        "cache-not-writable",
        "cuda-library-unreadable",
        "tmp-not-writable",
        "unnamed-user",
        # An image's config is not seen from inside, and a login may be the user's own.
        "credential-left-in",
        "entrypoint-broken",
        "healthcheck-broken",
        "port-unreachable",
        "start-fails",
        "stop-signal-ignored",
        # The files and the shells' profiles are those of a whole machine.
        "environment-broken",
        "kernel-lacks-torch",
        "login-lacks-torch",
        "owner-id-too-high",
        "weights-damaged",
    )

    def __init__(self, python: str) -> None:
        self._python = python
        self._scratch = _scratch_folder()

    @classmethod
    def open(cls, setup: Setup) -> Runner:
        raise NotImplementedError("It cannot know which bytes it tests, so no row may use it.")

    @classmethod
    def open_image(cls, name: str, progress: Progress, architecture: Architecture = AMD64) -> Subject:
        """Open the Python that `name` gives, as a program or as the folder of an environment."""
        if sys.platform != "linux":
            raise MachineError("The gate runs in place only on Linux.")
        require_own_architecture(architecture)
        path = os.path.expanduser(name)
        found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
        if not found:
            advice = "Name the Python that has torch, as in --interpreter .venv/bin/python"
            raise ConfigError(f"There is no program {quoted(name)}.", advice)
        python = os.path.abspath(found)  # not resolved: a virtual environment is known by its link
        env = {name: value for name, value in os.environ.items() if not name.startswith(FOR_THE_RUNTIME)}
        config = ImageConfig(python, architecture.platform, user=str(os.getuid()), env=env)
        return Subject(cls(python), config, "In place, with this machine's driver, variables and user")

    def find_gpus(self, claims: Claims, wanted: tuple[str, ...]) -> Gpus | NoGpu:
        find = partial(
            find_local_gpus, wanted=wanted, is_reserved=lambda card: False
        )  # a lock would need a state folder
        found = find(claims)
        # The table knows neither a platform's own build of torch nor its forward-compatibility driver. Training tells.
        return found if isinstance(found, Gpus) else find(replace(claims, cuda=None))

    def run(self, job: Job) -> Outcome:
        folder = Path(tempfile.mkdtemp(prefix="torchkiln-", dir=self._scratch))
        try:
            write_files(folder / "files", job.files)
            (folder / "tmp").mkdir()
            program, *arguments = (part.replace(FILES_DIR, str(folder / "files")) for part in job.command)
            if program in ("python", "python3"):
                program = self._python
            return run_process([program, *arguments], folder, self._env(job, folder), threading.Event(), job.timeout)
        finally:
            remove_folder(folder)

    def _env(self, job: Job, folder: Path) -> dict[str, str]:
        env = {**os.environ, **job.env, "TMPDIR": str(folder / "tmp")}
        if not env.get("PYTHONPYCACHEPREFIX"):  # bytecode may go to a cache of the user's, never into the environment
            env["PYTHONDONTWRITEBYTECODE"] = "1"
        scripts = os.path.dirname(self._python)
        if scripts not in os.get_exec_path():  # as activating the environment would
            env["PATH"] = os.pathsep.join([scripts, *os.get_exec_path()])
        if job.gpus and job.gpus.ids:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(job.gpus.ids)
        if "CUDA_VISIBLE_DEVICES" in env:  # the driver probe must keep to these cards too
            env["TORCHKILN_CARDS"] = env["CUDA_VISIBLE_DEVICES"]
        return env


def _scratch_folder() -> str:
    """Return a writable temporary folder, preferring one from which compiled libraries can be loaded."""
    candidates = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm", os.path.expanduser("~"), "."]
    writable = [folder for folder in candidates if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)]
    if not writable:
        raise MachineError("There is no folder for temporary files.", "Set TMPDIR to one that this user can write.")
    return os.path.abspath(min(writable, key=lambda folder: os.statvfs(folder).f_flag & os.ST_NOEXEC))
