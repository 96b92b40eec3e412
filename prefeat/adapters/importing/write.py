"""Carrying out an import's plan: whole shards to each task, and every record through the one writer."""

from __future__ import annotations

import itertools
import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from prefeat.adapters.importing.plan import ImportReport, Job, Labels, Plan
from prefeat.adapters.importing.sources import File, Handles, Source
from prefeat.processing.graphs import run_tasks
from prefeat.store.catalog import check_same_stage
from prefeat.store.dtypes import ENCODED, as_bytes
from prefeat.store.errors import ContractError, InputError, MissingError, RefusedError
from prefeat.store.fingerprints import fingerprint
from prefeat.store.labels import Label, describe
from prefeat.store.schema import Field, Ragged, Stage
from prefeat.store.store import Store, create
from prefeat.store.tiles import ceil_div
from prefeat.store.views import View
from prefeat.store.writer import Writer

if TYPE_CHECKING:
    from distributed import Client

_MAX_TASKS = 2048
_IMPORTED, _KEPT = "imported", "kept"
_ALLOW_NONFINITE = "import into a new store with --allow-nonfinite"

_stopped: set[str] = set()
"""Imports that have ended. After Ctrl-C, their tasks on this process's threads stop at the next cell."""


@dataclass(frozen=True)
class _Run:
    store: Store
    stage: str
    refresh: bool
    token: str


class _Stopped(Exception):
    pass


def write_plan(
    plan: Plan,
    path: str | os.PathLike[str],
    report: ImportReport,
    *,
    refresh: bool,
    client: Client | str | None,
) -> None:
    store = _prepare(plan, path)
    report.dimensions = {
        dim: len(labels) for dim, labels in store.dimensions.items() if dim in plan.dimensions
    }
    for stage, jobs in plan.stages:
        run = _Run(store, stage.name, refresh, secrets.token_hex(8))
        _account(report, store, stage, _write_stage(run, _tasks(store, stage, jobs), client))
        if table := plan.tables.get(stage.name):
            store.keep_table(stage.name, table)


def _write_stage(run: _Run, tasks: Sequence[Sequence[Job]], client: Client | str | None) -> dict[Labels, str]:
    options: dict[str, Any] = {"client": client, "progress": run.stage, "total": len(tasks)}
    try:
        return dict(
            itertools.chain(*run_tasks(partial(_import_task, run), tasks, store=run.store, **options))
        )
    finally:
        _stopped.add(run.token)


def _account(report: ImportReport, store: Store, stage: Stage, outcomes: Mapping[Labels, str]) -> None:
    counts = report.stages[stage.name] = dict.fromkeys([_IMPORTED, _KEPT, "left_out"], 0)
    for key, outcome in sorted(outcomes.items()):
        if outcome in (_IMPORTED, _KEPT):
            counts[outcome] += 1
        else:
            counts["left_out"] += 1
            where = describe(dict(zip(stage.per, key, strict=True)))
            report.problems.append(f"{stage.name} {where}: {outcome}")
    if others := [key for key in store.done(stage.name) if tuple(key.values()) not in outcomes]:
        report.notes.append(
            f"the store keeps {len(others):,} record(s) of {stage.name!r} that the source lacks, "
            f"such as {describe(others[0])}"
        )


def _prepare(plan: Plan, path: str | os.PathLike[str]) -> Store:
    """Make the store, or check that an earlier import made the same one before adding any label to it."""
    store = create(path, {})
    known, stored = store.dimensions, store.stages
    stages = [
        _as_stored(stage, stored[stage.name]) if stage.name in stored else stage for stage, _ in plan.stages
    ]
    spanned = {
        dim for stage in stages for x in stage.fields.values() for dim in x.dims if dim not in stage.per
    }
    for dim in spanned & known.keys():
        if set(known[dim]) != set(plan.dimensions[dim]):
            raise ContractError(
                f"the store has the {dim}s {list(known[dim])[:12]}, and the source "
                f"{list(plan.dimensions[dim])[:12]}. Each record spans them, so import into a new store"
            )
    store.catalog.declare({dim: labels for dim, labels in plan.dimensions.items() if dim not in known})
    for dim in known.keys() & plan.dimensions.keys():
        store.append(dim, plan.dimensions[dim])
    for stage in stages:
        store.catalog.add_stage(stage)
    return store


def _as_stored(stage: Stage, stored: Stage) -> Stage:
    """The stage as an earlier import declared it, if only the ragged axes that it found differ."""
    fields = {name: _field_as_stored(x, stored.fields.get(name, x)) for name, x in stage.fields.items()}
    check_same_stage(stored, stage.replace(fields=fields))
    return stored


def _field_as_stored(field: Field, stored: Field) -> Field:
    axes = {
        n: old if isinstance(old := stored.axes.get(n), Ragged) else size for n, size in field.axes.items()
    }
    return Field(field.dims, axes, field.dtype, round=field.round, finite=field.finite)


def _tasks(store: Store, stage: Stage, jobs: Sequence[Job]) -> list[list[Job]]:
    stored = store.stored_stage(stage.name)
    shards: dict[tuple[int, ...], list[Job]] = {}
    for job in jobs:
        positions = store.catalog.key_positions(stored, dict(zip(stage.per, job.key, strict=True)))
        shards.setdefault(stored.layout.locate(positions)[0], []).append(job)
    ordered, size = [shards[shard] for shard in sorted(shards)], max(1, ceil_div(len(shards), _MAX_TASKS))
    return [list(itertools.chain(*ordered[start : start + size])) for start in range(0, len(ordered), size)]


