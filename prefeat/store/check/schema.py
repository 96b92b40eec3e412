"""Checking and repairing what describes a store: the schema's commits, its lists and its Zarr metadata."""

from __future__ import annotations

from collections.abc import Iterator

from prefeat.common.errors import DamageError
from prefeat.common.files import storage_errors
from prefeat.store.check import repair
from prefeat.store.check.verification import GAP, BadFile
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.log import MAX_COMMIT_BYTES, SCHEMA_COPY, list_generations, parsing, seal
from prefeat.store.commits.schema import Body
from prefeat.store.commits.schema_log import SCHEMA
from prefeat.store.commits.stage import NOT_COMMITTED
from prefeat.store.tables.segments import segments_of, table_twins

_HAS_TWIN = "is gone or damaged, and its twin is read instead"


def check_schema(catalog: Catalog) -> list[BadFile]:
    """Raises a DamageError if labels are lost, since no record can be named without them."""
    while True:
        commit = catalog.schema.commit
        found = [*_check_commits(catalog), *_check_lists(catalog), *_check_derived(catalog)]
        catalog.reload()
        if not found or catalog.schema.commit is commit:
            return found


def _gaps(catalog: Catalog) -> list[int]:
    newest = catalog.schema.commit.generation
    listed = list_generations(catalog.storage, SCHEMA).get("0", [])
    return repair.find_gaps(catalog.log, [*(at for at in listed if at < newest), newest])


def _check_commits(catalog: Catalog) -> Iterator[BadFile]:
    log, commit = catalog.log, catalog.schema.commit
    if log.original(commit.generation) is None:
        yield BadFile(log.path(commit.generation), _HAS_TWIN)
    elif not log.holds(
        commit, SCHEMA_COPY, log.storage.read(log.path(commit.generation), MAX_COMMIT_BYTES) or b""
    ):
        yield BadFile(SCHEMA_COPY, _HAS_TWIN)
    yield from (BadFile(log.path(at), GAP) for at in _gaps(catalog))


def _check_derived(catalog: Catalog) -> Iterator[BadFile]:
    schema = catalog.schema
    with parsing(f"the schema of {catalog.storage.location}"):
        for path, content in schema.files():
            if not catalog.log.holds(schema.commit, path, content):
                yield BadFile(path, NOT_COMMITTED)


def _table_problem(catalog: Catalog, stage: str) -> DamageError | None:
    try:
        for segment in segments_of(stored := catalog.stage(stage), stored.table):
            for twins in segment.twins:
                twins.read(catalog.storage)
            for name in segment.names:
                segment.read(name)
    except DamageError as error:
        return error
    return None


def _damaged_twins(catalog: Catalog) -> Iterator[tuple[str, bytes]]:
    """The path and the right content of each damaged copy of a file whose other copy is sound."""
    kept = [twins for dimension in catalog.dimensions.values() for twins in dimension.twins()]
    for name, stage in catalog.stages.items():
        kept += [] if _table_problem(catalog, name) else table_twins(stage)
    for twins in dict.fromkeys(kept):
        copies = {path: twins.sound(catalog.storage, path) for path in twins.paths()}
        content = next(filter(None, copies.values()), None) or twins.read(catalog.storage)
        yield from ((path, content) for path, found in copies.items() if found is None)


def _check_lists(catalog: Catalog) -> Iterator[BadFile]:
    yield from (BadFile(path, _HAS_TWIN) for path, _ in _damaged_twins(catalog))
    for stage in catalog.stages:
        if problem := _table_problem(catalog, stage):
            path = catalog.log.path(catalog.schema.commit.generation)
            yield BadFile(
                path, f"has lost the input table of stage {stage!r}, until the next build: {problem}"
            )


def repair_schema(catalog: Catalog) -> None:
    """Restore files from their twins and from the schema, and drop a table that has lost a column."""

    def drop_lost_tables(body: Body) -> None:
        body["tables"] = {
            k: saved
            for k, saved in body["tables"].items()
            if k in catalog.stages and not _table_problem(catalog, k)
        }

    disk, log, commit = catalog.disk, catalog.log, catalog.schema.commit
    with storage_errors(f"repair {disk.location}"):
        if log.original(commit.generation) is None:
            disk.place(log.path(commit.generation), seal(commit.body))
        repair.fill_gaps(disk, log, _gaps(catalog))
        for path, content in _damaged_twins(catalog):
            disk.place(path, content)
    catalog.change(drop_lost_tables, restore=True)
