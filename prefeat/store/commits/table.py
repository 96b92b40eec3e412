"""The input table of a stage, kept in the store so that readers can show what a record was made from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from prefeat.common.errors import LabelError, UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.dimensions import read_list, write_list
from prefeat.store.commits.log import parsing
from prefeat.store.commits.schema import Body
from prefeat.store.schema.labels import describe
from prefeat.store.storage.base import Storage


class Table(Mapping[str, Sequence[Any]]):
    """Columns by name, each read on first use. Rows are in the order of the store's labels.

    Example:
        store.table()["prompt"]  # a column
        store.table().row(case="cat")  # a dict
    """

    def __init__(self, storage: Storage, saved: Mapping[str, Any]) -> None:
        self._storage, self.saved = storage, saved
        with parsing(f"an input table of {storage.location}"):
            self.dims: tuple[str, ...] = tuple(saved["dims"])
            """The columns that hold a row's key."""
            self._digests: dict[str, str] = dict(saved["columns"])
            self._rows = int(saved["rows"])
            if not set(self.dims) <= set(self._digests):
                raise ValueError("it lacks a key column")
        self._columns: dict[str, list[Any]] = {}

    def __getitem__(self, name: str) -> Sequence[Any]:
        if name not in self._columns:
            self._columns[name] = read_list(self._storage, self._digests[name], self._rows)
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)

    def __contains__(self, name: object) -> bool:
        return name in self._digests

    @cached_property
    def _row_numbers(self) -> dict[tuple[Any, ...], int]:
        with parsing(f"an input table of {self._storage.location}"):
            return {key: row for row, key in enumerate(zip(*(self[dim] for dim in self.dims), strict=True))}

    def row(self, /, **key: Any) -> dict[str, Any]:
        """The row of a key. Labels of dimensions that the table lacks are ignored."""
        number = self._row_numbers.get(tuple(key.get(dim) for dim in self.dims))
        if number is None:
            raise LabelError(f"the input table, keyed by {list(self.dims)}, has no row for {describe(key)}")
        return {name: column[number] for name, column in self.items()}


NO_TABLE: Mapping[str, Any] = {"dims": [], "columns": {}, "rows": 0}


def write_table(catalog: Catalog, stage: str, columns: Mapping[str, Sequence[Any]]) -> None:
    """Put these rows into the stage's table. Rows with other keys stay."""
    dims = [dim for dim in catalog.stage(stage).stage.per if dim in columns]
    if not dims or len(set(map(len, columns.values()))) != 1:
        raise UsageError(
            f"a table needs columns of one length, one named after a dimension of stage {stage!r}"
        )

    def rows(table: Mapping[str, Sequence[Any]]) -> dict[tuple[int, ...], int]:
        positions = (catalog.positions(catalog.dimensions[dim], table[dim], "the store") for dim in dims)
        return {key: row for row, key in enumerate(zip(*positions, strict=True))}

    def edit(body: Body) -> None:
        old = Table(catalog.storage, body["tables"].get(stage, NO_TABLE))
        kept = {k: row for k, row in rows(old).items() if k not in new} if list(old.dims) == dims else {}
        order = [row for _, row in sorted((new | {key: ~row for key, row in kept.items()}).items())]
        digests = {}
        for name in {**columns, **dict.fromkeys(old if kept else ())}:
            ours, theirs = columns.get(name), old.get(name) if kept else None
            values = [_at(ours, row) if row >= 0 else _at(theirs, ~row) for row in order]
            digests[name] = write_list(catalog.disk, values)
        body["tables"][stage] = {"dims": dims, "columns": digests, "rows": len(order)}

    new = rows(columns)
    catalog.change(edit)


def _at(column: Sequence[Any] | None, row: int) -> Any:
    return None if column is None else column[row]
