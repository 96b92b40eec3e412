"""A shard file at a URL: which of its spans are cached, and the requests that bring the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Protocol, TypeVar

from prefeat.common.threads import shared_pool
from prefeat.store.storage.file import NOTHING, File, HeldFile, IndexT, Span, fill_buffers, is_sound, merge
from prefeat.store.storage.remote.cache import MemoryCache, TileCache
from prefeat.store.storage.remote.connection import MAX_REQUESTS

_BLOCK_BYTES = 1 << 20
_SMALL_SPAN_BYTES = 32 << 10

T = TypeVar("T")
Held = dict[int, memoryview]
"""Bytes by their offset in a file."""


class _Fetched(File):
    """Spans that are in memory, or on their way, so that the first are decoded while the last arrive."""

    def __init__(self) -> None:
        self.spans: Held = {}
        self.coming: dict[int, Future[Held]] = {}

    def expect(self, spans: Sequence[Span], fetch: Callable[[Sequence[Span]], Held]) -> None:
        self.coming |= dict.fromkeys(
            (span.offset for span in spans), shared_pool("fetch", MAX_REQUESTS).submit(fetch, spans)
        )

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return fill_buffers(
            buffers, (self.spans if offset in self.spans else self.coming[offset].result())[offset]
        )


def _cut(content: memoryview, start: int, spans: Iterable[Span]) -> Held:
    return {offset: content[offset - start : offset - start + size] for offset, size, _ in spans}


class RangeSource(Protocol):
    """What a file needs of its storage."""

    disk_cache: TileCache | None
    blocks: TileCache | MemoryCache
    blocks_fit: bool

    def get_range(self, path: str, start: int, end: int) -> memoryview: ...
    def once(self, key: Hashable, request: Callable[[], T]) -> T: ...
    def claim_room(self, path: str, size: int) -> None: ...


class RemoteFile(File):
    """An object that counts as the commit's until an index or a span fails its checksum: no ETag needed."""

    def __init__(self, storage: RangeSource, path: str, size: int) -> None:
        self.storage, self.path, self.size = storage, path, size
        self._name, self._small_spans = "", False

    def _get(self, start: int, size: int) -> memoryview:
        """Asking for a byte past the end tells a longer file, which reads as none."""
        end = min(start + size, self.size)
        content = (
            self.storage.get_range(self.path, start, end + (end == self.size)) if start < end else NOTHING
        )
        return content if len(content) <= end - start else NOTHING

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return fill_buffers(buffers, self._get(offset, sum(map(len, buffers))))

    def load_index(self, files: str, load: Callable[[File], IndexT | None]) -> IndexT | None:
        self._name = f"{files}/{self.path}"
        index = self.storage.once(self._name, partial(self._load_index, load))
        if index:
            self._small_spans = self.size <= _SMALL_SPAN_BYTES * index.span_count()
            overlap = self.size * _SMALL_SPAN_BYTES // _BLOCK_BYTES * self._small_spans
            if self._small_spans or self.storage.disk_cache:
                self.storage.claim_room(self.path, self.size + overlap)
        return index

    def _load_index(self, load: Callable[[File], IndexT | None]) -> IndexT | None:
        if (disk := self.storage.disk_cache) is None:
            return load(self)

        def fetch(offset: int, size: int) -> memoryview:
            if content := self._get(offset, size):
                disk.put(self._name, content)
            return content

        return load(HeldFile(lambda _, size: disk.get(self._name, 0, size))) or load(HeldFile(fetch))

    def _block(self, span: Span) -> int | None:
        """Where the span's block starts. Blocks overlap, so that each small span lies within one."""
        if not self._small_spans:
            return None
        inside = span.offset % _BLOCK_BYTES
        return span.offset - inside if inside + span.size <= _BLOCK_BYTES + _SMALL_SPAN_BYTES else None

    def _cached(self, span: Span) -> memoryview | None:
        if (start := self._block(span)) is not None:
            content = self.storage.blocks.get(f"{self._name}+{start}", span.offset - start, span.size)
            if is_sound(content, span):
                return content
        disk = self.storage.disk_cache
        content = disk.get(f"{self._name}@{span.offset}", 0, span.size) if disk else None
        return content if is_sound(content, span) else None

    def _fetch_run(self, spans: Sequence[Span]) -> Held:
        start = spans[0].offset
        held = _cut(self._get(start, spans[-1].offset + spans[-1].size - start), start, spans)
        if disk := self.storage.disk_cache:
            for span in spans:
                if is_sound(held[span.offset], span):
                    disk.put(f"{self._name}@{span.offset}", held[span.offset])
        return held

    def _fetch_block(self, start: int, spans: Sequence[Span]) -> Held:
        key = f"{self._name}+{start}"

        def fetch() -> memoryview:
            if content := self._get(start, _BLOCK_BYTES + _SMALL_SPAN_BYTES):
                self.storage.blocks.put(key, content)
            return content

        held = {span.offset: self._cached(span) or NOTHING for span in spans}  # it may have come meanwhile
        return held if all(held.values()) else _cut(self.storage.once(key, fetch), start, spans)

    def fetch(self, spans: Iterable[Span]) -> File:
        """Start the requests for those of the spans that no cache has."""
        fetched, blocks = _Fetched(), defaultdict(list)
        for span in spans:
            if content := self._cached(span):
                fetched.spans[span.offset] = content
            else:
                blocks[self._block(span) if self.storage.blocks_fit else None].append(span)
        for run in merge(blocks.pop(None, ())):
            fetched.expect(run, self._fetch_run)
        for start, run in blocks.items():
            fetched.expect(run, partial(self._fetch_block, start or 0))
        return fetched
