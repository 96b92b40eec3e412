"""What a build has to do: the records that its inputs name, and which of them are left or stale."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.common.threads import default_threads
from prefeat.processing.build.planning.items import Item, input_fingerprint
from prefeat.processing.build.planning.labels import RowLabels
from prefeat.processing.inputs import Inputs, Rows, load_rows, peek
from prefeat.processing.teacher import Row, Teacher
from prefeat.store import (
    Location,
    Store,
    StoredStage,
    add_stage,
    create,
    find_labels,
    find_stale,
    find_store,
    keep_table,
    labels_of,
    local_folder,
    stage_writer,
    stored_stage,
)
from prefeat.store.schema import Key, Label, Stage, Status, check_labels, check_same_stage


def require_folder(target: Store | Location) -> None:
    """Before any request is made, or input read."""
    if local_folder(target.location if isinstance(target, Store) else target) is None:
        raise UsageError("a build needs a file system: build the store in a folder, then use `prefeat copy`")


class BuildPlan:
    """Records are numbered row by row, and within a row by the `per` dimensions that the inputs lack.

    Nothing is written until `declare` is called.
    """

    def __init__(self, target: Store | Location, teacher: Teacher, inputs: Any) -> None:
        if not isinstance(teacher, Teacher) or not isinstance(getattr(teacher, "stage", None), Stage):
            raise UsageError(
                f"a teacher is an instance of a prefeat.Teacher that has a `stage`, not {teacher!r}"
            )
        check_count(teacher.batch_size, "the teacher's batch_size")
        self.teacher = teacher
        self.store = find_store(target)
        """None until there is one."""
        self.location = self.store.location if self.store else str(target)
        self._dimensions = labels_of(self.store) if self.store else {}
        self.rows = self._load(inputs)
        self.stage = teacher.stage
        self.source_names: Mapping[str, str] = self.rows.sources if self.rows else {}
        self.notes = list(self.rows.notes if self.rows else ())
        """What the user should be told."""
        self.editions: Array | None = None
        """That of each row in the store's table, once it is kept there."""
        self.replaced: set[int] = set()
        """The stale records, if those are to be replaced."""
        self.given = {name: check_labels(name, labels) for name, labels in teacher.dimensions.items()}
        self.columns = self._as_stored(self.rows.key_arrays if self.rows else {})
        self.crossed = {dim: self._known(dim) for dim in self.stage.per if dim not in self.columns}
        self._combinations = list(itertools.product(*self.crossed.values()))
        self.count = (len(self.rows) if self.rows else 1) * len(self._combinations)
        self.positions = self._locate()

    @property
    def stored(self) -> StoredStage | None:
        """None until the store has the stage."""
        if self.store is None or self.stage.name not in self.store.stages:
            return None
        return stored_stage(self.store, self.stage.name)

    def _load(self, inputs: Any) -> Rows | None:
        """Read the inputs, and let the teacher settle its columns and its stage."""
        teacher = self.teacher
        if inputs is None and teacher.columns:
            raise UsageError(f"the teacher reads the columns {list(teacher.columns)}, so it needs inputs")
        inputs = inputs if isinstance(inputs, Inputs | None) else Inputs(inputs)
        if inputs is None or type(teacher).choose_columns is Teacher.choose_columns:
            self._adopt()
            self._check_stage()
            return inputs and self._read(inputs)
        declared = {"per": teacher.stage.per, "columns": teacher.columns, "files": teacher.files}
        available = peek(inputs, teacher.suffixes, **declared).available
        teacher.choose_columns(available)
        self._adopt()
        if (rows := self._read(inputs)).available != available:  # a column may begin after the first rows
            teacher.choose_columns(rows.available)
            self._adopt()
            rows = self._read(inputs)
        self._check_stage()
        return rows

    def _read(self, inputs: Inputs) -> Rows:
        teacher = self.teacher
        declared: dict[str, Any] = {
            "columns": teacher.columns,
            "optional": teacher.optional_columns,
            "files": teacher.files,
        }
        rows = load_rows(inputs, per=teacher.stage.per, suffixes=teacher.suffixes, **declared)
        pa.default_memory_pool().release_unused()  # reading leaves it as much again as the rows take
        return rows

    def _adopt(self) -> None:
        if stored := self.store and self.store.stages.get(self.teacher.stage.name):
            self.teacher.adopt(stored)

    def _check_stage(self) -> None:
        if stored := self.store and self.store.stages.get(self.teacher.stage.name):
            check_same_stage(stored, self.teacher.stage)

    def _known(self, dim: str) -> Sequence[Label]:
        if dim not in self.given and dim not in self._dimensions:
            raise UsageError(f"nothing gives the labels of {dim!r}: list them in the teacher's `dimensions`")
        return self.given[dim] if dim in self.given else self._dimensions[dim]

    def _as_stored(self, keys: Mapping[str, Any]) -> dict[str, RowLabels]:
        known = {**self._dimensions, **self.given}
        return {dim: RowLabels(dim, array, known.get(dim, ())) for dim, array in keys.items()}

    def labels(self, dim: str) -> Sequence[Label]:
        """The labels of a dimension that this build uses."""
        return (
            RowLabels(dim, self.columns[dim].array.unique(), ()) if dim in self.columns else self._known(dim)
        )

    def _locate(self) -> Array:
        """int32 [record, per dimension], with -1 for a label that the store lacks."""
        grid = np.zeros(
            (len(self.rows) if self.rows else 1, len(self._combinations), len(self.stage.per)), np.int32
        )
        crossed = dict(zip(self.crossed, zip(*self._combinations, strict=True), strict=False))
        for place, dim in enumerate(self.stage.per):
            labels = (self.columns | crossed).get(dim, ())
            positions = find_labels(self.store, dim, labels) if self.store else np.full(len(labels), -1)
            grid[..., place] = positions[:, None] if dim in self.columns else positions
        return grid.reshape(self.count, len(self.stage.per))

    def declare(self, record_bytes: float | None = None) -> Store:
        """Create the store or add to it, so that it has the stage and a place for every record."""
        new: dict[str, Sequence[Label]] = {dim: [] for dim in self.columns if dim not in self._dimensions}
        store = create(self.location, new | self.given)
        store = self.store = self.store or store
        for dim, labels in self.columns.items():
            if len(lacking := np.flatnonzero(self._row_positions(dim) < 0)):
                store.append(dim, RowLabels(dim, labels.array.take(lacking).unique(), ()))
        if (self.positions < 0).any():
            self.positions = self._locate()
        add_stage(store, self.stage, record_bytes)
        stage_writer(store, self.stage.name).close()  # settles what killed writers left
        return store

    def _row_positions(self, dim: str) -> Array:
        """int32 [row]"""
        return self.positions[:: max(1, len(self._combinations)), self.stage.per.index(dim)]

    def named_positions(self) -> Iterator[dict[str, Array]]:
        """The positions of the keys that the inputs have, by dimension, with -1 for a new label."""
        yield {dim: self._row_positions(dim) for dim in self.columns}
        if self.store and self.rows and self.rows.invalid:  # a row that was skipped has not been removed
            skipped = self._as_stored(self.rows.skipped)
            yield {dim: find_labels(self.store, dim, labels) for dim, labels in skipped.items()}

    def keep_table(self, store: Store) -> None:
        """A finished record takes a changed row only if what the teacher reads of it is the same."""
        if (rows := self.rows) is None:
            return
        stored = stored_stage(store, self.stage.name)

        def is_current(indices: Array, records: Array) -> Array:
            def inputs_of(at: Array) -> Iterator[bytes]:
                for row, key in zip(rows.take(indices[at]), stored.keys(records[at]), strict=True):
                    yield input_fingerprint(self.teacher, row | key)

            stale = find_stale(stored, records, inputs_of, allowed=True, threads=self._threads)
            return ~np.isin(np.arange(len(records)), stale)

        self.editions = keep_table(
            store,
            self.stage.name,
            {dim: labels.array for dim, labels in self.columns.items()} | rows.kept,
            positions={dim: self._row_positions(dim) for dim in self.columns},
            is_current=is_current,
            origin=rows.origin,
        )

    @property
    def _threads(self) -> int:
        """Only hashing files releases the GIL."""
        return default_threads() if self.rows and self.rows.files else 1

    def key(self, number: int) -> Key:
        row, combination = divmod(number, len(self._combinations))
        key = {dim: labels[row] for dim, labels in self.columns.items()}
        key |= zip(self.crossed, self._combinations[combination], strict=True)
        return {dim: key[dim] for dim in self.stage.per}

    def _rows(self, numbers: Sequence[int]) -> list[Row]:
        if self.rows is None:
            return list(map(self.key, numbers))
        indices, combinations = np.divmod(np.array(numbers, np.int64), len(self._combinations))
        rows = self.rows.take(indices)
        keys = {
            dim: x.take(indices)
            for dim, x in self.columns.items()
            if x.array is not self.rows.key_arrays[dim]
        }
        for place, dim in enumerate(self.crossed):
            keys[dim] = [self._combinations[at][place] for at in combinations.tolist()]
        for dim, labels in keys.items():
            for row, label in zip(rows, labels, strict=True):
                row[dim] = label
        return list(rows)

    def row(self, number: int) -> Row:
        return self._rows([number])[0]

    def items(self, numbers: Sequence[int] | Array) -> list[Item]:
        """What a worker needs to make these records."""
        chosen = np.asarray(numbers, np.int64)
        editions = chosen * 0 if self.editions is None else self.editions[chosen // len(self._combinations)]
        parts = zip(
            chosen.tolist(),
            self.positions[chosen].tolist(),
            self._rows(chosen.tolist()),
            editions.tolist(),
            strict=True,
        )
        return [
            Item(tuple(at), row, number in self.replaced, edition, self.source_names)
            for number, at, row, edition in parts
        ]

    def _placed(self, numbers: Array) -> Array:
        """bool [number]: whether the store has a place for each record."""
        return np.asarray((self.positions[numbers] >= 0).all(axis=1))

    def status(self, numbers: Array) -> Array:
        found = np.full(len(numbers), Status.MISSING, np.uint8)
        if stored := self.stored:
            placed = self._placed(numbers)
            found[placed] = stored.status()[tuple(self.positions[numbers[placed]].T)]
        return found

    def stale(self, numbers: Array, *, allowed: bool, progress: bool = False) -> Array:
        """Those of the records that were made from another input. Raises if there are any, unless allowed."""
        if (stored := self.stored) is None or not self.source_names:
            return np.zeros(0, np.int64)
        placed = np.sort(numbers[self._placed(numbers)])

        def inputs_of(at: Array) -> list[bytes]:
            return [input_fingerprint(self.teacher, row) for row in self._rows(placed[at].tolist())]

        stale = find_stale(
            stored,
            self.positions[placed],
            inputs_of,
            allowed=allowed,
            threads=self._threads,
            progress=progress,
        )
        return np.asarray(placed[stale])
