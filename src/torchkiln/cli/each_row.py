"""Runs a registry query for each row, and collects its results and errors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchkiln.cli.documents import Document, error_document
from torchkiln.cli.terminal import Terminal, markdown_error
from torchkiln.errors import ConfigError, KilnError
from torchkiln.pipeline.results import exit_code
from torchkiln.pipeline.services import Services
from torchkiln.row import Row
from torchkiln.upkeep.history import Histories, History
from torchkiln.wording import listed

T = TypeVar("T")


@dataclass(frozen=True)
class Answer(Generic[T]):
    row: Row
    value: T | None = None
    error: KilnError | None = None

    def document(self, **fields: object) -> Document:
        return {"id": self.row.id, **fields, "error": error_document(self.error)}


def histories_of(every_row: Sequence[Row]) -> Histories:
    return Histories(every_row, Services(writing=False))


def ask_each(histories: Histories, rows: Sequence[Row], ask: Callable[[History], T]) -> list[Answer[T]]:
    """Call `ask` with each row's history. An error is stored in that row's answer, and the other rows continue."""
    answers: list[Answer[T]] = []
    for row in rows:
        try:
            answers.append(Answer(row, ask(histories.of(row))))
        except KilnError as error:
            answers.append(Answer(row, None, error))
    return answers


def report_errors(terminal: Terminal, errors: Iterable[KilnError | None]) -> int:
    """Print each distinct error once, and return the exit code."""
    distinct = list({str(error): error for error in errors if error}.values())
    for error in distinct:
        terminal.error(error)
        terminal.summarise(markdown_error(error))
    return exit_code(distinct)


def require_one(rows: Sequence[Row], what: str) -> None:
    if len(rows) > 1:
        names = [row.id for row in rows[:4]] + ["others"] * (len(rows) > 4)
        raise ConfigError(f"{what} is for one row, and there are {listed(names)}.", "Name one with --only.")
