"""Starts an image's own ENTRYPOINT and CMD as its user would, and judges what `inside/start.py` saw of it."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePosixPath

from torchkiln.gate.checks import advice
from torchkiln.gate.checks.facts import Case, is_in_volume
from torchkiln.gate.command_output import (
    ALWAYS_A_FAULT,
    CODE_CANNOT_LOAD,
    COMMAND_NOT_FOUND,
    NEEDS_GPU,
    NEEDS_NETWORK,
    SUPERVISOR_GAVE_UP,
    CommandOutput,
)
from torchkiln.gate.findings import Finding, listed
from torchkiln.gate.host_faults import is_stand_ins_fault
from torchkiln.gate.launcher import Launcher, load_scripts, read_report, without_markers
from torchkiln.gate.probe.credentials import scrub
from torchkiln.oci.image import HealthCheck, ImageConfig
from torchkiln.runners.base import FILES_DIR, Job, Outcome, OutOfResources

STOP_SECONDS = 10
FIRST_EPHEMERAL_PORT = 32768
SHELLS = ("sh", "bash", "dash", "ash", "zsh")
INTERACTIVE = re.compile(rf"{'|'.join(SHELLS)}|i?python[\d.]*")
INITS = ("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "s6-svscan")  # they pass signals on
# Bases such as NVIDIA's expose these for tools that their users may start by hand, and for torch.distributed.
TOOL_PORTS = {"22/tcp": "sshd", "6006/tcp": "tensorboard", "8888/tcp": "jupyter|notebook", "29500/tcp": "c10d"}

# Platforms mount users' code and data here, though few images declare these as volumes.
USUAL_MOUNTS = ("/workspace", "/mnt", "/opt/ml")
HOME_OR_CACHE = re.compile(r"^/(home|root|nonexistent)\b|/\.")
SET_BY_THE_SHELL = ("HOME", "HOSTNAME", "PATH", "PWD")
FIX_COMMAND = (
    "Install that program, or correct ENTRYPOINT and CMD. A script must be executable, and have LF line endings and a "
    "`#!` line for a program that the image has."
)
LISTS_FOLDER = """
import os, sys
print("GATE_FILES", any(not name.startswith((".", "README")) for name in os.listdir(sys.argv[1])))
"""


@dataclass(frozen=True)
class Report:
    """Lists what the watcher had seen when the container ended."""

    exec_error: str | None = None
    reads_input: bool = False
    open_ports: tuple[str, ...] = ()
    loopback_ports: tuple[str, ...] = ()  # those that are listened on only there
    answers: bool = False  # a request to an exposed port got a reply
    healthy: bool = False
    health_cannot_run: bool = False
    health_output: str = ""
    settled: bool = False  # it became healthy or idle in time
    seconds: float = 0
    stopping: bool = False  # it was still running, and was sent the stop signal
    process_1: str | None = None  # the program's name, if the command was process 1
    handles_signal: bool = False
    outlived_signal: bool = False


@dataclass(frozen=True)
class Start:
    """Describes the result of starting an image."""

    summary: str
    findings: tuple[Finding, ...] = ()
    not_judged: str = ""  # why the start shows neither that the image works nor that it is broken
    output: str = ""


def start_image(launcher: Launcher, case: Case) -> Start:
    """Run the image's own command on the launcher's GPUs, if it has any, and judge the result."""
    image = launcher.image
    command = (*image.entrypoint, *image.cmd)
    if launcher.runner.cannot_start:
        return _not_judged(launcher.runner.cannot_start)
    if not command:
        return _not_judged("it has none")
    if len(command) == 1 and INTERACTIVE.fullmatch(posixpath.basename(command[0])):
        return _not_judged("it is a shell or a REPL")
    try:
        outcome = launcher.runner.run(_job(launcher, case.facts.executable))
    except OutOfResources:
        return _not_judged("it needs more memory, or a machine that does not emulate it")
    report = read_report(Report, outcome.output, "GATE_START")
    if report is None:
        return _not_judged(launcher.runner.cannot_start or "Python starts only behind the entrypoint")
    before_stop = outcome.output.partition('"stopping": true')[0]
    output = scrub(without_markers(before_stop, "GATE_START"), image.env)
    has_files = partial(_has_files, launcher, case.facts.executable)
    run = Run(case, report, replace(outcome, output=output), launcher.gpus is not None, has_files)
    return replace(run.judge(), output=output)


def _job(launcher: Launcher, python: str) -> Job:
    image = launcher.image
    health = image.healthcheck or HealthCheck(())
    seconds = launcher.timeout / 20
    if image.healthcheck or image.ports:
        seconds = min(launcher.timeout, max(launcher.timeout / 10, health.start_period))
    request = {
        "command": [*image.entrypoint, *image.cmd],
        "ports": image.ports,
        "healthcheck": health.command,
        "health_timeout": min(health.timeout, seconds),
        "start_period": health.start_period,
        "stop_signal": image.stop_signal,
        "seconds": seconds,
    }
    files = {**load_scripts("start.py"), "start.json": json.dumps(request).encode()}
    timeout = 2 * seconds + 3 * STOP_SECONDS  # the watcher ends it long before
    command = (python, "-S", f"{FILES_DIR}/start.py")
    return Job(image, command, timeout, files, launcher.gpus, node=launcher.node, kill_at="GATE_KILL")


def _has_files(launcher: Launcher, python: str, folder: str) -> bool:
    job = Job(launcher.image, (python, "-S", "-c", LISTS_FOLDER, folder), launcher.timeout)
    return "GATE_FILES True" in launcher.runner.run(job).output


def _not_judged(why: str) -> Start:
    return Start(f"not judged: {why}", not_judged=why)


@dataclass(frozen=True)
class Run:
    """Judges one run of the image's command."""

    case: Case
    report: Report
    outcome: Outcome
    on_gpu: bool
    has_files: Callable[[str], bool]  # asks the image whether a folder has anything in it

    @property
    def image(self) -> ImageConfig:
        return self.case.image

    @cached_property
    def output(self) -> CommandOutput:
        return CommandOutput(self.outcome.output)

    @property
    def cause(self) -> str:
        return scrub(self.report.exec_error or self.output.cause, self.image.env)

    @property
    def is_listening(self) -> bool:
        return bool(set(self.image.ports).intersection(self.report.open_ports + self.report.loopback_ports))

    def judge(self) -> Start:
        if self.report.stopping or self.outcome.exit_code is None:
            return self._judge_running()
        code, ending = self.outcome.exit_code, f"exit code {self.outcome.exit_code}"
        if code == 137:
            return _not_judged("it was killed, as for want of memory")
        if self.report.reads_input and (code == 0 or "EOFError" in self.cause):
            return _not_judged("it is a shell or a REPL")
        if code == 0 and not _promises_a_server(self.image):
            return Start("ran to its end")
        if excuse := self._excuse():
            return _not_judged(excuse)
        if self._lacks_code() or ALWAYS_A_FAULT.match(self.cause):
            return Start(ending, (self._failure(),))
        said = f"{ending}: {self.cause}" if self.cause else f"{ending}, and no output."
        has_crashed_with_a_port = bool(self.image.ports) and self.output.has_exception
        if not (_promises_a_server(self.image) or has_crashed_with_a_port):
            return _not_judged(f"it ended with {said.rstrip('.')}")
        declared = "a health check" if self.image.healthcheck else f"port {listed(self.image.ports)}"
        seen = f"The image declares {declared}, but `docker run` ends with {said}"
        return Start(ending, (Finding("start-fails", "error", seen, self._fix_for_exit()),))

    def _judge_running(self) -> Start:
        report = self.report
        if finding := self._dead_worker():
            return Start("its server does not start", (finding,))
        findings = (*self._health_findings(), *self._port_findings(), *self._stop_findings())
        if report.healthy:
            return Start("healthy", findings)
        if self.image.healthcheck and not findings:
            return _not_judged(f"it was not healthy after {report.seconds:.0f} s")
        if self.is_listening:
            return Start("listening", findings)
        if self.image.ports and not findings:
            return _not_judged(f"it was not listening after {report.seconds:.0f} s")
        return Start(f"still running after {report.seconds:.0f} s", findings)

    def _dead_worker(self) -> Finding | None:
        """Return a finding if the server has failed behind a process that lives on, such as supervisord."""
        if self.report.healthy or self.report.answers or not (self.image.healthcheck or self.image.ports):
            return None
        gave_up = next(filter(SUPERVISOR_GAVE_UP.search, self.output.lines), None)
        cannot_load = bool(CODE_CANNOT_LOAD.search(self.cause))
        if self.is_listening:  # uvicorn's reloader keeps the port of a worker that has died
            gave_up, cannot_load = None, cannot_load and self.cause in self.output.lines[-1:]
        if not (gave_up or cannot_load) or self._excuse():
            return None
        if cannot_load:
            return self._failure()
        seen = f"The image's server does not stay up: {self.cause if self.output.has_exception else gave_up}"
        return Finding("start-fails", "error", seen, self._fix_for_exit())

    def _lacks_code(self) -> bool:
        """Return whether a program, a module or a library is absent or cannot be loaded."""
        return bool(self.report.exec_error or self.output.is_program_missing or CODE_CANNOT_LOAD.search(self.cause))

    def _failure(self) -> Finding:
        fix = advice.for_error(self.case, self.cause, self.output.traceback)
        if self.report.exec_error or self.output.is_program_missing:
            fix = FIX_COMMAND
        return Finding("start-fails", "error", f"`docker run` fails: {self.cause}", fix)

    def _excuse(self) -> str | None:
        """Return why the failure says nothing about the image, if the gate's own limits may have caused it."""
        if need := self._need():
            return f"it needs {need}"
        if self.outcome.replaced_user and (is_stand_ins_fault(self.outcome, self.cause) or not self._lacks_code()):
            return f"it exited under a stand-in for its user, {self.outcome.replaced_user}"
        if path := self._path_to_mount():
            return f"it needs a mounted folder, for {path}"
        return None

    def _need(self) -> str | None:
        if self._lacks_code():
            lacks_driver = not self.on_gpu and advice.NEEDS_DRIVER.search(self.cause)
            return "a GPU" if lacks_driver else self.output.need_behind_missing_code
        if ALWAYS_A_FAULT.match(self.cause):
            return None
        if not self.on_gpu and self.output.needs_gpu:
            return "a GPU"
        command = " ".join((*self.image.entrypoint, *self.image.cmd))
        for name in re.findall(r"\$\{?([A-Z]\w*)\b(?!:?[-=])", command):
            if name not in (*self.image.env, *SET_BY_THE_SHELL) and f"{name}=" not in command:
                return f"the variable {name}"
        return self.output.need

    def _path_to_mount(self) -> str | None:
        """Return the path that the command failed on, if users are meant to mount it."""
        named = re.findall(r"(?<![\w.:/])/[^\s'\":]+", self.cause)
        if self._lacks_code():
            if re.search("No module named|Could not import", self.cause) and not self.output.traceback:
                named = [f"{self.image.workdir}/"]
            return next(filter(self._is_code_to_mount, named), None)
        if missing := self.output.missing_path:
            path = posixpath.normpath(posixpath.join(self.image.workdir or "/", missing))
            cannot_write = advice.CANNOT_WRITE.search(self.cause)
            if cannot_write and HOME_OR_CACHE.search(path) and not is_in_volume(self.image, path):
                return None
            is_folder = not cannot_write and not PurePosixPath(path).suffix
            return path if is_folder or self._is_in_mount_point(path) else None
        return next((path for path in named[:1] if self._is_in_mount_point(path) and not self.has_files(path)), None)

    def _is_code_to_mount(self, path: str) -> bool:
        is_in_usual_mount = any(PurePosixPath(path).is_relative_to(folder) for folder in USUAL_MOUNTS)
        return is_in_volume(self.image, path) or (is_in_usual_mount and not self.has_files(posixpath.dirname(path)))

    def _is_in_mount_point(self, path: str) -> bool:
        """Return whether a path is at the top of the file system, in a volume, or in an empty or absent folder."""
        folder = posixpath.dirname(path.rstrip("/"))
        return folder == "/" or is_in_volume(self.image, path) or not self.has_files(folder)

    def _fix_for_exit(self) -> str:
        if re.search(r"--allow-root|not (be )?(run|launched) as root", self.outcome.output):
            return "Set USER to another user than root, or for a row set `user`."
        if self.outcome.exit_code == 0:
            return "Keep the server in the foreground. If the image is no server, remove its EXPOSE and HEALTHCHECK."
        return "Run the image with no arguments to see the same. If it needs something that the gate lacks, waive this."

    def _health_findings(self) -> Iterator[Finding]:
        report = self.report
        said = scrub(report.health_output, self.image.env)
        if report.healthy or (not self.on_gpu and NEEDS_GPU.search(said)) or is_stand_ins_fault(self.outcome, said):
            return
        if report.health_cannot_run or COMMAND_NOT_FOUND.search(said) or CODE_CANNOT_LOAD.search(said):
            seen = f"The health check cannot run, so the container is never healthy: {said}"
            fix = "Install what it runs, or write it with a program that the image has, such as Python."
            yield Finding("healthcheck-broken", "warning", seen, fix)
        elif (ports := self._fixed_ports()) and re.search("(?i)refused|(failed to|couldn't) connect", said):
            seen = f"The server listens on {listed(ports)}, but the health check cannot connect: {said}"
            yield Finding("healthcheck-broken", "warning", seen, "Give the health check the server's port.")
        elif re.search(r"\b404\b", said):
            seen = f"The server does not have the page that the health check asks for: {said}"
            yield Finding("healthcheck-broken", "warning", seen, "Give the health check a path that the server has.")

    def _port_findings(self) -> Iterator[Finding]:
        report, declared = self.report, set(self.image.ports)
        if not declared or declared.intersection(report.open_ports):
            return
        if hidden := sorted(declared.intersection(report.loopback_ports)):
            seen = f"The server listens on {listed(hidden)} only at localhost, so `docker run -p` cannot reach it."
            yield Finding("port-unreachable", "warning", seen, "Make the server listen on 0.0.0.0.")
        elif not declared.issubset(TOOL_PORTS) and (ports := self._fixed_ports()):
            seen = f"The image exposes {listed(sorted(declared))}, but listens on {listed(ports)}."
            yield Finding(
                "port-unreachable", "warning", seen, "Make the server listen on 0.0.0.0, at the exposed port."
            )

    def _fixed_ports(self) -> list[str]:
        """Return the TCP ports that the command has chosen to listen on, which leaves out those picked at random."""
        if not self.report.settled or any(map(NEEDS_NETWORK.search, self.output.lines)):
            return []  # the server itself may be yet to come
        ports = [port for port in self.report.open_ports + self.report.loopback_ports if port.endswith("/tcp")]
        return [port for port in ports if int(port.partition("/")[0]) < FIRST_EPHEMERAL_PORT]

    def _stop_findings(self) -> Iterator[Finding]:
        report, signal = self.report, self.image.stop_signal
        if not report.outlived_signal or report.process_1 in (None, *INITS):
            return
        seen = f"`docker stop` has to kill the container after {STOP_SECONDS} s"
        if report.process_1 in SHELLS or str(report.process_1).endswith(".sh"):
            seen += f", as process 1 is a shell, which does not pass {signal} on."
            fix = 'Write CMD and ENTRYPOINT as lists, such as ["python", "app.py"], and end a script with `exec`.'
        elif report.settled and not report.handles_signal:  # one that is still starting may set its handler later
            seen += f", as {report.process_1} is process 1, which gets {signal} only if it has a handler for it."
            fix = f'Handle {signal} in the program, or start it with an init: ENTRYPOINT ["tini", "--"].'
        else:
            return
        yield Finding("stop-signal-ignored", "warning", seen, fix)


def _promises_a_server(image: ImageConfig) -> bool:
    """Return whether the image declares a health check or a port that is meant for its own command.

    A derived image cannot take back its base's EXPOSE, so a job on a notebook base may end with 0.
    """
    if not image.ports:
        return image.healthcheck is not None
    command = " ".join((*image.entrypoint, *image.cmd))
    return any(port not in TOOL_PORTS or re.search(TOOL_PORTS[port], command) for port in image.ports)
