"""Runs tasks in threads that stop when the main thread does."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

SECONDS_TO_STOP = 5


class Cancelled(Exception):
    """Ends a task whose result nobody waits for any more."""


class Background:
    """Works like ThreadPoolExecutor, whose threads would keep an interrupted run alive until a socket timed out."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._closed = threading.Event()
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], T]) -> "Future[T]":
        """Queue a task. Only one thread at a time may call this."""
        future: Future[T] = Future()
        self._queue.put((task, future))
        if len(self._threads) < self._workers:
            thread = threading.Thread(target=self._work, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def raise_if_cancelled(self) -> None:
        """Raise Cancelled once the pool is closed. A long task calls this often."""
        if self._closed.is_set():
            raise Cancelled

    def close(self) -> None:
        self._closed.set()
        deadline = time.monotonic() + SECONDS_TO_STOP
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while item := self._queue.get():
            task, future = item
            try:
                self.raise_if_cancelled()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
