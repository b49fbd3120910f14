"""Finds out whether an entrypoint can run, and whether it changes the variables that decide what torch finds."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torchkiln.gate.findings import Finding
from torchkiln.gate.launcher import Launcher, parse_marker
from torchkiln.gate.probe.credentials import scrub
from torchkiln.oci.image import ImageConfig
from torchkiln.runners.base import FILES_DIR, Outcome, OutOfResources

GREETING_SECONDS = 60
BRIEF_SECONDS = 10  # what an image pays whose entrypoint is a server
DECISIVE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "LD_PRELOAD")
# As runc, crun, the shells, tini and Python word it.
CANNOT_START = re.compile(
    r"no such file|not found|permission denied|exec format error|bad interpreter|is a directory|No module named",
    re.IGNORECASE,
)
RUNTIME_COULD_NOT_EXECUTE = re.compile(r"exec \S+: |standard_init_linux|.*exec container process")
CANNOT_OPEN = re.compile("can(no|')t open", re.IGNORECASE)
# It may look for the GPU that inspection leaves out. A USER or a WORKDIR that is wrong fails the probe instead.
NOT_ITS_FAULT = re.compile(
    rf"{FILES_DIR}|nvidia-smi|lib(cuda|nvidia-\w+|nvcuvid)\.so|unable to find (user|group)|chdir to cwd"
)
SHELL_CANNOT_SOURCE = re.compile(r": line \d+: /\S+: No such file|: \d+: \.: can(no|')t open")


def run_briefly(launcher: Launcher, seconds: float = BRIEF_SECONDS) -> Outcome:
    """Run a script through the entrypoint that prints the decisive variables, and return its outcome."""
    script = "".join(f'printf "\\nGATE_{name} [%s]\\n" "${{{name}-unset}}"\n' for name in DECISIVE_VARIABLES)
    brief = replace(launcher, through_entrypoint=True, timeout=min(launcher.timeout, seconds))
    try:
        return brief.run_shell(script.encode())
    except OutOfResources:  # by the image's own application
        return Outcome(None, "")


def changes_variables(image: ImageConfig, outcome: Outcome) -> bool:
    return any(
        parse_marker(outcome.output, f"GATE_{name}") not in (None, f"[{image.env.get(name, 'unset')}]")
        for name in DECISIVE_VARIABLES
    )


def findings(image: ImageConfig, outcome: Outcome, given: str = "sh") -> Iterator[Finding]:
    """Report an entrypoint that could not run when it was passed the program `given`.

    One that runs and then refuses that argument is healthy.
    """
    lines = [line for line in outcome.output.strip().split("\n") if "to pass options in shebang" not in line]  # env's
    last_line = "".join(lines[-1:]).replace("\r", "\\r")
    if not _says_it_cannot_start(image.entrypoint, given, outcome.exit_code, last_line):
        return
    cause = scrub(last_line, image.env).rpartition("container process: ")[2].removesuffix(": unknown")
    yield Finding(
        "entrypoint-broken",
        "error",
        f"`docker run` fails, as the entrypoint cannot start: {cause[-300:]}",
        "See that its file is there and executable, and has LF line endings and a `#!` line for a program that the "
        "image has.",
    )


def _says_it_cannot_start(entrypoint: tuple[str, ...], given: str, exit_code: int | None, line: str) -> bool:
    if exit_code in (0, None) or not CANNOT_START.search(line):
        return False
    if f'exec: "{entrypoint[0]}"' in line or RUNTIME_COULD_NOT_EXECUTE.match(line):
        return True
    is_about_given = re.search(rf"""[ /'"]{given}(['"]| failed)?: (?!\d+: |line \d+: )(?!/)""", line)
    if is_about_given or NOT_ITS_FAULT.search(line):
        return False
    lacks_its_script = CANNOT_OPEN.search(line) and any(word in line for word in entrypoint[1:] if "." in word)
    lacks_its_module = any(line.endswith(f": No module named {word}") for word in entrypoint[1:])
    return exit_code in (126, 127) or bool(lacks_its_script or lacks_its_module or SHELL_CANNOT_SOURCE.search(line))
