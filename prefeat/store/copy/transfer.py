"""The order of a copy's steps: resumable, and never whole before it is."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson
from tqdm import tqdm

from prefeat.common.errors import DamageError, FormatError, StorageError, UsageError
from prefeat.common.files import storage_errors
from prefeat.common.progress import progress_bar
from prefeat.common.threads import own_pool
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.log import SCHEMA_COPY, STAGING
from prefeat.store.commits.schema_log import SCHEMA
from prefeat.store.copy.files import StoreFile, committed_files, other_file
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import Disk
from prefeat.store.storage.locations import Location, connect
from prefeat.store.storage.remote.storage import RemoteStorage

MARKER = "unfinished-copy.json"
"""Lies in the destination while it is being filled, and names the store that may go on filling it."""
_PARTIAL = ".prefeat-partial"
_THREADS = 16
_TRIES = 3


class _Folder(Disk):
    """A folder, with the methods that a copy needs of a URL."""

    def walk(self) -> dict[str, int]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        sizes = {}
        with storage_errors(f"list {self.location}"):
            for parent, folders, names in os.walk(self.location, onerror=refuse, followlinks=True):
                folders[:] = [folder for folder in folders if folder != "lost+found"]
                for path in (os.path.join(parent, name) for name in names):
                    with suppress(FileNotFoundError):  # a writer's, which the copy will notice
                        sizes[os.path.relpath(path, self.location)] = os.path.getsize(path)
        return sizes

    def upload(self, path: str, size: int, chunks: Callable[[], Iterable[bytes | memoryview]]) -> None:
        with storage_errors(f"write {self.path(path)}"):
            self.ensure_folder(os.path.dirname(path))
            self.remove(path + _PARTIAL)
            self.replace(path, path + _PARTIAL, chunks())

    def remove(self, path: str) -> None:
        with storage_errors(f"delete {self.path(path)}"), suppress(FileNotFoundError):
            os.unlink(self.path(path))


Place = _Folder | RemoteStorage


def open_place(location: Location, options: Mapping[str, Any] | None) -> Place:
    storage = connect(location, storage_options=options)
    return storage if isinstance(storage, RemoteStorage) else _Folder(storage.location)


def _phase(path: str) -> int:
    """Zarr opens nothing before phase 1, and prefeat nothing before phase 3. By then all data is checked."""
    if path in (SCHEMA_COPY, "zarr.json"):
        return 4 + (path == "zarr.json")
    if path.startswith(f"commits/{SCHEMA}/"):
        return 3 if path.endswith("/0.1") else 2
    return int(path.endswith("/zarr.json"))


def _state(storage: Storage) -> tuple[Catalog, object]:
    """The store, and something that every commit changes."""
    catalog = Catalog(storage)
    catalog.require_store()
    shards = {name: stage.committed() for name, stage in catalog.stages.items()}
    return catalog, (catalog.store_id, catalog.schema.commit.generation, shards)


def _files(source: Place, catalog: Catalog) -> dict[str, StoreFile]:
    items = dict(committed_files(catalog))
    chunks = tuple(f"{name}/c." for stage in catalog.stages.values() for name in stage.layout.array_names)
    for path, size in source.walk().items():
        if path in items or path == MARKER or path.startswith(f"{STAGING}/") or path.endswith(_PARTIAL):
            continue
        if {"", ".", ".."} & {*path.split("/")}:
            raise FormatError(f"{source.location} holds an object named {path!r}, which is no path inside it")
        if path.startswith(chunks):
            raise DamageError(f"{source.location}/{path} has no commit")
        items[path] = other_file(source, path, size)
    return items


class StoreCopy:
    """One run of a copy."""

    def __init__(self, source: Place, target: Place) -> None:
        _check_ends(source, target)
        self.source, self.target = source, target
        self.catalog, self.state = _state(source)
        self.marker = orjson.dumps({"store": self.catalog.store_id})
        self.present: set[str] = set()
        self.may_overwrite = False
        self.written: list[int] = []

    def refuse(self, path: str) -> FormatError:
        return FormatError(
            f"{self.target.location} holds something else than this store as it is now: see {path!r}. "
            "Give a new or empty destination"
        )

    def claim(self, items: Mapping[str, StoreFile]) -> None:
        """Only our own unfinished copy is ever changed, and only while nothing can open it."""
        found = self.target.walk()
        self.present = {path for path in found if not path.endswith(_PARTIAL)} - {MARKER}
        marked = MARKER in found
        if marked and not self.target.holds(MARKER, self.marker):
            raise self.refuse(MARKER)
        self.may_overwrite = not any(map(_phase, self.present)) if marked else not self.present
        needed = {path for path in items if not self.may_overwrite and not (marked and _phase(path))}
        if odd := (self.present - items.keys()) or (needed - self.present):
            raise self.refuse(min(odd))
        if self.may_overwrite and not marked:
            self.target.upload(MARKER, len(self.marker), lambda: [self.marker])

    def is_right(self, item: StoreFile) -> bool:
        try:
            item.check(self.target)
        except DamageError:
            return False
        return True

    def write(self, item: StoreFile) -> None:
        # A small file is read before its upload begins: some file systems cannot abandon one.
        whole = [*item.read()] if item.size is None else None
        size = sum(map(len, whole)) if whole else item.size or 0
        self.target.upload(item.path, size, lambda: whole or item.read())
        self.written.append(size)

    def transfer(self, item: StoreFile) -> None:
        if item.path in self.present:
            if self.is_right(item):
                return
            if not self.may_overwrite:
                raise self.refuse(item.path)
        for tries in range(1, _TRIES + 1):
            try:
                self.write(item)
            except DamageError:
                if tries == _TRIES:  # else the network may have done it
                    raise
            else:
                if self.is_right(item):
                    return
        self.target.remove(item.path)
        raise StorageError(f"{self.target.location}/{item.path} does not read back as it was written")

    def transfer_all(self, items: Sequence[StoreFile], bar: tqdm[Any]) -> None:
        with own_pool("copy", _THREADS) as pool:
            for item, _ in zip(items, pool.map(self.transfer, items), strict=True):
                bar.update(item.size or 0)

    def check_idle(self) -> None:
        if _state(self.source)[1] != self.state:
            raise UsageError(
                f"{self.source.location} changed while it was being copied. "
                "Wait until its writers have finished, then run the copy again to resume"
            )

    def run(self, progress: bool) -> int:
        """Returns the number of the store's files."""
        try:
            return self._run(progress)
        except DamageError as error:
            self.check_idle()
            raise DamageError(
                f"cannot copy: {error}. Run `prefeat verify --repair` on the source first"
            ) from None

    def _run(self, progress: bool) -> int:
        items = _files(self.source, self.catalog)
        self.check_idle()
        self.claim(items)
        total = sum(item.size or 0 for item in items.values())
        with progress_bar("copy", total, "B", shown=progress) as bar:
            for phase in range(6):
                if phase == 1:
                    self.check_idle()
                    if self.may_overwrite and not self.target.holds(MARKER, self.marker):
                        raise self.refuse(MARKER)  # another copy began here at the same moment
                self.transfer_all([item for path, item in items.items() if _phase(path) == phase], bar)
        if self.target.exists(MARKER):
            self.target.remove(MARKER)
        return len(items)


def _check_ends(source: Place, target: Place) -> None:
    if not target.can_list:
        raise UsageError(f"cannot copy to {target.location}: plain HTTP is only read")
    if source.is_local and target.is_local:
        outer, inner = map(os.path.realpath, (source.location, target.location))
    else:
        outer, inner = source.location, target.location
    if inner.startswith(f"{outer}/"):
        raise UsageError(f"cannot copy {source.location} into itself, to {target.location}")
