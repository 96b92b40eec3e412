"""What the layers above may do with a store that its users may not: work by position, and keep tables."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.schema_log import SCHEMA
from prefeat.store.commits.stage import StoredStage
from prefeat.store.commits.table import write_table
from prefeat.store.schema.labels import Label
from prefeat.store.schema.stage import Stage
from prefeat.store.storage.locations import Location, connect
from prefeat.store.store import Store
from prefeat.store.write.writer import Writer


def find_store(target: Store | Location) -> Store | None:
    """The store, up to date, or None if none has been made there yet."""
    catalog = target._catalog if isinstance(target, Store) else Catalog(connect(target))
    catalog.reload()
    return Store(catalog) if catalog.schema.commit.generation else None


def find_labels(store: Store, dimension: str, labels: Iterable[Label]) -> Array:
    """int64 [label]: the position of each, or -1 for those that the store lacks."""
    known = store._catalog.dimensions.get(dimension)
    found = map(known.find if known else lambda _: None, labels)
    return np.array([-1 if at is None else at for at in found], np.int64)


def add_stage(store: Store, stage: Stage) -> StoredStage:
    """Add the stage, or check that the store has this very one."""
    return store._catalog.add_stage(stage)


def stage_writer(store: Store, stage: str) -> Writer:
    """A writer of a stage that the store has. Unlike `Store.writer`, it reads no schema."""
    return Writer(store._catalog, store._catalog.stage(stage))


def keep_table(store: Store, stage: str, columns: Mapping[str, Sequence[Any]]) -> None:
    """Keep rows of JSON values with a stage. The columns named after its dimensions are their keys."""
    write_table(store._catalog, stage, columns)


def refuse_inside(store: Store, output: Path) -> None:
    if store.is_local and output.resolve().is_relative_to(Path(store.location).resolve()):
        raise UsageError(
            f"{output} is inside the store, where Zarr readers expect only arrays. Write it elsewhere"
        )


def is_store(folder: str | os.PathLike[str]) -> bool:
    """Whether a folder looks like a store. Nothing in it is read."""
    return os.path.isdir(os.path.join(folder, "commits", SCHEMA))
