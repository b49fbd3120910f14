"""Runs in the image: starts its own command as `docker run` does, watches it, and stops it as `docker stop` does.

This process becomes the command, so that the command is process 1 wherever it would be. A forked watcher prints a
report each time that it learns something, because it ends with the container. The request is in start.json, beside
this file. It needs Python 3.7 or later, and only the standard library.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
from typing import Any, NamedTuple

MARK = "GATE_START"
KILL_MARK = "GATE_KILL"
STOP_SECONDS = 10  # as long as `docker stop` waits
POLL_SECONDS = 0.1
# How long the command must be idle before it counts as started.
IDLE_WHEN_READY = 1
IDLE_WITHOUT_SIGN = 6  # torchrun looks at its workers every 5 s
IDLE_WHEN_NOT_READY = 15  # it may be sleeping between attempts to reach a database
IDLE_CPU_SECONDS = 0.015  # in one poll; an event loop's timers may take a clock tick


class Process(NamedTuple):
    name: str
    state: str
    parent: int
    cpu_seconds: float


def read(path: str) -> str:
    """Return the text of a file in /proc, or nothing if its process has ended."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def process_tree(root: int) -> dict[int, Process]:
    """Return a process and its descendants by their ids, without the watcher and its health checks."""
    everything = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        name, _, rest = read(f"/proc/{pid}/stat").partition("(")[2].rpartition(")")
        fields = rest.split()
        if fields and int(fields[3]) != os.getsid(0):
            cpu_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            everything[int(pid)] = Process(name, fields[0], int(fields[1]), cpu_seconds)
    members = [root]
    for member in members:  # grows with each generation
        members += [pid for pid, each in everything.items() if each.parent == member]
    return {pid: everything[pid] for pid in members if pid in everything and everything[pid].state != "Z"}


def listening_ports() -> set[tuple[str, bool]]:
    """Return each port that is listened on, as "80/tcp", and whether that is only on a loopback address."""
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for line in read(f"/proc/net/{table}").splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == ("0A" if table.startswith("tcp") else "07"):  # TCP_LISTEN, or a UDP socket with no peer
                address, _, port = local.partition(":")
                words = [struct.pack("=I", int(word, 16)) for word in re.findall(".{8}", address)]
                ip = ipaddress.ip_address(b"".join(words))
                found.add((f"{int(port, 16)}/{table[:3]}", (getattr(ip, "ipv4_mapped", None) or ip).is_loopback))
    return found


def original_environment() -> dict[str, str]:
    """Return the variables that the container started with, as Python adds LC_CTYPE to its own."""
    entries = [entry.partition("=") for entry in read("/proc/self/environ").split("\0") if entry]
    return {name: value for name, _, value in entries} or dict(os.environ)


def signal_number(name: str) -> int:
    """Return the number of a STOPSIGNAL, which may be written as 15, TERM or SIGRTMIN+3."""
    if name.isdigit():
        return int(name)
    match = re.fullmatch(r"(?:SIG)?([A-Z]+\d?)([+-]\d+)?", name.upper())
    if not match:
        return signal.SIGTERM
    return int(getattr(signal, f"SIG{match.group(1)}", signal.SIGTERM)) + int(match.group(2) or 0)


def print_report(report: dict[str, Any]) -> None:
    """Print a report with one write, so that the command's own output cannot split it."""
    os.write(1, f"\n{MARK} {json.dumps(report)}\n".encode())


