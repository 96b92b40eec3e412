"""Carrying out an import's plan: whole shards to each task, and every record through the one writer."""

from __future__ import annotations

import itertools
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prefeat.adapters.importing.plan import NOTHING, ImportPlan, ImportReport, Labels, PlannedRecord
from prefeat.adapters.importing.sources import Handles, Source
from prefeat.common.arrays import Array, Shape, as_bytes, ceil_div
from prefeat.common.errors import ContractError, InputError, MissingError, RefusedError
from prefeat.common.fingerprints import fingerprint
from prefeat.common.turns import turns_of
from prefeat.processing.cluster.tasks import run_tasks
from prefeat.store import (
    Keys,
    Store,
    View,
    Writer,
    add_stage,
    at_once,
    begin_record,
    create,
    find_labels,
    keep_table,
    put_batch,
    stage_writer,
    stored_stage,
)
from prefeat.store.schema import (
    ENCODED,
    Binding,
    Field,
    Label,
    Ragged,
    RecordState,
    Stage,
    Status,
    check_same_stage,
    describe,
    stored_dtype,
)

if TYPE_CHECKING:
    from distributed import Client

_MAX_TASKS = 2048
_JOIN = "Import into a new store, which `prefeat repack` can join with this one"
_SAMPLED_RECORDS = 256
_RECORDS_TOGETHER = 128
_TINY_ITEMS = 1 << 15
_IMPORTED, _KEPT = "imported", "kept"
_ALLOW_NONFINITE = "give --allow-nonfinite, and a new store if this one has any record"

_stopped: set[str] = set()
"""Imports that have ended. After Ctrl-C, their tasks on this process's threads stop at the next cell."""


Positions = tuple[int, ...]
Task = Mapping[Positions, PlannedRecord]


class _Run(NamedTuple):
    store: Store
    stage: str
    refresh: bool
    token: str


class _Stopped(Exception):
    pass


def write_plan(
    plan: ImportPlan,
    path: str | os.PathLike[str],
    report: ImportReport,
    *,
    refresh: bool,
    client: Client | str | None,
    progress: bool,
) -> None:
    store = _prepare(plan, path, report)
    report.dimensions = {dim: len(x) for dim, x in store.dimensions.items() if dim in plan.dimensions}
    for stage, records in plan.stages:
        run = _Run(store, stage.name, refresh, secrets.token_hex(8))
        table = plan.tables.get(stage.name)
        _keep_rows(store, stage, records, table, current=set())
        task, tasks = partial(_import_task, run), _tasks(store, stage, records)
        try:
            results = run_tasks(task, tasks, store=store, client=client, title=stage.name, progress=progress)
            outcomes = dict(itertools.chain(*results))
        finally:
            _stopped.add(run.token)
        _account(report, store, stage, records, outcomes)
        _keep_rows(store, stage, records, table, current={key for key, x in outcomes.items() if x == _KEPT})


def _keep_rows(
    store: Store,
    stage: Stage,
    records: Sequence[PlannedRecord],
    table: Mapping[str, Sequence[Any]] | None,
    current: set[Labels],
) -> None:
    """Add an export's rows. A stored record takes its new row if it is `current`, or once replaced."""
    if not table:
        return

    def is_current(_: Array, positions: Array) -> Array:
        keys = stored_stage(store, stage.name).keys(positions)
        return np.array([tuple(key.values()) in current for key in keys], bool)

    places = [place for place, dim in enumerate(stage.per) if dim in table]
    keys = zip(*(table[stage.per[place]] for place in places), strict=True)
    editions = dict(
        zip(keys, keep_table(store, stage.name, table, is_current=is_current).tolist(), strict=True)
    )
    for record in records:
        record.edition = editions.get(tuple(record.key[place] for place in places), 0)


def _account(
    report: ImportReport,
    store: Store,
    stage: Stage,
    records: Sequence[PlannedRecord],
    outcomes: Mapping[Labels, str],
) -> None:
    counts = report.stages[stage.name] = dict.fromkeys([_IMPORTED, _KEPT, "left_out"], 0)
    for record in sorted(records, key=lambda record: record.key):
        if (outcome := outcomes[record.key]) in (_IMPORTED, _KEPT):
            counts[outcome] += 1
        else:
            counts["left_out"] += 1
            report.problems.append(record.left_out(stage, outcome))
    if others := [key for key in store.done(stage.name) if tuple(key.values()) not in outcomes]:
        report.notes.append(
            f"the store keeps {len(others):,} record(s) of {stage.name!r} that the source lacks, "
            f"such as {describe(others[0])}"
        )


