"""A Dockerfile's words: quotes, escapes, and variables in all their ${X:-y} forms."""

import re
from collections.abc import Mapping

from torchkiln.errors import ConfigError

MAX_EXPANDED = 1_000_000  # characters, for all the variables that one stage uses: `ARG a=$a$a` doubles with each line
MAX_EDITED = 1000  # characters of a value that a pattern is applied to, and of the pattern

_NAME = re.compile(r"\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|(?=\})")


def split_words(text: str, escape: str = "\\") -> list[str]:
    """Split the text at spaces outside quotes. The words keep their quotes."""
    escaped = f"{re.escape(escape)}."
    return re.findall(rf"""(?:{escaped}|"(?:{escaped}|[^"{re.escape(escape)}])*"?|'[^']*'?|\S)+""", text)


class Variables:
    """Stores a stage's variables, and expands them in words, including forms such as ${X:-y}."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self._expanded = 0

    def set(self, name: str, value: str | None) -> None:
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = value

    def expand(self, word: str, escape: str) -> str:
        try:
            return _Scanner(word, self, escape).until("")
        except RecursionError:
            raise ConfigError("variables are nested too deeply.") from None

    def counted(self, text: str) -> str:
        """Return the text, after counting it towards the limit on expanded characters."""
        self._expanded += len(text)
        if self._expanded > MAX_EXPANDED:
            raise ConfigError(f"variables expand to more than {MAX_EXPANDED:,} characters.", "Shorten their values.")
        return text


class _Scanner:
    def __init__(self, word: str, variables: Variables, escape: str) -> None:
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
        """Return the expanded text up to the character `closer`, or up to the end if `closer` is empty."""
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
            return self._value(name) if name else "$"
        self._next()
        name, operator = self._take(_NAME), self._take(_OPERATOR)
        if name is None or operator is None:
            raise ConfigError("this ${...} is not a form that Dockerfiles have.")
        operand, value = self.until("}"), self._value(name)
        is_set = bool(value) if operator.startswith(":") else name in self.variables.values
        match operator.removeprefix(":"):
            case "-":
                return value if is_set else operand
            case "+":
                return operand if is_set else ""
            case "?" if not is_set:
                raise ConfigError(f"{name} must have a value.", "Give it one in build_args.")
            case "" | "?":
                return value
        return self.variables.counted(_edited(value, operator, operand))

    def _value(self, name: str) -> str:
        return self.variables.counted(self.variables.values.get(name, ""))


def _edited(value: str, operator: str, operand: str) -> str:
    """Evaluate ${X#prefix}, ${X%suffix} or ${X/old/new}. A doubled operator takes the longest match, or all matches."""
    if max(len(value), len(operand)) > MAX_EDITED:
        raise ConfigError(f"${{...{operator}...}} has a value or a pattern of more than {MAX_EDITED:,} characters.")
    if operator[0] == "/":
        glob, _, new = operand.partition("/")
        return _regex(glob).sub(lambda _: new, value, count=0 if operator == "//" else 1)
    # Each cut is the part to remove and the rest, from the shortest removal to the longest.
    if operator[0] == "#":
        cuts = [(value[:index], value[index:]) for index in range(len(value) + 1)]
    else:
        cuts = [(value[index:], value[:index]) for index in reversed(range(len(value) + 1))]
    pattern = _regex(operand)
    rests = [rest for removed, rest in cuts if pattern.fullmatch(removed)] or [value]
    return rests[-1] if len(operator) == 2 else rests[0]


def _regex(glob: str) -> re.Pattern[str]:
    first, *others = (".".join(map(re.escape, piece.split("?"))) for piece in glob.split("*"))
    if not others:
        return re.compile(first)
    # A piece between two stars is matched at its first occurrence only, because backtracking would take exponential
    # time.
    middle = "".join(f"(?=(?P<g{number}>.*?{piece}))(?P=g{number})" for number, piece in enumerate(others[:-1]))
    return re.compile(f"{first}{middle}.*{others[-1]}")
