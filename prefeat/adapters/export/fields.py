"""Chosen fields and records as one safetensors or HDF5 file, written a few cells at a time."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from prefeat.adapters.export.containers import Append, Shapes, check_target, new_container
from prefeat.common.arrays import Array
from prefeat.common.errors import MissingError, StorageError, UsageError
from prefeat.common.files import storage_errors
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.common.progress import progress_bar
from prefeat.common.results import JsonResult
from prefeat.store import (
    Stack,
    Store,
    StoredField,
    StoredStage,
    consistently,
    find_joins,
    find_labels,
    refuse_inside,
    stack_views,
    stored_stage,
    view_at,
    wanted,
)
from prefeat.store.schema import Field, check_labels, describe

FORMAT = 1
ABOUT = "_about"
INPUTS, PRESENT, LENGTHS, OFFSETS = "_inputs/{}", "_present/{}", "_lengths/{}", "_offsets/{}"

_GROUP_BYTES = 16 << 20  # the allocator reuses blocks of this size, and maps larger ones anew
_GROUP_CELLS = 4096

Chosen = Mapping[str, Sequence[int]]
"""The positions to export along each dimension."""


def joined_axes(field: Field) -> int:
    """How many leading axes of a ragged field's cells are joined into rows: up to its last ragged one."""
    return field.ragged_places[-1] + 1


def cell_shapes(field: Field, lengths: Array) -> Array:
    """int64 [..., axis] from lengths [..., ragged axis]."""
    shapes = np.tile(np.array(field.sizes, np.int64), (*lengths.shape[:-1], 1))
    shapes[..., field.ragged_places] = lengths
    return shapes


def row_offsets(field: Field, lengths: Array) -> Array:
    """int64 [cell + 1]: where each cell's rows start among those of a ragged field."""
    rows = cell_shapes(field, lengths)[..., : joined_axes(field)].prod(axis=-1)
    return np.concatenate([np.zeros(1, np.int64), rows.reshape(-1).cumsum()])


class _Records:
    """The chosen records of a stage that are done, each pinned to the version that was there at the start."""

    def __init__(self, stored: StoredStage, chosen: Chosen) -> None:
        self.stored = stored
        self._versions = stored.versions()
        along_dims = [np.array(chosen[dim], np.int64) for dim in stored.stage.per]
        self.built = np.asarray(self._versions[np.ix_(*along_dims)] > 0)
        self.not_built = int((wanted(stored)[np.ix_(*along_dims)] & ~self.built).sum())
        self.positions = np.argwhere(self.built)
        for place, along in enumerate(along_dims):
            self.positions[:, place] = along[self.positions[:, place]]

    def inputs(self) -> Array:
        inputs = self.stored.fingerprints()
        rows = np.asarray(inputs[tuple(self.positions.T)]).reshape(-1, FINGERPRINT_BYTES)
        return rows[: len(self.positions)]  # a stage without dimensions has a row even if it is not built

    def check_unchanged(self, keys: Iterable[tuple[int, ...]]) -> None:
        for key in keys:
            if self.stored.pinned_version(key) != self._versions[key]:
                where = describe(self.stored.key(key))
                raise StorageError(f"the record at {where} was replaced during the export. Run it again")


