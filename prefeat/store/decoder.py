"""The second half of the one read path: read, check and decode planned tiles into their places."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache

import numpy as np

from prefeat.store import codec
from prefeat.store.dtypes import as_bytes
from prefeat.store.reader import Cell, Job
from prefeat.store.shards import CRC, read_tile
from prefeat.store.stages import BAD_TILE
from prefeat.store.threads import share_work

_GROUP_BYTES = 1 << 20
_WAVE_BYTES = 256 << 20
_SMALL_TILE_BYTES = 32 << 10  # below this, threads only fight over the interpreter
_MANY_TILES = 8


def run(jobs: Sequence[Job], threads: int) -> None:
    if not jobs:
        return
    storage = jobs[0][6][0].stage.storage
    for wave, size in _groups(jobs, _WAVE_BYTES):
        if held := storage.prefetch(wave):
            wave = [(held.get(job[0], job[0]), *job[1:]) for job in wave]
        groups = [group for group, _ in _groups(wave, _GROUP_BYTES)] if size > _GROUP_BYTES else [wave]
        if size > _SMALL_TILE_BYTES * len(wave):
            share_work(_run_singly, groups, threads)
            continue
        for group in groups:
            for _, alike in itertools.groupby(group, lambda job: job[6][0]):
                _run_small(list(alike))


def _groups(jobs: Sequence[Job], limit_bytes: int) -> Iterator[tuple[Sequence[Job], int]]:
    """Runs of jobs that just reach the limit, each with its stored bytes."""
    if (size := sum([job[2] for job in jobs])) <= limit_bytes:
        yield jobs, size
        return
    start = size = 0
    for end, job in enumerate(jobs, 1):
        size += job[2]
        if size >= limit_bytes or end == len(jobs):
            yield jobs[start:end], size
            start, size = end, 0


class _Scratch(threading.local):
    _stored = memoryview(bytearray())

    def of(self, size: int) -> memoryview:
        if size > len(self._stored):
            self._stored = np.empty(size + size // 4, np.uint8).data
        return self._stored[:size]


_scratch = _Scratch()


@cache
def _small_reads() -> threading.Lock:
    """Each read lets go of the interpreter, and threads that trade it at every small one are far slower."""
    return threading.Lock()


os.register_at_fork(after_in_child=_small_reads.cache_clear)


def _run_small(jobs: Sequence[Job]) -> None:
    """Many small tiles of one field."""
    field = jobs[0][6][0]
    layout, many = field.layout, len(jobs) >= _MANY_TILES
    turn = _small_reads() if many and field.stage.storage.is_local else nullcontext()
    if not many or not layout.compress or any(job[5] for job in jobs):
        with turn:
            _run_singly(jobs)
        return
    sizes = np.array([job[2] for job in jobs])
    stored, start = _scratch.of(int(sizes.sum())), 0
    with turn:
        for file, offset, size, crc, _, _, cell in jobs:
            try:
                sound = read_tile(file, offset, crc, stored[start : (start := start + size)])
            except OSError as error:
                field.doubt(cell, error)
            if not sound:
                field.doubt(cell, BAD_TILE)
    starts, sizes, targets = sizes.cumsum() - sizes, sizes - CRC.size, [job[4] for job in jobs]
    if not codec.decode_together(stored, starts, sizes, layout.dtype, layout.tile_bytes, targets):
        for start, size, job in zip(starts.tolist(), sizes.tolist(), jobs, strict=True):
            _decode(stored[start : start + size], job[4], job[6])


def _run_singly(jobs: Sequence[Job]) -> None:
    for file, offset, size, crc, target, piece, cell in jobs:
        layout = cell[0].layout
        if piece is None:
            plain = target
        else:
            tile = np.empty(layout.tile, layout.dtype)
            plain = as_bytes(tile).data[: piece.items * tile.itemsize]
        stored = _scratch.of(size if layout.compress else size - len(plain))
        try:
            sound = read_tile(file, offset, crc, stored, None if layout.compress else plain)
        except OSError as error:
            cell[0].doubt(cell, error)
        if not sound:
            cell[0].doubt(cell, BAD_TILE)
        if layout.compress:
            _decode(stored[: -CRC.size], plain, cell)
        if piece is not None:
            target[piece.target] = tile[piece.source]


def _decode(frame: memoryview, out: memoryview, cell: Cell) -> None:
    try:
        codec.decode(frame, cell[0].layout.tile_bytes, out)
    except codec.BadFrame as error:
        cell[0].doubt(cell, f"has a tile that cannot be decoded ({error})")
