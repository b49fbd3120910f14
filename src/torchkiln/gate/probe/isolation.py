"""Runs work in a forked child, so that a crash or a hang is a fact and not the end of the probe."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import time
import traceback
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from .credentials import scrub


class Result(NamedTuple):
    facts: dict[str, Any]  # all that the work yielded before it ended
    error: str | None
    traceback: Sequence[str] = ()  # the files that the error passed through, the innermost last


class Child:
    """Starts a forked process at once that runs `work`, which yields dictionaries of facts."""

    def __init__(self, work: Callable[[], Iterable[dict[str, Any]]]) -> None:
        self._facts, facts_end = os.pipe()
        self._noise, noise_end = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.dup2(noise_end, 1)
                os.dup2(noise_end, 2)
                _serve(work, facts_end)
            finally:
                os._exit(0)
        os.close(facts_end)
        os.close(noise_end)

    def wait(self, deadline: float = math.inf) -> Result:
        received = {self._facts: b"", self._noise: b""}
        status, late = None, False
        streams = list(received)
        # The pipes may outlive the child, in a daemon that it started: go by the child itself.
        while True:
            ready = select.select(streams, [], [], 0 if status is not None else 0.005)[0]
            for stream in ready:
                chunk = os.read(stream, 1 << 16)
                received[stream] += chunk
                if not chunk:
                    streams.remove(stream)
            received[self._noise] = received[self._noise][-4000:]
            if status is not None and (not ready or ready == [self._noise]):
                break
            if status is None:
                late = time.monotonic() > deadline
                if late:
                    os.kill(self._pid, signal.SIGKILL)
                pid, ended = os.waitpid(self._pid, 0 if late else os.WNOHANG)
                status = ended if pid else None
        for stream in received:
            os.close(stream)

        facts: dict[str, Any] = {}
        for line in received[self._facts].splitlines():
            with contextlib.suppress(ValueError):  # a line that the child's death cut short
                facts.update(json.loads(line))
        if "_ended" in facts:
            return Result(facts, facts.pop("_ended"), facts.pop("_traceback", ()))
        last_words = brief(received[self._noise].decode(errors="replace"), last_lines=2)
        return Result(facts, ": ".join(filter(None, [_how_it_died(status, late), last_words])))


def _serve(work: Callable[[], Iterable[dict[str, Any]]], pipe: int) -> None:
    with os.fdopen(pipe, "w", buffering=1) as out:
        error = None
        try:
            for facts in work():
                out.write(json.dumps(facts) + "\n")
        except BaseException as raised:
            error = _described(raised)
            out.write(json.dumps({"_traceback": _files_in_traceback(raised)}) + "\n")
        out.write(json.dumps({"_ended": error}) + "\n")


def _causes(error: BaseException) -> list[BaseException]:
    """Return an error and the errors that led to it, the first cause last."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and not any(cause is each for each in chain):
        chain.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return chain


def _files_in_traceback(error: BaseException) -> list[str]:
    frames = [frame for each in _causes(error) for frame, _ in traceback.walk_tb(each.__traceback__)]
    return [frame.f_code.co_filename for frame in frames if "-packages/" in frame.f_code.co_filename][-50:]


def _described(error: BaseException) -> str:
    """Return an error's text with its first cause, which packages hide behind advice of their own."""
    first = _causes(error)[-1]
    text = brief(f"{type(error).__name__}: {error}")
    cause = brief(str(first))
    return text if cause in text else f"{text} (from {type(first).__name__}: {cause})"


def _how_it_died(status: int, late: bool) -> str:
    if late:
        return "it hung"
    if os.WIFSIGNALED(status):
        names = {int(each): each.name for each in signal.Signals}
        return f"it died of {names.get(os.WTERMSIG(status), 'a signal')}"
    return f"it exited with code {os.WEXITSTATUS(status)}"


def attempt(work: Callable[[], object]) -> str | None:
    """Run `work` in a child process, and return its error, if it had one."""

    def without_facts() -> list[dict[str, Any]]:
        work()
        return []

    return Child(without_facts).wait().error


def brief(text: str, last_lines: int = 0) -> str:
    """Return a program's output on one line, shortened and without credentials."""
    lines = scrub(text, os.environ).strip().splitlines()[-last_lines:]
    return " ".join(" ".join(lines).split())[:500]
