"""A shard file at a URL: which of its tiles are cached, and the requests that bring the others."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING

from fastcrc.crc32 import iscsi as crc32c

from prefeat.store.connection import MAX_REQUESTS
from prefeat.store.shards import CRC, ShardIndex, Tile
from prefeat.store.storage import File

if TYPE_CHECKING:
    from prefeat.store.remote import RemoteStorage

_GAP_BYTES = 128 << 10  # cheaper to read and drop than to ask twice
_REQUEST_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 20
_SMALL_TILE_BYTES = 32 << 10
_NOTHING = memoryview(b"")

Held = dict[int, memoryview]
"""Bytes by their offset in a file."""


@cache
def pool(job: str) -> ThreadPoolExecutor:
    """Threads that map may wait for those that fetch, which wait for no others."""
    return ThreadPoolExecutor(MAX_REQUESTS, f"prefeat-{job}")


os.register_at_fork(after_in_child=pool.cache_clear)


def _fill(buffers: Sequence[memoryview], content: memoryview) -> int:
    done = 0
    for buffer in buffers:
        part = content[done : done + len(buffer)]
        buffer[: len(part)] = part
        done += len(part)
    return done


class HeldFile(File):
    """Serves each read from `source(offset, size)`."""

    def __init__(self, source: Callable[[int, int], memoryview | None]) -> None:
        self._source = source

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return _fill(buffers, self._source(offset, sum(map(len, buffers))) or _NOTHING)


class _Fetched(File):
    """Tiles that are in memory, or on their way, so that the first are decoded while the last arrive."""

    def __init__(self) -> None:
        self.tiles: Held = {}
        self.coming: dict[int, Future[Held]] = {}

    def expect(self, tiles: Sequence[Tile], fetch: Callable[[Sequence[Tile]], Held]) -> None:
        self.coming |= dict.fromkeys((tile.offset for tile in tiles), pool("fetch").submit(fetch, tiles))

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return _fill(buffers, (self.tiles if offset in self.tiles else self.coming[offset].result())[offset])


def is_sound(content: memoryview | None, tile: Tile) -> bool:
    """Whether these are the bytes of the tile that the index lists."""
    if content is None or len(content) != tile.size or content[-CRC.size :] != CRC.pack(tile.crc):
        return False
    return crc32c(content[: -CRC.size]) == tile.crc


def merge(tiles: Iterable[Tile]) -> Iterator[list[Tile]]:
    """Runs of tiles that lie close enough for one request."""
    run: list[Tile] = []
    for tile in sorted(tiles):
        if run and (
            tile.offset - run[-1].offset - run[-1].size > _GAP_BYTES
            or tile.offset + tile.size - run[0].offset > _REQUEST_BYTES
        ):
            yield run
            run = []
        run.append(tile)
    if run:
        yield run


def _cut(content: memoryview, start: int, tiles: Iterable[Tile]) -> Held:
    return {offset: content[offset - start : offset - start + size] for offset, size, _ in tiles}


class RemoteFile(File):
    """An object that counts as the commit's until an index or a tile fails its checksum: no ETag needed."""

    def __init__(self, storage: RemoteStorage, path: str, size: int) -> None:
        self.storage, self.path, self.size = storage, path, size
        self._name, self._small_tiles = "", False

    def _get(self, start: int, size: int) -> memoryview:
        """Asking for a byte past the end tells a longer file, which reads as none."""
        end = min(start + size, self.size)
        content = (
            self.storage.get_range(self.path, start, end + (end == self.size)) if start < end else _NOTHING
        )
        return content if len(content) <= end - start else _NOTHING

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return _fill(buffers, self._get(offset, sum(map(len, buffers))))

    def load_index(self, files: str, load: Callable[[File], ShardIndex | None]) -> ShardIndex | None:
        self._name = f"{files}/{self.path}"
        index = self.storage.once(self._name, partial(self._load_index, load))
        if index:
            self._small_tiles = self.size <= _SMALL_TILE_BYTES * len(index.present())
            overlap = self.size * _SMALL_TILE_BYTES // _BLOCK_BYTES * self._small_tiles
            if self._small_tiles or self.storage.disk_cache:
                self.storage.claim_room(self.path, self.size + overlap)
        return index

    def _load_index(self, load: Callable[[File], ShardIndex | None]) -> ShardIndex | None:
        if (disk := self.storage.disk_cache) is None:
            return load(self)

        def fetch(offset: int, size: int) -> memoryview:
            if content := self._get(offset, size):
                disk.put(self._name, content)
            return content

        return load(HeldFile(lambda _, size: disk.get(self._name, 0, size))) or load(HeldFile(fetch))

    def _block(self, tile: Tile) -> int | None:
        """Where the tile's block starts. Blocks overlap, so that each small tile lies within one."""
        if not self._small_tiles:
            return None
        inside = tile.offset % _BLOCK_BYTES
        return tile.offset - inside if inside + tile.size <= _BLOCK_BYTES + _SMALL_TILE_BYTES else None

    def _cached(self, tile: Tile) -> memoryview | None:
        if (start := self._block(tile)) is not None:
            content = self.storage.blocks.get(f"{self._name}+{start}", tile.offset - start, tile.size)
            if is_sound(content, tile):
                return content
        disk = self.storage.disk_cache
        content = disk.get(f"{self._name}@{tile.offset}", 0, tile.size) if disk else None
        return content if is_sound(content, tile) else None

    def _fetch_run(self, tiles: Sequence[Tile]) -> Held:
        start = tiles[0].offset
        held = _cut(self._get(start, tiles[-1].offset + tiles[-1].size - start), start, tiles)
        if disk := self.storage.disk_cache:
            for tile in tiles:
                if is_sound(held[tile.offset], tile):
                    disk.put(f"{self._name}@{tile.offset}", held[tile.offset])
        return held

    def _fetch_block(self, start: int, tiles: Sequence[Tile]) -> Held:
        key = f"{self._name}+{start}"

        def fetch() -> memoryview:
            if content := self._get(start, _BLOCK_BYTES + _SMALL_TILE_BYTES):
                self.storage.blocks.put(key, content)
            return content

        held = {tile.offset: self._cached(tile) or _NOTHING for tile in tiles}  # it may have come meanwhile
        return held if all(held.values()) else _cut(self.storage.once(key, fetch), start, tiles)

    def fetch(self, tiles: Iterable[Tile]) -> File:
        """Start the requests for those of the tiles that no cache has."""
        fetched, blocks = _Fetched(), defaultdict(list)
        for tile in tiles:
            if content := self._cached(tile):
                fetched.tiles[tile.offset] = content
            else:
                blocks[self._block(tile) if self.storage.blocks_fit else None].append(tile)
        for run in merge(blocks.pop(None, ())):
            fetched.expect(run, self._fetch_run)
        for start, run in blocks.items():
            fetched.expect(run, partial(self._fetch_block, start or 0))
        return fetched
