"""Turn what users have (a folder, a table, shards, Python rows) into checked rows with keys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.processing.inputs.archives import Archives
from prefeat.processing.inputs.checks import Checks, paragraph
from prefeat.processing.inputs.columns import CONTENTS, Choice
from prefeat.processing.inputs.keys import key_array, make_keys, skipped_keys
from prefeat.processing.inputs.raw import Columns, Places, RawTable, Reading
from prefeat.processing.inputs.source import (
    Inputs,
    Needs,
    available_columns,
    column_options,
    read_inputs,
    reading_for,
)
from prefeat.processing.inputs.values import has_paths, json_list, kept_column, tidy_names
from prefeat.processing.inputs.vectors import (
    Column,
    Vector,
    as_list,
    filtered,
    is_text,
    values_at,
    where,
    without,
)

__all__ = ["Inputs", "Rows", "load_rows"]

_SKIPPED_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rows:
    """Checked inputs in the source's order. Columns are shared, not copied: don't change them."""

    key_arrays: dict[str, pa.Array]
    """Each row's label on each key dimension: int64 or strings. No two rows agree on all of them."""
    kept: dict[str, Column]
    """The other columns of the store's table. File names are as written, and bytes are left out."""
    roles: dict[str, str]
    """The names in `table()` of the `media`, `text` and other roles, for those that the table has."""
    sources: dict[str, str]
    """The name in `table()` of each declared column."""
    files: tuple[str, ...]
    """The declared columns that `take` gives as files."""
    root: Path
    """The absolute folder that relative file names start from."""
    origin: str
    """The last part of the source's path. Empty for rows from Python."""
    available: frozenset[str]
    """As `Peek.available`, but of all the rows."""
    notes: list[str]
    """What the user should be told about how the source was read."""
    skipped: dict[str, pa.Array]
    """The keys of the skipped rows that have one, but for those that a row which stays has too."""
    invalid: list[str]
    """The place and the fault of every skipped row."""
    _declared: dict[str, Column]
    _optional: tuple[str, ...]
    _packed: dict[str, Vector]
    _archives: Archives
    _name: str
    _places: Places
    _numbers: Array | None
    """Each row's number in the source and in the private columns, if some were skipped."""

    def __len__(self) -> int:
        return len(next(iter(self.key_arrays.values())))

    @cached_property
    def keys(self) -> Columns:
        """`key_arrays` as lists."""
        return {name: as_list(labels) for name, labels in self.key_arrays.items()}

    def take(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """A new dict for each index: the key dimensions and the declared columns.

        A file is an absolute `Path` or a `PackedFile`. An optional column is absent where it is null.
        """
        indices = indices.tolist() if isinstance(indices, np.ndarray) else list(indices)
        numbers = indices if self._numbers is None else self._numbers[indices].tolist()
        values = {name: values_at(labels, indices) for name, labels in self.key_arrays.items()}
        values |= {name: values_at(x, numbers) for name, x in self._declared.items() if name not in values}
        for name in self.files:
            if name in self._packed:
                entries = zip(values_at(self._packed[name], numbers), values[name], strict=True)
                values[name] = [self._archives.file(entry, text, self.root) for entry, text in entries]
            else:
                values[name] = [self.root / text for text in values[name]]
        rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
        for name in self._optional:
            for row in rows:
                if row[name] is None:
                    del row[name]
        return rows

    def table(self) -> Columns:
        """Every column as JSON values, the key dimensions first."""
        return self.keys | {name: json_list(column) for name, column in self.kept.items()}

    def where(self, index: int) -> str:
        """A row's place for a message, such as "clips.csv, line 12"."""
        return f"{self._name}, {self._places[index if self._numbers is None else int(self._numbers[index])]}"


def load_rows(
    inputs: Any,
    *,
    per: Sequence[str] = ("case",),
    columns: Sequence[str] = (),
    optional: Sequence[str] = (),
    files: Sequence[str] = (),
    suffixes: Sequence[str] = (),
    check_files: bool = True,
) -> Rows:
    """Read and check the inputs. One `InputError` lists the faults in the keys and the declared columns.

    Args:
        inputs: An `Inputs`, or a source for one.
        per: The id labels the first. Another is a key only if the table has a column of its name.
        columns: The columns and roles that the teacher reads.
        optional: Those that it reads where the inputs have them.
        files: Those of `columns` that hold files, besides `media`.
        suffixes: The endings of the files that it takes from a folder or a tar.
        check_files: Whether the files must exist.

    Example:
        load_rows("clips.csv", columns=("media",)).take([0])
    """
    inputs = inputs if isinstance(inputs, Inputs) else Inputs(inputs)
    rows = _load(inputs, Needs(per, columns, optional, files, suffixes), check_files)
    pa.default_memory_pool().release_unused()
    return rows


def _load(inputs: Inputs, needs: Needs, check_files: bool) -> Rows:
    reading, options = reading_for(inputs, needs), column_options(inputs)
    table, root = read_inputs(inputs, reading)
    pa.default_memory_pool().release_unused()
    choice, checks = Choice(table, options, needs.per, needs.columns, needs.optional), Checks(table)
    files = _file_columns(choice, needs)
    clean = _check_columns(checks, choice, set(files.values()))
    keys = make_keys(choice, clean, reading)
    for source in dict.fromkeys(files.values()) if check_files else ():
        clean[source] = checks.files(source, clean[source], root)
    has_key = np.all([where(labels.is_valid()) for labels in keys.values()], axis=0)
    among = has_key & checks.valid if inputs.skip_invalid else has_key
    checks.repeats(list(choice.keys.values()), list(keys.values()), among=among)
    checks.conclude(skip=inputs.skip_invalid)

    def valid(column: Column) -> Column:
        return filtered(column, checks.valid) if checks.faults else column

    declared = {
        name: _as_given(clean[x], name in needs.columns, table) for name, x in choice.declared.items()
    }
    kept = choice.kept()
    stored = choice.labels() | kept
    is_path = isinstance(inputs.source, str | os.PathLike)
    return Rows(
        key_arrays={name: key_array(valid(labels)) for name, labels in keys.items()},
        kept={name: kept_column(valid(table.values(source))) for source, name in kept.items()},
        roles={role: stored[source] for role, source in choice.roles.items()},
        sources={name: stored[source] for name, source in choice.declared.items()},
        files=tuple(files),
        root=root,
        origin=os.path.basename(os.path.abspath(inputs.source)) if is_path else "",
        available=available_columns(table, options),
        notes=_notes(reading, checks, declared.get("text")),
        skipped=skipped_keys(keys, checks.valid, has_key),
        invalid=[*reading.invalid, *checks.lines()],
        _declared=declared,
        _optional=tuple(name for name in declared if name not in needs.columns),
        _packed={name: table.packed[source] for name, source in files.items() if source in table.packed},
        _archives=reading.archives,
        _name=table.name,
        _places=table.places,
        _numbers=np.flatnonzero(checks.valid) if checks.faults else None,
    )


def _file_columns(choice: Choice, needs: Needs) -> dict[str, str]:
    """The declared columns that hold files, and their names in the table."""
    table, files = choice.table, {}
    for name, source in choice.declared.items():
        if name in (*needs.files, "media") or has_paths(table.arrays[source]):
            files[name] = source
        elif source in table.packed:
            raise table.error(
                f"expected values in {source!r}, which holds bytes", "Convert it, or name another."
            )
    if clash := [name for name in files if name in needs.per]:
        raise UsageError(f"{clash[0]!r} is both a dimension and a file column. Rename the dimension.")
    return files


def _check_columns(checks: Checks, choice: Choice, files: set[str]) -> dict[str, Column]:
    """The columns of the keys and those that the teacher reads. Each is checked once, for all its jobs."""
    roles, labels = choice.roles, choice.labels()
    needed = {roles[role] for role in CONTENTS if role in choice.columns} | {choice.hashed}
    texts = needed - ({roles.get("messages"), roles.get("input_ids")} - {roles.get("text")})
    clean: dict[str, Column] = {}
    for source in dict.fromkeys([*choice.keys.values(), *choice.declared.values()]):
        if source in files or source in labels:
            tidy_names(choice.table, source)
            own = Checks(choice.table) if source == choice.unread_media else checks
            clean[source] = own.labels(source, integers=source not in files | needed)
        elif source in texts:
            clean[source] = checks.labels(source, empty=source == roles.get("text"))
        else:
            clean[source] = checks.values(source, needed=source in needed)
    return clean


def _as_given(column: Column, is_required: bool, table: RawTable) -> Column:
    """An empty cell of a CSV is text, but says that an optional column is absent."""
    if table.header_line is None or isinstance(column, list):
        return column
    return (
        column.fill_null("")
        if is_required
        else without(column, where(pc.equal(pc.utf8_trim_whitespace(column), "")))
    )


def _notes(reading: Reading, checks: Checks, texts: Column | None) -> list[str]:
    notes = [*reading.notes, *checks.paragraphs(_SKIPPED_SHOWN, skipped=True)]
    name = checks.table.name
    if count := len(reading.invalid):
        lines = reading.invalid[:_SKIPPED_SHOWN]
        notes.append(paragraph(f"{name}: {count:,} line(s) cannot be read. They are skipped.", lines, count))
    if (
        texts is not None
        and is_text(texts)
        and len(empty := np.flatnonzero(where(pc.equal(texts, "")) & checks.valid))
    ):
        notes.append(
            f"{name}: {len(empty):,} row(s) have the empty prompt, from {checks.table.places[empty[0]]} on."
        )
    return notes
