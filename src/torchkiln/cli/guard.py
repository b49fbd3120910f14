"""Turns expected failures into a message and an exit code. Bugs keep their traceback."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchkiln.cli.documents import error_document
from torchkiln.cli.terminal import Terminal
from torchkiln.cli.text import markdown_error
from torchkiln.errors import INTERRUPTED, KilnError, file_errors


def guarded(command: Callable[[Terminal], int], *, json: bool = False, verbose: bool = False) -> int:
    terminal = Terminal(json=json, verbose=verbose)
    try:
        with _sigterm_as_ctrl_c(), file_errors():
            return command(terminal)
    except KilnError as error:
        terminal.error(error)
        terminal.summarise(f"### torchkiln failed\n\n{markdown_error(error)}")
        terminal.document({"error": error_document(error)})
        return error.exit_code
    except KeyboardInterrupt:
        terminal.say("Interrupted.", to_errors=True)
        terminal.document({"error": {"message": "Interrupted.", "hint": "", "output": "", "exit_code": INTERRUPTED}})
        return INTERRUPTED
    except BrokenPipeError:
        return reader_has_gone()
    finally:
        terminal.close_fold()


def reader_has_gone() -> int:
    """As under `| head`. Gives the exit code that a shell expects."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it flushes on exit
    return 128 + signal.SIGPIPE


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """SIGTERM would end the process without removing its containers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
