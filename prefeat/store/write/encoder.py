"""Turning a cell into stored tiles, in threads, while the teacher goes on."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from prefeat.common.arrays import Array, as_bytes, cast, check_finite, round_mantissa
from prefeat.common.threads import default_threads
from prefeat.store.format import codec
from prefeat.store.format.layout import FieldLayout
from prefeat.store.format.shards import StagedFile
from prefeat.store.format.tiles import Piece, pieces
from prefeat.store.schema.dtypes import fill_value
from prefeat.store.storage.file import Span

T = TypeVar("T")

CellTiles = list[tuple[int, Span | Future[Span]]]

_QUEUE_BYTES = 64 << 20
_THREADED_TILE_BYTES = 64 << 10  # below this, handing a tile over costs more than encoding it


class Queue:
    """Threads with a limit on the bytes that wait for them. One job may exceed it alone."""

    def __init__(self, threads: int, limit_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "prefeat-write")
        self._limit_bytes, self._held_bytes = limit_bytes, 0
        self._room = threading.Condition()

    def submit(self, job: Callable[[], T], size: int) -> Future[T]:
        with self._room:
            self._room.wait_for(lambda: self._held_bytes < self._limit_bytes)
            future = self._pool.submit(self._run, job, size)
            self._held_bytes += size
        return future

    def _run(self, job: Callable[[], T], size: int) -> T:
        try:
            return job()
        finally:
            with self._room:
                self._held_bytes -= size
                self._room.notify_all()

    def close(self) -> None:
        self._pool.shutdown()


class Encoder:
    def __init__(self) -> None:
        self._queue = Queue(default_threads(), _QUEUE_BYTES)
        self._spare: defaultdict[int, list[Array]] = defaultdict(list)
        self.error: OSError | None = None
        """A write that failed in the background, so that the next put can stop the teacher."""

    def store(
        self, layout: FieldLayout, array: Array, file: StagedFile, *, checked: bool = False
    ) -> CellTiles:
        """Copy and check `array` a tile at a time, and queue each. `checked` says that it is finite."""
        tiles: CellTiles = []
        for piece in pieces(array.shape, None, layout.tile, layout.grid, array.shape[1:]):
            part, spare = array[piece.target] if array.ndim else array, None
            if layout.field.keep_bits is not None or part.dtype != layout.dtype:
                part = _converted(layout, part)
            elif part.nbytes >= _THREADED_TILE_BYTES:
                part, spare = self._copy(part)
            if layout.field.finite and not checked:
                check_finite(part)
            tiles.append((piece.tile, self._start(layout, piece, part, file, spare)))
        return tiles

    def _copy(self, part: Array) -> tuple[Array, Array]:
        """A copy, and the memory that holds it. Fresh pages would cost more than the copying does."""
        size = 1 << (part.nbytes - 1).bit_length()
        try:
            memory = self._spare[size].pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        copy = memory[: part.nbytes].view(part.dtype).reshape(part.shape)
        copy[...] = part
        return copy, memory

    def _start(
        self, layout: FieldLayout, piece: Piece, part: Array, file: StagedFile, spare: Array | None
    ) -> Span | Future[Span]:
        if part.nbytes < _THREADED_TILE_BYTES:
            return file.append(_encode(layout, piece, part))

        def write() -> Span:
            try:
                return file.append(_encode(layout, piece, part))
            except OSError as error:
                if not file.dropped:
                    self.error = error
                raise
            finally:
                if spare is not None and len(free := self._spare[len(spare)]) * len(spare) < _QUEUE_BYTES:
                    free.append(spare)

        return self._queue.submit(write, part.nbytes)

    def close(self) -> None:
        self._queue.close()
        self._spare.clear()


def _converted(layout: FieldLayout, values: Array) -> Array:
    """The values as the field stores them."""
    if layout.field.keep_bits is not None:
        return round_mantissa(values, layout.dtype, layout.field.keep_bits)
    return values if values.dtype == layout.dtype else cast(values, layout.dtype, rounding=layout.field.round)


def is_small(layout: FieldLayout) -> bool:
    """Whether each cell is one whole tile, so small that cells are best encoded together."""
    return layout.tile == layout.sizes and not layout.ragged and layout.tile_bytes < _THREADED_TILE_BYTES


def encode_small(layout: FieldLayout, cells: Array) -> Sequence[bytes | memoryview]:
    """The tile of each cell of [cell, *axes]. A single bad value refuses them all."""
    tiles = np.ascontiguousarray(_converted(layout, cells)).reshape(len(cells), -1)
    if layout.field.finite:
        check_finite(tiles)
    if not layout.compress:
        return [as_bytes(tile).data for tile in tiles]
    return codec.encode_many(tiles, tiles.shape[1], rounded=layout.field.keep_bits is not None)


def _encode(layout: FieldLayout, piece: Piece, part: Array) -> bytes | memoryview:
    if not (whole := part.size == piece.items):  # the data is not one run at the tile's start
        tile = np.full(layout.tile, fill_value(layout.dtype))
        tile[piece.source] = part
        part = tile
    items, count = part.ravel()[: piece.items], layout.tile_bytes // part.itemsize
    if not layout.compress:
        return as_bytes(codec.pad(items, count)).data
    if layout.stored and whole:  # padding between the rows of a cell has to be compressed with them
        return codec.encode(items, count, stored=True)
    return (
        codec.encode(items, count)
        if layout.field.keep_bits is None
        else codec.encode(items, count, rounded=True)
    )
