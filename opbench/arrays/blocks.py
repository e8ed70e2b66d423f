"""Working through large tensors one cache-sized block at a time, on threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

# Elements in a float64 block. No result depends on it.
BLOCK_ELEMENTS = 1 << 17

# Threads share the interpreter's lock, so more than this would add memory and little speed.
_MOST_THREADS = 4

_threads: ContextVar[int] = ContextVar("threads", default=1)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def _numpy_for_blocks() -> Iterator[None]:
    with np.errstate(all="ignore"):  # Overflow and NaN are data here.
        # With its default buffer, NumPy copies a broadcast operand even for long rows, at twice the time.
        previous = np.setbufsize(1024)
        try:
            yield
        finally:
            np.setbufsize(previous)


@cache
def _keep_freed_memory() -> None:
    """Freeing one large allocation raises glibc's mmap threshold, so blocks reuse memory without page faults."""
    np.empty(30 << 20, np.uint8)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let `ordered_map` use up to this many threads."""
    _keep_freed_memory()
    token = _threads.set(min(count, _MOST_THREADS))
    try:
        with _numpy_for_blocks():
            yield
    finally:
        _threads.reset(token)


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices of `step` that cover `length`; the last may be short."""
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def ordered_map(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Results in the order of `items`, with only a few of them held at a time."""

    def quietly(item: Item) -> Result:
        with _numpy_for_blocks():
            return function(item)

    threads = min(_threads.get(), len(items) // 2)
    if threads < 2:
        yield from map(quietly, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(quietly, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(function: Callable[[Item], object], items: Sequence[Item]) -> None:
    deque(ordered_map(function, items), maxlen=0)