def _prepare(plan: ImportPlan, path: str | os.PathLike[str], report: ImportReport) -> Store:
    """Make the store, or check that an earlier import made the same one before adding any label to it."""
    store = create(path, {})
    known, stored = store.dimensions, store.stages
    planned = [stage for stage, _ in plan.stages]
    empty = [x.name for x in planned if x.name in stored and _gives_way(store, stored[x.name], x)]
    kept = stored.keys() - empty
    stages = [
        _as_stored(x, stored[x.name], records, report) if x.name in kept else x for x, records in plan.stages
    ]
    used = {dim for stage in planned for field in stage.fields.values() for dim in field.dims}
    for dim in known.keys() & {x for stage in planned for x in _spanned(stage)}:
        if set(known[dim]) != set(plan.dimensions[dim]):
            raise ContractError(
                f"the store has the {dim}s {list(known[dim])[:12]}, and the source "
                f"{list(plan.dimensions[dim])[:12]}. Each record spans them, so import into a new store"
            )
    for name in empty:
        store.drop(stage=name)
    create(path, {dim: labels for dim, labels in plan.dimensions.items() if dim in used - known.keys()})
    for dim in used & known.keys():
        store.append(dim, plan.dimensions[dim])
    for stage, (_, records) in zip(stages, plan.stages, strict=True):
        add_stage(store, stage, _typical_bytes(records))
    return store


def _gives_way(store: Store, stored: Stage, stage: Stage) -> bool:
    """Whether an earlier import could store no record of this stage, so that its fields bind nothing."""
    is_other = stored.fields != stage.fields and NOTHING.format(stage.name) not in stage.fields
    return is_other and stored.contract == stage.contract and Status.DONE not in store.status(stage.name)