def _import_task(run: _Run, jobs: Sequence[Job]) -> list[tuple[Labels, str]]:
    """Each record's key, with "imported", "kept" or why it was left out."""
    with Handles() as handles, run.store.writer(run.store.catalog.stage(run.stage).stage) as writer:
        importer = _Importer(run, writer, handles)
        try:
            outcomes = {job.key: importer.take(job) for job in jobs}
            return [*(outcomes | importer.rebind()).items()]
        except _Stopped:
            return []


class _Importer:
    """One task's records.

    A record is bound to the versions of its files. Where those are not what they were, as after a copy, its
    cells are compared with the source's. So nothing is hashed, and no change is missed.
    """

    def __init__(self, run: _Run, writer: Writer, handles: Handles) -> None:
        self._run, self._writer, self._handles, self._stored = run, writer, handles, writer.stored
        self._interim: list[Job] = []
        self._cells: list[tuple[str, Labels, dict[str, Label]]] = []
        for name, layout in self._stored.layout.fields.items():
            for labels in itertools.product(*(writer.catalog.dimensions[dim].labels for dim in layout.inner)):
                self._cells.append((name, labels, dict(zip(layout.inner, labels, strict=True))))

    def take(self, job: Job, *, again: bool = False) -> str:
        key = dict(zip(self._stored.stage.per, job.key, strict=True))
        positions = self._writer.catalog.key_positions(self._stored, key)
        shard, slot = self._stored.layout.locate(positions)
        ledger = self._stored.latest(shard)
        try:
            if job.problem:
                raise InputError(job.problem)
            if again or not ledger.done[slot]:
                return self._write(job, positions, _fingerprint(job), replace=again)
            return self._revisit(job, key, positions, ledger.fingerprint(slot))
        except (InputError, RefusedError) as error:
            why = str(error).replace("declare the field with finite=False", _ALLOW_NONFINITE)
            if ledger.done[slot]:
                return f"{why}. The store keeps the record of an earlier import"
            self._writer.begin(positions).fail(why)
            return why

    def rebind(self) -> dict[Labels, str]:
        """Write the records that got an interim fingerprint again, with their own."""
        self._writer.flush()
        jobs, self._interim = self._interim, []
        return {job.key: self.take(job, again=True) for job in jobs}

    def _revisit(self, job: Job, key: Mapping[str, Label], positions: Sequence[int], earlier: bytes) -> str:
        bound = _fingerprint(job)
        trusted = job.fingerprint is None and all(file.settled for file in _files(job))
        if (earlier == bound and trusted) or (changed := self._first_change(job, key)) is None:
            return _KEPT
        if not self._run.refresh:
            return f"{changed} is not what an earlier import stored. Replace the record with --refresh"
        if earlier != bound:
            return self._write(job, positions, bound, replace=True)
        # A record gives way only to one with another fingerprint, and discarding it first could lose it.
        outcome = self._write(job, positions, fingerprint(bound), replace=True)
        self._interim.append(job)
        return outcome

    def _sources(self, job: Job) -> Iterator[tuple[str, dict[str, Label], Source | None]]:
        for name, labels, named in self._cells:
            if self._run.token in _stopped:
                raise _Stopped
            yield name, named, job.cells.get((name, labels))

    def _write(self, job: Job, positions: Sequence[int], bound: bytes, *, replace: bool) -> str:
        with self._writer.begin(positions, bound, replace=replace) as record:
            for name, labels, source in self._sources(job):
                if source is None:
                    record.skip(name, **labels)
                else:
                    record.put(name, source.read(self._handles), **labels)
            for file in _files(job):  # or the record could hold parts of two versions
                file.check_unchanged()
        return _IMPORTED

    def _first_change(self, job: Job, key: Mapping[str, Label]) -> str | None:
        for name, labels, source in self._sources(job):
            if not self._holds(self._run.store[name].at(**key, **labels), source):
                where = f" in {source.file.path}" if source and source.file else ""
                return f"{name!r}{f' at {describe(labels)}' if labels else ''}{where}"
        return None

    def _holds(self, view: View, source: Source | None) -> bool:
        if source is None:
            return not view.present()
        value = source.read(self._handles)
        try:
            stored = view.value() if source.dtype in ENCODED else view.numpy()
        except MissingError:
            return False
        if source.dtype == "json":
            return json.dumps(stored, sort_keys=True) == json.dumps(value, sort_keys=True)
        if source.dtype in ENCODED:
            return bool(stored == value)
        return stored.shape == value.shape and bool((as_bytes(stored) == as_bytes(value.ravel())).all())


def _files(job: Job) -> set[File]:
    return {source.file for source in job.cells.values() if source.file}


def _fingerprint(job: Job) -> bytes:
    return job.fingerprint or fingerprint([_origin(*item) for item in sorted(job.cells.items())])


def _origin(cell: tuple[str, Labels], source: Source) -> Any:
    return cell, source.place(), source.file and (source.file.version, source.file.settled)
