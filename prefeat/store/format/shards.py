"""Shard files: tiles, then a stamp that ties the file to its commit, then Zarr's index."""

from __future__ import annotations

import hashlib
import os
import struct
import threading
from collections.abc import Iterable, Sequence

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from prefeat.common.arrays import Array
from prefeat.common.files import opened, release_pages, sync, write_all
from prefeat.store.format.codec import max_frame_bytes
from prefeat.store.format.layout import FieldLayout, Shard
from prefeat.store.storage.disk import Disk
from prefeat.store.storage.file import CRC, File, Span, has_crc, with_crc
from prefeat.store.storage.local import LocalFile, is_scarce

NO_TILE = (1 << 64) - 1

_STAMP = struct.Struct("<8sQ16s8s")
_BUFFER_BYTES = 256 << 10


def _stamp(files: str, path: str) -> bytes:
    """Names the commit and the file's place, so that a file from elsewhere is not taken for it."""
    generation, token = files.split(".")
    place = hashlib.sha256(path.encode()).digest()[:8]
    return _STAMP.pack(b"prefeat1", int(generation), bytes.fromhex(token), place)


class ShardIndex:
    """A file's checked index. Each tile's checksum is listed with it, which binds the tiles to the index."""

    def __init__(self, files: str, path: str, size: int, crcs: Array, places: Array) -> None:
        self.files, self.path, self.size = files, path, size
        self.crcs, self.places = crcs.data, places.data  # a memoryview gives Python ints, and quickly

    @classmethod
    def load(cls, file: File, files: str, size: int, layout: FieldLayout, shard: Shard) -> ShardIndex | None:
        """None if this is not the file that the commit names, or its index is damaged."""
        count, path = layout.tiles_per_file, layout.path(shard)
        gap_bytes, index_bytes = (count + 1) * CRC.size + _STAMP.size, 16 * count + CRC.size
        data_bytes = size - gap_bytes - index_bytes
        if data_bytes < 0:
            return None
        gap, index = np.empty(gap_bytes, np.uint8), np.empty(index_bytes, np.uint8)
        if file.read_into([gap.data, index.data], data_bytes) != size - data_bytes:
            return None
        stamp = gap[count * CRC.size : -CRC.size].tobytes()
        if stamp != _stamp(files, path) or not has_crc(gap.data) or not has_crc(index.data):
            return None
        places = index[: -CRC.size].view(np.uint64)
        if not _in_bounds(places.reshape(-1, 2), data_bytes, layout):
            return None
        return cls(files, path, size, gap[: count * CRC.size].view(np.uint32), places)

    def describes(self, file: File) -> bool:
        """Whether a file that was opened anew is still the one that this index came from."""
        stamp = bytearray(_STAMP.size)
        file.read_into([memoryview(stamp)], self.size - self.places.nbytes - 2 * CRC.size - _STAMP.size)
        return stamp == _stamp(self.files, self.path)

    def present(self) -> Array:
        """The numbers of the stored tiles."""
        return np.flatnonzero(np.asarray(self.places)[::2] != NO_TILE)

    def span_count(self) -> int:
        return len(self.present())

    def tile(self, number: int) -> Span:
        return Span(self.places[2 * number], self.places[2 * number + 1], self.crcs[number])


def _in_bounds(places: Array, data_bytes: int, layout: FieldLayout) -> bool:
    offsets, sizes = places[places[:, 0] != NO_TILE].T
    raw = layout.tile_bytes + CRC.size
    low, high = (CRC.size, max_frame_bytes(raw)) if layout.compress else (raw, raw)
    inside = (offsets <= data_bytes) & (offsets + sizes <= data_bytes)
    return bool((inside & (low <= sizes) & (sizes <= high)).all())


class StagedFile(File):
    """A shard file that threads append to. Any number can be under way."""

    def __init__(self, disk: Disk, path: str) -> None:
        disk.create(path, synced=False)
        self._path, self._durable = disk.path(path), disk.durable
        self._lock = threading.Lock()
        self._buffer = bytearray()
        self._written = 0
        self._open: LocalFile | None = None
        self.dropped = False
        """Whether it was deleted on purpose, so that a late write to it fails no record."""

    @property
    def size(self) -> int:
        return self._written + len(self._buffer)

    def append(self, content: bytes | memoryview, crc: int | None = None) -> Span:
        crc = crc32c(content) if crc is None else crc
        with self._lock:
            offset = self.size
            if len(self._buffer) + len(content) < _BUFFER_BYTES:
                self._buffer += b"".join([content, CRC.pack(crc)])
            else:
                self._write([content, CRC.pack(crc)])
        return Span(offset, len(content) + CRC.size, crc)

    def _write(self, parts: Sequence[bytes | memoryview], *, last: bool = False) -> None:
        end = self.size + sum(map(len, parts))
        file = self._open or LocalFile(os.open(self._path, os.O_WRONLY))
        # It stays open while descriptors are plentiful, since on NFS each close is a flush.
        self._open = None if last or self.dropped or is_scarce(file.descriptor, 0.25) else file
        write_all(file.descriptor, [bytes(self._buffer), *parts], self._written)
        if last:
            os.ftruncate(file.descriptor, end)  # a write that failed part-way may have left more
            if self._durable:
                sync(file.descriptor)
        else:
            release_pages(file.descriptor, self._written, end - self._written)
        self._written, self._buffer = end, bytearray()

    def drop(self) -> None:
        self.dropped, self._open = True, None

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        with self._lock:
            if self._buffer:
                self._write([])
        with opened(self._path, os.O_RDONLY) as descriptor:
            return os.preadv(descriptor, buffers, offset)

    def seal(self, tiles: Iterable[tuple[int, Span]], tile_count: int, files: str, path: str) -> None:
        """Write the stamp and the index of these (number, tile) pairs, and sync."""
        index, crcs = np.full((tile_count, 2), NO_TILE, "<u8"), np.zeros(tile_count, "<u4")
        rows = np.array([(number, *tile) for number, tile in tiles], np.int64).reshape(-1, 4)
        index[rows[:, 0]], crcs[rows[:, 0]] = rows[:, 1:3], rows[:, 3]
        with self._lock:
            gap = with_crc(crcs.tobytes() + _stamp(files, path))
            self._write([gap, with_crc(index.tobytes())], last=True)
