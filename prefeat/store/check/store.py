"""Checking a whole store: its schema, then one task for each shard."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import prod

from prefeat.common.arrays import ceil_div
from prefeat.common.errors import DamageError, StorageError
from prefeat.common.files import storage_errors
from prefeat.store.check.repair import clean_staging, find_leftovers
from prefeat.store.check.schema import check_schema, repair_schema
from prefeat.store.check.shard import BadSlot, Findings, ShardTask, check_shard, gap_files, repair_shard
from prefeat.store.check.verification import BadRecord, Counts, Mismatch, Verification
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.log import list_generations
from prefeat.store.commits.stage import StoredStage
from prefeat.store.format.layout import Shard
from prefeat.store.store import Store, reopen
from prefeat.store.tables.history import missing_count
from prefeat.store.tables.joins import find_joins

_CHUNK_NAME = re.compile(r"c(\.\d{1,10})*", re.ASCII)


ShardWork = Callable[[ShardTask], Findings]


def check_store(
    store: Store,
    run: Callable[[ShardWork, Sequence[ShardTask]], Iterable[Findings]],
    *,
    repair: bool,
    clean: bool,
    partial: bool,
) -> Verification:
    """`run(work, tasks)` gives the result of each task, in any order. See `prefeat.verify` for the rest."""
    # A handle in use holds commits and files in caches, where damage would not show.
    store = reopen(store._catalog.storage.uncached(), store.id)
    catalog, report = store._catalog, Verification(store.location, partial=partial or repair)
    if repair or clean:
        catalog.disk  # noqa: B018 - refuses a URL before any time is spent
    _verify_schema(catalog, report, repair)
    if clean:
        _clean(catalog, report)
    tasks = [task for stage in list(catalog.stages.values()) for task in shard_tasks(stage)]
    results = list(run(functools.partial(repair_shard if repair else check_shard, store), tasks))
    if clean and repair:  # a damaged commit kept its shard from being cleaned
        _clean(catalog, report)
    catalog.reload()
    _gather(catalog, report, sorted(results, key=lambda found: (found.task.stage, found.task.shard)))
    return report


def _verify_schema(catalog: Catalog, report: Verification, repair: bool) -> None:
    report.bad_files = check_schema(catalog)
    if repair and report.bad_files:
        repair_schema(catalog)
        report.repaired, report.bad_files = report.bad_files, check_schema(catalog)
    elif repair:
        catalog.change(lambda body: None)  # settles


def _clean(catalog: Catalog, report: Verification) -> None:
    found = find_leftovers(catalog)
    with storage_errors(f"clean {catalog.storage.location}"):
        clean_staging(catalog)
    report.cleaned += [path for path in found if not catalog.storage.exists(path)]


def shard_tasks(stage: StoredStage) -> list[ShardTask]:
    """A task for each shard that has a commit, or a file without one."""
    listed = list_generations(stage.storage, stage.folder)
    shards = {*stage.committed(), *_shards_with_files(stage)}
    return [ShardTask(stage.name, at, listed.get(stage.log(at).shard, ())) for at in sorted(shards)]


def _shards_with_files(stage: StoredStage) -> Iterator[Shard]:
    layout = stage.layout
    grid = [ceil_div(size, step) for size, step in zip(stage.shape, layout.record_shape(), strict=True)]
    for array in layout.array_names:
        places = layout.fields[array].per_axes if array in layout.fields else range(len(grid))
        for name in filter(_CHUNK_NAME.fullmatch, stage.storage.list(array)):
            coordinates = [int(number) for number in name.split(".")[1:]]
            shard = tuple(coordinates[place] for place in places if place < len(coordinates))
            if len(shard) == len(grid) and all(map(int.__lt__, shard, grid)):
                yield shard


def _gather(catalog: Catalog, report: Verification, results: Iterable[Findings]) -> None:
    report.stages = {name: Counts() for name in catalog.stages}
    if not catalog.log.is_settled(catalog.schema.commit):
        report.unsettled.append(catalog.log.path(catalog.schema.commit.generation))
    for found in results:
        stage, counts = catalog.stages[found.task.stage], report.stages[found.task.stage]
        counts.done += found.done
        counts.failed += found.failed
        report.bad_records += _records(stage, found.task.shard, found.bad_slots)
        report.dropped += _records(stage, found.task.shard, found.dropped)
        report.bad_files += [*found.bad_files, *gap_files(catalog, found)]
        report.repaired += found.repaired
        report.unreadable += found.unreadable
        if found.unsettled:
            report.unsettled.append(stage.log(found.task.shard).path(found.generation))
    report.staging = find_leftovers(catalog)
    for name, stage in catalog.stages.items():
        counts = report.stages[name]
        counts.missing = prod(stage.shape) - counts.done - counts.failed
        with suppress(DamageError, StorageError):  # those are in the report already
            counts.missing = counts.missing and missing_count(stage)
    with suppress(DamageError, StorageError):
        for join in find_joins(catalog.stages.values()):
            wide, narrow = join.stages
            report.mismatched += [
                Mismatch((wide.name, narrow.name), key) for key in wide.keys(join.mismatches())
            ]


def _records(stage: StoredStage, shard: Shard, slots: Iterable[BadSlot]) -> Iterator[BadRecord]:
    for slot, field, file, reason in sorted(slots):
        yield BadRecord(stage.name, field, stage.key(stage.layout.key_at(shard, slot)), file, reason)
