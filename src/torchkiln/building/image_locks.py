"""One run at a time works on a local image, and no other run removes it meanwhile."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import BaseFileLock, FileLock, Timeout

from torchkiln.files import state_dir


def turn(name: str) -> BaseFileLock:
    """The file lock of the image with this local name. A gate's thread may release it."""
    return FileLock(state_dir("turns") / hashlib.sha256(name.encode()).hexdigest()[:32], thread_local=False)


@contextmanager
def turn_if_free(name: str) -> Iterator[bool]:
    """Never waits. Yields whether it has the turn."""
    with ExitStack() as held:
        try:
            held.enter_context(turn(name).acquire(timeout=0))
            is_free = True
        except Timeout:
            is_free = False
        yield is_free


def is_in_use(name: str) -> bool:
    with turn_if_free(name) as is_free:
        return not is_free
