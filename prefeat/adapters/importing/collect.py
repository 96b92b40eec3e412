"""From tensors with labels to a stage: its fields' types and shapes, and which of its records are whole."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from prefeat.adapters.importing.folder import Options
from prefeat.adapters.importing.plan import ImportPlan, ImportReport, Labels, PlannedRecord
from prefeat.adapters.importing.sources import Source
from prefeat.adapters.workloads.axes import numbered
from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.store.schema import (
    DEFAULT_ENCODED_BYTES,
    DTYPE_NAMES,
    ENCODED,
    Field,
    Label,
    Ragged,
    Stage,
    describe,
)

_MAX_RECORD_CELLS = 1 << 22
_MAX_FIELDS = 1024

Counted = Sequence[tuple[tuple[int, ...], int]]
"""Shapes, each with the number of cells that have it."""


@dataclass(frozen=True)
class Hint:
    """What a layout knows of a field beforehand."""

    axes: Sequence[str] | None = None
    """Used if the tensors have this rank."""
    ragged: Sequence[int] | None = ()
    """The places of the ragged axes. None makes any axis ragged whose sizes differ."""
    optional: Callable[[Mapping[str, Any]], bool] = lambda labels: False
    """Whether a record may lack the cell at these labels."""
    dtype: str | None = None


@dataclass
class _Column:
    """One field, with the number of cells of each type and shape."""

    name: str
    inner: tuple[str, ...]
    hint: Hint
    kinds: Counter[tuple[str, tuple[int, ...]]] = field(default_factory=Counter)


class Collector:
    """Gathers one stage's cells. A field has its most common type and shape; odd records are left out."""

    def __init__(
        self,
        name: str,
        per: Sequence[str],
        hints: Mapping[str, Hint] | None = None,
        *,
        otherwise: Hint | None = None,
        drop_batch_axis: bool = False,
    ) -> None:
        self.name, self.per, self._drop = name, tuple(per), drop_batch_axis
        self._hints, self._otherwise = hints or {}, otherwise or Hint()
        self.columns: dict[tuple[str, frozenset[str]], _Column] = {}
        self.records: dict[Labels, PlannedRecord] = {}
        self.seen: dict[str, set[Label]] = {}
        """The labels of each dimension that are not in `per`."""
        self._cells: dict[Labels, list[tuple[_Column, Labels, Source]]] = {}

    def planned(self, labels: Mapping[str, Any]) -> PlannedRecord:
        key = tuple([labels[dim] for dim in self.per])
        return self.records.get(key) or self.records.setdefault(key, PlannedRecord(key))

    def spoil(self, labels: Mapping[str, Any], problem: object) -> None:
        """Leave out the record at these labels."""
        planned = self.planned(labels)
        planned.problem = planned.problem or str(problem)

    def expect(self, name: str, inner: Sequence[str] = ()) -> _Column:
        """Declare a field, so that records which lack it are noticed even if all of them do."""
        key = (name, frozenset(inner))
        if key not in self.columns:
            if len(self.columns) == _MAX_FIELDS:
                raise UsageError(
                    f"the tensors have over {_MAX_FIELDS:,} names, such as {name!r}, each a field. "
                    "Read labels out of them with --tensors, like 'layer_{block}_{field}'"
                )
            is_namesake = any(name == other for other, _ in self.columns)
            hint = self._otherwise if is_namesake else self._hints.get(name, self._otherwise)
            self.columns[key] = _Column(name, tuple(inner), hint)
        return self.columns[key]

    def add(self, name: str, labels: Mapping[str, Any], source: Source) -> None:
        if source.dtype not in DTYPE_NAMES:
            path = source.file and source.file.path
            return self.spoil(
                labels, f"{name!r} in {path} has the type {source.dtype}, which no field can have"
            )
        column = self.expect(name, [dim for dim in labels if dim not in self.per])
        column.kinds[source.dtype, source.shape] += 1
        for dim in column.inner:
            self.seen.setdefault(dim, set()).add(labels[dim])
        cell = (column, tuple([labels[dim] for dim in column.inner]), source)
        return self._cells.setdefault(self.planned(labels).key, []).append(cell)

    def finish(
        self, dimensions: Mapping[str, Sequence[Label]], names: _Names, finite: bool
    ) -> dict[str, Field]:
        """Choose the fields, and give each record its cells or its problem."""
        fitted = {}
        for column in self.columns.values():
            if prod(len(dimensions[dim]) for dim in column.inner) > _MAX_RECORD_CELLS:
                raise UsageError(
                    f"a record would have over {_MAX_RECORD_CELLS:,} cells of {column.name!r}. "
                    f"Give --per more of {list(column.inner)}"
                )
            fitted[id(column)] = _Fitted(column, self.per, dimensions, names, self._drop, finite)
        for key, planned in self.records.items():
            planned.problem = planned.problem or self._fill(planned, self._cells.pop(key, []), fitted)
            if planned.problem:
                planned.cells.clear()
        return {x.name: x.field for x in fitted.values() if x.field is not None}

    def _fill(
        self,
        planned: PlannedRecord,
        cells: Sequence[tuple[_Column, Labels, Source]],
        fitted: Mapping[int, _Fitted],
    ) -> str | None:
        for column, inner, source in cells:
            fit = fitted[id(column)]
            if (shaped := fit.shaped(source)) is None or inner not in fit.cells:
                return fit.misfit(inner, source)
            if (first := planned.cells.setdefault((fit.name, inner), shaped)) is not shaped:
                paths = [x.file and x.file.path for x in (first, source)]
                return f"{fit.describe(inner)} is there twice, in {paths[0]} and {paths[1]}"
        # Counted and not listed, since a record with one cell may lack millions.
        lacking = sum(len(fit.required) for fit in fitted.values())
        lacking -= sum(inner in fitted[id(column)].required for column, inner, _ in cells)
        if not lacking:
            return None
        absent = (
            x.describe(at) for x in fitted.values() for at in x.required if (x.name, at) not in planned.cells
        )
        more = f" and {lacking - 1:,} more cell(s)" if lacking > 1 else ""
        return f"it is unfinished: it lacks {next(absent)}{more}"


