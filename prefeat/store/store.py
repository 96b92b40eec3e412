"""A store, and the two ways to get one."""

from __future__ import annotations

import html
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, shared
from prefeat.common.errors import ContractError, FormatError, LabelError, UsageError
from prefeat.common.files import storage_errors
from prefeat.common.fingerprints import file_version
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.consistency import is_trusted
from prefeat.store.commits.dimensions import Dimension
from prefeat.store.commits.stage import StoredStage
from prefeat.store.read.cells import FieldReader
from prefeat.store.read.keys import Keys
from prefeat.store.read.views import StoredField, stage_of
from prefeat.store.schema.labels import Key, Label
from prefeat.store.schema.stage import Stage, as_json, differences
from prefeat.store.schema.status import Status
from prefeat.store.storage.base import Storage
from prefeat.store.storage.local import LocalStorage
from prefeat.store.storage.locations import Location, connect, local_folder
from prefeat.store.summary import as_text, summarize
from prefeat.store.tables.history import wanted
from prefeat.store.tables.table import Table
from prefeat.store.write.dropping import drop_records
from prefeat.store.write.writer import RecordInputs, Writer

Expectation = Mapping[str, str | Mapping[str, Any]]


class _SeenTable(NamedTuple):
    table: Table
    state: object
    checked_at: float


