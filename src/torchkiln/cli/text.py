"""Keeps text from an image or a config as text: in a terminal, in a CI log and in Markdown."""

import json
import re
from collections.abc import Iterable, Sequence

from torchkiln.errors import KilnError
from torchkiln.masking import mask

CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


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
