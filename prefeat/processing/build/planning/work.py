"""From a plan to the records that are left, in two steps: the first only reads, the second writes."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import LabelError, UsageError
from prefeat.common.fingerprints import cache_folder
from prefeat.processing.build.planning.items import Item
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.processing.build.planning.removed import Removed
from prefeat.store import (
    StageLayout,
    Store,
    StoredStage,
    in_part,
    labels_of,
    mark_dropped,
    shard_order,
    stored_stage,
)
from prefeat.store.schema import Status

_SMALL_SHARDS = 4


class Todo(NamedTuple):
    """Record numbers, in shard order."""

    store: Store
    fresh: Array
    failed_before: Array
    stale: Array
    already_done: int


class Work:
    """Raises for stale and removed inputs, before anything is changed.

    Attributes:
        left: The records for the teacher. Until the store has a place for all, other parts' are among them.
        done: Those that are stored, and were made from these very inputs.
    """

    def __init__(
        self,
        plan: BuildPlan,
        *,
        part: tuple[int, int] | None = None,
        refresh: bool = False,
        prune: bool = False,
        append: bool = False,
        progress: bool = False,
    ) -> None:
        if prune and append:
            raise UsageError(
                "--prune drops the records that the inputs lack, and --append keeps them: give one"
            )
        self._plan, self._part, self._removed = plan, part, None
        self._check = partial(plan.stale, allowed=refresh, progress=progress)
        if (stored := plan.stored) and plan.rows and not append:
            removed = Removed(plan, stored, progress=progress)
            if prune:
                self._removed = removed
            else:
                removed.refuse()
        placed = stored is not None and bool((plan.positions >= 0).all())
        numbers = self._share(stored) if stored and placed and part else np.arange(plan.count, dtype=np.int32)
        # A part checks only its own inputs, and must first know its place in the store.
        self._stale = self._check(numbers) if placed or not part else None
        current = (plan.status(numbers) == Status.DONE) & ~np.isin(
            numbers, () if self._stale is None else self._stale
        )
        moved = np.isin(numbers, list(self._removed.moves) if self._removed else ())
        self.left, self.done = numbers[~current & ~moved], numbers[current]

    def _share(self, stored: StoredStage) -> Array:
        plan, size = self._plan, stored.layout.records_per_shard
        return np.asarray(shard_order(plan.positions, size)[in_part(plan.count, size, self._part)], np.int32)

    def finished(self, count: int) -> list[Item]:
        """Up to `count` stored records with their rows, for running the teacher on again.

        If none is among the inputs, their rows come from the store's table. The files of those may be gone
        or changed, so compare each one's fingerprint.
        """
        plan, stored = self._plan, self._plan.stored
        if len(self.done):
            return plan.items(self.done[_spread(len(self.done), count)])
        if stored is None or plan.store is None or plan.rows is None or not stored.table:
            return []
        records = np.argwhere(stored.status() == Status.DONE)
        records, table = records[_spread(len(records), count)], plan.store.table(stored.name)
        items = []
        for positions, key in zip(records.tolist(), stored.keys(records), strict=True):
            with suppress(LabelError, TypeError):
                items.append(Item(tuple(positions), self._as_read(table.row(**key), plan.rows.files) | key))
        return items

    def _as_read(self, kept: Mapping[str, Any], files: Sequence[str]) -> dict[str, Any]:
        """A row of the store's table, as the teacher would get it."""
        plan = self._plan
        names = (*plan.teacher.columns, *plan.teacher.optional_columns)
        row = {
            name: value
            for name in names
            if (value := kept.get(plan.source_names.get(name, name))) is not None
        }
        for name in set(files) & row.keys():
            paths = [root / row[name] for root in self._roots()]
            row[name] = next(filter(os.path.isfile, paths), paths[0])
        return row

    def _roots_file(self) -> Path:
        """Where inputs lay is kept on this machine, since a store holds no path."""
        store = self._plan.store
        return cache_folder() / "roots" / hashlib.sha256(f"{store and store.id}".encode()).hexdigest()[:32]

    def _roots(self) -> list[Path]:
        roots = [self._plan.rows.root] if self._plan.rows else []
        with suppress(OSError, ValueError):
            roots += map(Path, json.loads(self._roots_file().read_text()))
        return list(dict.fromkeys(roots))

    def commit(self, record_bytes: float | None = None) -> Todo:
        """Make the store ready for the records. A typical one's raw size sets the shards of a new stage."""
        plan = self._plan
        store = plan.declare(record_bytes)
        stored = stored_stage(store, plan.stage.name)
        numbers = self._share(stored)
        stale = self._check(numbers) if self._stale is None else self._stale
        plan.replaced = set(stale.tolist())
        plan.keep_table(store)
        if (dropped := stored.dropped()).any():  # the inputs ask for some of them again, perhaps
            records = plan.positions[numbers]
            mark_dropped(store, stored.name, records[dropped[tuple(records.T)].reshape(-1)], dropped=False)
        if self._removed:
            self._removed.prune(store)
        if plan.rows and plan.rows.files:
            with suppress(OSError):
                self._roots_file().parent.mkdir(parents=True, exist_ok=True)
                self._roots_file().write_text(json.dumps(list(map(str, self._roots()))))
        status = plan.status(numbers)
        fresh, failed = (
            numbers[(status == Status.MISSING) | np.isin(numbers, stale)],
            numbers[status == Status.FAILED],
        )
        if len(fresh):
            self._advise_repack(store, stored, record_bytes)
        return Todo(store, fresh, failed, stale, len(numbers) - len(fresh) - len(failed))

    def _advise_repack(self, store: Store, stored: StoredStage, record_bytes: float | None) -> None:
        """A stage keeps the shards that suited its first inputs."""
        if self._plan.stage.records_per_shard:
            return
        sizes = {dim: len(labels) for dim, labels in labels_of(store).items()}
        best = StageLayout.choose(self._plan.stage, sizes, record_bytes).records_per_shard
        if best > _SMALL_SHARDS * (size := stored.layout.records_per_shard):
            self._plan.notes.append(
                f"stage {stored.name!r} has {size:,} record(s) in a shard, where {best:,} would suit it now. "
                f"For {best // size:,} times fewer files, run:\n"
                f"  prefeat repack {shlex.quote(store.location)} NEW_STORE"
            )


def _spread(length: int, count: int) -> Array:
    return np.unique(np.linspace(0, length - 1, min(length, count)).astype(np.int64))
