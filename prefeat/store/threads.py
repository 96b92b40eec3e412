"""The threads that encode and decode tiles."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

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
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "prefeat-read")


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

    helpers = [_pool(threads).submit(work) for _ in range(min(threads, len(items)) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


os.register_at_fork(after_in_child=_pool.cache_clear)
os.register_at_fork(after_in_child=usable_cpus.cache_clear)
