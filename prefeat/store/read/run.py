"""The second half of the one read path: read, check and decode planned tiles into their places."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from prefeat.common.arrays import as_bytes
from prefeat.common.threads import share_work
from prefeat.store.commits.stage import BAD_TILE
from prefeat.store.format import codec
from prefeat.store.format.tiles import Piece
from prefeat.store.read.cells import Cell
from prefeat.store.storage.file import CRC, File, with_crc

_GROUP_BYTES = 1 << 20
_WAVE_BYTES = 256 << 20
_SMALL_TILE_BYTES = 32 << 10  # below this, threads only fight over the GIL
_MANY_TILES = 8
_SOUND = crc32c(with_crc(b""))
"""The checksum of any bytes that end in their own."""


@dataclass(slots=True)
class TileRead:
    """One stored tile, and where its items belong."""

    file: File
    offset: int
    size: int
    crc: int
    cell: Cell
    target: Any
    """The bytes of the output that the tile's leading items fill or, with a `piece`, the cell's array."""
    piece: Piece | None


def run_reads(reads: Sequence[TileRead], threads: int) -> None:
    if not reads:
        return
    storage = reads[0].cell.field.stage.storage
    for wave, size in _groups(reads, _WAVE_BYTES):
        if held := storage.prefetch(wave):
            for read in wave:
                read.file = held.get(read.file, read.file)
        groups = [group for group, _ in _groups(wave, _GROUP_BYTES)] if size > _GROUP_BYTES else [wave]
        if size > _SMALL_TILE_BYTES * len(wave):
            share_work(_run_singly, groups, threads)
            continue
        for group in groups:
            for _, alike in itertools.groupby(group, attrgetter("cell.field")):
                _run_small(list(alike))


def _groups(reads: Sequence[TileRead], limit_bytes: int) -> Iterator[tuple[Sequence[TileRead], int]]:
    """Runs of reads that just reach the limit, each with its stored bytes."""
    if (size := sum([read.size for read in reads])) <= limit_bytes:
        yield reads, size
        return
    start = size = 0
    for end, read in enumerate(reads, 1):
        size += read.size
        if size >= limit_bytes or end == len(reads):
            yield reads[start:end], size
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
    """Each read releases the GIL, and threads that trade it at every small one are far slower."""
    return threading.Lock()


os.register_at_fork(after_in_child=_small_reads.cache_clear)


def _run_small(reads: Sequence[TileRead]) -> None:
    """Many small tiles of one field."""
    field = reads[0].cell.field
    layout, many = field.layout, len(reads) >= _MANY_TILES
    turn = _small_reads() if many and field.stage.storage.is_local else nullcontext()
    with turn:
        if not many or not layout.compress or any(map(attrgetter("piece"), reads)):
            _run_singly(reads)
            return
        sizes = np.array([read.size for read in reads])
        stored, start = _scratch.of(int(sizes.sum())), 0
        for read in reads:
            _fetch(read, stored[start : (start := start + read.size)])
    starts, sizes, targets = sizes.cumsum() - sizes, sizes - CRC.size, [read.target for read in reads]
    if not codec.decode_together(stored, starts, sizes, layout.dtype, layout.tile_bytes, targets):
        for start, size, read in zip(starts.tolist(), sizes.tolist(), reads, strict=True):
            _decode(stored[start : start + size], read.target, read.cell)


def _run_singly(reads: Sequence[TileRead]) -> None:
    for read in reads:
        layout, target, piece = read.cell.field.layout, read.target, read.piece
        if piece is None:
            plain = target
        else:
            tile = np.empty(layout.tile, layout.dtype)
            plain = as_bytes(tile).data[: piece.items * tile.itemsize]
        if layout.compress:
            _fetch(read, stored := _scratch.of(read.size))
            _decode(stored[: -CRC.size], plain, read.cell)
        else:
            _fetch(read, _scratch.of(read.size - len(plain)), plain)
        if piece is not None:
            target[piece.target] = tile[piece.source]


def _fetch(read: TileRead, rest: memoryview, head: memoryview | None = None) -> None:
    """Read a stored tile into `head`, if given, and then `rest`, and check it."""
    try:
        count = read.file.read_into((rest,) if head is None else (head, rest), read.offset)
    except OSError as error:
        read.cell.doubt(error)
    found = crc32c(rest) if head is None else crc32c(rest, crc32c(head))
    if count != read.size or found != _SOUND or read.crc != CRC.unpack_from(rest, len(rest) - 4)[0]:
        read.cell.doubt(BAD_TILE)


def _decode(frame: memoryview, out: memoryview, cell: Cell) -> None:
    try:
        codec.decode(frame, cell.field.layout.tile_bytes, out)
    except codec.BadFrame as error:
        cell.doubt(f"has a tile that cannot be decoded ({error})")
