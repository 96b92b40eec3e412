"""Checks on a table's keys, texts and files, and what is said of the rows that fail them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.arrays import Array
from prefeat.common.errors import InputError
from prefeat.processing.inputs.archives import has_bytes
from prefeat.processing.inputs.files import find_files
from prefeat.processing.inputs.lines import is_unicode
from prefeat.processing.inputs.raw import RawTable
from prefeat.processing.inputs.vectors import (
    Column,
    Vector,
    is_text,
    repeats,
    values_at,
    vector,
    where,
    without,
)

FAULTS_SHOWN = 5
_TEXT, _INTEGER = "text", "an integer"


@dataclass(frozen=True)
class Fault:
    rows: Array
    problem: str
    advice: str
    show: Callable[[int], str]


class Checks:
    """Each check gives its column back with null in the rows that failed."""

    def __init__(self, table: RawTable) -> None:
        self.table = table
        self.faults: list[Fault] = []
        self.valid = np.ones(len(table), bool)

    def paragraphs(self, shown: int, *, skipped: bool = False) -> Iterator[str]:
        table = self.table
        for fault in self.faults:
            head = f"{table.name}: {fault.problem} in {len(fault.rows):,} of {len(table):,} rows."
            lines = [f"{table.places[row]}: {fault.show(row)}" for row in fault.rows[:shown].tolist()]
            yield paragraph(
                f"{head} {'They are skipped.' if skipped else fault.advice}", lines, len(fault.rows)
            )

    def conclude(self, *, skip: bool) -> None:
        """Raise if rows have failed, unless they may be skipped and some others are left."""
        if not self.faults or (skip and self.valid.any()):
            return
        found = list(self.paragraphs(FAULTS_SHOWN))
        if self.valid.any():
            found.append("To go on without these rows, use --skip-invalid (skip_invalid=True in Inputs).")
        raise InputError("\n".join(found))

    def lines(self) -> Iterator[str]:
        """One for each row that failed, with its first fault."""
        first = {row: fault for fault in reversed(self.faults) for row in fault.rows.tolist()}
        for row, fault in sorted(first.items()):
            yield f"{self.table.name}, {self.table.places[row]}: {fault.problem}: {fault.show(row)}"

    def _fail(self, source: str, bad: Array, problem: str, advice: str) -> None:
        if bad.any():
            self.valid &= ~bad
            rows = np.flatnonzero(bad)
            self.faults.append(
                Fault(rows, f"{source!r} {problem}", advice, lambda row: self._show([source], row))
            )

    def _show(self, sources: Sequence[str], row: int) -> str:
        values = (values_at(self.table.arrays[source], [row])[0] for source in sources)
        return ", ".join(_brief(value or "" if self.table.header_line else value) for value in values)

    def values(self, source: str, *, needed: bool = False) -> Column:
        """A column that may hold any one kind of value. It comes back as it is."""
        column = self.table.arrays[source]
        kinds = _kinds(column, is_key=False)
        self._one_kind(source, kinds, list(kinds))
        if needed:
            self._fail(source, ~self._any(kinds), "is blank", "Fill in or remove them.")
        if _TEXT in kinds:
            self._unicode(source)
        return column

    def labels(self, source: str, *, integers: bool = False, empty: bool = False) -> Vector:
        """A column of texts, or else of `integers`. With `empty`, "" is a text."""
        column = self.table.arrays[source]
        kinds = _kinds(column, is_key=integers)
        expected, bad = self._one_kind(source, kinds, [_TEXT, _INTEGER] if integers else [_TEXT])
        if expected == _TEXT:
            bad |= self._unicode(source)
        else:
            bad |= self._fits(source)
        kind = pa.string() if expected == _TEXT else pa.int64()
        if isinstance(column, list):
            clean = vector([None if wrong else value for value, wrong in zip(column, bad, strict=True)], kind)
        elif expected in kinds:
            clean = column if is_text(column) else without(column, bad).cast(kind)
        else:
            clean = pa.chunked_array([pa.nulls(len(column), kind)])
        blank, advice = ~self._any(kinds), "Fill in or remove them."
        if expected == _TEXT:
            blank |= where(pc.utf8_is_space(clean))
            blank |= False if empty else where(pc.equal(clean, ""))
        self._fail(
            source, blank, "is blank", f'{advice} The empty prompt is written "".' if empty else advice
        )
        return without(clean, blank)

    def _any(self, kinds: dict[str, Array]) -> Array:
        return np.asarray(np.any([np.zeros(len(self.table), bool), *kinds.values()], axis=0))

    def _one_kind(self, source: str, kinds: dict[str, Array], allowed: list[str]) -> tuple[str, Array]:
        """The commonest of the allowed kinds, and the rows of the others."""
        expected = max(allowed, key=lambda kind: np.sum(kinds.get(kind, 0)), default="")
        bad = self._any({kind: rows for kind, rows in kinds.items() if kind != expected})
        if expected in kinds:
            self._fail(source, bad, f"is not {expected}", "Give the column one type.")
        else:
            advice = "Convert it, or name the right column with id_column, media_column or text_column."
            self._fail(source, bad, f"is not {' or '.join(allowed)}", advice)
        return expected, bad

    def _unicode(self, source: str) -> Array:
        bad = _mask(self.table.arrays[source], lambda value: isinstance(value, str) and not is_unicode(value))
        self._fail(source, bad, "is not valid Unicode", "Correct or remove them.")
        return bad

    def _fits(self, source: str) -> Array:
        column = self.table.arrays[source]
        bad = _mask(column, lambda value: type(value) is int and not -(2**63) <= value < 2**63)
        if not isinstance(column, list) and column.type == pa.uint64():
            bad = where(pc.greater_equal(column, pa.scalar(2**63, pa.uint64())))
        self._fail(source, bad, "does not fit 64 bits", "Write the whole column as strings.")
        return bad

    def files(self, source: str, names: Vector, root: Path) -> Vector:
        """The names as the file system spells them."""
        packed = self.table.packed.get(source)
        alone = names if packed is None else without(names, has_bytes(packed))
        if alone.null_count == len(alone):
            return names
        found = find_files(alone, root)
        advice = f"Relative names start from {root}" + (
            "." if self.table.is_folder else "; root (--root) changes that."
        )
        self._fail(source, where(alone.is_valid()) & where(found.is_null()), "names a missing file", advice)
        return found if packed is None else pc.coalesce(found, names)

    def repeats(self, sources: Sequence[str], keys: Sequence[Vector], *, among: Array) -> None:
        rows, earlier = repeats(keys, among)
        if not len(rows):
            return

        def show(row: int) -> str:
            return (
                f"{self._show(sources, row)}, as on {self.table.places[earlier[np.searchsorted(rows, row)]]}"
            )

        advice = (
            "Remove the repeats, or give each row its own id in a column named by id_column (--id-column)."
        )
        self.faults.append(Fault(rows, f"the id ({', '.join(sources)}) is repeated", advice, show))
        self.valid[rows] = False


def paragraph(head: str, lines: Sequence[str], total: int) -> str:
    more = [f"and {total - len(lines):,} more"] if total > len(lines) else []
    return "\n  ".join([head, *lines, *more])


def _brief(value: object) -> str:
    text = "null or absent" if value is None else repr(value)
    return text if len(text) <= 120 else f"{text[:70]}...{text[-47:]}"


def _mask(column: Column, test: Callable[[Any], bool]) -> Array:
    """For faults that keep a column out of Arrow, so that only a list can have them."""
    return np.fromiter(map(test, column), bool) if isinstance(column, list) else np.zeros(len(column), bool)


def _kinds(column: Column, *, is_key: bool) -> dict[str, Array]:
    """The rows of each kind of value, but for None."""
    if not isinstance(column, list):
        valid = where(column.is_valid())
        return {_kind(type(column[int(valid.argmax())].as_py()), is_key): valid} if valid.any() else {}
    names = {kind: _kind(kind, is_key) for kind in dict.fromkeys(map(type, column)) if kind is not type(None)}
    found = np.array([names.get(type(value)) for value in column], object)
    return {name: found == name for name in names.values()}


def _kind(kind: type, is_key: bool) -> str:
    if issubclass(kind, str):
        return _TEXT
    if kind is int and is_key:
        return _INTEGER
    return {int: "a number", float: "a number", tuple: "a list"}.get(kind, f"a {kind.__name__}")