class _Names:
    """Fields, dimensions and axes share one set of names, in which an axis has one size."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {"commits", "zarr.json", *map(str.lower, taken)}
        self._axes: dict[str, int | Ragged] = {}
        self.changed: list[str] = []

    def field(self, wanted: str) -> str:
        if (name := self._claim(wanted)) != wanted:
            self.changed.append(f"the tensor {wanted!r} becomes the field {name!r}")
        return name

    def _claim(self, wanted: str) -> str:
        plain = re.sub(r"[^\w.-]", "_", wanted, flags=re.ASCII).lstrip("_.-")[:48] or "tensor"
        options = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
        name = next(name for name in options if name.lower() not in self._taken)
        self._taken.add(name.lower())
        return name

    def axes(self, field: str, wanted: Sequence[str] | None, sizes: Sequence[int | Ragged]) -> dict[str, Any]:
        usual = wanted if wanted is not None and len(wanted) == len(sizes) else numbered(field, len(sizes))
        axes = {}
        for name, size in zip(usual, sizes, strict=True):
            shared = self._axes.get(name) == size and not isinstance(size, Ragged)
            chosen = (
                name if shared else self._claim(f"{field}_{name}" if name.lower() in self._taken else name)
            )
            axes[chosen] = self._axes[chosen] = size
        return axes


class _Fitted:
    """A column's field, and the test of whether a tensor belongs in it."""

    def __init__(
        self,
        column: _Column,
        per: Sequence[str],
        dimensions: Mapping[str, Sequence[Label]],
        names: _Names,
        drop_batch_axis: bool,
        finite: bool,
    ) -> None:
        self._column, hint = column, column.hint
        self.name = names.field(column.name)
        self.cells = dict.fromkeys(itertools.product(*(dimensions[dim] for dim in column.inner)))
        self.required = {
            x: None for x in self.cells if not hint.optional(dict(zip(column.inner, x, strict=True)))
        }
        self._dtype = hint.dtype or _most_common((dtype, n) for (dtype, _), n in column.kinds.items())
        shapes = [(shape, n) for (dtype, shape), n in column.kinds.items() if dtype == self._dtype]
        self._drop = drop_batch_axis and _has_batch_axis(shapes, hint)
        self._sizes = _sizes([(self._bare(shape), n) for shape, n in shapes], hint.ragged)
        self.field: Field | None = None
        if self._dtype in ENCODED:
            longest = max((prod(shape) for shape, _ in shapes), default=0)
            limit = max(DEFAULT_ENCODED_BYTES[self._dtype], _room(longest).maximum)
            axes = names.axes(self.name, [f"{self.name}_byte"], [Ragged(limit)])
            self.field = Field((*per, *column.inner), axes, self._dtype)
        elif shapes:
            axes = names.axes(self.name, hint.axes, self._sizes)
            self.field = Field((*per, *column.inner), axes, self._dtype, finite=finite)

    def _bare(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:] if self._drop and shape[:1] == (1,) else shape

    def shaped(self, source: Source) -> Source | None:
        if source.dtype != self._dtype or source.dtype in ENCODED:
            return source if source.dtype == self._dtype else None
        shape = self._bare(source.shape)
        pairs = zip(self._sizes, shape, strict=False)
        if len(shape) != len(self._sizes) or not all(isinstance(a, Ragged) or a == b for a, b in pairs):
            return None
        return source if shape == source.shape else source.reshaped(shape)

    def describe(self, inner: Labels) -> str:
        labels = dict(zip(self._column.inner, inner, strict=True))
        return f"{self._column.name!r}" + (f" at {describe(labels)}" if labels else "")

    def misfit(self, inner: Labels, source: Source) -> str:
        what = f"{self.describe(inner)} in {source.file.path if source.file else 'the manifest'}"
        if inner not in self.cells:
            return f"{what} lies beyond the given counts"
        sizes = ["any" if isinstance(size, Ragged) else size for size in self._sizes]
        found = f"{source.dtype} {list(self._bare(source.shape))}"
        return f"{what} is {found}, where {self._dtype} {sizes} is expected"


