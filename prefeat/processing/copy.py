"""Copying an idle store between folders and URLs: checked, resumable, and never whole before it is."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
from tqdm import tqdm

from prefeat.processing.copy_files import Item, committed_items, other_file
from prefeat.store.catalog import Catalog
from prefeat.store.commits import SCHEMA_COPY, STAGING
from prefeat.store.disk import Disk, opened, release_pages, write_all
from prefeat.store.errors import DamageError, FormatError, StorageError, UsageError
from prefeat.store.remote import RemoteStorage
from prefeat.store.schema_log import SCHEMA
from prefeat.store.storage import Storage, storage_errors
from prefeat.store.store import Location, connect

MARKER = "unfinished-copy.json"
"""Lies in the destination while it is being filled, and names the store that may go on filling it."""

_PARTIAL = ".prefeat-partial"
_THREADS = 16
_TRIES = 3


@dataclass(frozen=True)
class Copied:
    """`files` counts all of the store's; the others count what this run wrote."""

    source: str
    destination: str
    files: int
    written_files: int
    written_bytes: int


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
            self.create(path + _PARTIAL, sync=False)
            with opened(self.path(path + _PARTIAL), os.O_WRONLY) as descriptor:
                offset = 0
                for chunk in chunks():
                    write_all(descriptor, [chunk], offset)
                    offset += len(chunk)
                os.fsync(descriptor)
                release_pages(descriptor, 0, 0)  # all, so that the check reads the disk, not its cache
            os.rename(self.path(path + _PARTIAL), self.path(path))
            self.sync(os.path.dirname(path))

    def remove(self, path: str) -> None:
        with storage_errors(f"delete {self.path(path)}"), suppress(FileNotFoundError):
            os.unlink(self.path(path))


Place = _Folder | RemoteStorage


def _place(location: Location, options: Mapping[str, Any] | None) -> Place:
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


def _items(source: Place, catalog: Catalog) -> dict[str, Item]:
    items = dict(committed_items(catalog))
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


class _Copy:
    def __init__(self, source: Place, target: Place) -> None:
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

    def claim(self, items: Mapping[str, Item]) -> None:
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

    def is_right(self, item: Item) -> bool:
        try:
            item.check(self.target)
        except DamageError:
            return False
        return True

    def write(self, item: Item) -> None:
        # A small file is read before its upload begins: some file systems cannot abandon one.
        whole = [*item.read()] if item.size is None else None
        size = sum(map(len, whole)) if whole else item.size or 0
        self.target.upload(item.path, size, lambda: whole or item.read())
        self.written.append(size)

    def transfer(self, item: Item) -> None:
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

    def transfer_all(self, items: Sequence[Item], bar: tqdm[Any]) -> None:
        pool = ThreadPoolExecutor(_THREADS, "prefeat-copy")
        try:
            for item, _ in zip(items, pool.map(self.transfer, items), strict=True):
                bar.update(item.size or 0)
        finally:
            pool.shutdown(cancel_futures=True)

    def check_idle(self) -> None:
        if _state(self.source)[1] != self.state:
            raise UsageError(
                f"{self.source.location} changed while it was being copied. "
                "Wait until its writers have finished, then run the copy again to resume"
            )

    def run(self, progress: bool) -> int:
        items = _items(self.source, self.catalog)
        self.check_idle()
        self.claim(items)
        total = sum(item.size or 0 for item in items.values())
        with tqdm(total=total, unit="B", unit_scale=True, disable=None if progress else True) as bar:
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


def copy(
    source: Location,
    destination: Location,
    *,
    source_options: Mapping[str, Any] | None = None,
    destination_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Copied:
    """Copy an idle store. Each end is a folder or a URL, whose options go to fsspec.

    What is read is checked against the store's checksums, and what is written is read back. Running it again
    resumes. The destination must be absent, empty, or a copy of this store.
    """
    start, end = _place(source, source_options), _place(destination, destination_options)
    _check_ends(start, end)
    job = _Copy(start, end)
    try:
        files = job.run(progress)
    except DamageError as error:
        job.check_idle()
        raise DamageError(
            f"cannot copy: {error}. Run `prefeat verify --repair` on the source first"
        ) from None
    return Copied(start.location, end.location, files, len(job.written), sum(job.written))
