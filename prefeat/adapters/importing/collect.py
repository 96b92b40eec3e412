"""From tensors with labels to a stage: its fields' types and shapes, and which of its records are whole."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NamedTuple

from prefeat.adapters.importing.plan import NOTHING, ImportPlan, ImportReport, Labels, Options, PlannedRecord
from prefeat.adapters.importing.sources import Source
from prefeat.adapters.workloads.stages import numbered
from prefeat.common.arrays import Shape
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

MAX_RECORD_CELLS = 1 << 22
_MAX_FIELDS = 1024
_ROOM_BITS, _LEAST_LENGTH, _AMPLE_LENGTH = 8, 1 << 12, 1 << 15

MayLack = Callable[[Mapping[str, Any]], bool]
"""Whether a record may lack a field's cell at these labels."""


@dataclass(frozen=True)
class Hint:
    """What a layout knows of a field beforehand."""

    axes: Sequence[str] | None = None
    """Used if the tensors have this rank."""
    ragged: Sequence[int] | None = ()
    """The places of the ragged axes. None makes any axis ragged whose sizes differ."""
    optional: MayLack = lambda labels: False
    dtype: str | None = None


EXTRA = Hint(ragged=None, optional=lambda _: True)
"""A tensor that a layout does not know. Records may lack it."""


class _Run(NamedTuple):
    """The labels that one record has of a dimension, if it has fewer than others."""

    dimension: str
    labels: range


