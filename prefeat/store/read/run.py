"""The second half of the one read path: read, check and decode planned tiles into their places."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np

from prefeat.common.arrays import Array, ceil_div
from prefeat.common.threads import share_work
from prefeat.store.commits.stage import BAD_TILE
from prefeat.store.read import native
from prefeat.store.read.cells import Cells
from prefeat.store.read.rows import IN_MEMORY, PADDING, PAGE_BYTES, RUN_BYTES, Outcome
from prefeat.store.storage.file import File
from prefeat.store.storage.local import LocalFile

_WAVE_BYTES = 256 << 20
"""How much is asked of the storage ahead of decoding."""
_SHARE_BYTES = 1 << 20
"""The least that is worth another thread, and what Python fetches at a time."""
_UNCACHED_TILE_BYTES = 128 << 10
"""Smaller tiles need more requests under way than there are threads, which only the page cache gives."""
_UNCACHED_SHARE_BYTES = 16 << 20
_UNCACHED_THREADS = 4

_PROBLEMS = {
    Outcome.BAD_HEADER: "has a tile that cannot be decoded (the frame's sizes are not those of the tile)",
    Outcome.BAD_STREAM: "has a tile that cannot be decoded (a stream is cut short or is not zstd)",
}


@dataclass
class Plan:
    """The tiles of some cells of one field, and where they belong."""

    cells: Cells
    files: Sequence[File]
    """One for each of the cells' ledgers, held open until the plan has run."""
    out: Array
    axes: Array
    """AXIS [tensor axis]."""
    targets: Array
    """int64 [cell]: its address in `out`."""
    fill: int
    reads: Array
    """READ [row], with their `stored_bytes` in all and the `largest_bytes` of one."""
    stored_bytes: int
    largest_bytes: int
    by_descriptor: bool
    """Whether the compiled loop can read every file itself."""

    def doubt(self, row: int, problem: str | OSError) -> NoReturn:
        self.cells.doubt(int(self.reads["cell"][row]), problem)