def _most_common(counted: Iterable[tuple[Any, int]]) -> Any:
    totals: Counter[Any] = Counter()
    for value, count in counted:
        totals[value] += count
    return totals.most_common(1)[0][0] if totals else None


def _has_batch_axis(shapes: Counted, hint: Hint) -> bool:
    """A field of known rank may come without one, though its first size happens to be 1."""
    rank = _most_common((len(shape), n) for shape, n in shapes)
    if hint.axes is not None and rank == len(hint.axes):
        return False
    if hint.ragged is None:
        return all(shape[:1] == (1,) for shape, _ in shapes)
    return bool(_most_common((shape[:1] == (1,), n) for shape, n in shapes))


def _sizes(shapes: Counted, ragged: Sequence[int] | None) -> list[int | Ragged]:
    rank = _most_common((len(shape), n) for shape, n in shapes) or 0
    sizes: list[int | Ragged] = []
    for place in range(rank):
        along = [(shape[place], n) for shape, n in shapes if len(shape) == rank]
        found = {size for size, _ in along}
        is_ragged = len(found) > 1 if ragged is None else place in ragged
        sizes.append(_room(max(found)) if is_ragged else _most_common(along))
    return sizes


def _room(longest: int) -> Ragged:
    """The next power of two, so that a later import of the same folder may bring longer cells."""
    return Ragged(1 << longest.bit_length())


def make_plan(
    layout: str,
    collectors: Sequence[Collector],
    options: Options,
    report: ImportReport,
    *,
    known: Mapping[str, Sequence[Label]] | None = None,
    counted: Sequence[str] = (),
) -> ImportPlan:
    """`known` are dimensions whose order the source gives. The `counted` ones run from 0 without gaps."""
    dimensions = _dimensions(collectors, options, known or {}, counted)
    names, stages = _Names([*dimensions, *(f"{x.name}_status" for x in collectors)]), []
    for collector in collectors:
        for dim in (dim for dim in counted if not dimensions[dim]):
            for planned in collector.records.values():
                planned.problem = planned.problem or f"its files have no tensor of any {dim}"
        fields = collector.finish(dimensions, names, not options.allow_nonfinite)
        records = list(collector.records.values())
        if any(not planned.problem for planned in records):
            contract = {"teacher": "imported", "layout": layout}
            stages.append(
                (Stage(collector.name, per=collector.per, fields=fields, contract=contract), records)
            )
            continue
        for planned in records:
            key = describe(dict(zip(collector.per, planned.key, strict=True)))
            report.problems.append(f"{collector.name} {key}: {planned.problem}")
    report.notes += names.changed
    return ImportPlan(dimensions, stages)


def _dimensions(
    collectors: Sequence[Collector],
    options: Options,
    known: Mapping[str, Sequence[Label]],
    counted: Sequence[str],
) -> dict[str, Sequence[Label]]:
    seen: dict[str, set[Label]] = {}
    for collector in collectors:
        for place, dim in enumerate(collector.per):
            seen.setdefault(dim, set()).update(key[place] for key in collector.records)
    per = set(seen)
    for collector in collectors:
        for dim in (dim for column in collector.columns.values() for dim in column.inner):
            seen.setdefault(dim, set()).update(collector.seen.get(dim, ()))
    dimensions: dict[str, Sequence[Label]] = {dim: known.get(dim) or sorted(x) for dim, x in seen.items()}
    for dim in counted:
        last = int(max(seen[dim], default=-1))
        if dim not in options.counts and last > 2 * len(seen[dim]) + 64:
            raise InputError(f"expected the {dim}s to count from 0, and found {last}. Give --count {dim}=N")
        dimensions[dim] = range(last + 1)
    for dim, count in options.counts.items():
        if dim not in seen or dim in per:
            raise UsageError(f"cannot count {dim!r}: a record spans only {[x for x in seen if x not in per]}")
        dimensions[dim] = range(check_count(count, f"the count of {dim!r}", high=_MAX_RECORD_CELLS))
    return dimensions
