"""A store, and the two ways to get one."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from prefeat.store.catalog import Catalog
from prefeat.store.dtypes import Array
from prefeat.store.errors import ContractError, FormatError, LabelError, UsageError
from prefeat.store.keys import Keys
from prefeat.store.labels import Dimension, Key, Label
from prefeat.store.ledger import Status
from prefeat.store.schema import Stage, as_json, differences
from prefeat.store.stages import StoredStage
from prefeat.store.storage import LocalStorage, Storage, is_url, storage_errors
from prefeat.store.summary import as_text, summarize
from prefeat.store.table import NO_TABLE, Table, keep_table
from prefeat.store.views import StoredField
from prefeat.store.writer import RecordInputs, Writer

Location = str | os.PathLike[str]
Expectation = Mapping[str, str | Mapping[str, Any]]


class Store:
    """One Zarr group of fields. It may be shared by threads, forked and pickled.

    Methods that take a stage's name need none if the store has only one stage.
    """

    def __init__(self, catalog: Catalog) -> None:
        catalog.require_store()
        self.catalog = catalog
        self._fields: dict[str, StoredField] = {}
        self._tables: dict[str, Table] = {}

    @property
    def location(self) -> str:
        return self.catalog.storage.location

    @property
    def dimensions(self) -> dict[str, Sequence[Label]]:
        """A copy of each dimension's labels."""
        self.catalog.reload()
        return {name: dimension.labels[:] for name, dimension in self.catalog.dimensions.items()}

    @property
    def stages(self) -> dict[str, Stage]:
        self.catalog.reload()
        return {name: stored.stage for name, stored in self.catalog.stages.items()}

    def __iter__(self) -> Iterator[str]:
        """The names of the fields."""
        return (name for stage in self.stages.values() for name in stage.fields)

    def __getitem__(self, name: str) -> StoredField:
        try:
            return self._fields[name]
        except KeyError:
            owner = next((stage.name for stage in self.stages.values() if name in stage.fields), None)
        if owner is None:
            raise LabelError(f"{self.location} has no field {name!r}; it has {list(self)}")
        return self._fields.setdefault(name, StoredField(self.catalog, self.catalog.stages[owner], name))

    def keys(self, /, **labels: Any) -> Keys:
        """The lazy product of these labels, in the order given. `...` stands for all of a dimension's."""
        chosen: dict[str, Sequence[Label] | Dimension] = {}
        for name, wanted in (labels or dict.fromkeys(self.catalog.dimensions, ...)).items():
            dimension = self.catalog.dimension(name)
            at = self.catalog.select(dimension, wanted, "the store")
            known = dimension.labels
            chosen[name] = (
                dimension if wanted is ... else [known[i] for i in ([at] if isinstance(at, int) else at)]
            )
        return Keys(chosen)

    def stored_stage(self, name: str | None = None) -> StoredStage:
        """A stage's shards and commits, for adapters."""
        self.catalog.reload()
        if name is None and len(self.catalog.stages) != 1:
            raise UsageError(f"name one of the store's stages: {list(self.catalog.stages)}")
        return self.catalog.stage(name or next(iter(self.catalog.stages)))

    def status(self, stage: str | None = None) -> Array:
        """uint8 [*per dimensions]: 0 for a record that is missing, 1 if done, 2 if it failed."""
        return self.stored_stage(stage).gather(lambda ledger: ledger.status, np.uint8)

    def done(self, stage: str | None = None) -> list[Key]:
        """The keys of the finished records, in row-major order."""
        return self.stored_stage(stage).keys(np.argwhere(self.status(stage) == Status.DONE))

    def failures(self, stage: str | None = None) -> list[tuple[Key, str]]:
        """The key and the reason of each record that failed."""
        stored = self.stored_stage(stage)
        found = [
            (stored.layout.key_at(ledger.shard, slot), reason)
            for ledger in stored.scan()
            for slot, reason in ledger.failures.items()
            if slot in stored.slots(ledger.shard)
        ]
        return [(stored.key(positions), reason) for positions, reason in sorted(found)]

    def table(self, stage: str | None = None) -> Table:
        """The input table that the stage was built from, which is empty if none was kept."""
        name = self.stored_stage(stage).name
        saved = self.catalog.schema.tables.get(name, NO_TABLE)
        if name not in self._tables or self._tables[name].saved != saved:
            self._tables[name] = Table(self.catalog.storage, saved)
        return self._tables[name]

    def keep_table(self, stage: str, columns: Mapping[str, Sequence[Any]]) -> None:
        """Keep rows of JSON values with a stage. The columns named after its dimensions are their keys."""
        keep_table(self.catalog, stage, columns)

    def append(self, dimension: str, labels: Iterable[Label]) -> None:
        """Add those of the labels that the dimension lacks, at its end. No record is rewritten."""
        self.catalog.append(dimension, labels)

    def writer(self, stage: Stage, *, inputs: RecordInputs | None = None, refresh: bool = False) -> Writer:
        """Add the stage, or check that it is the same one, and return its writer.

        `inputs` gives each record's input: a function of the key's labels, or a dict by label (by a tuple of
        labels for several `per` dimensions). Records built from other inputs raise, unless `refresh`.
        """
        if not isinstance(stage, Stage):
            raise UsageError(f"a writer takes a Stage, such as store.stages[name], not {stage!r}")
        return Writer(self.catalog, self.catalog.add_stage(stage), inputs=inputs, refresh=refresh)

    def info(self) -> dict[str, Any]:
        """Stages, fields, record counts, sizes and contracts, as JSON."""
        self.catalog.reload()
        return summarize(self.catalog)

    def __str__(self) -> str:
        return as_text(self.info())

    def __repr__(self) -> str:
        return f"<prefeat store {self.location}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.catalog.storage, self.catalog.store_id)


def reopen(storage: Storage, store_id: str) -> Store:
    store = Store(Catalog(storage))
    if store.catalog.store_id != store_id:
        raise ContractError(f"{store.location} is another store than the one that was opened there")
    return store


def local_folder(location: Location) -> Location | None:
    """The folder that a path or a file:// URL names, and None for any other URL."""
    if not is_url(location):
        return location
    found = re.fullmatch("file://(?:localhost(?=/))?(.*)", str(location))
    return unquote(found[1]) if found else None


def connect(location: Location, **remote: Any) -> Storage:
    """The storage at a path or URL. `remote` are the options of `open` that apply to URLs."""
    if (folder := local_folder(location)) is None:
        from prefeat.store.remote import RemoteStorage

        return RemoteStorage(str(location), **remote)
    if given := [name for name, value in remote.items() if value is not None]:
        raise UsageError(
            f"{' and '.join(given)} only apply to a store at a remote URL, not to the local {location}"
        )
    return LocalStorage(folder)


def create(path: Location, dimensions: Mapping[str, Iterable[Label]]) -> Store:
    """Make a store with these dimensions and labels, or open it if it has them. Safe from many processes.

    New dimensions, and labels after those that the store has, are added. Any other difference is refused.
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

    `expect` maps a stage's name to its contract's hash, or to entries that its contract must have.
    For a URL, `storage_options` go to fsspec, and `cache_dir` keeps up to `cache_bytes` of tiles on disk.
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
