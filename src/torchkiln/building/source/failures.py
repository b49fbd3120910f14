"""From the log of a failed compile to its first error, and the likely cause."""

import re
from pathlib import Path

from torchkiln.errors import ImageError, KilnError, MachineError, is_disk_full
from torchkiln.wording import printable

COMPILER_ERROR = re.compile(
    r"\(\d+\): (catastrophic )?error\b|:\d+(:\d+)?: (fatal )?error\b|^(nvcc|ptxas|nvlink)\b.*\b(fatal|error) +:"
    r"|^(cc1plus|cc1|g\+\+|gcc|c\+\+): (fatal )?error|\bld(\.\w+)?: cannot find|undefined reference to|^CMake Error"
)
# Not pip's own, which only says that the build failed.
PYTHON_ERROR = re.compile(
    r"^([\w.]*(Error|Exception)\b|(error|ERROR): (?!subprocess-exit|metadata-gen|[Ff]ailed[ -](wheel|build|to)))"
)
END_OF_ERROR = re.compile(r"\[\d+/\d+\] |ninja: |FAILED: |Traceback")
LINES_SHOWN = 8
# The first whose pattern is in the error. {0} is the pattern's first group.
CAUSES = {
    r"No module named '(pkg_resources)'": 'It needs an older setuptools: build_requires = ["setuptools<81"]',
    r"No module named '(\w+)": 'Its build needs a package that it does not declare: build_requires = ["{0}"]',
    r"name resolution|Name or service not known|Network is unreachable|Could not resolve host|urlopen error": (
        "It downloads something, and a compile has no network. If it must, set network = true in its entry."
    ),
    r"No such file or directory: '(\w+)'|\b(\w+): (?:command )?not found": (
        'It runs a program that the build lacks. Add its package to the entry, as in apt = ["{0}"]'
    ),
    r"no NVIDIA driver|No CUDA GPUs|libcuda\.so\.1": (
        "Its setup.py asks for a GPU, and a build has none. Look there for a variable to set in the entry's `env`."
    ),
    r"Unsupported gpu architecture|Unknown CUDA arch|requires \.target": (
        "It, or this nvcc, does not support one of the GPUs. Check `target_gpus`, and any list in its setup.py."
    ),
    r"unsupported GNU version": "This nvcc does not take the base's g++. Choose an older `base`.",
    r"(?:ATen|c10|torch|THC)/\S+: No such file|\b(?:at|c10|torch)::|namespace \"(?:at|c10|torch)|\bC\+\+\d\d\b": (
        "The source was most likely written for another torch. Name a release of it that supports this one."
    ),
    r"(\S+\.(?:h|hpp|cuh)): No such file|cannot find -l(\w+)": (
        "It needs {0}. Add the package that has it to the entry's `apt` or `build_requires`."
    ),
}
USUAL_CAUSE = "If the source is yours, correct it. If not, try a release that supports this torch and CUDA."


def compile_failure(name: str, log: str, log_path: Path, *, was_killed: bool, jobs: int) -> KilnError:
    lines = [line.removeprefix("  ").rstrip() for line in log.splitlines()]
    where = f"The whole log is in {log_path}"
    if was_killed:
        fewer = ', or set env = { MAX_JOBS = "1" } in its entry' if jobs > 1 else ""
        advice = f"Give the builder more memory{fewer}.\n{where}"
        return MachineError(f"The compiler of {name} was killed, as when memory runs out.", advice)
    if is_disk_full(log):
        return MachineError("The engine's disk is full.", f"Run `torchkiln clean`, or use --prune.\n{where}")
    shown = _first_error(lines)
    if not shown:
        last = "\n".join(list(filter(None, lines))[-LINES_SHOWN:])
        return ImageError(f"{name} did not compile.", f"{USUAL_CAUSE}\n{where}", output=last)
    message = f"{name} did not compile: {printable(shown[0].strip()[:400])}"
    return ImageError(message, f"{_cause(shown[0])}\n{where}", output="\n".join(shown))


def _first_error(lines: list[str]) -> list[str]:
    """With the lines that explain it. The compiler's comes before Python's, which only passes it on."""
    for pattern in (COMPILER_ERROR, PYTHON_ERROR):
        for number, line in enumerate(lines):
            if pattern.search(line.strip()):
                following = lines[number + 1 : number + LINES_SHOWN]
                end = next((n for n, each in enumerate(following) if _ends_error(each)), len(following))
                return [line, *following[:end]]
    return []


def _ends_error(line: str) -> bool:
    return not line or bool(END_OF_ERROR.match(line.strip()) or PYTHON_ERROR.match(line) or "subprocess-exited" in line)


def _cause(error: str) -> str:
    for pattern, cause in CAUSES.items():
        if found := re.search(pattern, error):
            return cause.format(*filter(None, found.groups()))
    return USUAL_CAUSE
