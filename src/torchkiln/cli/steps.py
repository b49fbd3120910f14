"""A line for each step: live on a terminal, plain elsewhere."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from torchkiln.cli.terminal import Terminal
from torchkiln.cli.text import duration
from torchkiln.progress import Progress, Step, size_text

PLAIN_INTERVAL = 20


class ShownProgress(Progress):
    def __init__(self, terminal: Terminal, prefix: str = "") -> None:
        """With a `prefix`, lines name their row, as they mingle with those of other rows."""
        self.terminal = terminal
        self.prefix = f"{prefix}: " if prefix else "  "
        self.is_live = terminal.is_live and not prefix
        self.may_fold = terminal.on_github and not prefix

    @contextmanager
    def step(self, name: str) -> Iterator[Step]:
        step = _ShownStep(self, name)
        try:
            with step.display():
                yield step
        except BaseException:
            step.end(("✗", "red"))
            raise
        step.end(("✓", "green"))

    def note(self, text: str) -> None:
        self._remark(text, "dim")

    def warn(self, text: str) -> None:
        self._remark(f"! {text}", "yellow")
        self.terminal.annotate("warning", text, self.prefix.strip(": ") or "torchkiln")

    def _remark(self, text: str, style: str) -> None:
        self.terminal.say((self.prefix.lstrip() + text, style), indent=2 * self.prefix.isspace(), wrap=True)


class _ShownStep(Step):
    def __init__(self, progress: ShownProgress, name: str) -> None:
        self.progress, self.terminal, self.name = progress, progress.terminal, name
        self.started = self.last_line = time.monotonic()
        self.moved = ""
        self.has_fold = False

    def display(self) -> AbstractContextManager[object]:
        if not self.progress.is_live:
            return nullcontext()
        spinner = Spinner("dots" if self.terminal.console.encoding.startswith("utf") else "line")

        def frame() -> Text:
            now = time.monotonic()
            mark = str(spinner.render(now))
            return Text(f"  {mark} {self.name:<8} {self.moved}".ljust(40) + duration(now - self.started), no_wrap=True)

        return Live(console=self.terminal.console, get_renderable=frame, transient=True, redirect_stdout=False)

    def advance(self, done: int, total: int) -> None:
        self.moved = f"{size_text(done)} of {size_text(total)}"
        if not self.progress.is_live and time.monotonic() - self.last_line > PLAIN_INTERVAL:
            self.last_line = time.monotonic()
            self.terminal.say(f"{self.progress.prefix}… {self.name:<8} {self.moved}")

    def log(self, line: str) -> None:
        if self.progress.may_fold and not self.has_fold:
            self.terminal.open_fold(f"{self.name} log")
            self.has_fold = True
        if self.terminal.verbose or self.has_fold:
            self.terminal.say((f"{self.progress.prefix}│ {line}", "dim"))

    def end(self, mark: tuple[str, str]) -> None:
        if self.has_fold:
            self.terminal.close_fold()
        took = duration(time.monotonic() - self.started)
        words = f" {self.name:<8} {self.summary:<58} "
        self.terminal.say(self.progress.prefix, mark, words, (f"{took:>6}", "dim"))