class Store:
    """One Zarr group of fields. It may be shared by threads, forked and pickled.

    Get one from `open` or `create`. Methods that take a stage's name need none if it has only one stage.

    Example:
        store = pf.open("features.zarr")
        for key in store.done():
            store["hidden"].at(**key, block=7).torch()
    """

    def __init__(self, catalog: Catalog) -> None:
        catalog.require_store()
        self._catalog = catalog
        self._fields: dict[str, StoredField] = {}
        self._tables: dict[str | None, _SeenTable] = {}

    @property
    def location(self) -> str:
        """Its absolute path, or its URL without credentials."""
        return self._catalog.storage.location

    @property
    def is_local(self) -> bool:
        """Whether it is in a folder, and not at a URL."""
        return self._catalog.storage.is_local

    @property
    def id(self) -> str:
        """A random name from its creation, which its copies share."""
        return self._catalog.store_id

    @property
    def dimensions(self) -> dict[str, Sequence[Label]]:
        """A copy of each dimension's labels."""
        self._catalog.reload()
        return {name: dimension.labels[:] for name, dimension in self._catalog.dimensions.items()}

    @property
    def stages(self) -> dict[str, Stage]:
        """Each stage's declaration, by name."""
        self._catalog.refresh()
        return {name: stored.stage for name, stored in self._catalog.stages.items()}

    def __iter__(self) -> Iterator[str]:
        """The names of the fields."""
        return (name for stage in self.stages.values() for name in stage.fields)

    def __getitem__(self, name: str) -> StoredField:
        known = self._fields.get(name)
        if known and self._catalog.stages.get(known.stage.name) is stage_of(known):
            return known
        self._catalog.reload()
        owner = next((stage.name for stage in self.stages.values() if name in stage.fields), None)
        if owner is None:
            raise LabelError(f"{self.location} has no field {name!r}; it has {list(self)}")
        self._fields[name] = StoredField(FieldReader(self._catalog, self._catalog.stages[owner], name))
        return self._fields[name]

    def keys(self, /, **labels: Any) -> Keys:
        """The lazy product of these labels, in the order given.

        Args:
            labels: For each dimension a label, a list or range of them, or `...` for all.

        Example:
            store.keys(case=..., chunk=range(1, 8))
        """
        chosen: dict[str, Sequence[Label] | Dimension] = {}
        for name, asked in (labels or dict.fromkeys(self._catalog.dimensions, ...)).items():
            dimension = self._catalog.dimension(name)
            at = self._catalog.select(dimension, asked, "the store")
            known = dimension.labels
            chosen[name] = (
                dimension if asked is ... else [known[i] for i in ([at] if isinstance(at, int) else at)]
            )
        return Keys(chosen)

    def status(self, stage: str | None = None) -> Array:
        """uint8 [*per dimensions]: 0 for a record that is missing, 1 if done, 2 if it failed."""
        return stored_stage(self, stage).status()

    def done(self, stage: str | None = None) -> list[Key]:
        """The keys of the finished records, in row-major order.

        Args:
            stage: Its name. Without one, they are the first stage's keys that every stage has finished.
        """
        return _chosen_stages(self, stage)[0].keys(np.argwhere(done_mask(self, stage)[1]))

    def failures(self, stage: str | None = None) -> list[tuple[Key, str]]:
        """The key and the reason of each record that failed."""
        stored = stored_stage(self, stage)
        found = [
            (stored.layout.key_at(ledger.shard, slot), reason)
            for ledger in stored.scan()
            for slot, reason in ledger.failures.items()
            if slot in stored.slots(ledger.shard)
        ]
        return [(stored.key(positions), reason) for positions, reason in sorted(found)]

    def table(self, stage: str | None = None) -> Table:
        """The input table that a stage was built from, which is empty if none was kept.

        Args:
            stage: Its name. Without one, it is the first table, with the rows that every stage has.
        """
        seen = self._tables.get(stage)
        if seen and is_trusted(seen.checked_at):
            return seen.table
        now, stages = time.monotonic(), _chosen_stages(self, stage)
        stages = [stored for stored in stages if stored.table] or stages[:1]
        state = (self._catalog.schema.commit.generation, self._commits(stages))
        table = (
            seen.table if seen and seen.state == state else Table(self._catalog, stages, seen and seen.table)
        )
        self._tables[stage] = _SeenTable(table, state, now)
        return table

    def _commits(self, stages: Sequence[StoredStage]) -> object:
        """Something that changes with each commit. A folder's time tells that, unless it is too recent."""
        if not self.is_local:
            return None
        with suppress(OSError):
            versions = [file_version(os.stat(f"{self.location}/commits/{stage.folder}")) for stage in stages]
            if all(settled for _, settled in versions):
                return versions
        return [stage.committed() for stage in stages]

    def drop(
        self,
        *,
        stage: str | None = None,
        keys: Iterable[Mapping[str, Any]] | None = None,
        failed: bool = False,
    ) -> int:
        """Remove a stage or some records, free their room, and return how many records had been tried.

        Dropped records do not count as missing. A build whose inputs name them makes them again.

        Args:
            stage: Alone, the stage to remove, whose names are then free. Else the only one to change.
            keys: The records to remove. A key that leaves out a dimension stands for all of its labels.
            failed: Remove the notes of all records that failed.

        Example:
            store.drop(keys=[{"case": "cat"}])
        """
        if keys is None and not failed:
            if stage is None:
                raise UsageError("say what to drop: a stage, some keys, or the failed records")
            count = int(stored_stage(self, stage).status().astype(bool).sum())
            self._catalog.drop_stage(stage)
            return count
        keys = [keys] if isinstance(keys, Mapping) else list(keys or ())
        return drop_records(self._catalog, _chosen_stages(self, stage), keys, failed=failed)

    def append(self, dimension: str, labels: Iterable[Label]) -> None:
        """Add labels at the end of a dimension. No record is rewritten.

        Args:
            dimension: Its name.
            labels: Those that it has already are passed over.
        """
        self._catalog.append(dimension, labels)

    def writer(self, stage: Stage, *, inputs: RecordInputs | None = None, refresh: bool = False) -> Writer:
        """Add the stage, or check that it is the same one, and return its writer.

        Args:
            stage: What will be written.
            inputs: Each record's input: a function of the key's labels, or a dict by label (by a tuple of
                labels for several `per` dimensions). Records built from other inputs raise.
            refresh: Replace those records instead.
        """
        if not isinstance(stage, Stage):
            raise UsageError(f"a writer takes a Stage, such as store.stages[name], not {stage!r}")
        return Writer(self._catalog, self._catalog.add_stage(stage), inputs=inputs, refresh=refresh)

    def info(self) -> dict[str, Any]:
        """Stages, fields, record counts, sizes and contracts, as JSON."""
        self._catalog.reload()
        return summarize(self._catalog)

    def __str__(self) -> str:
        return as_text(self.info())

    def __repr__(self) -> str:
        return f"<prefeat store {self.location}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self._catalog.storage, self._catalog.store_id)


def reopen(storage: Storage, store_id: str) -> Store:
    store = Store(Catalog(storage))
    if store._catalog.store_id != store_id:
        raise ContractError(f"{store.location} is another store than the one that was opened there")
    return store


