"""Runs the gate's jobs under Apptainer on Slurm, and accepts a result only if the job ran to its end undisturbed.

It calls only sbatch, scontrol and scancel, none of which needs Slurm's accounting.
"""

import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from torchkiln.errors import ConfigError, MachineError
from torchkiln.row import Claims, Slurm
from torchkiln.runners.apptainer.folders import own_folder
from torchkiln.runners.apptainer.runner import ApptainerRunner
from torchkiln.runners.base import Gpus, Job, NoGpu, Outcome, OutOfResources, Setup
from torchkiln.runners.processes import read_log
from torchkiln.target import Architecture

# A job gets sbatch's variables, so these are all that it gets besides Apptainer's: no secret, and no outer job's.
PASSED_ON = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION")
SPARE_MINUTES = 5
ANSWER_SECONDS = 300
UNREACHABLE = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|temporarily un|Could not establish"
)
TOO_MANY_JOBS = re.compile("MaxSubmitJob|GrpSubmitJob")
T = TypeVar("T")

QUIET_SECONDS = 3  # before the user is told what a job is waiting for
LONGEST_PAUSE = 10  # the controller serves the whole cluster
OUTAGE_SECONDS = 600
FILES_LAG_SECONDS = 65  # NFS may go on denying for a minute that a new file exists
RUN_AGAIN = "That says nothing about the image, so run again."
ENDINGS = {
    "BOOT_FAIL": ("lost its node", RUN_AGAIN),
    "CANCELLED": ("was cancelled", RUN_AGAIN),
    "DEADLINE": ("missed its deadline in the queue", RUN_AGAIN),
    "FAILED": ("failed outside the container", "See that slurm.shared_folder has the same path on every node."),
    "NODE_FAIL": ("lost its node", RUN_AGAIN),
    "PREEMPTED": ("was pre-empted", RUN_AGAIN),
    "REVOKED": ("was revoked", RUN_AGAIN),
    "TIMEOUT": ("reached its time limit", "Raise slurm.time, or leave it out."),
}
NEVER_STARTS = ("BadConstraints", "DependencyNeverSatisfied", "InvalidAccount", "InvalidQOS", "PartitionTimeLimit")


class TryLater(MachineError):
    """Reports that the controller is unreachable, or that this user has as many jobs as it allows."""


@dataclass(frozen=True)
class JobState:
    state: str  # such as PENDING
    reason: str = ""
    node: str | None = None
    was_disturbed: bool = False  # pre-empted or suspended, whatever its state is now