def _typical_bytes(records: Sequence[PlannedRecord]) -> float:
    whole = [record for record in records if record.cells]
    some = whole[:: 1 + len(whole) // _SAMPLED_RECORDS]
    cells = (cell for record in some for cell in record.cells.values())
    return sum(prod(x.shape) * stored_dtype(x.dtype).itemsize for x in cells) / max(1, len(some))


def _spanned(stage: Stage) -> set[str]:
    return {dim for field in stage.fields.values() for dim in field.dims} - set(stage.per)


def _as_stored(stage: Stage, stored: Stage, records: Sequence[PlannedRecord], report: ImportReport) -> Stage:
    """The stage as an earlier import declared it. Fields and records that it has no room for are left out."""
    if NOTHING.format(stage.name) in stage.fields:
        check_same_stage(stored, stage.replace(fields=stored.fields))
        return stored
    fields = {
        name: _field_as_stored(x, stored.fields[name])
        for name, x in stage.fields.items()
        if name in stored.fields
    }
    check_same_stage(stored, stage.replace(fields=fields or stage.fields))
    report.problems += [
        f"the store has no field {name!r}, so that needs a new one"
        for name in stage.fields
        if name not in fields
    ]
    narrow = {name: x for name, x in fields.items() if x != stage.fields[name]}
    for record in records if narrow else ():
        for (name, _), source in record.cells.items():
            if name in narrow and not _has_room(narrow[name], source.shape):
                sizes = [
                    f"up to {x.maximum}" if isinstance(x, Ragged) else x for x in narrow[name].axes.values()
                ]
                found = f"{name!r} in {source.origin} is {list(source.shape)}"
                record.problem = f"{found}, and the store's field is {sizes}. {_JOIN}"
    return stored


def _field_as_stored(field: Field, stored: Field) -> Field:
    """The field with the stored size of each axis that is ragged in either."""
    ragged = {
        x: stored.axes[x] for x in (*stored.ragged, *field.ragged) if x in field.axes and x in stored.axes
    }
    return field.replace(axes=field.axes | ragged)


def _has_room(field: Field, shape: Shape) -> bool:
    pairs = zip(shape, field.axes.values(), strict=True)
    return all(size <= room.maximum if isinstance(room, Ragged) else size == room for size, room in pairs)


def _tasks(store: Store, stage: Stage, records: Sequence[PlannedRecord]) -> list[Task]:
    stored = stored_stage(store, stage.name)
    shards: defaultdict[tuple[int, ...], dict[Positions, PlannedRecord]] = defaultdict(dict)
    along = [
        find_labels(store, dim, (x.key[at] for x in records)).tolist() for at, dim in enumerate(stage.per)
    ]
    for record, *positions in zip(records, *along, strict=True):
        shards[stored.layout.locate(positions)[0]][tuple(positions)] = record
    ordered, size = [shards[shard] for shard in sorted(shards)], max(1, ceil_div(len(shards), _MAX_TASKS))
    runs = (ordered[start : start + size] for start in range(0, len(ordered), size))
    return [{at: record for shard in run for at, record in shard.items()} for run in runs]


def _import_task(run: _Run, records: Task) -> list[tuple[Labels, str]]:
    """Each record's key, with "imported", "kept" or why it was left out."""
    is_tiny = all(sum(prod(cell.shape) for cell in x.cells.values()) <= _TINY_ITEMS for x in records.values())
    with Handles() as handles, stage_writer(run.store, run.stage) as writer:
        importer = _Importer(run, writer, handles)
        states = dict(zip(records, stored_stage(run.store, run.stage).states(records), strict=True))
        try:
            with turns_of(run.token).take() if is_tiny else nullcontext():
                new = {at: x for at, x in records.items() if is_tiny and states[at].status != Status.DONE}
                taken = set(importer.take_together(new))
                return [
                    (x.key, _IMPORTED if at in taken else importer.take(x, at, states[at]))
                    for at, x in records.items()
                ]
        except _Stopped:
            return []


class _Importer:
    """One task's records.

    A record is bound to the versions of its files. Where those are not what they were, as after a copy, its
    cells are compared with the source's. So nothing is hashed, and no change is missed.
    """

    def __init__(self, run: _Run, writer: Writer, handles: Handles) -> None:
        self._run, self._writer, self._handles = run, writer, handles
        self._stored = stored_stage(run.store, run.stage)
        self._cells = [
            (name, tuple(labels.values()), labels)
            for name, layout in self._stored.layout.fields.items()
            for labels in Keys({dim: run.store.keys(**{dim: ...}).labels[dim] for dim in layout.inner})
        ]

    def take_together(self, records: Task) -> Iterator[Positions]:
        """Write new records that have every cell, in runs. A run with any fault is left to `take`."""
        if any(layout.ragged and layout.inner for layout in self._stored.layout.fields.values()):
            return
        needed = {(name, labels) for name, labels, _ in self._cells}
        whole = (at for at, x in records.items() if not x.problem and x.cells.keys() >= needed)
        while run := {at: records[at] for at in itertools.islice(whole, _RECORDS_TOGETHER)}:
            with suppress(InputError, RefusedError):
                self._put_together(run)
                yield from run

    def _put_together(self, records: Task) -> None:
        if self._run.token in _stopped:
            raise _Stopped
        fields = self._stored.layout.fields
        cells: dict[str, list[Any]] = {name: [] for name in fields}
        for record in records.values():  # one by one, since a file often has all cells of one
            for name, labels, _ in self._cells:
                cells[name].append(record.cells[name, labels].read(self._handles))
        with ExitStack() as ending:
            with at_once(self._writer):
                written = [
                    ending.enter_context(begin_record(self._writer, at, _binding(x)))
                    for at, x in records.items()
                ]
            for name, layout in fields.items():
                shape = (len(written), *layout.inner_shape, *layout.sizes)
                put_batch(written, name, cells[name] if layout.ragged else np.reshape(cells[name], shape))

    def take(self, record: PlannedRecord, positions: Positions, earlier: RecordState) -> str:
        try:
            if record.problem:
                raise InputError(record.problem)
            if is_done := earlier.status == Status.DONE:
                if not (changed := self._first_change(record, earlier)):
                    return _KEPT
                if not self._run.refresh:
                    return (
                        f"{changed} is not what an earlier import stored. Replace the record with --refresh"
                    )
            with begin_record(self._writer, positions, _binding(record), force=is_done) as written:
                for name, labels, source in self._sources(record):
                    if source is None:
                        written.skip(name, **labels)
                    else:
                        written.put(name, source.read(self._handles), **labels)
            return _IMPORTED
        except (InputError, RefusedError) as error:
            why = str(error).replace("declare the field with finite=False", _ALLOW_NONFINITE)
            if earlier.status == Status.DONE:
                return f"{why}. The store keeps the record of an earlier import"
            begin_record(self._writer, positions).fail(why)
            return why

    def _sources(self, record: PlannedRecord) -> Iterator[tuple[str, dict[str, Label], Source | None]]:
        for name, labels, named in self._cells:
            if self._run.token in _stopped:
                raise _Stopped
            yield name, named, record.cells.get((name, labels))

    def _first_change(self, record: PlannedRecord, earlier: RecordState) -> str | None:
        if record.fingerprint and earlier.is_stale(record.fingerprint):
            return "its input"
        if not record.fingerprint and earlier.is_current(_binding(record).fingerprint):
            files = (source.file for source in record.cells.values() if source.file)
            if all(file.settled for file in files):
                return None
        key = dict(zip(self._stored.stage.per, record.key, strict=True))
        for name, labels, source in self._sources(record):
            if not self._holds(self._run.store[name].at(**key, **labels), source):
                where = f" in {source.origin}" if source else ""
                return f"{name!r}{f' at {describe(labels)}' if labels else ''}{where}"
        return None

    def _holds(self, view: View, source: Source | None) -> bool:
        if source is None:
            return not view.present()
        value = source.read(self._handles)
        try:
            if source.dtype in ENCODED:
                return fingerprint(view.value()) == fingerprint(value)
            stored = view.numpy()
        except MissingError:
            return False
        return stored.shape == value.shape and bool((as_bytes(stored) == as_bytes(value.ravel())).all())


def _binding(record: PlannedRecord) -> Binding:
    if record.fingerprint:
        return Binding(record.fingerprint, record.edition)
    cells = sorted(record.cells.items())
    return Binding(
        fingerprint([(at, x.place(), x.file and (x.file.version, x.file.settled)) for at, x in cells])
    )
