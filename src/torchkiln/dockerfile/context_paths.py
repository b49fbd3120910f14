"""The paths of its context that a Dockerfile's steps read. Where that cannot be told, it is the whole context."""

import re
from collections.abc import Mapping
from itertools import takewhile

from pydantic import TypeAdapter, ValidationError

from torchkiln.dockerfile.parser import PLATFORM_ARGS, Instruction, directives, escape_of, instructions
from torchkiln.dockerfile.substitution import Variables, split_words
from torchkiln.errors import ConfigError

EVERYTHING = "."

_DOCKERS_FRONTEND = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")
_VARIABLE = re.compile(r"\$\{?(\w+)")
_REMOTE = re.compile(r"https?://|git@[\w.-]+:")
_JSON_FORM = TypeAdapter(list[str])


def context_paths(text: str, build_args: Mapping[str, str]) -> list[str]:
    """Return the context paths that COPY, ADD and bind mounts read, with wildcards unexpanded.

    A path that cannot be determined is returned as EVERYTHING, the whole context.
    """
    reader = _Reader(build_args, escape_of(text))
    return list(dict.fromkeys(path for step in instructions(text) for path in reader.read(step)))


def has_other_frontend(text: str) -> bool:
    """Return whether `# syntax=` names a frontend other than Docker's, which may read any part of the context."""
    return not _DOCKERS_FRONTEND.fullmatch(directives(text).get("syntax", "docker/dockerfile"))


class _Reader:
    """Finds the context paths that each instruction reads, tracking ARG and ENV as it goes.

    A variable that the current stage has not set may come from the base image, so a path that uses one is unknown.
    """

    def __init__(self, build_args: Mapping[str, str], escape: str) -> None:
        self.build_args = build_args
        self.escape = escape
        self.global_args = Variables({name: build_args.get(name, value) for name, value in PLATFORM_ARGS.items()})
        self.known = self.global_args
        self.from_env: set[str] = set()

    def read(self, step: Instruction) -> list[str]:
        words = split_words(step.arguments, self.escape)
        flags = list(takewhile(lambda word: word.startswith("--"), words))
        match step.keyword:
            case "FROM":
                self.known = Variables({})
            case "ARG":
                self._arg(words)
            case "ENV":
                self._env(words)
            case "COPY" | "ADD" if not any(re.match(r"""--from=["']?\w""", flag) for flag in flags):
                sources = _operands(words[len(flags) :])[:-1]
                return [self._value(word) or EVERYTHING for word in sources if not _REMOTE.match(word)]
            case "RUN":
                return [path for flag in flags if (path := self._bound(flag))]
            case "ONBUILD":  # runs later, with another stage's variables
                return [EVERYTHING]
        return []

    def _value(self, word: str) -> str | None:
        if self.escape in word or any(name not in self.known.values for name in _VARIABLE.findall(word)):
            return None
        try:
            return self.known.expand(word, self.escape)
        except ConfigError:  # buildx reports the mistake
            return None

    def _arg(self, words: list[str]) -> None:
        for name, equals, default in (word.partition("=") for word in words):
            if name in self.from_env:  # builders differ on which of the two wins
                self.known.set(name, None)
            elif name in self.build_args:
                self.known.set(name, self.build_args[name])
            elif equals:
                self.known.set(name, self._value(default))
            else:
                self.known.set(name, self.global_args.values.get(name))

    def _env(self, words: list[str]) -> None:
        if words and "=" not in words[0]:
            words = [f"{words[0]}={' '.join(words[1:])}"]
        # The values of one ENV do not see each other.
        values = {name: self._value(value) for name, _, value in (word.partition("=") for word in words)}
        for typed, value in values.items():
            name = typed.strip("\"'")
            self.known.set(name, value)
            self.from_env.add(name)

    def _bound(self, flag: str) -> str | None:
        """Return the context path that a `--mount` flag of RUN binds, or None for any other flag."""
        if not flag.startswith("--mount="):
            return None
        fields = re.sub("[\"']", "", flag.removeprefix("--mount=")).split(",")
        mount = {key.lower(): value for key, _, value in (field.partition("=") for field in fields)}
        kind = self._value(mount.get("type", "")) or "bind"
        if kind.lower() != "bind" or self._value(mount.get("from", "")):
            return None
        return self._value(mount.get("source") or mount.get("src", "")) or EVERYTHING


def _operands(words: list[str]) -> list[str]:
    try:
        return _JSON_FORM.validate_json(" ".join(words))
    except ValidationError:
        return words
