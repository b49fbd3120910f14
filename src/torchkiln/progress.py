"""Defines how the pipeline reports progress. These classes print nothing; `cli` has subclasses that do."""

from collections.abc import Iterator
from contextlib import contextmanager


class Step:
    """Receives the progress of one step of a run, such as `build`. Set `summary` before the step ends."""

    summary = ""

    def advance(self, done: int, total: int) -> None:
        """Report how many bytes have been transferred so far."""

    def report(self, text: str, fraction: float = 0) -> None:
        """Report the progress of work that is not measured in bytes."""

    def log(self, line: str) -> None:
        """Report a line of a program's output, which is shown with `--verbose`."""


class Progress:
    @contextmanager
    def step(self, name: str) -> Iterator[Step]:
        """Start a step. It counts as failed if the block raises an exception."""
        yield Step()

    def note(self, text: str) -> None:
        """Show the user a piece of information."""

    def warn(self, text: str) -> None:
        """Show the user a warning."""