class Watcher:
    """Observes the command from beside it, and reports facts without judging them."""

    def __init__(self, request: dict[str, Any], command_id: int, input_pipe: int) -> None:
        self.request = request
        self.command_id = command_id
        self.input_pipe: int | None = input_pipe
        self.other_ports = listening_ports()  # a sidecar's
        self.report: dict[str, Any] = {}
        self.health_check_at = 0.0

    def note(self, **facts: Any) -> None:
        if any(self.report.get(name) != value for name, value in facts.items()):
            self.report.update(facts)
            print_report(self.report)

    def wait_until_started(self) -> None:
        """Wait until the command is healthy or has become idle, or until the time is up."""
        started = busy_at = time.monotonic()
        cpu_seconds = 0.0
        while time.monotonic() - started < self.request["seconds"]:
            time.sleep(POLL_SECONDS)
            processes = process_tree(self.command_id).values()
            if not processes:
                os._exit(0)
            before, cpu_seconds = cpu_seconds, sum(each.cpu_seconds for each in processes)
            # A process that waits for a core or the disk is busy too.
            if any(each.state in "RD" for each in processes) or cpu_seconds - before > IDLE_CPU_SECONDS:
                busy_at = time.monotonic()
            self.check_input()
            self.check_health()
            self.check_ports()
            if self.report.get("healthy") or time.monotonic() - busy_at > self.idle_seconds_needed():
                self.note(settled=True)
                break
        self.note(seconds=round(time.monotonic() - started, 1))

    def idle_seconds_needed(self) -> float:
        if self.request["healthcheck"] and not self.report.get("health_cannot_run"):
            return max(IDLE_WHEN_NOT_READY, self.request["start_period"])
        if set(self.request["ports"]).intersection(self.report["open_ports"] + self.report["loopback_ports"]):
            return IDLE_WHEN_READY  # gunicorn listens first, and then imports the application
        return IDLE_WHEN_NOT_READY if self.request["ports"] else IDLE_WITHOUT_SIGN

    def check_input(self) -> None:
        """Note that the command has read its input, as a shell does, and then end that input."""
        if self.input_pipe is None:
            return
        (unread,) = struct.unpack("i", fcntl.ioctl(self.input_pipe, termios.FIONREAD, b"\0" * 4))
        if not unread:
            self.note(reads_input=True)
            os.close(self.input_pipe)
            self.input_pipe = None

    def check_ports(self) -> None:
        ports = listening_ports() - self.other_ports
        opened = {port for port, is_loopback in ports if not is_loopback}
        declared_first = sorted(dict(ports), key=lambda port: (port not in self.request["ports"], port))[:50]
        self.note(
            open_ports=[port for port in declared_first if port in opened],
            loopback_ports=[port for port in declared_first if port not in opened],
        )

    def check_health(self) -> None:
        command = self.request["healthcheck"]
        if not command or time.monotonic() < self.health_check_at:
            return
        started = time.monotonic()
        try:
            done = subprocess.run(
                command,
                env=original_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=self.request["health_timeout"],
            )
        except subprocess.TimeoutExpired:
            self.note(health_output="it ran out of time")
        except OSError as error:
            self.note(health_cannot_run=True, health_output=f"{command[0]}: {error.strerror}")
        else:
            output = " ".join(done.stdout.decode(errors="replace").strip().splitlines()[-1:])[-300:]
            missing = missing_program(command) if done.returncode else None
            if missing:  # `curl ... 2>/dev/null || exit 1` hides both the message and the exit code
                output = f"{missing}: not found"
            cannot_run = bool(missing) or done.returncode in (126, 127)
            self.note(healthy=done.returncode == 0, health_cannot_run=cannot_run, health_output=output)
        # A check that imports torch must leave the server most of the CPU.
        self.health_check_at = time.monotonic() + max(0.5, time.monotonic() - started)

    def send_request(self) -> None:
        """Note whether anything answers on an exposed port. A port stays open after the worker behind it has died."""
        for port in self.report.get("open_ports", []) + self.report.get("loopback_ports", []):
            number, _, protocol = port.partition("/")
            if protocol == "tcp" and port in self.request["ports"] and not self.report.get("healthy"):
                with contextlib.suppress(OSError), socket.create_connection(("localhost", int(number)), 2) as client:
                    client.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
                    client.recv(1)
                    self.note(answers=True)
                    return

    def stop(self) -> None:
        """Send the stop signal, and report the command if it is still running when the engine would kill it."""
        number = signal_number(self.request["stop_signal"])
        caught = re.search(r"SigCgt:\s*(\w+)", read(f"/proc/{self.command_id}/status"))
        main = process_tree(self.command_id).get(self.command_id)
        self.note(
            stopping=True,
            process_1=main.name if main and self.command_id == 1 else None,
            handles_signal=bool(caught and int(caught.group(1), 16) >> (number - 1) & 1),
        )
        with contextlib.suppress(OSError):  # it has ended, or has become another user's
            os.kill(self.command_id, number)
            deadline = time.monotonic() + STOP_SECONDS
            while process_tree(self.command_id) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            self.note(outlived_signal=bool(process_tree(self.command_id)))
            os.kill(self.command_id, signal.SIGKILL)
        while process_tree(self.command_id):  # only the runner can kill process 1
            os.write(1, f"\n{KILL_MARK} now\n".encode())
            time.sleep(POLL_SECONDS)


def missing_program(command: list[str]) -> str | None:
    """Return the first word of a command in shell form, if the shell knows no such program."""
    program = re.match(r"\s*([\w./-]+)(\s|$)", command[-1])
    if command[-2:-1] != ["-c"] or not command[0].endswith("sh") or not program or shutil.which(program.group(1)):
        return None
    lookup = subprocess.run([*command[:-1], f"command -v {program.group(1)}"], capture_output=True)
    return program.group(1) if lookup.returncode else None


def main() -> None:
    with open(os.path.join(os.path.dirname(sys.argv[0]), "start.json"), encoding="utf-8") as file:
        request = json.load(file)
    command_id = os.getpid()
    input_end, input_pipe = os.pipe()
    os.write(input_pipe, b"\n")
    is_watching, tells_command = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:  # twice, so that the watcher is not the command's child, unless that is process 1
            watcher = Watcher(request, command_id, input_pipe)
            os.close(tells_command)
            watcher.wait_until_started()
            watcher.send_request()
            watcher.stop()
        os._exit(0)
    os.wait()
    os.close(tells_command)
    os.read(is_watching, 1)
    print_report({})
    os.dup2(input_end, 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(request["command"][0], request["command"], original_environment())
    except OSError as error:
        print_report({"exec_error": f"{request['command'][0]}: {error.strerror}"})
        sys.exit(127)


if __name__ == "__main__":
    main()