class _Column:
    """One field's chosen cells, record by record. Making it reads commits alone."""

    def __init__(self, field: StoredField, records: _Records, chosen: Chosen) -> None:
        self.field, self._records, self._declared = field, records, field.declared
        self._inner = [chosen[dim] for dim in field.inner_dims]
        self.shape = (len(records.positions), *map(len, self._inner))
        count, cells = prod(self.shape), self._cells()
        self.present = np.zeros(count, bool)
        self.lengths = np.zeros((count, len(self._declared.ragged)), np.int64)
        for start in range(0, count, _GROUP_CELLS):
            stack = consistently(partial(self._stack, list(itertools.islice(cells, _GROUP_CELLS))))
            self.present[start : start + _GROUP_CELLS] = stack.present()
            self.lengths[start : start + _GROUP_CELLS] = stack.lengths()

    def _cells(self) -> Iterator[tuple[tuple[int, ...], Sequence[int]]]:
        keys = map(tuple, self._records.positions.tolist())
        return ((key, inner) for key in keys for inner in itertools.product(*self._inner))

    def _stack(self, cells: Sequence[tuple[tuple[int, ...], Sequence[int]]]) -> Stack:
        positions = self._records.stored.layout.fields[self.field.name].positions
        views = [view_at(self.field, positions(*cell)) for cell in cells]
        self._records.check_unchanged({key for key, _ in cells})
        return stack_views(views, allow_absent=True)

    def small_arrays(self) -> dict[str, Array]:
        name = self.field.name
        arrays = {PRESENT.format(name): self.present.reshape(self.shape)}
        if self._declared.ragged:
            arrays[LENGTHS.format(name)] = self.lengths.reshape(*self.shape, self.lengths.shape[-1])
            arrays[OFFSETS.format(name)] = row_offsets(self._declared, self.lengths)
        return arrays

    def values_shape(self) -> tuple[int, ...]:
        field = self._declared
        if not field.ragged:
            return (*self.shape, *field.sizes)
        return (int(row_offsets(field, self.lengths)[-1]), *field.sizes[joined_axes(field) :])

    def _read(self, cells: Sequence[tuple[tuple[int, ...], Sequence[int]]]) -> Array:
        return self._stack(cells).read()

    def values(self) -> Iterator[Array]:
        """Arrays whose items, end to end, are the field's. A skipped cell is zeros, or empty if ragged."""
        shapes, cells, start = cell_shapes(self._declared, self.lengths), self._cells(), 0
        while start < len(shapes):
            count = self._group_size(shapes[start : start + _GROUP_CELLS])
            padded = consistently(partial(self._read, list(itertools.islice(cells, count))))
            if self._declared.ragged and count > 1:
                rows = zip(padded, shapes[start : start + count].tolist(), strict=True)
                yield np.concatenate([row[tuple(map(slice, shape))].reshape(-1) for row, shape in rows])
            else:
                yield padded
            start += count

    def _group_size(self, shapes: Array) -> int:
        padded_items = np.maximum.accumulate(shapes).prod(axis=-1) * np.arange(1, len(shapes) + 1)
        return max(1, int((padded_items * self.field.dtype.itemsize <= _GROUP_BYTES).sum()))


