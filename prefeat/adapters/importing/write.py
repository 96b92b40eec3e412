"""Carrying out an import's plan: whole shards to each task, and every record through the one writer."""

from __future__ import annotations

import itertools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from prefeat.adapters.importing.plan import ImportPlan, ImportReport, Labels, PlannedRecord
from prefeat.adapters.importing.sources import Handles, Source, SourceFile
from prefeat.common.arrays import as_bytes, ceil_div
from prefeat.common.errors import ContractError, InputError, MissingError, RefusedError
from prefeat.common.fingerprints import fingerprint
from prefeat.processing.cluster.tasks import run_tasks
from prefeat.store import (
    Keys,
    Store,
    View,
    Writer,
    add_stage,
    begin_record,
    create,
    keep_table,
    stage_writer,
    stored_stage,
)
from prefeat.store.schema import (
    ENCODED,
    Field,
    Label,
    Stage,
    Status,
    check_same_stage,
    describe,
)

if TYPE_CHECKING:
    from distributed import Client

_MAX_TASKS = 2048
_IMPORTED, _KEPT = "imported", "kept"
_ALLOW_NONFINITE = "import into a new store with --allow-nonfinite"

_stopped: set[str] = set()
"""Imports that have ended. After Ctrl-C, their tasks on this process's threads stop at the next cell."""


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
    store = _prepare(plan, path)
    report.dimensions = {dim: len(x) for dim, x in store.dimensions.items() if dim in plan.dimensions}
    for stage, records in plan.stages:
        run = _Run(store, stage.name, refresh, secrets.token_hex(8))
        task, tasks = partial(_import_task, run), _tasks(store, stage, records)
        try:
            results = run_tasks(task, tasks, store=store, client=client, title=stage.name, progress=progress)
            outcomes = dict(itertools.chain(*results))
        finally:
            _stopped.add(run.token)
        _account(report, store, stage, records, outcomes)
        if table := plan.tables.get(stage.name):
            keep_table(store, stage.name, table)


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
            report.problems.append(record.left_out(stage.name, stage.per, outcome))
    if others := [key for key in store.done(stage.name) if tuple(key.values()) not in outcomes]:
        report.notes.append(
            f"the store keeps {len(others):,} record(s) of {stage.name!r} that the source lacks, "
            f"such as {describe(others[0])}"
        )


def _prepare(plan: ImportPlan, path: str | os.PathLike[str]) -> Store:
    """Make the store, or check that an earlier import made the same one before adding any label to it."""
    store = create(path, {})
    known, stored = store.dimensions, store.stages
    stages = [_as_stored(stage, stored.get(stage.name, stage)) for stage, _ in plan.stages]
    spanned = {dim for stage in stages for x in stage.fields.values() for dim in {*x.dims} - {*stage.per}}
    for dim in spanned & known.keys():
        if set(known[dim]) != set(plan.dimensions[dim]):
            raise ContractError(
                f"the store has the {dim}s {list(known[dim])[:12]}, and the source "
                f"{list(plan.dimensions[dim])[:12]}. Each record spans them, so import into a new store"
            )
    create(path, {dim: labels for dim, labels in plan.dimensions.items() if dim not in known})
    for dim in known.keys() & plan.dimensions.keys():
        store.append(dim, plan.dimensions[dim])
    for stage in stages:
        add_stage(store, stage)
    return store


def _as_stored(stage: Stage, stored: Stage) -> Stage:
    """The stage as an earlier import declared it, if only the ragged axes that it found differ."""
    fields = {name: _field_as_stored(x, stored.fields.get(name, x)) for name, x in stage.fields.items()}
    check_same_stage(stored, stage.replace(fields=fields))
    return stored


def _field_as_stored(field: Field, stored: Field) -> Field:
    ragged = {axis: stored.axes[axis] for axis in stored.ragged if axis in field.axes}
    return Field(field.dims, field.axes | ragged, field.dtype, round=field.round, finite=field.finite)


