"""Runs independent network requests in parallel."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 8


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return the function's result for each item, in order. After an error, the calls not yet started are cancelled."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
