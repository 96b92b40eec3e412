"""Checking a repack's sources and destination, then filling each stage."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import prefeat.store
from prefeat.common.arrays import ceil_div, round_mantissa
from prefeat.common.errors import UsageError
from prefeat.common.results import Result
from prefeat.processing.cluster.tasks import run_tasks
from prefeat.processing.repack.copying import copy_records
from prefeat.processing.repack.records import Claim, Part, Records, Twins, conflict, positions
from prefeat.processing.repack.schema import Dimensions, KeepBits, Schema
from prefeat.store import (
    Keys,
    Location,
    Store,
    add_stage,
    create,
    find_store,
    labels_of,
    local_folder,
    mark_dropped,
    stored_stage,
)
from prefeat.store.schema import Key, Stage, check_same_stage

if TYPE_CHECKING:
    from distributed import Client

_COMPARED_RECORDS = 256


@dataclass(frozen=True)
class Repacked(Result):
    """For each stage, its records and its `shards` and `source_shards`.

    Records are `copied` now, `kept` from an earlier run, or `failed` and `missing` as in the sources.
    """

    destination: str
    stages: dict[str, dict[str, int]]
    keep_bits: dict[str, int]
    """The mantissa bits of each field that is rounded."""

    def __str__(self) -> str:
        line = (
            "stage {}: {copied:,} copied, {kept:,} already there, {failed:,} failed, {missing:,} missing; "
            "{source_shards:,} shard(s) became {shards:,}"
        )
        lines = [line.format(name, **counts) for name, counts in self.stages.items()]
        lines += [f"field {name} keeps {bits} mantissa bit(s)" for name, bits in self.keep_bits.items()]
        return "\n".join([*lines, f"wrote {self.destination}"])


def repack(
    sources: Store | Location | Sequence[Store | Location],
    destination: Location,
    *,
    fields: Iterable[str] | None = None,
    select: Mapping[str, Any] | None = None,
    keep_bits: KeepBits = None,
    records_per_shard: int | None = None,
    client: Client | str | None = None,
    progress: bool = True,
) -> Repacked:
    """Write a new store from one or several, in shards of the right size. Running it again resumes.

    Contracts, input tables, fingerprints and failures come along, so builds go on there. Another contract, or
    one key with other inputs, is refused before anything is written. The sources are only read.

    Args:
        sources: Stores, folders or URLs.
        destination: A new or empty folder, or that of an earlier run.
        fields: Their names. By default it is all of them.
        select: For a dimension, the label or labels to keep.
        keep_bits: Round to that many mantissa bits: the float fields that have an axis whose name ends in
            `width` or `channel`, or those that a dict names.
        records_per_shard: Overrides the automatic size of a shard.
        client: A Dask client or a scheduler's address. Without one, threads are used.
        progress: Show progress bars.

    Example:
        pf.repack(["mine.zarr", "yours.zarr"], "joined.zarr", select={"block": [7, 11]})
    """
    listed = [sources] if isinstance(sources, Store | str | os.PathLike) else sources
    stores = [x if isinstance(x, Store) else prefeat.store.open(x) for x in listed]
    _check_place(stores, destination)
    schema = Schema(stores, fields, select or {}, keep_bits)
    dimensions, plans = schema.dimensions, []
    for name, stage in schema.stages.items():
        parts = [Part(store, stage, dimensions) for store in schema.holders[name]]
        plans.append(Records(stage.replace(records_per_shard=records_per_shard), parts, dimensions))
    present = _earlier_run(find_store(destination), plans, dimensions)
    options: dict[str, Any] = {"client": client, "progress": progress}
    for records in plans:
        for twins in records.twins:
            _compare(twins, records.stage, dimensions, options)
    store = create(destination, dimensions)
    sizes = [_typical_bytes(records, dimensions) for records in plans]
    for records, size in zip(plans, sizes, strict=True):
        add_stage(store, records.stage, size)
    counts = {
        records.stage.name: _fill(store, records, present.get(records.stage.name), size, options)
        for records, size in zip(plans, sizes, strict=True)
    }
    declared = (item for stage in schema.stages.values() for item in stage.fields.items())
    return Repacked(
        store.location, counts, {name: x.keep_bits for name, x in declared if x.keep_bits is not None}
    )


def _check_place(sources: Sequence[Store], destination: Location) -> None:
    if (folder := local_folder(destination)) is None:
        raise UsageError("a repack needs a file system: write to a folder, then use `prefeat copy`")
    target = Path(folder).expanduser().resolve()
    for store in sources:
        if store.is_local and target.is_relative_to(Path(store.location).resolve()):
            raise UsageError(f"{destination} is in the source {store.location}. Give a new folder last")


def _earlier_run(store: Store | None, plans: Sequence[Records], dimensions: Dimensions) -> dict[str, Part]:
    """What the destination has already. Raises if it has anything that this repack would not write."""
    if store is None:
        return {}
    known, stages = labels_of(store), store.stages
    shared = (x.stage for x in plans if x.stage.name in stages and stages[x.stage.name].per == x.stage.per)
    parts = {stage.name: Part(store, stage, dimensions) for stage in shared}
    fits = parts.keys() == stages.keys() and all(
        list(labels) == list(dimensions.get(dim, ())[: len(labels)]) for dim, labels in known.items()
    )
    begun = [(x, parts[x.stage.name]) for x in plans if x.stage.name in parts]
    if not fits or any(((part.claims == Claim.DONE) & (x.claims != Claim.DONE)).any() for x, part in begun):
        raise UsageError(
            f"{store.location} is a store with stages, labels or records that this repack would not write. "
            "Give a new folder last"
        )
    for records, part in begun:
        check_same_stage(part.stored.stage, records.stage)
        records.check(part)
    return parts


def _compare(twins: Twins, stage: Stage, dimensions: Dimensions, options: Mapping[str, Any]) -> None:
    first, second, numbers = twins
    cells = {
        name: Keys({dim: dimensions[dim] for dim in x.dims if dim not in stage.per})
        for name, x in stage.fields.items()
    }
    runs = np.array_split(numbers, ceil_div(len(numbers), _COMPARED_RECORDS))
    tasks = [dict(zip(run.tolist(), first.keys(run), strict=True)) for run in runs]
    task = partial(_differing, (first.store, second.store), stage, cells)
    store = first.store if first.store.is_local else second.store
    if found := sorted(itertools.chain(*run_tasks(task, tasks, store=store, title="compare", **options))):
        raise conflict(Twins(first, second, np.array(found)), "name no input, and hold other values")


def _differing(
    stores: Sequence[Store], stage: Stage, cells: Mapping[str, Keys], keys: Mapping[int, Key]
) -> list[int]:
    def content(store: Store, name: str, labels: Key) -> Any:
        view, bits = store[name].at(**labels), stage.fields[name].keep_bits
        if not view.present():
            return None
        values = view.numpy() if bits is None else round_mantissa(view.numpy(), view.dtype, bits)
        return values.shape, values.tobytes()

    def differs(key: Key) -> bool:
        named = ((name, key | inner) for name, inners in cells.items() for inner in inners)
        return any(len({content(store, *cell) for store in stores}) > 1 for cell in named)

    return [number for number, key in keys.items() if differs(key)]


def _typical_bytes(records: Records, dimensions: Dimensions) -> float:
    """The mean raw size of a record, with the share of its fields and cells that is kept."""
    total, done = 0.0, records.claims == Claim.DONE
    for part, numbers in records.given_by(done):
        labels, kept, whole = labels_of(part.store), 0.0, 0
        for ledger in part.stored.scan():
            for name, size in ledger.file_bytes.items():
                inner = part.store[name].inner_dims
                whole += size
                kept += name in records.stage.fields and size * prod(
                    len(dimensions[x]) / len(labels[x]) for x in inner
                )
        total += int(part.raw_bytes()[numbers].sum()) * kept / max(1, whole)
    return total / max(1, int(done.sum()))


def _fill(
    store: Store, records: Records, earlier: Part | None, record_bytes: float, options: Mapping[str, Any]
) -> dict[str, int]:
    name, claims = records.stage.name, records.claims
    stored, there = stored_stage(store, name), earlier.claims if earlier else np.zeros_like(claims)
    editions = records.keep_tables(store)
    dropped = np.flatnonzero((claims == Claim.DROPPED) & (there != Claim.DROPPED))
    mark_dropped(store, name, positions(dropped, records.shape))
    left = np.flatnonzero((claims >= Claim.FAILED) & (claims > there))
    copy_records(store, records, left, editions, record_bytes, options)
    kept, counts = int((there == Claim.DONE).sum()), np.bincount(claims, minlength=len(Claim)).tolist()
    return {
        "copied": counts[Claim.DONE] - kept,
        "kept": kept,
        "failed": counts[Claim.FAILED],
        "missing": counts[Claim.MISSING],
        "shards": len(stored.committed()),
        "source_shards": sum(len(part.stored.committed()) for part in records.parts),
    }
