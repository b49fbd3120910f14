"""Reads the output of an image's own command, to tell why it failed and whether the gate withheld what it needs."""

import re
from functools import cached_property

from torchkiln.gate.checks.advice import NEEDS_DRIVER

MOST_LINES = 300
LONGEST_LINE = 400
COLOUR = re.compile(r"\x1b\[[\d;]*m")
# These follow the real cause: Hydra's footer, and env's hint about a `#!` line.
FOOTER = re.compile("HYDRA_FULL_ERROR|to pass options in shebang")
EXCEPTION = re.compile(r"(\w*(Error|Exception|Exit|Interrupt)|([a-z_]\w*\.)+[A-Z]\w+)(:|$)")
ONLY_SAYS_A_CHILD_FAILED = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError|HaltServer)")

COMMAND_NOT_FOUND = re.compile(
    r"command not found|: not found$|bad interpreter|[Ee]xec format error|(python[\d.]*|: \d+|: \.): can(no|')t open"
    r"|^(exec|env|\S*/env|\S*sh|\[FATAL tini.*)\b.*: (No such file or directory|Permission denied)"
)
CODE_CANNOT_LOAD = re.compile(
    r"^(\w+\.)*(Import|ModuleNotFound|Syntax|Indentation|Tab)Error\b|python[\d.]*: No module named |Could not import "
    r"|cannot open shared object file|Error loading ASGI app"
)
# No argument or input that a user could give makes these go away.
ALWAYS_A_FAULT = re.compile(r"PermissionError|NameError|AttributeError: module ")
SUPERVISOR_GAVE_UP = re.compile(r"can't find command|entered FATAL state|exit status \d+; not expected")

NEEDS_GPU = re.compile(
    rf"{NEEDS_DRIVER.pattern}|cannot use CUDA|cuda\.is_available|\b(no|needs? an?|requires? an?) (NVIDIA )?GPU"
    r"|\b(CUDA|GPUs?)( \w+){0,2} (not (available|found|detected)|required|unavailable)|NVMLError|infer device type"
    r"|not able to use GPU|not implemented for '(Half|BFloat16)'",
    re.IGNORECASE,
)
NEEDS_NETWORK = re.compile(
    r"name resolution|Name or service not known|Network is unreachable|NameResolutionError|gaierror"
    r"|(resolve|translate) host|Connection refused|Connect(ion)?(Refused)?Error|Max retries exceeded|timeout occurred"
    r"|(couldn't|could not|cannot|can't|unable to|failed to) connect|LocalEntryNotFound|connect call failed|timed out",
    re.IGNORECASE,
)
SECRET = r"(token|api.?key|secret|password|credential|licen[sc]e)s?\b"
SECRET_FILE = re.compile(r"/run/secrets|\.env\b")
NEEDS_VARIABLE = re.compile(
    rf"{SECRET_FILE.pattern}|KeyError: '[A-Z][A-Z\d_]+'|: unbound variable|: (line )?\d+: [A-Z][A-Z\d_]+: "
    r"|(?i:env(ironment)?[ _]var|field required|invalid token|unauthorized)"
    rf"|(?i:{SECRET}.*\b(not (set|found|provided)|must be|required|missing)|\b(set|missing|no|provide)\b.*{SECRET})"
    r"|\b[A-Z][A-Z\d]*_[A-Z\d_]+\b.* (not set|must be set|is required|is missing|is unset)"
)
NEEDS = {
    "a network": NEEDS_NETWORK,
    "arguments": re.compile(r"arguments are required|Missing (argument|option|command|mandatory value)", re.IGNORECASE),
    "a secret or a variable": NEEDS_VARIABLE,
    "a mounted folder": re.compile(r"\b(mount(ed)?|volume)\b|Read-only file system", re.IGNORECASE),
    "a display": re.compile(r"\bDISPLAY\b|(open|connect to) display"),
    "more GPU memory": re.compile(r"CUDA (error: )?out of memory"),
}
USAGE = re.compile(r"usage\b", re.IGNORECASE)
WRONG_ARGUMENTS = re.compile("unrecognized arguments|No such option|invalid choice|Invalid value")
MISSING_PATH = re.compile(
    r"(?:No such file or directory|Permission denied): ['\"]?([^'\"]+)"
    r"|([^\s'\":]*/[^\s'\":]+)['\"]?:? (?:No such file|does not exist|not found)"
)