class _Names:
    """Fields, dimensions and axes share one set of names, in which an axis has one size."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {"commits", "zarr.json", *map(str.lower, taken)}
        self._axes: dict[str, int | Ragged] = {}

    def claim(self, wanted: str) -> str:
        plain = re.sub(r"[^\w.-]", "_", wanted, flags=re.ASCII).lstrip("_.-")[:48] or "tensor"
        options = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
        name = next(name for name in options if name.lower() not in self._taken)
        self._taken.add(name.lower())
        return name

    def axes(self, field: str, wanted: Sequence[str] | None, sizes: Sequence[int | Ragged]) -> dict[str, Any]:
        usual = wanted if wanted is not None and len(wanted) == len(sizes) else numbered(field, sizes)
        axes = {}
        for name, size in zip(usual, sizes, strict=True):
            if isinstance(size, Ragged) or self._axes.get(name) != size:
                name = self.claim(f"{field}_{name}" if name.lower() in self._taken else name)
            axes[name] = self._axes[name] = size
        return axes


class _Column:
    """The tensors of one name. Once all are counted, `fit` chooses their field, and `shaped` tests each."""

    def __init__(self, tensor: str, inner: Sequence[str], hint: Hint) -> None:
        self.tensor, self.inner, self._hint = tensor, tuple(inner), hint
        self.name = ""
        self.shapes: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        """For each type, how many cells have each shape."""
        self.seen: defaultdict[str, set[Label]] = defaultdict(set)
        self._required: dict[_Run | None, dict[Labels, None]] = {}

    def fit(self, dimensions: Mapping[str, Sequence[Label]], names: _Names, drop_batch_axis: bool) -> None:
        if prod(len(dimensions[dim]) for dim in self.inner) > MAX_RECORD_CELLS:
            raise UsageError(
                f"a record would have over {MAX_RECORD_CELLS:,} cells of {self.tensor!r}. "
                f"Give --per more of {list(self.inner)}"
            )
        hint, self.name = self._hint, self.name or names.claim(self.tensor)
        self.cells = dict.fromkeys(itertools.product(*(dimensions[dim] for dim in self.inner)))
        self.dtype = hint.dtype or max(self.shapes, key=lambda dtype: self.shapes[dtype].total(), default="")
        shapes = self.shapes[self.dtype]
        self._drop = drop_batch_axis and _has_batch_axis(shapes, hint)
        self._sizes = _sizes([(self._bare(shape), n) for shape, n in shapes.items()], hint.ragged)
        self.axes = None
        if self.dtype in ENCODED:
            limit = max(
                DEFAULT_ENCODED_BYTES[self.dtype], 1 << max(map(prod, shapes), default=0).bit_length()
            )
            self.axes = names.axes(self.name, [f"{self.name}_byte"], [Ragged(limit)])
        elif shapes:
            self.axes = names.axes(self.name, hint.axes, self._sizes)

    def required(self, run: _Run | None) -> dict[Labels, None]:
        """The cells that a whole record has."""
        if run not in self._required:
            cells = ((inner, self._labels(inner)) for inner in self.cells)
            if run and run.dimension in self.inner:
                cells = ((inner, at) for inner, at in cells if at[run.dimension] in run.labels)
            self._required[run] = {inner: None for inner, at in cells if not self._hint.optional(at)}
        return self._required[run]

    def _labels(self, inner: Labels) -> dict[str, Label]:
        return dict(zip(self.inner, inner, strict=True))

    def _bare(self, shape: Shape) -> Shape:
        return shape[1:] if self._drop and shape[:1] == (1,) else shape

    def shaped(self, inner: Labels, source: Source) -> Source:
        """The tensor as the field takes it. Raises if it does not belong there."""
        shape = self._bare(source.shape)
        fits = self.dtype in ENCODED or (
            len(shape) == len(self._sizes)
            and all(isinstance(a, Ragged) or a == b for a, b in zip(self._sizes, shape, strict=True))
        )
        if fits and source.dtype == self.dtype and inner in self.cells:
            return source if shape == source.shape else source.reshaped(shape)
        what = f"{self.describe(inner)} in {source.origin}"
        if inner not in self.cells:
            raise InputError(f"{what} lies beyond the given counts")
        sizes = ["any" if isinstance(size, Ragged) else size for size in self._sizes]
        raise InputError(f"{what} is {source.dtype} {list(shape)}, where {self.dtype} {sizes} is expected")

    def describe(self, inner: Labels) -> str:
        return f"{self.tensor!r}" + (f" at {describe(self._labels(inner))}" if inner else "")


class _Cell(NamedTuple):
    column: _Column
    inner: Labels
    source: Source


class Collector:
    """Gathers one stage's cells. A field has its most common type and shape; odd records are left out."""

    def __init__(self, name: str, per: Sequence[str], otherwise: Hint, *, drop_batch_axis: bool) -> None:
        self.name, self.per, self._otherwise, self._drop = name, tuple(per), otherwise, drop_batch_axis
        self.columns: dict[tuple[str, frozenset[str]], _Column] = {}
        self.records: dict[Labels, PlannedRecord] = {}
        self.expected: list[_Column] = []
        self._runs: dict[Labels, _Run] = {}
        self._cells: defaultdict[Labels, list[_Cell]] = defaultdict(list)

    def expect(self, name: str, field: Field, **hints: Any) -> None:
        """Declare one of a workload's fields, so that records which lack it are noticed even if all do."""
        self.expected.append(
            self._column(name, field.dims, Hint(list(field.axes), field.ragged_places, **hints))
        )

    def seen(self, dimension: str, names: Container[str] | None = None) -> set[Label]:
        """The labels of a dimension that records span, in the tensors of these names or in all."""
        columns = (x for x in self.columns.values() if names is None or x.tensor in names)
        return {label for column in columns for label in column.seen[dimension]}

    def unkept(self, dimension: str, names: Container[str] | None = None) -> MayLack:
        """Whether tensors of these names were saved only at other labels of the dimension, in all records."""
        kept = cache(lambda: self.seen(dimension, names))
        return lambda at: dimension in at and bool(kept()) and at[dimension] not in kept()

    def narrow(self, key: Labels, dimension: str, labels: range) -> None:
        """Let one record be whole with only these labels of a dimension."""
        self._runs[key] = _Run(dimension, labels)

    def _column(self, name: str, dims: Iterable[str], hint: Hint) -> _Column:
        inner = [dim for dim in dims if dim not in self.per]
        if (key := (name, frozenset(inner))) not in self.columns:
            if len(self.columns) == _MAX_FIELDS:
                raise UsageError(
                    f"the tensors have over {_MAX_FIELDS:,} names, such as {name!r}, each a field. "
                    "Read labels out of them with --tensors, like 'layer_{block}_{field}'"
                )
            self.columns[key] = _Column(name, inner, hint)
        return self.columns[key]

    def _record(self, labels: Mapping[str, Any]) -> PlannedRecord:
        key = tuple([labels[dim] for dim in self.per])
        return self.records.get(key) or self.records.setdefault(key, PlannedRecord(key))

    def spoil(self, labels: Mapping[str, Any], problem: object) -> None:
        """Leave out the record at these labels."""
        record = self._record(labels)
        record.problem = record.problem or str(problem)

    def add(self, name: str, labels: Mapping[str, Any], source: Source | InputError) -> None:
        """Take a cell, or the fault of the file that should hold it."""
        if isinstance(source, InputError):
            return self.spoil(labels, source)
        if source.dtype not in DTYPE_NAMES:
            problem = f"{name!r} in {source.origin} has the type {source.dtype}, which no field can have"
            return self.spoil(labels, problem)
        column = self._column(name, labels, self._otherwise)
        column.shapes[source.dtype][source.shape] += 1
        for dim in column.inner:
            column.seen[dim].add(labels[dim])
        cell = _Cell(column, tuple([labels[dim] for dim in column.inner]), source)
        return self._cells[self._record(labels).key].append(cell)

    def finish(
        self, dimensions: Mapping[str, Sequence[Label]], names: _Names, finite: bool
    ) -> dict[str, Field]:
        """Choose the fields, and give each record its cells or its problem."""
        columns = self.columns.values()
        for column in columns:
            column.fit(dimensions, names, self._drop)
        for record in self.records.values():
            try:
                record.cells = {} if record.problem else self._whole(record.key)
            except InputError as error:
                record.problem = str(error)
        return {
            x.name: Field((*self.per, *x.inner), x.axes, x.dtype, finite=finite or x.dtype in ENCODED)
            for x in columns
            if x.axes is not None
        }

    def _whole(self, key: Labels) -> dict[tuple[str, Labels], Source]:
        found: dict[tuple[str, Labels], Source] = {}
        columns, run = self.columns.values(), self._runs.get(key)
        # Counted and not listed, since a record with one cell may lack millions.
        lacking = sum(len(column.required(run)) for column in columns)
        for column, inner, source in self._cells.pop(key, ()):
            shaped = column.shaped(inner, source)
            if (first := found.setdefault((column.name, inner), shaped)) is not shaped:
                raise InputError(
                    f"{column.describe(inner)} is there twice, in {first.origin} and {source.origin}"
                )
            lacking -= inner in column.required(run)
        if lacking:
            absent = (x.describe(at) for x in columns for at in x.required(run) if (x.name, at) not in found)
            more = f" and {lacking - 1:,} more cell(s)" if lacking > 1 else ""
            raise InputError(f"it is unfinished: it lacks {next(absent)}{more}")
        return found


