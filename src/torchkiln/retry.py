"""Tries again after a fault that may pass, and after no other."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from torchkiln.errors import KilnError

T = TypeVar("T")

PAUSES = (0.5, 1, 2, 4, 8, 16)
LONGEST_PAUSE = 60
# The engine passes on a registry's trouble only as text.
PASSING = re.compile(
    r"\b(429|50[0234]) [A-Z]|status(?: code)?:? (429|5\d\d)\b|toomanyrequests|too many requests|connection reset"
    r"|connection refused|broken pipe|\bEOF\b|timeout|timed out|closed network connection|server closed"
    r"|blob upload (unknown|invalid)",
    re.IGNORECASE,
)


class Transient(Exception):
    """Holds the error to raise if the fault does not pass."""

    def __init__(self, error: KilnError, wait: float = 0) -> None:
        self.error = error
        self.wait = wait


def is_transient(message: str) -> bool:
    return bool(PASSING.search(message)) and "proxyconnect" not in message  # a proxy that is not there


def retrying(action: Callable[[], T]) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except Transient as fault:
            pause = next(pauses, None)
            if pause is None:
                raise fault.error from None
            time.sleep(min(max(pause, fault.wait), LONGEST_PAUSE))
