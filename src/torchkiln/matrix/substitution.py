"""A Dockerfile's words: quotes, escapes, and variables in all their ${X:-y} forms."""

import re
from collections.abc import Mapping

from torchkiln.errors import ConfigError

_NAME = re.compile(r"\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|(?=\})")


def split_words(text: str, escape: str = "\\") -> list[str]:
    """Splits at spaces outside quotes. The words keep their quotes."""
    escaped = f"{re.escape(escape)}."
    return re.findall(rf"""(?:{escaped}|"(?:{escaped}|[^"{re.escape(escape)}])*"?|'[^']*'?|\S)+""", text)


def expand(word: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    try:
        return _Scanner(word, variables, escape).until("")
    except RecursionError:
        raise ConfigError("variables are nested too deeply.") from None


class _Scanner:
    def __init__(self, word: str, variables: Mapping[str, str], escape: str) -> None:
        self.word = word
        self.variables = variables
        self.escape = escape
        self.position = 0

    def _next(self) -> str:
        self.position += 1
        return self.word[self.position - 1 : self.position]

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        match = pattern.match(self.word, self.position)
        if match:
            self.position = match.end()
        return match[0] if match else None

    def until(self, closer: str) -> str:
        """The expanded text up to `closer`, or to the end if that is empty."""
        result = ""
        while (char := self._next()) != closer:
            if not char:
                raise ConfigError(f"a closing {closer} is missing.")
            if closer == "'":
                result += char
            elif char == self.escape:
                result += self._next()
            elif char == "$":
                result += self._variable()
            elif char in "\"'" and closer != '"':
                result += self.until(char)
            else:
                result += char
        return result

    def _variable(self) -> str:
        if not self.word.startswith("{", self.position):
            name = self._take(_NAME)
            return self.variables.get(name, "") if name else "$"
        self._next()
        name, operator = self._take(_NAME), self._take(_OPERATOR)
        if name is None or operator is None:
            raise ConfigError("this ${...} is not a form that Dockerfiles have.")
        operand, value = self.until("}"), self.variables.get(name, "")
        is_set = bool(value) if operator.startswith(":") else name in self.variables
        match operator.removeprefix(":"):
            case "-":
                return value if is_set else operand
            case "+":
                return operand if is_set else ""
            case "?" if not is_set:
                raise ConfigError(f"{name} must have a value.", "Give it one in build_args.")
            case "" | "?":
                return value
        return _edited(value, operator, operand)


def _edited(value: str, operator: str, operand: str) -> str:
    """${X#prefix}, ${X%suffix} and ${X/old/new}. A doubled operator takes the longest match, or every one."""
    glob, _, new = operand.partition("/") if operator[0] == "/" else (operand, "", "")
    pattern = re.compile("".join({"*": ".*", "?": "."}.get(char, re.escape(char)) for char in glob))
    if operator[0] == "/":
        return pattern.sub(lambda _: new, value, count=0 if operator == "//" else 1)
    cuts = [
        (value[:size], value[size:]) if operator[0] == "#" else (value[len(value) - size :], value[: len(value) - size])
        for size in range(len(value) + 1)
    ]
    rests = [rest for removed, rest in cuts if pattern.fullmatch(removed)] or [value]
    return rests[-1] if len(operator) == 2 else rests[0]
