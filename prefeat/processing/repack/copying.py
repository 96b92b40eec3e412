"""Copying a stage's records into the new store, whole shards in each task."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, ceil_div, groups
from prefeat.common.errors import StorageError
from prefeat.common.turns import turns_of
from prefeat.processing.cluster.tasks import run_tasks
from prefeat.processing.repack.records import Records, positions
from prefeat.store import (
    Store,
    StoredField,
    StoredStage,
    Writer,
    at_once,
    begin_record,
    consistently,
    copy_record,
    labels_of,
    put_batch,
    shard_order,
    stage_of,
    stage_writer,
    stored_stage,
)
from prefeat.store.schema import describe

_MAX_TASKS = 2048
_TINY_RECORD_BYTES = 16 << 10
_RECORDS_TOGETHER = 128


class _Copies(NamedTuple):
    """Records that one source gives to one task. Each array has a row for each."""

    source: Store
    origins: Array
    versions: Array
    targets: Array
    editions: Array


def copy_records(
    store: Store,
    records: Records,
    numbers: Array,
    editions: Array,
    record_bytes: float,
    options: Mapping[str, Any],
) -> None:
    """`options` are those of `run_tasks`."""
    name, tiny_run = records.stage.name, secrets.token_hex(8) if record_bytes < _TINY_RECORD_BYTES else None
    tasks = [list(_copies(records, run, editions)) for run in _by_shards(stored_stage(store, name), numbers)]
    for _ in run_tasks(partial(_task, store, name, tiny_run), tasks, store=store, title=name, **options):
        pass


def _by_shards(stored: StoredStage, numbers: Array) -> list[Array]:
    """The records in runs of whole shards, so that each shard is written once."""
    if not len(numbers):
        return []
    at = positions(numbers, stored.shape)
    order = shard_order(at, stored.layout.records_per_shard)
    shards = at[order] // np.array(stored.layout.record_shape(), np.int64)
    starts = np.flatnonzero(np.diff(shards, axis=0).any(axis=1)) + 1
    step = ceil_div(len(starts) + 1, _MAX_TASKS)
    return np.split(numbers[order], starts[step - 1 :: step])


def _copies(records: Records, numbers: Array, editions: Array) -> Iterator[_Copies]:
    for giver, places in groups(records.givers[numbers]):
        part, own = records.parts[giver], numbers[places]
        yield _Copies(
            part.store, part.positions(own), part.versions[own], positions(own, records.shape), editions[own]
        )


def _task(store: Store, stage: str, tiny_run: str | None, task: Sequence[_Copies]) -> None:
    """Tasks that have a `tiny_run` in common take turns."""
    stored = stored_stage(store, stage)
    together = tiny_run and len(stored.per) == 1 and not stored.layout.lengths
    with stage_writer(store, stage) as writer, turns_of(tiny_run).take() if tiny_run else nullcontext():
        for copies in task:
            copier = _Copier(store, writer, {name: copies.source[name] for name in stored.stage.fields})
            columns = (copies.origins, copies.versions, copies.targets, copies.editions)
            moves = map(_Move, *(column.tolist() for column in columns))
            while run := list(itertools.islice(moves, _RECORDS_TOGETHER)):
                if not (together and consistently(partial(copier.copy_together, run))):
                    for move in run:
                        consistently(partial(copier.copy, move))


class _Move(NamedTuple):
    origin: Sequence[int]
    version: int
    target: Sequence[int]
    edition: int


class _Copier:
    """From one source. Its methods run inside `consistently`."""

    def __init__(self, store: Store, writer: Writer, fields: Mapping[str, StoredField]) -> None:
        self._labels, self._writer, self._fields = labels_of(store), writer, fields
        self._source = stage_of(next(iter(fields.values())))

    def copy(self, move: _Move) -> None:
        source = self._source
        if source.pinned_version(move.origin) != move.version:  # its row and its checks were the old one's
            where = f"{describe(source.key(move.origin))} of {source.storage.location}"
            raise StorageError(f"the record at {where} changed during the repack. Run it again")
        copy_record(self._writer, move.target, self._fields, move.origin, row=move.edition)

    def copy_together(self, moves: Sequence[_Move]) -> bool:
        """Tiny records are encoded again faster than their tiles are found. False if any is not plain."""
        source, bindings = self._source, []
        for move in moves:
            shard, slot = source.layout.locate(move.origin)
            ledger = source.pinned(shard, slot)
            if ledger.skipped or not ledger.done[slot] or ledger.versions[slot] != move.version:
                return False
            bindings.append(ledger.binding(slot)._replace(row=move.edition))
        (per,), values = source.per, {}
        chosen = {per.name: per.take(np.array([move.origin[0] for move in moves]))}
        for name, field in self._fields.items():
            view = field.at(**chosen, **{dim: self._labels[dim] for dim in field.inner_dims})
            values[name] = np.moveaxis(view.numpy(), field.dims.index(per.name), 0)
        with ExitStack() as ending:
            with at_once(self._writer):
                pairs = zip(moves, bindings, strict=True)
                written = [
                    ending.enter_context(begin_record(self._writer, x.target, bound)) for x, bound in pairs
                ]
            for name, batch in values.items():
                put_batch(written, name, batch)
        return True