def export(
    store: Store,
    path: str | os.PathLike[str],
    *,
    fields: Iterable[str] | None = None,
    select: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> JsonResult:
    """Write a .safetensors or .h5 file, and return what it holds.

    Args:
        store: From `open`.
        path: The file to write. Its ending chooses the format.
        fields: Their names. By default it is all of them.
        select: For a dimension, a label or several. Records that are not done are left out and counted,
            unless this names them outright, which raises.
        overwrite: Replace a file that is at `path`.
        progress: Show a progress bar.

    Example:
        pf.export(store, "last.safetensors", fields=["hidden"], select={"block": 7})
    """
    path = Path(path).expanduser()
    check_target(path, overwrite=overwrite)
    refuse_inside(store, path)
    names = list(store) if fields is None else [fields] if isinstance(fields, str) else fields
    taken = [store[name] for name in dict.fromkeys(names)]
    chosen = _choose(store, taken, select or {})
    owners = dict.fromkeys(field.stage.name for field in taken)
    stages = {name: _Records(stored_stage(store, name), chosen) for name in owners}
    _check_built(store, list(stages.values()), chosen, select or {})
    for join in find_joins(records.stored for records in stages.values()):
        join.check(dict(zip(join.dims, stages[join.stages[0].name].positions.T, strict=True)))
    columns = [_Column(field, stages[field.stage.name], chosen) for field in taken]
    small = {INPUTS.format(name): records.inputs() for name, records in stages.items()}
    small |= {name: array for column in columns for name, array in column.small_arrays().items()}
    small[ABOUT] = _about(store, taken, stages.values(), chosen)
    contracts = json.dumps({field.stage.name: field.stage.contract for field in taken})
    notes = {"prefeat": str(FORMAT), "contracts": contracts}
    large: Shapes = {column.field.name: (column.field.dtype, column.values_shape()) for column in columns}
    shapes = {**large, **{name: (array.dtype, array.shape) for name, array in small.items()}}
    with storage_errors(f"write {path}"), new_container(path, shapes, notes, overwrite=overwrite) as append:
        _fill(append, small, columns, progress)
    counts = {s: {"records": len(r.positions), "not_built": r.not_built} for s, r in stages.items()}
    return _account(path, list(large), counts)


def _account(path: Path, fields: list[str], stages: Mapping[str, Mapping[str, int]]) -> JsonResult:
    size = path.stat().st_size
    lines = [f"wrote {size:,} bytes to {path}: {', '.join(fields)}"]
    for name, stage in stages.items():
        lacking = f"; {stage['not_built']:,} more are not built" if stage["not_built"] else ""
        lines.append(f"{name}: {stage['records']:,} record(s){lacking}")
    values = {"path": str(path), "bytes": size, "fields": fields, "stages": stages}
    return JsonResult(values, "\n".join(lines))


def _fill(append: Append, small: Mapping[str, Array], columns: Sequence[_Column], progress: bool) -> None:
    for name, array in small.items():
        append(name, array)
    total = sum(prod(column.values_shape()) * column.field.dtype.itemsize for column in columns)
    with progress_bar("export", total, "B", shown=progress) as bar:
        for column in columns:
            for values in column.values():
                append(column.field.name, values)
                bar.update(values.nbytes)


def _choose(store: Store, fields: Sequence[StoredField], select: Mapping[str, Any]) -> Chosen:
    used = [dim for dim in store.dimensions if any(dim in field.dims for field in fields)]
    if unused := [dim for dim in select if dim not in used]:
        raise UsageError(f"cannot select by {unused[0]!r}: the chosen fields have the dimensions {used}")
    chosen = {}
    for dim, labels in store.keys(**dict.fromkeys(used, ...) | dict(select)).labels.items():
        if not check_labels(dim, labels) and dim in select:
            raise UsageError(f"no label of {dim!r} is selected")
        chosen[dim] = find_labels(store, dim, labels).tolist()
    return chosen


def _check_built(store: Store, stages: Sequence[_Records], chosen: Chosen, select: Mapping[str, Any]) -> None:
    if not any(len(records.positions) for records in stages):
        raise MissingError(f"none of the chosen records is built in {store.location}")
    for records in stages:
        per = records.stored.stage.per
        if per and all(select.get(dim, ...) is not ... for dim in per) and not records.built.all():
            first = [chosen[dim][at] for dim, at in zip(per, np.argwhere(~records.built)[0], strict=True)]
            where = describe(records.stored.key(first))
            raise MissingError(f"the record at {where} of stage {records.stored.name!r} is not built")


def _about(store: Store, fields: Sequence[StoredField], stages: Iterable[_Records], chosen: Chosen) -> Array:
    """uint8: JSON with the labels, and each stage's declaration, keys and input table."""
    known = store.dimensions
    labels = {dim: [known[dim][at] for at in positions] for dim, positions in chosen.items()}
    about: dict[str, Any] = {"format": FORMAT, "dimensions": labels, "stages": {}}
    for records in stages:
        stored = records.stored
        declared = {field.name: field.declared for field in fields if field.stage.name == stored.name}
        about["stages"][stored.name] = {
            "stage": stored.stage.replace(fields=declared).to_json(),
            "keys": [list(key.values()) for key in stored.keys(records.positions)],
            "table": _table(store, stored.name, labels),
        }
    return np.frombuffer(json.dumps(about, separators=(",", ":")).encode(), np.uint8)


def _table(store: Store, stage: str, labels: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    table = store.table(stage)
    inside = [map(set(labels[dim]).__contains__, table[dim]) for dim in table.dims]
    kept = [all(row) for row in zip(*inside, strict=True)]
    return (
        {name: list(itertools.compress(column, kept)) for name, column in table.items()} if any(kept) else {}
    )
