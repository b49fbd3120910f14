"""Reads TOML as people type it."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import tomli

from torchkiln.errors import ConfigError
from torchkiln.files import read_text

# Strings and comments are matched only so that nothing inside them is touched.
_UNTIDY = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)'''
    r"""|'''.*?(?:'{3,5}|\Z)|"(?:\\[^\n]|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*"""
    r"|(?P<header>^[ \t]*\[\[?[ \t]*(?i:matrix)(?=[ \t]*[.\]]))"
    r"|(?<=[=\[,\s])(?P<version>[0-9]+\.[0-9]+\.[0-9][A-Za-z0-9.+]*)(?=[ \t]*(?:[,\]}#]|$))",
    re.DOTALL | re.MULTILINE,
)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse versions.toml, tolerating unquoted versions and `[[Matrix]]`. A syntax error gets specific advice."""
    text = _UNTIDY.sub(_tidy, read_text(path))
    try:
        # Floats stay as they were typed, or Python 3.10 would be 3.1.
        return tomli.loads(text, parse_float=lambda number: number)
    except tomli.TOMLDecodeError as error:
        reason, _, place = str(error).rpartition(" (at ")
        match = re.match(r"line ([0-9]+)", place)
        lines = text.rstrip("\n").split("\n")
        number = min(int(match[1]), len(lines)) if match else len(lines)
        # The line itself is not shown, because it may contain a password.
        raise ConfigError(
            f"{path.name}, line {number}: this is not TOML. {reason}.", _advice(lines[number - 1], reason)
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path.name} has a value that is nested too deeply, or a number that is too long.") from None


def _tidy(match: re.Match[str]) -> str:
    """Lower the case of a `[[Matrix]]` header, or quote a version such as 2.0.0, which is not a valid TOML number."""
    if match["version"]:
        return f'"{match[0]}"'
    return match[0].lower() if match["header"] else match[0]


def _advice(line: str, reason: str) -> str:
    if line.lstrip().startswith(("```", "~~~")):
        return "The line is a Markdown code fence. Delete it, and the one that closes it."
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "The line is left from a merge conflict."
    if re.search("[\u2018\u2019\u201c-\u201e]", line):
        return 'The line has curly quotes. Use straight ones: "like this".'
    if odd := next((char for char in line if char != "\t" and not char.isprintable()), None):
        name = unicodedata.name(odd, "control character").lower()
        return f"Column {line.index(odd) + 1} has a {name} (U+{ord(odd):04X}). Delete it, or type a plain space."
    if "overwrite" in reason or "twice" in reason:
        return "A key may appear once in a table. Start each table with [[matrix]], in double brackets."
    if re.match(r"\s*(- |[\w-]+\s*:)", line):
        return 'The line looks like YAML. In TOML, write key = "value".'
    if "\\" in line:
        return "A backslash starts an escape in double quotes. Use forward slashes, or 'single quotes'."
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "Write true and false in lower case."
    if re.search(r"=[\s\[]*[\w.-]", line):
        return 'Put text in quotes, and a list in brackets with commas: key = ["one", "two"].'
    return "Check the quotes, commas and brackets on this line and the one before."
