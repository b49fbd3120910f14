"""Enters the image in the ways that its users do: with a command, a shell, a login over ssh and a Jupyter kernel."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import Any, Mapping, Sequence

from .distributions import text_of
from .isolation import brief
from .tools import interpreter_of

_SHELL_SECONDS = 15
_KERNEL_SECONDS = 60
_MOST_KERNELS = 4
_COMPLAINT = re.compile(
    r"ld\.so: |error while loading shared libraries|no version information available|setlocale|^\S*\b(ba|da)?sh: "
    r"|^/\S+: (line )?\d+: |^Error processing line \d+ of|^Error in (site|user)customize"
)
_ONLY_WITHOUT_A_TERMINAL = re.compile(r"job control|terminal process group|Inappropriate ioctl|/dev/tty")
# A shell quotes the line or the word that it could not run, as in `export KEY= value`.
_MAY_BE_A_SECRET = re.compile(r"(?<=`).*(?=')|(?<=: )(?=[\w-]*\d)[\w-]{16,}(?=: )")
_SSHD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SAVES_VARIABLES = re.compile(r"\bprintenv\b|\benv *[|>]|/etc/environment|\b(export|declare) -[px]\b|\.bashrc")
_FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print('\\nGATE_TORCH', s and s.origin or '-')"
# It runs on the Python of Jupyter's server, which may be another than this one.
_ASK_KERNELS = """
import json, sys
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import start_new_kernel

code, torch, most, seconds = sys.argv[1:]
specs = KernelSpecManager().get_all_specs()
names = [name for name in specs if specs[name]["spec"].get("language", "").lower() == "python"]
for name in sorted(names, key=lambda name: name != "python3")[: int(most)]:
    said = []
    try:
        manager, client = start_new_kernel(startup_timeout=int(seconds), kernel_name=name)
        client.execute_interactive(code, output_hook=lambda each: said.append(each["content"].get("text", "")))
        manager.shutdown_kernel(now=True)
    except Exception as error:
        said.append("it does not start: {}".format(error))
    print("\\nGATE_KERNEL", json.dumps([name, "".join(said)]), flush=True)
    if torch in "".join(said):
        break
"""


def _output(command: Sequence[str], seconds: float, env: Mapping[str, str] | None = None) -> str:
    """Return what a command prints, and end whatever it leaves running."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.seek(0)
        return log.read(1 << 20).decode(errors="replace")
    return ""


def complaints() -> dict[str, str]:
    """Return each complaint of the loader, a shell or Python about a command that does nothing, with that command."""
    commands = [
        [sys.executable, "-c", "pass"],
        ["sh", "-c", ":"],
        *(["bash", flags, ":"] for flags in ("-c", "-lc", "-ic")),
    ]
    found: dict[str, str] = {}
    for command in commands:
        for line in _output(command, _SHELL_SECONDS).splitlines():
            if _COMPLAINT.search(line) and not _ONLY_WITHOUT_A_TERMINAL.search(line):
                found.setdefault(
                    brief(_MAY_BE_A_SECRET.sub("***", line)), " ".join([os.path.basename(command[0]), *command[1:]])
                )
    return found


def describe(torch_folder: str, command: Sequence[str]) -> list[dict[str, Any]]:
    """Return which torch each session reaches, where the image has sshd or Jupyter. `command` is the image's own."""
    servers = [shutil.which(f"jupyter-{name}") for name in ("lab", "notebook", "server")]
    server = next(filter(None, servers), None)
    sessions = _kernels(server, torch_folder) if server else []
    if shutil.which("sshd", path=_SSHD_PATH) and not _saves_variables(command):
        sessions += _login("ssh", _environment_of_sshd(), torch_folder)
    elif server:  # Jupyter's terminal
        sessions += _login("terminal", os.environ, torch_folder)
    return sessions


def _torch_in(output: str, torch_folder: str) -> dict[str, Any]:
    """Return what a session's output says of its torch."""
    found = re.search(r"GATE_TORCH (/.*)", output)
    if not found:
        return {"error": None if "GATE_TORCH" in output else brief(output, last_lines=1)}
    folder = os.path.realpath(os.path.dirname(found.group(1).strip()))
    return {"has_torch": True} if folder == os.path.realpath(torch_folder) else {"other_torch": folder}


def _kernels(server: str, torch_folder: str) -> list[dict[str, Any]]:
    python = interpreter_of(server) or sys.executable
    arguments = [_FIND_TORCH, torch_folder, str(_MOST_KERNELS), str(_KERNEL_SECONDS)]
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "JUPYTER_RUNTIME_DIR": folder, "IPYTHONDIR": folder}
        output = _output([python, "-c", _ASK_KERNELS, *arguments], 2 * _KERNEL_SECONDS, env)
        answers = map(json.loads, re.findall(r"GATE_KERNEL (\[.*\])", output))
        kernel = {"kind": "kernel", "prefix": os.path.dirname(os.path.dirname(server))}
        return [{**kernel, "name": name, **_torch_in(said, torch_folder)} for name, said in answers]
    return []


def _login(kind: str, env: Mapping[str, str], torch_folder: str) -> list[dict[str, Any]]:
    bash = shutil.which("bash")
    if not bash:
        return []
    find = f'"$(command -v python || echo python3)" -c {shlex.quote(_FIND_TORCH)}; echo "GATE_DONE"'
    output, is_done, _ = _output([bash, "-lic", find], _SHELL_SECONDS, env).partition("GATE_DONE")
    if not is_done:  # a profile may replace the shell, as with tmux
        return []
    return [{"kind": kind, **_torch_in(output, torch_folder)}]


def _environment_of_sshd() -> dict[str, str]:
    """Return the variables of a login over ssh, which gets none of the image's, only those that PAM reads."""
    env = {"PATH": _SSHD_PATH, "HOME": os.path.expanduser("~")}
    with contextlib.suppress(KeyError):
        env["USER"] = pwd.getpwuid(os.getuid()).pw_name
    lines = re.findall(r"(?m)^(?:export )?(\w+)=(.*)", text_of("/etc/environment"))
    return {**env, **{name: value.strip("\"'") for name, value in lines}}


def _saves_variables(command: Sequence[str]) -> bool:
    """Return whether the image's start-up script writes its variables to a file that logins read."""
    paths = [shutil.which(word) or word for word in " ".join(command).split()]
    scripts = [text_of(path) for path in paths if os.path.isfile(path) and os.path.getsize(path) < 100_000]
    return any(_SAVES_VARIABLES.search(text) for text in [" ".join(command), *scripts])
