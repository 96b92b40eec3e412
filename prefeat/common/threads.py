"""How many threads to use, and the ways to spread work over them."""

from __future__ import annotations

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 32


@cache
def usable_cpus() -> int:
    """The CPUs that this process may use, by its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def default_threads() -> int:
    """This rank's share of the CPUs. torchrun's ranks inherit one set of them; Slurm gives each its own."""
    return max(1, min(MAX_THREADS, usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)))


@cache
def shared_pool(job: str, threads: int) -> ThreadPoolExecutor:
    """The process's threads for one kind of job. A forked child gets its own."""
    return ThreadPoolExecutor(threads, f"prefeat-{job}")


@contextmanager
def own_pool(job: str, threads: int, *, wait: bool = True) -> Iterator[ThreadPoolExecutor]:
    """Threads for one block. Calls that have not begun by its end never run."""
    pool = ThreadPoolExecutor(threads, f"prefeat-{job}")
    try:
        yield pool
    finally:
        pool.shutdown(wait=wait, cancel_futures=True)


def map_ahead(pool: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Results in the order of the items, with `ahead` calls under way while the caller uses one."""
    calls = (pool.submit(function, item) for item in items)
    waiting = deque(itertools.islice(calls, ahead))
    try:
        while waiting:
            waiting[0].result()
            waiting.extend(itertools.islice(calls, 1))
            yield waiting.popleft().result()  # no name holds the result, so its memory is free sooner
    finally:
        for call in waiting:
            call.cancel()


def map_in_threads(job: str, function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map` on threads of its own, which have all stopped when it ends."""
    with own_pool(job, threads) as pool:
        yield from map_ahead(pool, function, items, 16 * threads)


def share_work(function: Callable[[T], None], items: Sequence[T], threads: int) -> None:
    """Call `function` on each item, here and in up to `threads` - 1 other threads."""
    queue = iter(items)

    def work() -> None:
        try:
            for item in queue:
                function(item)
        finally:
            for _ in queue:  # after an error, leave the others nothing to do
                pass

    # Several batches share the pool, and its threads start only when they are needed.
    pool = shared_pool("read", max(threads, 2 * MAX_THREADS))
    helpers = [pool.submit(work) for _ in range(min(threads, len(items)) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


os.register_at_fork(after_in_child=shared_pool.cache_clear)
os.register_at_fork(after_in_child=usable_cpus.cache_clear)