class _Share(NamedTuple):
    """Rows of a plan."""

    plan: Plan
    rows: range
    stored_bytes: int

    @property
    def reads(self) -> Array:
        return self.plan.reads[self.rows.start : self.rows.stop]

    def split(self, limit_bytes: int) -> list[_Share]:
        """Runs of rows that just reach the limit."""
        if self.stored_bytes <= limit_bytes:
            return [self]
        totals = np.concatenate([[0], self.reads["size"].cumsum()])
        edges = [0, *np.flatnonzero(np.diff(totals[:-1] // limit_bytes)) + 1, len(self.rows)]
        pairs = itertools.pairwise(edges)
        return [_Share(self.plan, self.rows[a:b], int(totals[b] - totals[a])) for a, b in pairs]


@dataclass(slots=True)
class _Request:
    file: File
    offset: int
    size: int
    crc: int
    row: int


class _Fetch(NamedTuple):
    """A share, with a request for each tile if Python has to fetch them."""

    share: _Share
    requests: list[_Request] | None = None
    uncached: bool = False


class _Mode(threading.local):
    past_cache = False


_mode = _Mode()


@contextmanager
def reading_past_cache(chosen: bool) -> Iterator[None]:
    """Have this thread's reads of large tiles go straight to the disk, where the system allows that.

    For data that will be gone from the page cache before it is needed again, filling it costs more than the
    disk does.
    """
    before, _mode.past_cache = _mode.past_cache, chosen and hasattr(os, "O_DIRECT")
    try:
        yield
    finally:
        _mode.past_cache = before


def run_plans(plans: Sequence[Plan], threads: int) -> None:
    """Fill the plans' outputs. A thread leaves the GIL once a plan, unless Python fetches its tiles."""
    threads = max(threads, _UNCACHED_THREADS) if _mode.past_cache else threads
    for wave, size in _waves(plans):
        even = max(_SHARE_BYTES, ceil_div(size, threads)) if threads > 1 else size
        share_work(_run, [fetch for share in wave for fetch in _announce(share, even)], threads)


def _waves(plans: Sequence[Plan]) -> Iterator[tuple[list[_Share], int]]:
    wave, size = [], 0
    for plan in plans:
        for share in _Share(plan, range(len(plan.reads)), plan.stored_bytes).split(_WAVE_BYTES):
            wave.append(share)
            if (size := size + share.stored_bytes) >= _WAVE_BYTES:
                yield wave, size
                wave, size = [], 0
    yield wave, size


def _announce(share: _Share, limit_bytes: int) -> list[_Fetch]:
    """Tell the storage which tiles are coming, and cut them up for the threads."""
    if share.plan.by_descriptor:
        if _mode.past_cache and share.stored_bytes >= _UNCACHED_TILE_BYTES * np.count_nonzero(
            share.reads["size"]
        ):
            return [
                _Fetch(part, uncached=True) for part in share.split(min(limit_bytes, _UNCACHED_SHARE_BYTES))
            ]
        if len(share.rows) > 1 and not native.is_cached(share.reads):
            native.advise(share.reads)
        return [_Fetch(part) for part in share.split(limit_bytes)]
    fetches = [_Fetch(part, _requests(part)) for part in share.split(_SHARE_BYTES)]
    requests = [request for fetch in fetches for request in fetch.requests or ()]
    held = share.plan.cells.field.stage.storage.prefetch(requests)
    for request in requests:
        request.file = held.get(request.file, request.file)
    return fetches


def _requests(share: _Share) -> list[_Request]:
    files, which = share.plan.files, share.plan.cells.which
    rows = share.reads[["cell", "tile", "offset", "size", "crc"]].tolist()
    return [
        _Request(files[which[cell]], offset, size, crc, row)
        for row, (cell, tile, offset, size, crc) in zip(share.rows, rows, strict=True)
        if tile != PADDING
    ]


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.decoder, self._context = native.new_decoder()
        self._memory, self._address = np.empty(0, np.uint8), 0

    def scratch(self, size: int) -> int:
        """The address of that many bytes, at the start of a page."""
        if size + PAGE_BYTES > len(self._memory):
            self._memory = np.empty(size + size // 4 + PAGE_BYTES, np.uint8)
            self._address = ceil_div(native.address(self._memory), PAGE_BYTES) * PAGE_BYTES
        return self._address


_workspace = cache(_Workspace)


def _run(fetch: _Fetch) -> None:
    (plan, rows, _), reads, layout = fetch.share, fetch.share.reads, fetch.share.plan.cells.field.layout
    align = 1
    _held: object
    if fetch.requests is not None:
        reads, _held = _fetch(fetch.share, fetch.requests)
    elif fetch.uncached:
        with suppress(OSError):  # not every file system allows it
            (reads, _held), align = _open_uncached(reads), PAGE_BYTES
    space = _workspace()
    scratch = space.scratch(2 * layout.tile_bytes + max(plan.largest_bytes, RUN_BYTES) + 3 * PAGE_BYTES)
    form = layout.compress, layout.dtype.itemsize, plan.fill
    outcome, at = native.run(
        reads, plan.cells.boxes, plan.axes, plan.targets, *form, align, scratch, space.decoder
    )
    if outcome == Outcome.UNREAD:  # Python's own read tells why
        for share in _Share(plan, rows[at:], int(reads["size"][at:].sum())).split(_SHARE_BYTES):
            _run(_Fetch(share, _requests(share)))
    elif outcome != Outcome.DONE:
        plan.doubt(rows[at], _PROBLEMS.get(Outcome(outcome), BAD_TILE))


def _open_uncached(reads: Array) -> tuple[Array, list[LocalFile]]:
    """The reads, from the very same files opened again, and those."""
    reads, files, tiles = reads.copy(), [], reads["tile"] != PADDING
    descriptors, which = np.unique(reads["descriptor"][tiles], return_inverse=True)
    for descriptor in descriptors.tolist():
        files.append(LocalFile(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)))
    reads["descriptor"][tiles] = np.array([file.descriptor for file in files], np.int64)[which]
    return reads, files


def _fetch(share: _Share, requests: Sequence[_Request]) -> tuple[Array, memoryview]:
    """The share's reads as reads from memory, and that memory."""
    memory, start = np.empty(share.stored_bytes, np.uint8).data, 0
    for request in requests:
        try:
            count = request.file.read_into([memory[start : (start := start + request.size)]], request.offset)
        except OSError as error:
            share.plan.doubt(request.row, error)
        if count != request.size:
            share.plan.doubt(request.row, BAD_TILE)
    reads = share.reads.copy()
    reads["descriptor"] = IN_MEMORY
    reads["offset"] = native.address(memory) + reads["size"].cumsum() - reads["size"]
    return reads, memory
