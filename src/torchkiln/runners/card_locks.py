"""Locks GPUs, so that one user's gates do not share a card where no scheduler prevents it."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import BaseFileLock, FileLock, Timeout

from torchkiln.files import state_dir
from torchkiln.runners.base import Gpus
from torchkiln.runners.cards import Card


@contextmanager
def reserve(gpus: Gpus) -> Iterator[None]:
    """Wait until no other gate of this user has these cards, and lock them for the block."""
    with ExitStack() as locks:
        for uuid in sorted(gpus.ids):  # one order for everybody, so no two gates wait for each other
            locks.enter_context(_lock(uuid))
        yield


def is_reserved(card: Card) -> bool:
    try:
        with _lock(card.uuid).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _lock(uuid: str) -> BaseFileLock:
    return FileLock(state_dir("gpus") / (re.sub(r"[^\w-]", "_", uuid) + ".lock"))