def _most_common(counted: Iterable[tuple[Any, int]]) -> Any:
    totals: Counter[Any] = Counter()
    for value, count in counted:
        totals[value] += count
    return max(totals, key=totals.__getitem__, default=0)


def _has_batch_axis(shapes: Counter[Shape], hint: Hint) -> bool:
    """A field of known rank may come without one, though its first size happens to be 1."""
    if hint.axes is not None and len(hint.axes) == _most_common((len(x), n) for x, n in shapes.items()):
        return False
    if hint.ragged is None:
        return all(shape[:1] == (1,) for shape in shapes)
    return bool(_most_common((shape[:1] == (1,), n) for shape, n in shapes.items()))


def _sizes(shapes: Sequence[tuple[Shape, int]], ragged: Sequence[int] | None) -> list[int | Ragged]:
    rank = _most_common((len(shape), n) for shape, n in shapes)
    axes = [[(shape[place], n) for shape, n in shapes if len(shape) == rank] for place in range(rank)]
    if ragged is None:
        ragged = [place for place, sizes in enumerate(axes) if len(dict(sizes)) > 1]
    return [
        _room(max(dict(x)), len(ragged)) if at in ragged else _most_common(x) for at, x in enumerate(axes)
    ]


def _room(longest: int, axes: int) -> Ragged:
    """Room for a later import's longer cells, shared between the ragged axes.

    Each cell has a place in its shard's index for every tile that it could fill, so room is not free.
    """
    fitting = 1 << longest.bit_length()
    roomy = min(fitting << _ROOM_BITS // axes, max(_AMPLE_LENGTH, 4 * fitting))
    return Ragged(max(roomy, _LEAST_LENGTH) if axes == 1 else roomy)


def make_plan(
    layout: str,
    collectors: Sequence[Collector],
    options: Options,
    report: ImportReport,
    *,
    known: Mapping[str, Sequence[Label]] | None = None,
) -> ImportPlan:
    """`known` are the dimensions whose labels the layout gives."""
    dimensions = _dimensions(collectors, options) | dict(known or {})
    names, stages = _Names([*dimensions, *(f"{x.name}_status" for x in collectors)]), []
    for column in (column for collector in collectors for column in collector.expected):
        column.name = names.claim(column.tensor)  # before another stage's extra tensor can
    for collector in collectors:
        name, per, records = collector.name, collector.per, list(collector.records.values())
        for dim, record in itertools.product([dim for dim in known or () if not dimensions[dim]], records):
            record.problem = record.problem or f"its files have no tensor of any {dim}"
        fields = collector.finish(dimensions, names, not options.allow_nonfinite)
        renamed = (x for x in collector.columns.values() if x.name != x.tensor)
        report.notes += [f"the tensor {x.tensor!r} becomes the field {x.name!r}" for x in renamed]
        if all(record.problem for record in records):  # so nothing tells what its fields are
            fields = {NOTHING.format(name): Field(per, {}, "bool")}
        contract = {"teacher": "imported", "layout": layout}
        stages += [(Stage(name, per=per, fields=fields, contract=contract), records)] if records else []
    return ImportPlan(dimensions, stages)


def counted(dimension: str, seen: Collection[Label], options: Options, first: int = 0) -> range:
    """The labels of a dimension that has no gaps: up to the given count, or else to the last one seen."""
    last = int(max(seen, default=-1))
    if dimension not in options.counts and last - first > 2 * len(seen) + 64:
        raise InputError(
            f"expected the {dimension}s to count from {first}, and found {last}. Give --count {dimension}=N"
        )
    return range(first, options.counts.get(dimension, last + 1))


def _dimensions(collectors: Sequence[Collector], options: Options) -> dict[str, Sequence[Label]]:
    seen: defaultdict[str, set[Label]] = defaultdict(set)
    for collector in collectors:
        for place, dim in enumerate(collector.per):
            seen[dim].update(key[place] for key in collector.records)
    per = set(seen)
    for collector in collectors:
        for column in collector.columns.values():
            for dim in column.inner:
                seen[dim] |= column.seen[dim]
    dimensions: dict[str, Sequence[Label]] = {dim: sorted(labels) for dim, labels in seen.items()}
    for dim, count in options.counts.items():
        if dim not in seen or dim in per:
            raise UsageError(f"cannot count {dim!r}: a record spans only {[x for x in seen if x not in per]}")
        dimensions[dim] = range(count)
    return dimensions