class CommandOutput:
    """Answers questions about the end of what a command printed."""

    def __init__(self, text: str) -> None:
        lines = [line.strip(" \t\r")[:LONGEST_LINE] for line in COLOUR.sub("", text).split("\n")]
        self.lines = [line.replace("\r", "\\r") for line in lines if line and not FOOTER.search(line)][-MOST_LINES:]

    @cached_property
    def _exception_at(self) -> int | None:
        """Return the index of the exception that ended the command, looking past those that only wrap a child's."""
        found = [index for index, line in enumerate(self.lines) if EXCEPTION.match(line)]
        if not found or found[-1] < len(self.lines) - 30:
            return None
        causes = [index for index in found if not ONLY_SAYS_A_CHILD_FAILED.match(self.lines[index])]
        return (causes or found)[-1]

    @property
    def has_exception(self) -> bool:
        return self._exception_at is not None

    @cached_property
    def cause(self) -> str:
        """Return the line that says why the command failed: its last exception, or else its last line."""
        if self._exception_at is None:
            return "".join(self.lines[-1:])
        line, *rest = self.lines[self._exception_at :]
        return " ".join([line, *rest[:1]]) if line.endswith(":") else line

    @property
    def statement(self) -> str:
        """Return the last frame of the exception's traceback, with its source code."""
        return " ".join(self.lines[: self._exception_at][-3:]) if self.has_exception else ""

    @property
    def traceback(self) -> list[str]:
        """Return the files in the tracebacks up to the exception, the innermost last."""
        return re.findall(r'File "([^"]+)", line', "\n".join(self.lines[: self._exception_at]))

    @property
    def is_program_missing(self) -> bool:
        is_from_subprocess = self.cause.startswith("FileNotFoundError") and "_execute_child" in self.statement
        return is_from_subprocess or bool(COMMAND_NOT_FOUND.search(self.cause))

    @property
    def missing_path(self) -> str | None:
        """Return the path that the cause says could not be opened."""
        found = MISSING_PATH.search(self.cause)
        return found[1] or found[2] if found else None

    @property
    def needs_gpu(self) -> bool:
        return bool(NEEDS_GPU.search("\n".join([*self._last_words, self.statement])))

    @property
    def need(self) -> str | None:
        """Return what the command says that it lacks, of the things besides a GPU that the gate withholds."""
        if "IndexError" in self.cause and "argv[" in self.statement:
            return "arguments"
        if "NoneType" in self.cause and re.search("getenv|environ", self.statement):
            return "a secret or a variable"
        if any(map(USAGE.match, self.lines)) and not any(map(WRONG_ARGUMENTS.search, self._last_words)):
            return "arguments"
        return _need_in(self._last_words)

    @property
    def need_behind_missing_code(self) -> str | None:
        """Return what the command lacks, if that and not the image explains a missing program or module."""
        if SECRET_FILE.search(self.cause):
            return "a secret or a variable"
        before, after = self.lines[: self._exception_at], self.lines[self._exception_at :][1:]
        if any("Retrying (Retry(" in line and NEEDS_NETWORK.search(line) for line in before):  # pip, at start-up
            return "a network"
        # It may have caught and logged the exception, and then have given up for another reason.
        return _need_in(after[-1:]) if self.has_exception else None

    @property
    def _last_words(self) -> list[str]:
        """Return the lines that may explain the failure, without the source code that a traceback quotes."""
        if self._exception_at is None:
            return self.lines[-6:]
        return [*filter(EXCEPTION.match, self.lines), *self.lines[self._exception_at :][:12]]


def _need_in(lines: list[str]) -> str | None:
    return next((need for need, words in NEEDS.items() if any(map(words.search, lines))), None)
