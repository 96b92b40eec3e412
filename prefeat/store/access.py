"""What the layers above may do with a store that its users may not: work by position, and keep tables."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.schema_log import SCHEMA
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.labels import Label
from prefeat.store.schema.stage import Stage
from prefeat.store.storage.locations import Location, connect
from prefeat.store.store import Store
from prefeat.store.tables.keep import IsCurrent, write_table
from prefeat.store.write.dropping import set_dropped
from prefeat.store.write.writer import Writer


def find_store(target: Store | Location) -> Store | None:
    """The store, up to date, or None if none has been made there yet."""
    catalog = target._catalog if isinstance(target, Store) else Catalog(connect(target))
    catalog.reload()
    return Store(catalog) if catalog.schema.commit.generation else None


def stage_writer(store: Store, stage: str) -> Writer:
    """A writer of a stage that the store has. Unlike `Store.writer`, it reads no schema."""
    return Writer(store._catalog, store._catalog.stage(stage))


def refuse_inside(store: Store, output: Path) -> None:
    if store.is_local and output.resolve().is_relative_to(Path(store.location).resolve()):
        raise UsageError(
            f"{output} is inside the store, where Zarr readers expect only arrays. Write it elsewhere"
        )


def is_store(folder: str | os.PathLike[str]) -> bool:
    """Whether a folder looks like a store. Nothing in it is read."""
    return os.path.isdir(os.path.join(folder, "commits", SCHEMA))


def find_labels(store: Store, dimension: str, labels: Iterable[Label]) -> Array:
    """int64 [label]: the position of each, or -1 for those that the store lacks."""
    known = store._catalog.dimensions.get(dimension)
    return np.fromiter((-1 for _ in labels), np.int64) if known is None else known.find_all(labels)


def labels_of(store: Store) -> dict[str, Sequence[Label]]:
    """`Store.dimensions` without the copy, and so without reading millions of labels. Do not change them."""
    store._catalog.refresh()
    return {name: dimension.labels for name, dimension in store._catalog.dimensions.items()}


def add_stage(store: Store, stage: Stage, record_bytes: float | None = None) -> StoredStage:
    """Add the stage, or check that the store has this very one. A typical record's size sets its shards'."""
    return store._catalog.add_stage(stage, record_bytes)


def keep_table(
    store: Store,
    stage: str,
    columns: Mapping[str, Any],
    *,
    positions: Mapping[str, Array] | None = None,
    is_current: IsCurrent | None = None,
    origin: str | None = None,
) -> Array:
    """Put rows into a stage's table, and return the uint32 edition that each row's new records must name.

    A finished record keeps its old row, unless it was made from the same input as the new one.

    Args:
        store: It has the rows' labels already.
        stage: Its name.
        columns: Lists of JSON values, or Arrow arrays. Those named after its dimensions are the keys.
        positions: Those of the keys along each dimension, if they are known.
        is_current: Asked about finished records whose row has changed. By default all take their new row.
        origin: The name of the table or folder that the rows are from.
    """
    return write_table(store._catalog, stage, columns, positions, is_current, origin)


def mark_dropped(store: Store, stage: str, records: Array, *, dropped: bool = True) -> None:
    """Drop the records at [record, per dimension] positions, or make dropped ones wanted again."""
    set_dropped(store._catalog, store._catalog.stage(stage), records, dropped=dropped, finished=dropped)


@contextmanager
def scratch_store(dimensions: Mapping[str, Iterable[Label]]) -> Iterator[Store]:
    """A store in a temporary folder, which is never synced."""
    with tempfile.TemporaryDirectory(prefix="prefeat-") as folder:
        catalog = Catalog(connect(folder))
        catalog.disk.durable = False
        catalog.declare(dimensions)
        yield Store(catalog)
