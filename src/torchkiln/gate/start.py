"""Starts an image's own ENTRYPOINT and CMD as its user would, and judges what `inside/start.py` saw of it."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath

from torchkiln.gate.checks import advice
from torchkiln.gate.checks.facts import Case, is_in_volume
from torchkiln.gate.findings import Finding, listed
from torchkiln.gate.host_faults import NOT_AT_HOME, SHUT_OUT
from torchkiln.gate.launcher import Launcher, load_scripts, read_report, without_markers
from torchkiln.gate.probe.credentials import scrub
from torchkiln.oci.image import HealthCheck, ImageConfig
from torchkiln.runners.base import FILES_DIR, Job, Outcome, OutOfResources

STOP_SECONDS = 10
FIRST_EPHEMERAL_PORT = 32768
SHELLS = ("sh", "bash", "dash", "ash", "zsh")
INTERACTIVE = re.compile(rf"{'|'.join(SHELLS)}|i?python[\d.]*")
INITS = ("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "s6-svscan")  # they pass signals on
# Bases such as NVIDIA's expose these for tools that their users may start by hand.
TOOL_PORTS = {"22/tcp": "sshd", "6006/tcp": "tensorboard", "8888/tcp": "jupyter|notebook"}

COMMAND_NOT_FOUND = re.compile(
    r"command not found|: not found|bad interpreter|exec format error|(python[\d.]*|: \d+|: \.): can(no|')t open"
    r"|^(exec|env|\S*/env|\S*sh|\[FATAL tini.*)\b.*: (No such file or directory|Permission denied)",
    re.IGNORECASE,
)
CODE_CANNOT_LOAD = re.compile(
    r"^(\w+\.)*(Import|ModuleNotFound|Syntax|Indentation|Tab)Error\b|: No module named |Could not import module"
    r"|error while loading shared libraries"
)
# No argument or input that a user could give makes these go away.
ALWAYS_A_FAULT = re.compile(r"PermissionError|NameError|AttributeError: module ")
EXCEPTION = re.compile(r"(\w+\.)*\w*(Error|Exception|Exit|Interrupt)\b")
NEEDS_GPU = re.compile(
    rf"{advice.NEEDS_DRIVER.pattern}|cannot use CUDA|cuda\.is_available|\b(no|needs? an?|requires? an?) (NVIDIA )?GPU"
    r"|\b(CUDA|GPUs?)( \w+){0,2} (not (available|found|detected)|required|unavailable)|NVMLError|infer device type"
    r"|not able to use GPU",
    re.IGNORECASE,
)
SECRET = r"(token|api.?key|secret|password|credential|licen[sc]e)"
NEEDS = {
    "a network": re.compile(
        r"name resolution|Name or service not known|Network is unreachable|NameResolutionError|gaierror"
        r"|(resolve|translate) host|Connection refused|Connect(ion)?(Refused)?Error|Max retries exceeded"
        r"|(couldn't|could not|cannot|can't|unable to|failed to) connect|LocalEntryNotFound|connect call failed",
        re.IGNORECASE,
    ),
    "arguments": re.compile(r"arguments are required|Missing (argument|option|command)", re.IGNORECASE),
    "a secret or a variable": re.compile(
        r"KeyError: '[A-Z][A-Z\d_]+'|(?i:env(ironment)?[ _]var)|: unbound variable|parameter (null or )?not set"
        r"|(?i:field required|invalid token|unauthorized)|/run/secrets|\.env\b"
        rf"|(?i:{SECRET}.*\b(not (set|found|provided)|must be|required|missing)|\b(set|missing|no|provide)\b.*{SECRET})"
        r"|\b[A-Z][A-Z\d]*_[A-Z\d_]+\b.* (not set|must be set|is required|is missing|is unset)"
    ),
    "a mounted folder": re.compile(r"\b(mount(ed)?|volume)\b|Read-only file system", re.IGNORECASE),
    "a display": re.compile(r"\bDISPLAY\b|(open|connect to) display"),
    "more GPU memory": re.compile(r"CUDA (error: )?out of memory"),
}
USAGE = re.compile(r"^usage\b", re.IGNORECASE | re.MULTILINE)
WRONG_ARGUMENTS = re.compile("unrecognized arguments|No such option|invalid choice")
FAILED_PATH = re.compile(
    r"(?:No such file or directory|Permission denied): ['\"]?([^'\"\n]+)"
    r"|([^\s'\":]*/[^\s'\":]+)['\"]?:? (?:No such file|does not exist|not found)"
)
FIX_COMMAND = (
    "Install that program, or correct ENTRYPOINT and CMD. A script must be executable, and have LF line endings and a "
    "`#!` line for a program that the image has."
)
LISTS_FOLDER = "import os, sys; print('GATE_FILES', any(name[0] != '.' for name in os.listdir(sys.argv[1])))"


@dataclass(frozen=True)
class Report:
    """What the watcher had seen when the container ended."""

    exec_error: str | None = None
    reads_input: bool = False
    open_ports: tuple[str, ...] = ()
    loopback_ports: tuple[str, ...] = ()  # those that are listened on only there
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
    """The result of starting an image."""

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
    run = Run(case, report, replace(outcome, output=output), on_gpu=launcher.gpus is not None)
    return replace(run.judge(partial(_has_files, launcher, case.facts.executable)), output=output)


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
    """One run of the image's command, with the rules that judge it."""

    case: Case
    report: Report
    outcome: Outcome
    on_gpu: bool = False

    @property
    def image(self) -> ImageConfig:
        return self.case.image

    @property
    def lines(self) -> list[str]:
        return [line.strip().replace("\r", "\\r") for line in self.outcome.output.split("\n") if line.strip()]

    @property
    def cause(self) -> str:
        """Return the line that says why it failed: the last exception of a recent traceback, or the last line."""
        if self.report.exec_error:
            return self.report.exec_error
        for line in reversed(self.lines[-30:]):
            if EXCEPTION.match(line):
                return line[:300]
        lines = [line for line in self.lines if "to pass options in shebang" not in line]  # env's hint, after its error
        return "".join(lines[-1:])[-300:]

    @property
    def is_listening(self) -> bool:
        return bool(set(self.image.ports).intersection(self.report.open_ports + self.report.loopback_ports))

    def judge(self, has_files: Callable[[str], bool]) -> Start:
        """Judge the run. `has_files` says whether the image has anything in a folder."""
        if self.report.stopping or self.outcome.exit_code is None:
            return self._judge_running()
        code, ending = self.outcome.exit_code, f"exit code {self.outcome.exit_code}"
        if code == 137:
            return _not_judged("it was killed, as for want of memory")
        if self.report.reads_input and (code == 0 or "EOFError" in self.cause):
            return _not_judged("it is a shell or a REPL")
        if code == 0 and not _promises_a_server(self.image):
            return Start("ran to its end")
        if finding := self._broken_program():
            return Start(ending, (finding,))
        if need := self._unmet_need():
            return _not_judged(f"it needs {need}")
        if self.outcome.replaced_user:
            return _not_judged(f"it exited under a stand-in for its user, {self.outcome.replaced_user}")
        if need := self._mount_need(has_files):
            return _not_judged(f"it needs {need}")
        said = f"{ending}: {self.cause}" if self.cause else f"{ending}, and no output."
        if ALWAYS_A_FAULT.match(self.cause):
            return Start(ending, (self._failure(self._fix_for_error()),))
        if not (self.image.healthcheck or self.image.ports):
            return _not_judged(f"it ended with {said.rstrip('.')}")
        declared = "a health check" if self.image.healthcheck else f"port {listed(self.image.ports)}"
        seen = f"The image declares {declared}, but `docker run` ends with {said}"
        return Start(ending, (Finding("start-fails", "error", seen, self._fix_for_exit()),))

    def _judge_running(self) -> Start:
        report = self.report
        # A supervisor, or uvicorn's reloader, outlives a worker that cannot load.
        has_crashed = not report.healthy and bool(self.image.healthcheck or self.image.ports)
        if self.is_listening:
            has_crashed = has_crashed and self.cause in "".join(self.lines[-1:])
        if has_crashed and CODE_CANNOT_LOAD.search(self.cause) and (finding := self._broken_program()):
            return Start("its server cannot load", (finding,))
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

    def _broken_program(self) -> Finding | None:
        """Return a finding if a program or a module is absent or broken, which no argument or mount would change."""
        cause = self.cause
        is_not_found = bool(self.report.exec_error or COMMAND_NOT_FOUND.search(cause))
        if not (is_not_found or CODE_CANNOT_LOAD.search(cause)):
            return None
        if not self.on_gpu and advice.NEEDS_DRIVER.search(cause):
            return None
        if self._is_stand_ins_fault(cause) or self._code_is_mounted(cause):
            return None
        return self._failure(FIX_COMMAND if is_not_found else self._fix_for_error())

    def _failure(self, fix: str) -> Finding:
        return Finding("start-fails", "error", f"`docker run` fails: {self.cause}", fix)

    def _fix_for_error(self) -> str:
        return advice.for_error(self.case, self.cause, re.findall(r'File "([^"]+)", line', self.outcome.output))

    def _is_stand_ins_fault(self, cause: str) -> bool:
        user = self.outcome.replaced_user
        return bool(user and (SHUT_OUT.search(cause) or (user != "root" and NOT_AT_HOME.search(cause))))

    def _code_is_mounted(self, cause: str) -> bool:
        paths = re.findall(r"(?<![\w.])/[^\s'\":]+", cause)
        if re.search("No module named|Could not import module", cause) and "Traceback" not in self.outcome.output:
            paths = [self.image.workdir]
        return any(is_in_volume(self.image, path) for path in paths)

    def _unmet_need(self) -> str | None:
        """Return what the command's last words say that it lacks, if the gate withholds that."""
        last_words, statement = self.lines[-6:], ""
        if EXCEPTION.match(self.cause):  # what came before is a log, or the source code in a traceback
            at = max(index for index, line in enumerate(self.lines) if line.startswith(self.cause))
            last_words = [*filter(EXCEPTION.match, self.lines[-200:]), *self.lines[at:][:12]]
            statement = " ".join(self.lines[:at][-2:])
        said = "\n".join(last_words)
        if not self.on_gpu and NEEDS_GPU.search(f"{said}\n{statement}"):
            return "a GPU"
        if "IndexError" in self.cause and "argv[" in statement:
            return "arguments"
        if USAGE.search(self.outcome.output) and not WRONG_ARGUMENTS.search(said):
            return "arguments"
        return next((need for need, words in NEEDS.items() if words.search(said)), None)

    def _mount_need(self, has_files: Callable[[str], bool]) -> str | None:
        """Return the need for a mount, if the command failed on a path in a volume or in an empty or absent folder."""
        if self._code_is_mounted(self.cause):
            return "a mounted folder"
        named = FAILED_PATH.search(self.cause)
        if not named:
            return None
        path = PurePosixPath(self.image.workdir or "/", named[1] or named[2])
        is_missing_folder = not path.suffix and not advice.CANNOT_WRITE.search(self.cause)
        is_mount_point = is_missing_folder or len(path.parts) <= 2 or is_in_volume(self.image, str(path))
        return f"a mounted folder, for {path}" if is_mount_point or not has_files(str(path.parent)) else None

    def _fix_for_exit(self) -> str:
        if re.search(r"as root|--allow-root", self.outcome.output):
            return "Set USER to another user than root, or for a row set `user`."
        if self.outcome.exit_code == 0:
            return "Keep the server in the foreground. If the image is no server, remove its EXPOSE and HEALTHCHECK."
        return "Run the image with no arguments to see the same. If it needs something that the gate lacks, waive this."

    def _health_findings(self) -> Iterator[Finding]:
        report = self.report
        said = scrub(report.health_output, self.image.env)
        if report.healthy or (not self.on_gpu and NEEDS_GPU.search(said)) or self._is_stand_ins_fault(said):
            return
        if report.health_cannot_run or COMMAND_NOT_FOUND.search(said) or CODE_CANNOT_LOAD.search(said):
            seen = f"The health check cannot run, so the container is never healthy: {said}"
            fix = "Install what it runs, or write it with a program that the image has, such as Python."
            yield Finding("healthcheck-broken", "warning", seen, fix)
        elif (ports := self._fixed_ports()) and re.search("(?i)refused|(failed to|couldn't) connect", said):
            seen = f"The server listens on {listed(ports)}, but the health check cannot connect: {said}"
            yield Finding("healthcheck-broken", "warning", seen, "Give the health check the server's port.")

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
        if not self.report.settled or NEEDS["a network"].search(self.outcome.output):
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
