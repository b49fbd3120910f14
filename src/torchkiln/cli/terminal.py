"""Prints everything that torchkiln shows, with secrets masked and untrusted text escaped."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from torchkiln.errors import Bug, KilnError
from torchkiln.gate.findings import Finding
from torchkiln.masking import mask

ASCII = str.maketrans({"✓": "+", "✗": "x", "│": "|", "…": "...", "→": "->"})

CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class Terminal:
    def __init__(self, *, json: bool = False, verbose: bool = False) -> None:
        self.json = json
        self.verbose = verbose
        self.on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self.errors = _console(stderr=True)
        self.console = self.errors if json else _console(stderr=False)
        self.is_live = self.console.file.isatty() and not self.console.is_dumb_terminal
        self.partial_document: dict[str, object] = {}  # what was done so far, to print if the task is interrupted
        self._folded = False

    def say(self, *parts: str | tuple[str, str], indent: int = 0, wrap: bool = False, to_errors: bool = False) -> None:
        """Print a line made of parts, each a text or a text and its style.

        Use `wrap` for prose, never for a command.
        """
        console = self.errors if to_errors else self.console
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        text = Text.assemble(*((self._encodable(printable(words)), style) for words, style in styled))
        for line in text.split("\n", allow_blank=True):
            pieces = line.wrap(console, max(console.width - indent, 20)) if wrap and self.is_live else [line]
            for piece in pieces:
                piece.rstrip()
                console.print(Text(" " * indent) + piece if piece else "")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Print a table, or a block for each row if it is too wide. No cell is truncated, because people copy them."""
        lines = [[" ".join(mask(cell).split()) for cell in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        if self.is_live and sum(widths) + 2 * (len(widths) - 1) > self.console.width:
            for first, *cells in lines[1:]:
                self.say((first, "bold"))
                for name, cell in zip(header[1:], cells, strict=True):
                    if cell:
                        self.say((name.ljust(max(map(len, header[1:])) + 2), "dim"), cell, indent=2)
            return
        for number, line in enumerate(lines):
            self.say(("  ".join(map(str.ljust, line, widths)), "" if number else "dim"))

    def error(self, error: KilnError, *, title: str = "torchkiln", indent: int = 0) -> None:
        if isinstance(error, Bug):
            self.say(error.output, to_errors=True)
        elif error.output:
            self.say((textwrap.indent(tail(error.output), "│ ", bool), "dim"), indent=indent, to_errors=True)
        self.say((error.message, "red"), indent=indent, wrap=True, to_errors=True)
        if error.hint:
            self.say(error.hint, indent=indent + 2, wrap=True, to_errors=True)
        self.annotate("error", str(error), title)

    def findings(self, findings: Iterable[Finding], title: str) -> None:
        for finding in findings:
            level = "waived" if finding.waived else finding.level
            style = {"error": "red", "warning": "yellow", "waived": "dim"}[level]
            self.say((f"{level} ", style), (finding.check, "bold"), indent=2)
            self.say(finding.seen, indent=4, wrap=True)
            if not finding.waived:
                self.say(("Fix: ", "dim"), finding.fix, indent=4, wrap=True)
                self.annotate(level, f"{finding.seen}\n{finding.fix}", f"{title}: {finding.check}")

    def document(self, document: object) -> None:
        if self.json:
            print(json_text(document, indent=2), flush=True)

    def raw(self, text: str) -> None:
        """Write text to standard output without styling, unless the output is JSON."""
        if not self.json:
            sys.stdout.write(self._encodable(printable(text)))

    # GitHub Actions

    def annotate(self, level: str, text: str, title: str) -> None:
        self._command(workflow_command(level, text, title=title))

    def open_fold(self, title: str) -> None:
        self.close_fold()
        self._command(workflow_command("group", title))
        self._folded = True

    def close_fold(self) -> None:
        if self._folded:
            self._command(workflow_command("endgroup"))
        self._folded = False

    def summarise(self, markdown: str) -> None:
        _append("GITHUB_STEP_SUMMARY", mask(markdown))

    def set_output(self, name: str, value: object) -> None:
        _append("GITHUB_OUTPUT", f"{name}={json_text(value)}")

    def _command(self, line: str) -> None:
        if self.on_github:
            print(line, file=self.console.file, flush=True)

    def _encodable(self, text: str) -> str:
        encoding = self.console.encoding
        if encoding.startswith("utf"):
            return text
        return text.translate(ASCII).encode(encoding, "replace").decode(encoding)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means that an image failed


def _console(*, stderr: bool) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"{text}\n")


def printable(text: str) -> str:
    """Return the text without secrets, escape sequences, or anything that a CI runner would execute as a command."""
    # Mask twice, because a secret may contain a control character, or be printed with a colour code in its middle.
    text = mask(CONTROL.sub("", mask(text).encode("utf-8", "replace").decode()))
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text).replace("##[", "## [").replace("##vso[", "## vso[")


def json_text(document: object, indent: int | None = None) -> str:
    """Return JSON that is safe to print.

    Values are masked before they are encoded, so that the document stays valid.
    """
    return json.dumps(_masked(document), indent=indent).replace("##[", "##\\u005b")


def _masked(value: object) -> object:
    if isinstance(value, dict):
        return {key: _masked(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    return mask(str(value))


def workflow_command(name: str, text: str = "", **properties: str) -> str:
    """Return a GitHub Actions workflow command, such as `::error title=...::text`."""

    def escaped(value: str, special: str) -> str:
        return re.sub(f"[%\n{special}]", lambda match: f"%{ord(match[0]):02X}", printable(value))

    listed = ",".join(f"{key}={escaped(value, ':,')}" for key, value in properties.items())
    return f"::{name}{' ' if listed else ''}{listed}::{escaped(text, '')}"


def markdown(text: str) -> str:
    """Escape text for one line or one table cell of Markdown."""
    flat = " ".join(printable(text).split())
    return re.sub(r"[\\`*\[\]<>|&~$!#@]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=//)", r"\\\g<0>", flat)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([markdown(cell) for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown_error(error: KilnError) -> str:
    text = printable("\n".join(filter(None, [str(error), tail(error.output)])))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}\n"


def tail(output: str, lines: int = 25) -> str:
    """Return the last lines of a program's output. It is masked first, as a truncated secret would not be found."""
    return "\n".join(line[:500] for line in mask(output).rstrip().splitlines()[-lines:])
