"""Checking and repairing what describes a store: the schema's commits, its lists and its Zarr metadata."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from prefeat.common.errors import DamageError
from prefeat.common.files import storage_errors
from prefeat.store.check import repair
from prefeat.store.check.verification import GAP, BadFile
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.dimensions import list_paths, sound_list
from prefeat.store.commits.log import MAX_COMMIT_BYTES, SCHEMA_COPY, list_generations, parsing, seal
from prefeat.store.commits.schema import Body
from prefeat.store.commits.schema_log import SCHEMA
from prefeat.store.commits.stage import NOT_COMMITTED
from prefeat.store.commits.table import Table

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
        files = schema.files()
    for path, content in files.items():
        if not catalog.log.holds(schema.commit, path, content):
            yield BadFile(path, NOT_COMMITTED)


def _table_problem(catalog: Catalog, saved: Mapping[str, Any]) -> DamageError | None:
    try:
        for name in Table(catalog.storage, saved):
            Table(catalog.storage, saved)[name]  # a new one each time, to hold one column at once
    except DamageError as error:
        return error
    return None


def _damaged_twins(catalog: Catalog) -> Iterator[tuple[str, bytes]]:
    """The path and the right content of each damaged copy of a list whose other copy is sound."""
    digests = [digest for dimension in catalog.dimensions.values() for digest, _ in dimension.lists()]
    for saved in catalog.schema.tables.values():
        digests += [] if _table_problem(catalog, saved) else saved["columns"].values()
    for digest in dict.fromkeys(digests):
        copies = {path: sound_list(catalog.storage, path, digest) for path in list_paths(digest)}
        if content := next(filter(None, copies.values()), None):
            yield from ((path, content) for path, found in copies.items() if found is None)


def _check_lists(catalog: Catalog) -> Iterator[BadFile]:
    yield from (BadFile(path, _HAS_TWIN) for path, _ in _damaged_twins(catalog))
    for stage, saved in catalog.schema.tables.items():
        if problem := _table_problem(catalog, saved):
            path = catalog.log.path(catalog.schema.commit.generation)
            yield BadFile(
                path, f"has lost the input table of stage {stage!r}, until the next build: {problem}"
            )


def repair_schema(catalog: Catalog) -> None:
    """Restore files from their twins and from the schema, and drop a table that has lost a column."""

    def drop_lost_tables(body: Body) -> None:
        body["tables"] = {
            k: saved for k, saved in body["tables"].items() if not _table_problem(catalog, saved)
        }

    disk, log, commit = catalog.disk, catalog.log, catalog.schema.commit
    with storage_errors(f"repair {disk.location}"):
        if log.original(commit.generation) is None:
            disk.place(log.path(commit.generation), seal(commit.body))
        repair.fill_gaps(disk, log, _gaps(catalog))
        for path, content in _damaged_twins(catalog):
            disk.place(path, content)
    catalog.change(drop_lost_tables, restore=True)
