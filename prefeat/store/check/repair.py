"""Steps that are taken only on request: mending logs, dropping damaged records, deleting staging."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from prefeat.common.errors import DamageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.dropping import TABLES
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.log import Log, Staging, list_staging
from prefeat.store.commits.schema_log import SCHEMA
from prefeat.store.commits.stage import StoredStage
from prefeat.store.commits.twins import LISTS
from prefeat.store.schema.status import Status
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import TEMPORARY, Disk
from prefeat.store.write.rewrite import Change, Rewrite

MAX_GAPS = 1 << 16


def find_gaps(log: Log, listed: Iterable[int]) -> list[int]:
    """The deleted generations below the newest that was listed, newest first."""
    present = set(listed)
    if (newest := max(present, default=0)) - len(present) > MAX_GAPS:
        raise DamageError(
            f"{log.storage.location}/{log.path(newest)} lacks over {MAX_GAPS:,} of the commits before it. "
            "If it is a stray file, delete it"
        )
    # A listing may miss a file that is made meanwhile.
    return [at for at in range(newest, 0, -1) if at not in present and not log.storage.exists(log.path(at))]


def fill_gaps(disk: Disk, log: Log, gaps: Iterable[int]) -> None:
    """Old commits need only exist. Filling from the top down, no empty one is ever taken for the newest."""
    for generation in gaps:
        disk.place(log.path(generation), b"")


def drop_damaged(disk: Disk, stage: StoredStage, base: Ledger, slots: Iterable[int]) -> None:
    """Offer the commit after `base` without these records, and with all files made anew.

    If another commit comes first, nothing is dropped: the records may have been rewritten.
    """
    log = stage.log(base.shard)
    log.settle(disk, base.commit)
    changes = [Change(slot, base, Status.MISSING, replace=True) for slot in slots]
    Rewrite(disk, stage, base.shard, changes).attempt(base, changes)
    log.settle(disk, log.read_from(log.newest(base.commit.generation + 1)))


def remove_unsettled(disk: Disk, log: Log, generation: int) -> None:
    """Stands in for settling a commit that cannot be read, so that a late settler finds nothing to move."""
    for other, staged_for, files in list_staging(disk, str(log.store_id), log.stage):
        if (other.shard, staged_for) == (log.shard, generation):
            disk.remove_folder(log.staging(files))


def find_leftovers(catalog: Catalog) -> list[str]:
    """The paths of all that is not committed: what dead writers left, and what live ones are working on."""
    found = list(_temporary_files(catalog.storage, _folders(catalog)))
    for stage in [SCHEMA, *_folders(catalog)]:
        for log, generation, files in list_staging(catalog.storage, catalog.store_id, stage):
            if not _is_newest(log, generation, files):
                found.append(log.staging(files))
    return sorted(found)


def _folders(catalog: Catalog) -> list[str]:
    return list(catalog.schema.folders.values())


def _is_newest(log: Log, generation: int, files: str) -> bool:
    with suppress(DamageError):
        return (
            log.storage.exists(log.path(generation)) and log.read_from(log.newest(generation)).files == files
        )
    return False


def _temporary_files(storage: Storage, stages: Iterable[str]) -> Iterator[str]:
    folders = [f"{parent}/{stage}" for stage in stages for parent in ("commits", TABLES)]
    for folder in [LISTS, f"commits/{SCHEMA}", *folders]:
        yield from (f"{folder}/{name}" for name in storage.list(folder) if name.startswith(TEMPORARY))


def clean_staging(catalog: Catalog) -> None:
    """Settle every commit, and delete all other staging. A live writer then raises, and loses no commit."""
    disk = catalog.disk
    for path in list(_temporary_files(disk, _folders(catalog))):
        disk.remove_file(path)
    for _, generation, files in list_staging(disk, catalog.store_id, SCHEMA):
        _clean_folder(disk, catalog.log, generation, files, lambda *_: restore_schema(catalog))
    for stage in list(catalog.stages.values()):
        for log, generation, files in list_staging(disk, catalog.store_id, stage.folder):
            with suppress(DamageError):  # it takes a repair first, and must not stop work on other shards
                _clean_folder(disk, log, generation, files, partial(_repeat, stage))


def restore_schema(catalog: Catalog) -> None:
    """Commit the same schema again, with whichever of its files are not in place."""
    catalog.change(lambda body: None, restore=True)


def _clean_folder(
    disk: Disk, log: Log, generation: int, files: str, take: Callable[[Disk, Log, int], None]
) -> None:
    """Delete staging that no commit names, after `take` has made sure that none ever will."""
    if not disk.exists(log.path(generation)):
        if generation > 1 and not disk.exists(log.path(generation - 1)):
            return
        take(disk, log, generation)
    newest = log.read_from(log.newest(generation))
    log.settle(disk, newest)
    if files != newest.files:
        disk.remove_folder(log.staging(files))


def _repeat(stage: StoredStage, disk: Disk, log: Log, generation: int) -> None:
    """Take a generation, so that a paused writer cannot commit files that are about to be deleted."""
    if (commit := log.read_from(generation - 1)).generation >= generation:
        return
    log.settle(disk, commit)
    try:
        staging = Staging(disk, log, generation)
        try:
            staging.offer(commit.body, check=stage.check_present, repeat=commit)
        finally:
            staging.drop()
    except FileNotFoundError:
        if not disk.exists(log.path(generation)):  # else another cleaner was quicker, and took ours
            raise