class Commands:
    def __init__(self, settings: Slurm, env: Mapping[str, str]) -> None:
        if not shutil.which("sbatch"):
            raise MachineError("There is no `sbatch` command.", "Run this on a login node of the cluster.")
        self._settings = settings
        self._env = {**env, **{name: value for name, value in os.environ.items() if name.startswith(PASSED_ON)}}

    def submit(self, folder: Path, timeout: float, node: str | None) -> str:
        """Submit the script in a folder, and return the job's id."""
        options = [f"--job-name={folder.name}", f"--chdir={folder}", "--output=slurm.log", "--error=slurm.log"]
        if node:
            options.append(f"--nodelist={node}")
        said = self._sbatch(timeout, [*options, "--parsable", str(folder / "job.sh")])
        found = re.search(r"(?m)^(\d+)(;.*)?$", said)
        if not found:
            raise MachineError("sbatch gave no job id.", output=said)
        return found[1]

    def try_submitting(self, timeout: float) -> None:
        try:
            self._sbatch(timeout, ["--test-only", "--wrap=true"])
        except TryLater as error:
            if not TOO_MANY_JOBS.search(error.output):  # for which the real job will wait
                raise

    def state_of(self, job_id: str) -> JobState | None:
        """Return a job's state, or None once Slurm has forgotten the job."""
        code, said = self._run("scontrol", "show", "job", job_id)
        if "Invalid job id" in said:
            return None
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", said)))
        if code or "JobState" not in fields:
            raise TryLater(f"scontrol does not show job {job_id}: {_last_line(said)}")
        was_disturbed = any(fields.get(name, "None") != "None" for name in ("PreemptTime", "SuspendTime"))
        return JobState(fields["JobState"], fields.get("Reason", ""), fields.get("BatchHost"), was_disturbed)

    def cancel(self, name: str) -> None:
        """Cancel a job by its name, as a job may exist whose id never arrived."""
        code, said = self._run("scancel", f"--name={name}", f"--user={os.getuid()}")
        if code:
            raise MachineError(f"scancel failed: {_last_line(said)}")

    def _sbatch(self, timeout: float, last: Sequence[str]) -> str:
        """Call sbatch.

        The row's own arguments may override the resources, but not the options that torchkiln relies on.
        """
        slurm = self._settings
        options = [f"--time={slurm.time or math.ceil(timeout / 60) + SPARE_MINUTES}"]
        if slurm.partition:
            options.append(f"--partition={slurm.partition}")
        if slurm.account:
            options.append(f"--account={slurm.account}")
        code, said = self._run(
            "sbatch", *options, *with_gpus(slurm), "--nodes=1", "--no-requeue", "--export=ALL", *last
        )
        if code == 0:
            return said
        if UNREACHABLE.search(said) or TOO_MANY_JOBS.search(said):
            raise TryLater(f"Slurm takes no job now: {_last_line(said)}", "See `sinfo` and `squeue`.", output=said)
        if "not available (down" in said:
            raise MachineError(f"Slurm has no node for the gate: {_last_line(said)}", "See `sinfo`.", output=said)
        advice = "Check the `slurm` table against `sinfo`, and your cluster's rules."
        raise ConfigError(f"Slurm refuses the gate's job: {_last_line(said)}", advice, output=said)

    def _run(self, *command: str) -> tuple[int, str]:
        try:
            done = subprocess.run(
                command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=ANSWER_SECONDS,
                start_new_session=True,  # or Ctrl-C ends it too, and that would pass for Slurm's answer
            )
        except subprocess.TimeoutExpired:
            raise TryLater(f"{command[0]} did not answer in {ANSWER_SECONDS} s.", "See `scontrol ping`.") from None
        return done.returncode, done.stdout + done.stderr


def with_gpus(slurm: Slurm) -> list[str]:
    """Return the row's sbatch arguments with a request for GPUs, as a GPU partition often refuses any other job."""
    resources = [each.removeprefix("--gres=") for each in slurm.args if each.startswith("--gres=")]
    others = [each for each in slurm.args if not each.startswith("--gres=")]
    asks_already = re.search(r"(^|,)gpu\b", ",".join(resources)) or any(each.startswith("--gpus") for each in others)
    if slurm.gpus and not asks_already:
        resources.append(f"gpu:{slurm.gpus}")
    if resources:  # sbatch keeps only the last --gres
        others.append(f"--gres={','.join(resources)}")
    return others


def _last_line(said: str) -> str:
    return "".join(said.strip().splitlines()[-1:]).removeprefix("sbatch: error: ")