def create(path: Location, dimensions: Mapping[str, Iterable[Label]]) -> Store:
    """Make a store with these dimensions and labels, or open it if it has them. Safe from many processes.

    New dimensions, and labels after those that the store has, are added. Any other difference is refused.

    Args:
        path: A new or empty folder, or the store's.
        dimensions: The labels of each dimension: all ints or all strings.

    Example:
        store = pf.create("features.zarr", {"case": ["cat", "dog"], "block": [3, 7]})
    """
    if (folder := local_folder(path)) is None:
        raise UsageError("commits need a file system: build the store in a folder, then use `prefeat copy`")
    if not isinstance(dimensions, Mapping):
        raise UsageError(f"dimensions map names to labels, like {{'case': ['a', 'b']}}, not {dimensions!r}")
    storage = LocalStorage(folder)
    names = [name for name in storage.list("") if not name.startswith(".") and name != "lost+found"]
    if names and not storage.exists("commits"):
        raise FormatError(f"{storage.location} holds other files. Give a new or empty folder for the store")
    with storage_errors(f"create {storage.location}"):
        catalog = Catalog(storage)
        if names and not catalog.schema.commit.generation:
            catalog.refuse_orphans()
        catalog.declare(dimensions)
    return Store(catalog)


def open(
    location: Location,
    *,
    expect: Expectation | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Location | None = None,
    cache_bytes: int | None = None,
) -> Store:
    """Open a store at a path or URL.

    Args:
        location: A folder, or any URL that fsspec reads.
        expect: For a stage's name, its contract's hash, or entries that its contract must have.
        storage_options: For a URL, the options of fsspec.
        cache_dir: For a URL, a local folder that keeps what was read.
        cache_bytes: The most that it keeps. By default it is half of the free space.

    Example:
        store = pf.open("features.zarr", expect={"teacher": {"precision": "float32"}})
    """
    storage = connect(location, storage_options=storage_options, cache_dir=cache_dir, cache_bytes=cache_bytes)
    store = Store(Catalog(storage))
    if not isinstance(expect, Mapping | None):
        raise UsageError(f"expect maps stage names to contracts or their hashes, not {expect!r}")
    for name, expected in (expect or {}).items():
        check_contract(store, name, expected)
    return store


def check_contract(store: Store, name: str, expected: str | Mapping[str, Any]) -> None:
    if (stage := store.stages.get(name)) is None:
        raise ContractError(f"{store.location} has no stage {name!r}; it has {list(store.stages)}")
    if isinstance(expected, str):
        lines = list(differences(stage.contract_hash, expected, "contract hash"))
    else:
        lines = list(differences(stage.contract, as_json(expected, "expect"), "contract", subset=True))
    if lines:
        raise ContractError("\n".join([f"stage {name!r} of {store.location} is not as expected:", *lines]))


def stored_stage(store: Store, name: str | None = None) -> StoredStage:
    """A stage's records, by position. It needs no name if the store has only one."""
    catalog = store._catalog
    catalog.refresh()
    if name is None and len(catalog.stages) != 1:
        raise UsageError(f"name one of the store's stages: {list(catalog.stages)}")
    return catalog.stage(name or next(iter(catalog.stages)))


def _chosen_stages(store: Store, name: str | None) -> list[StoredStage]:
    """That stage, or all of them."""
    first = stored_stage(store, name or next(iter(store.stages), None))
    return [first] if name else list(store._catalog.stages.values())


def done_mask(store: Store, stage: str | None = None) -> tuple[tuple[str, ...], Array]:
    """What `Store.done` lists: the keys' dimensions, and a bool array over them."""
    first, *others = _chosen_stages(store, stage)
    done = np.asarray(first.status() == Status.DONE)
    for other in others:
        finished, asked = np.asarray(other.status() == Status.DONE), wanted(other)
        # Where it runs per more dimensions, a key is finished once all that were asked for under it are.
        whole = finished | ~shared(asked, other.stage.per, other.stage.per, finished.shape, np.all)
        for mask, reduce in ((whole, np.all), (finished, np.any)):
            done = done & shared(mask, other.stage.per, first.stage.per, done.shape, reduce)
    return first.stage.per, done