def _tasks(store: Store, stage: Stage, records: Sequence[PlannedRecord]) -> list[list[PlannedRecord]]:
    stored = stored_stage(store, stage.name)
    shards: dict[tuple[int, ...], list[PlannedRecord]] = {}
    for record in records:
        shard, _ = stored.layout.locate(stored.positions(record.key))
        shards.setdefault(shard, []).append(record)
    ordered, size = [shards[shard] for shard in sorted(shards)], max(1, ceil_div(len(shards), _MAX_TASKS))
    return [list(itertools.chain(*ordered[start : start + size])) for start in range(0, len(ordered), size)]


def _import_task(run: _Run, records: Sequence[PlannedRecord]) -> list[tuple[Labels, str]]:
    """Each record's key, with "imported", "kept" or why it was left out."""
    with Handles() as handles, stage_writer(run.store, run.stage) as writer:
        importer = _Importer(run, writer, handles)
        try:
            outcomes = {record.key: importer.take(record) for record in records}
            return [*(outcomes | importer.rebind()).items()]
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
        self._interim: list[PlannedRecord] = []
        self._cells = [
            (name, tuple(labels.values()), labels)
            for name, layout in self._stored.layout.fields.items()
            for labels in Keys({dim: run.store.keys(**{dim: ...}).labels[dim] for dim in layout.inner})
        ]

    def take(self, record: PlannedRecord, *, again: bool = False) -> str:
        positions, bound = self._stored.positions(record.key), _fingerprint(record)
        earlier = self._stored.state(positions)
        try:
            if record.problem:
                raise InputError(record.problem)
            if again or earlier.status != Status.DONE:
                return self._write(record, positions, bound, replace=again)
            trusted = record.fingerprint is None and all(file.settled for file in _files(record))
            if (trusted and earlier.is_current(bound)) or not (changed := self._first_change(record)):
                return _KEPT
            if not self._run.refresh:
                return f"{changed} is not what an earlier import stored. Replace the record with --refresh"
            if earlier.is_current(bound):
                # A record gives way only to one with another fingerprint, and discarding it could lose it.
                bound = fingerprint(bound)
                self._interim.append(record)
            return self._write(record, positions, bound, replace=True)
        except (InputError, RefusedError) as error:
            why = str(error).replace("declare the field with finite=False", _ALLOW_NONFINITE)
            if earlier.status == Status.DONE:
                return f"{why}. The store keeps the record of an earlier import"
            begin_record(self._writer, positions).fail(why)
            return why

    def rebind(self) -> dict[Labels, str]:
        """Write the records that got an interim fingerprint again, with their own."""
        self._writer.flush()
        records, self._interim = self._interim, []
        return {record.key: self.take(record, again=True) for record in records}

    def _sources(self, record: PlannedRecord) -> Iterator[tuple[str, dict[str, Label], Source | None]]:
        for name, labels, named in self._cells:
            if self._run.token in _stopped:
                raise _Stopped
            yield name, named, record.cells.get((name, labels))

    def _write(self, record: PlannedRecord, positions: Sequence[int], bound: bytes, *, replace: bool) -> str:
        with begin_record(self._writer, positions, bound, replace=replace) as written:
            for name, labels, source in self._sources(record):
                if source is None:
                    written.skip(name, **labels)
                else:
                    written.put(name, source.read(self._handles), **labels)
            for file in _files(record):  # or the record could hold parts of two versions
                file.check_unchanged()
        return _IMPORTED

    def _first_change(self, record: PlannedRecord) -> str | None:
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


def _files(record: PlannedRecord) -> set[SourceFile]:
    return {source.file for source in record.cells.values() if source.file}


def _fingerprint(record: PlannedRecord) -> bytes:
    cells = sorted(record.cells.items())
    origins = ((cell, x.place(), x.file and (x.file.version, x.file.settled)) for cell, x in cells)
    return record.fingerprint or fingerprint(list(origins))
