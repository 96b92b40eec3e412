"""Telling other builds of a stage which records this one is making, so that they make others.

It only saves work: the store is safe without it. A claim is a lock on one byte for each record, of an empty
file in the user's cache, and so ends with its process.
"""

from __future__ import annotations

import errno
import fcntl
import zlib
from contextlib import ExitStack, suppress
from typing import IO, Self

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.fingerprints import cache_folder
from prefeat.store import StoredStage


class Claims(ExitStack):
    """Where the cache has no locks, every claim is granted."""

    def __init__(self, stored: StoredStage) -> None:
        super().__init__()
        self._stage = f"{stored.store_id}/{stored.name}"
        self._file: IO[str] | None = None

    def __enter__(self) -> Self:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = self.enter_context((cache_folder() / "claims").open("a"))
        return self

    def take(self, positions: Array) -> bool:
        """All of these [record, per dimension] positions, or none if another process has any."""
        try:
            self._lock(positions, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release(positions)
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def release(self, positions: Array) -> None:
        with suppress(OSError):
            self._lock(positions, fcntl.LOCK_UN)

    def _lock(self, positions: Array, command: int) -> None:
        if self._file is None:
            return
        firsts = positions[:, 0] if positions.shape[1] else np.zeros(len(positions), np.int64)
        lines, line_of = np.unique(positions[:, 1:], axis=0, return_inverse=True)
        starts = np.array([zlib.crc32(f"{self._stage}{line}".encode()) << 30 for line in lines.tolist()])
        places = np.sort(starts[line_of.reshape(-1)] + firsts)
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            fcntl.lockf(self._file, command, len(run), int(run[0]))
