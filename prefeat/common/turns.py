"""Keeping threads from slowing each other down on tiny files."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

_WAITING_SHARE = 0.75


class Turns:
    """Runs blocks one at a time, until they turn out to spend most of their time waiting for storage.

    Threads that make many short system calls pass the GIL back and forth, which takes longer than the calls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._elapsed_s = self._waited_s = 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._lock:
            if self._waited_s <= _WAITING_SHARE * self._elapsed_s:
                start, worked = time.perf_counter(), time.thread_time()
                yield
                elapsed = time.perf_counter() - start
                self._elapsed_s += elapsed
                self._waited_s += elapsed - (time.thread_time() - worked)
                return
        yield


@lru_cache(16)
def turns_of(run: str) -> Turns:
    """What the tasks of one run share in this process, on a Dask worker too."""
    return Turns()