class SlurmRunner(ApptainerRunner):
    jobs_folder = "slurm-jobs"

    def __init__(self, setup: Setup) -> None:
        self._settings = setup.row.slurm
        super().__init__(own_folder(self._settings.shared_folder), setup.repository, setup.progress)
        self.description = f"takes the gate's jobs, for {self.description}"

    @classmethod
    def open(cls, setup: Setup) -> "SlurmRunner":
        runner = cls(setup)
        runner._slurm.try_submitting(setup.row.timeout)  # so that a mistake shows before a long build
        return runner

    @cached_property
    def _slurm(self) -> Commands:
        return Commands(self._settings, self.apptainer.env)

    def find_gpus(self, claims: Claims, wanted: tuple[str, ...]) -> Gpus | NoGpu:
        if self._settings.gpus == 0:
            return NoGpu("[slurm] has gpus = 0", "Set it to 1 or more to train on the cluster's GPUs.")
        return Gpus(count=self._settings.gpus)

    def require_architecture(self, architecture: Architecture) -> None:
        """Accept any CPU, as the login node need not have that of the compute nodes. Each job checks its own."""

    def reserve(self, gpus: Gpus) -> AbstractContextManager[object]:
        return nullcontext()

    def run_script(self, folder: Path, job: Job) -> Outcome:
        self._pause(0)
        job_id = self._retry(partial(self._submit, folder, job), self._settings.wait)
        ended = self._follow(job_id)
        if ended.state == "OUT_OF_MEMORY":
            advice = 'Ask for more, as in slurm.args = ["--mem=16G"].'
            raise OutOfResources(f"Slurm job {job_id} ran out of memory.", advice, output=_logs(folder))
        if ended.state in ENDINGS:
            what, advice = ENDINGS[ended.state]
            raise MachineError(f"Slurm job {job_id} {what}.", advice, output=_logs(folder))
        give_up_at = time.monotonic() + FILES_LAG_SECONDS
        while "status" not in [path.name for path in folder.iterdir()] and time.monotonic() < give_up_at:
            self._pause(1)
        outcome = self.read_outcome(folder, job, _logs(folder))
        # A job that Slurm signals first may still end as COMPLETED.
        if outcome.exit_code != 0 and (ended.was_disturbed or outcome.exit_code == 128 + signal.SIGTERM):
            raise MachineError(f"Slurm job {job_id} was pre-empted or stopped.", RUN_AGAIN, output=outcome.output)
        return replace(outcome, node=ended.node)

    def remove_job(self, folder: Path) -> None:
        """Cancel a job and remove its folder.

        This never raises, so that it hides neither a result nor another error.
        """
        try:
            self._slurm.cancel(folder.name)
        except MachineError as error:  # the folder stays, as the record of it
            self.progress.warn(f"The job {folder.name} may be left, until the next run cancels it. {error.message}")
        else:
            super().remove_job(folder)

    def _submit(self, folder: Path, job: Job) -> str:
        try:
            return self._slurm.submit(folder, job.timeout, job.node)
        except TryLater:
            with suppress(MachineError):  # it may have arrived all the same
                self._slurm.cancel(folder.name)
            raise

    def _follow(self, job_id: str) -> JobState:
        submitted, pause, told = time.monotonic(), 0.1, ""
        while True:
            now = self._retry(partial(self._slurm.state_of, job_id), OUTAGE_SECONDS)
            if now is None:  # as after this machine slept; how it ended is not known
                return JobState("COMPLETED", was_disturbed=True)
            if now.state in ("COMPLETED", "OUT_OF_MEMORY", *ENDINGS):
                return now
            waited = time.monotonic() - submitted
            if now.state not in ("RUNNING", "COMPLETING"):
                reason = now.state.lower() if now.reason == "None" else now.reason
                if reason in NEVER_STARTS:
                    raise MachineError(f"Slurm will not start job {job_id}: {reason}.", "Check the `slurm` table.")
                if waited > self._settings.wait:
                    advice = "To wait longer, set slurm.wait to a number of seconds."
                    raise MachineError(f"Slurm job {job_id} waited {waited:.0f} s in the queue: {reason}.", advice)
                if waited > QUIET_SECONDS and reason != told:
                    told = reason
                    self.progress.note(f"Waiting in Slurm's queue, as job {job_id}: {reason}")
            pause = min(pause * 1.15, LONGEST_PAUSE)
            self._pause(pause)

    def _retry(self, call: Callable[[], T], seconds: float) -> T:
        give_up_at, has_told = time.monotonic() + seconds, False
        while True:
            try:
                return call()
            except TryLater as error:
                if time.monotonic() > give_up_at:
                    raise
                if not has_told:
                    has_told = True
                    self.progress.note(f"{error.message.rstrip('.')}. Trying again.")
            self._pause(LONGEST_PAUSE)

    def _pause(self, seconds: float) -> None:
        if self.closed.wait(seconds):
            raise KeyboardInterrupt


def _logs(folder: Path) -> str:
    return "".join(read_log(path) for path in (folder / "job.log", folder / "slurm.log") if path.exists())
