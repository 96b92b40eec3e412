"""Verifying a store: one task for each shard, run through Dask."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING

from prefeat.processing.graphs import run_tasks
from prefeat.processing.verify_report import BadRecord, Counts, Verification
from prefeat.processing.verify_schema import check_schema, repair_schema
from prefeat.processing.verify_shard import BadSlot, Findings, ShardTask, check_shard, gap_files, repair_shard
from prefeat.store import repair as repairs
from prefeat.store.catalog import Catalog
from prefeat.store.commits import list_generations
from prefeat.store.layout import Shard
from prefeat.store.stages import StoredStage
from prefeat.store.storage import storage_errors
from prefeat.store.store import Location, Store, open, reopen
from prefeat.store.tiles import ceil_div

if TYPE_CHECKING:
    from distributed import Client

_CHUNK_NAME = re.compile(r"c(\.\d{1,10})*", re.ASCII)


def verify(
    store: Store | Location,
    *,
    repair: bool = False,
    clean: bool = False,
    partial: bool = False,
    client: Client | str | None = None,
    progress: bool = True,
) -> Verification:
    """Read every record and every file that describes the store, and report what is wrong.

    The result is `.ok` if nothing is damaged and, unless `partial` or `repair`, every record is done.
    `repair` drops the damaged records and restores other files. `clean` deletes all that is staged but not
    committed, which stops live writers. Without those two, nothing is written. `client` is a Dask client
    or a scheduler's address; threads are used otherwise.
    """
    if isinstance(store, Store):  # it holds commits and files in caches, where damage would not show
        store = reopen(store.catalog.storage.uncached(), store.catalog.store_id)
    else:
        store = open(store)
    catalog, report = store.catalog, Verification(store.location, partial=partial or repair)
    if repair or clean:
        catalog.disk  # noqa: B018 - refuses a URL before any time is spent
    _verify_schema(catalog, report, repair)
    if clean:
        _clean(catalog, report)
    tasks = [task for stage in list(catalog.stages.values()) for task in shard_tasks(stage)]
    work = functools.partial(repair_shard if repair else check_shard, store)
    title = "verify" if progress else None
    results = list(run_tasks(work, tasks, store=store, client=client, progress=title, total=len(tasks)))
    if clean and repair:  # a damaged commit kept its shard from being cleaned
        _clean(catalog, report)
    catalog.reload()
    _gather(catalog, report, sorted(results, key=lambda found: found.task[:2]))
    return report


def _verify_schema(catalog: Catalog, report: Verification, repair: bool) -> None:
    report.bad_files = check_schema(catalog)
    if repair and report.bad_files:
        repair_schema(catalog)
        report.repaired, report.bad_files = report.bad_files, check_schema(catalog)
    elif repair:
        catalog.change(lambda body: None)  # settles


def _clean(catalog: Catalog, report: Verification) -> None:
    found = repairs.find_leftovers(catalog)
    with storage_errors(f"clean {catalog.storage.location}"):
        repairs.clean(catalog)
    report.cleaned += [path for path in found if not catalog.storage.exists(path)]


def shard_tasks(stage: StoredStage) -> list[ShardTask]:
    """A task for each shard that has a commit, or a file without one."""
    listed = list_generations(stage.storage, stage.name)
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
    report.stages = {name: Counts(missing=prod(stage.shape)) for name, stage in catalog.stages.items()}
    if not catalog.log.is_settled(catalog.schema.commit):
        report.unsettled.append(catalog.log.path(catalog.schema.commit.generation))
    for found in results:
        stage, counts = catalog.stages[found.task.stage], report.stages[found.task.stage]
        counts.done += found.done
        counts.failed += found.failed
        counts.missing -= found.done + found.failed
        report.bad_records += _records(stage, found.task.shard, found.bad_slots)
        report.dropped += _records(stage, found.task.shard, found.dropped)
        report.bad_files += [*found.bad_files, *gap_files(catalog, found)]
        report.repaired += found.repaired
        report.unreadable += found.unreadable
        if found.unsettled:
            report.unsettled.append(stage.log(found.task.shard).path(found.generation))
    report.staging = repairs.find_leftovers(catalog)


def _records(stage: StoredStage, shard: Shard, slots: Iterable[BadSlot]) -> Iterator[BadRecord]:
    for slot, field, file, reason in sorted(slots):
        yield BadRecord(stage.name, field, stage.key(stage.layout.key_at(shard, slot)), file, reason)
