"""Reading a store at a URL, through fsspec, in few and concurrent requests."""

from __future__ import annotations

import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fsspec.spec import AbstractBufferedFile

from prefeat.common.errors import DamageError, StorageError, UsageError
from prefeat.common.threads import map_ahead, shared_pool
from prefeat.store.storage.base import Request, Storage
from prefeat.store.storage.file import File, Span
from prefeat.store.storage.remote.cache import MemoryCache, TileCache
from prefeat.store.storage.remote.connection import MAX_REQUESTS, Connection, http_status
from prefeat.store.storage.remote.file import RemoteFile
from prefeat.store.storage.remote.signed import SIGNED_FOR_S, SignedReads, is_plain

A = TypeVar("A")
B = TypeVar("B")

MEMORY_CACHE_BYTES = 256 << 20

_PART_BYTES = 16 << 20
_NO_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


class _PerProcess:
    """What a forked child must not share with its parent."""

    def __init__(self, connection: Connection, signed: bool) -> None:
        self.flights: dict[Hashable, Future[Any]] = {}
        sign = partial(connection.call, "read", request=lambda system, full: system.sign(full, SIGNED_FOR_S))
        self.signed = SignedReads(sign) if signed else None


class RemoteStorage(Storage):
    """A store at any URL that fsspec can read ranges of."""

    is_local = False

    def __init__(
        self,
        url: str,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        memory_bytes: int = MEMORY_CACHE_BYTES,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise UsageError(f"storage_options is a dict, not a {type(storage_options).__name__}")
        if cache_dir is None and cache_bytes is not None:
            raise UsageError("cache_bytes is the size limit of a cache on disk: give cache_dir too")
        options = dict(storage_options or {})
        self._connection, self._uploads = (
            Connection(url, options),
            Connection(url, options, inner_retries=True),
        )
        self.location, self.can_list = self._connection.location, not self._connection.is_http
        folder = None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir))
        self.disk_cache = None if folder is None else TileCache(folder, cache_bytes)
        self.blocks = self.disk_cache or MemoryCache(memory_bytes)
        self.blocks_fit = True
        """Whether small tiles come in blocks, which pays only if their neighbours can be kept."""
        self._claimed: set[str] = set()
        self._claimed_bytes = 0
        self._signed = self._connection.is_s3 and is_plain(options)
        self._processes: dict[int, _PerProcess] = {}
        self._token = secrets.token_hex(16)
        caches = {"cache_dir": folder, "cache_bytes": cache_bytes, "memory_bytes": memory_bytes}
        self._url = url
        self._settings: dict[str, Any] = {"storage_options": options, **caches}

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self._token, self._url, self._settings)

    def __repr__(self) -> str:
        return f"<storage {self.location}>"

    def uncached(self) -> RemoteStorage:
        return RemoteStorage(self._url, storage_options=self._settings["storage_options"], memory_bytes=0)

    @property
    def _process(self) -> _PerProcess:
        pid = os.getpid()
        return self._processes.get(pid) or self._processes.setdefault(
            pid, _PerProcess(self._connection, self._signed)
        )

    def once(self, key: Hashable, request: Callable[[], B]) -> B:
        """Threads that ask for the same thing at the same time share one request."""
        flights, ours = self._process.flights, Future[B]()
        if (flight := flights.setdefault(key, ours)) is ours:
            try:
                ours.set_result(request())
            except BaseException as error:
                ours.set_exception(error)
            finally:
                del flights[key]
        result: B = flight.result()
        return result

    def claim_room(self, path: str, size: int) -> None:
        """Count a file that competes for the room of blocks."""
        if path not in self._claimed:
            self._claimed.add(path)
            self._claimed_bytes += size
            self.blocks_fit = self._claimed_bytes <= self.blocks.room_bytes

    def _get(self, path: str, start: int, end: int) -> bytes | None:
        """One request, where fsspec's `exists` and whole reads make two. None if the object is absent."""

        def request(system: Any, full: str) -> bytes | None:
            try:
                return bytes(system.cat_file(full, start=start, end=end))
            except _NO_FILE:
                return None
            except Exception as error:
                if http_status(error) != 416:  # the range starts past the end
                    raise
                return b""

        return self._connection.call("read", path, request)

    def get_range(self, path: str, start: int, end: int) -> memoryview:
        """Fewer bytes at the object's end, and none if it is absent."""
        signed = self._process.signed
        content = (signed and signed.get(path, start, end)) or memoryview(self._get(path, start, end) or b"")
        if len(content) > end - start:
            raise StorageError(f"the server of {self.location} ignores range requests, which reading needs")
        return content

    def read(self, path: str, limit_bytes: int) -> bytes | None:
        content = self.once((path, limit_bytes), partial(self._get, path, 0, limit_bytes + 1))
        if content and len(content) > limit_bytes:
            raise DamageError(f"{self.location}/{path} is over the limit of {limit_bytes:,} bytes")
        return content

    def exists(self, path: str) -> bool:
        return self.once(path, partial(self._get, path, 0, 1)) is not None

    def list(self, folder: str) -> Sequence[str]:
        def request(system: Any, full: str) -> Sequence[str]:
            try:
                names = (name.strip("/") for name in system.ls(full, detail=False))
            except _NO_FILE:
                return []
            return [name.rpartition("/")[2] for name in names if name != full.strip("/")]

        listing = partial(self._connection.call, "list", folder, request)
        return self.once(("list", folder), listing) if self.can_list else []

    def open(self, path: str, size: int) -> File:
        return RemoteFile(self, path, size)

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Threads that map may wait for those that fetch, but never for each other."""
        if threading.current_thread().name.startswith("prefeat-map"):
            return map(function, items)
        return map_ahead(shared_pool("map", MAX_REQUESTS), function, items, 2 * MAX_REQUESTS)

    def prefetch(self, requests: Sequence[Request]) -> Mapping[File, File]:
        wanted: dict[RemoteFile, set[Span]] = defaultdict(set)
        for request in requests:
            if isinstance(request.file, RemoteFile):  # a batch may read a local store too
                wanted[request.file].add(Span(request.offset, request.size, request.crc))
        return {file: file.fetch(spans) for file, spans in wanted.items()}

    def walk(self) -> dict[str, int]:
        """The size of every object, by its path. One at the root itself has the path ''."""

        def request(system: Any, full: str) -> dict[str, int]:
            found = system.find(full, detail=True).items()
            files = ((name, info["size"]) for name, info in found if info["type"] == "file")
            return {name[len(full) + 1 :]: size for name, size in files if not name.endswith("/")}

        return self._connection.call("list", "", request) if self.can_list else {}

    def upload(self, path: str, size: int, chunks: Callable[[], Iterable[bytes | memoryview]]) -> None:
        """Stream an object, which appears only whole. For `copy`: commits cannot be made like this."""

        def request(system: Any, full: str) -> None:
            if not system.async_impl:  # those that are not object stores have real folders
                system.makedirs(full.rpartition("/")[0], exist_ok=True)
            file = system.open(full, "wb", block_size=max(_PART_BYTES, size // 9000))
            try:
                for chunk in chunks():
                    file.write(chunk)
                file.close()
            except BaseException:
                _abandon(file)
                raise

        self._uploads.call("write", path, request)

    def remove(self, path: str) -> None:
        def request(system: Any, full: str) -> None:
            with suppress(FileNotFoundError):
                system.rm_file(full)

        self._connection.call("delete", path, request)


def _abandon(file: Any) -> None:
    """Closing, also by the garbage collector, would publish the part that was written."""
    if isinstance(file, AbstractBufferedFile):
        with suppress(Exception):
            file.discard()
        file.closed = True


_revived: dict[str, RemoteStorage] = {}


def _revive(token: str, url: str, settings: Mapping[str, Any]) -> RemoteStorage:
    """A worker unpickles a store for each task, and keeps its connections from one to the next."""
    if (storage := _revived.get(token)) is None:
        storage = RemoteStorage(url, **settings)
        storage._token, _revived[token] = token, storage
        for old in [*_revived][:-4]:
            _revived.pop(old, None)
    return storage
