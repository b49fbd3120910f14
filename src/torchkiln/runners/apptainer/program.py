"""Builds the `apptainer` or `singularity` command for a job, and interprets its errors."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torchkiln.errors import MachineError
from torchkiln.runners.base import FILES_DIR, Job, Outcome

HOME = "/torchkiln-home"  # the user's own path could hide a folder of the image, such as /root
INSTALL = "Load its module, as with `module load apptainer`, or install it: conda-forge's needs no root."
# All else stays out. APPTAINER_BIND and APPTAINERENV_* would reach the container, whatever the flags say.
PASSED_ON = ("HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH", "XDG_RUNTIME_DIR")
ISOLATION = ("--containall", "--no-eval", "--no-umask")
OWN_NETWORK = ("--net", "--network=none")
USER_NAMESPACE = ("--userns",)
WRITABLE = ("--writable-tmpfs",)

_REFUSAL = re.compile(r"(?m)^(?:\x1b\[\d+m)?(?:FATAL:  |ERROR  :)(?:\x1b\[0m)? (.*)")
_NEVER_STARTED = re.compile(r"(?m)container creation failed|^Error for command .*")
_NO_SUCH_COMMAND = re.compile(r'^".*": executable file not found|^stat \S+: (no such file|not a directory)')
_IMAGE_CANNOT_START = re.compile(r"^(permission denied|exec \S+ failed|failed to set working directory|is a directory)")
# The image is read from FUSE, or from a cluster's filesystem, for as long as the job runs.
_IMAGE_UNREADABLE = re.compile(r"(?i)transport endpoint|stale (NFS )?file handle|input/output error")


class Apptainer:
    def __init__(self) -> None:
        found = shutil.which("apptainer") or shutil.which("singularity")
        if not found:
            raise MachineError("There is no `apptainer` or `singularity` command.", INSTALL)
        self.path = os.path.abspath(found)
        self.env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        # conda keeps its helpers, such as mksquashfs, beside it.
        self.env["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(os.path.realpath(found))])
        self.version = self.output("--version").strip()
        if "--no-eval" not in self.output("exec", "--help"):
            raise MachineError(f"{self.version} is too old.", "It takes Apptainer 1.1 or SingularityCE 3.10, or later.")

    def output(self, *arguments: str) -> str:
        command = [self.path, *arguments]
        done = subprocess.run(command, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise self.failure(refusal_in(done.stderr) or f"`{arguments[0]}` failed", done.stderr)
        return done.stdout

    @cached_property
    def can_mount_sif(self) -> bool:
        """Return whether Apptainer can mount a SIF file here. If not, it would unpack the file for every job."""
        is_setuid = "_SUID_INSTALL=1" in self.output("buildcfg")
        return is_setuid or os.access("/dev/fuse", os.R_OK | os.W_OK)

    def variable(self, name: str) -> str:
        """Return the host's variable that becomes `name` in the container. Unlike --env, it needs no quoting."""
        return f"{'APPTAINER' if self.version.startswith('apptainer') else 'SINGULARITY'}ENV_{name}"

    def command(self, job: Job, image: Path, folder: Path, options: list[str]) -> list[str]:
        """Return the command for a job.

        `folder` has the job's files, and provides its home and /tmp, because Apptainer's own have only 64 MB.
        """
        # Not for inspection: --nv also brings the host's libGL, which would hide that the image lacks it.
        gpus = ["--nv"] if job.gpus else []
        return [
            *(self.path, "--silent", "exec", *ISOLATION, *options, *gpus),
            *(f"--workdir={folder}", f"--home={folder / 'home'}:{HOME}", f"--bind={folder / 'files'}:{FILES_DIR}:ro"),
            f"--pwd={job.image.workdir or '/'}",
            str(image),
            *(job.image.entrypoint if job.through_entrypoint else ()),
            *job.command,
        ]

    def outcome(self, ended: Outcome) -> Outcome:
        """Give an image that cannot start a shell's exit code, 126 or 127. Raise MachineError if Apptainer failed."""
        said = refusal_of(ended)
        if ended.exit_code != 0 and (unreadable := _IMAGE_UNREADABLE.search(ended.output)):
            advice = "That says nothing about the image. Check that filesystem, and run again."
            raise MachineError(f"The job lost a filesystem: {unreadable[0]}.", advice, output=ended.output)
        if not said:
            return ended
        if _NO_SUCH_COMMAND.search(said):
            return replace(ended, exit_code=127)
        if _IMAGE_CANNOT_START.search(said):
            return replace(ended, exit_code=126)
        raise self.failure(said, ended.output)

    def failure(self, said: str, output: str) -> MachineError:
        advice = "See that `apptainer exec --containall` runs any image there. It needs user namespaces, or setuid."
        return MachineError(f"{os.path.basename(self.path)} failed: {said}", advice, output=output)


def refusal_of(ended: Outcome) -> str:
    """Return Apptainer's own error message, if it was Apptainer that failed and not the job."""
    if ended.exit_code not in (1, 255):
        return ""
    if never_started := _NEVER_STARTED.search(ended.output):
        return refusal_in(ended.output) or never_started[0]
    return refusal_in("\n".join(ended.output.splitlines()[-3:]))


def refusal_in(output: str) -> str:
    return " ".join(line.strip() for line in _REFUSAL.findall(output))
