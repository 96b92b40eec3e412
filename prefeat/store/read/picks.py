"""The cells of many views, as arrays. Nothing here looks at a commit."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.read.cells import FieldReader, Selection

MAX_VIEW_CELLS = 1 << 26
_FAR = 1 << 40
WHOLE = (0, _FAR, 1)


@dataclass(slots=True)
class Part:
    """Views of one field."""

    field: FieldReader
    rows: Array
    """int64 [view]: the place of each among all the views."""
    positions: Array
    """int64 [dimension, cell], with each view's cells in row-major order."""
    slices: Array
    """int64 [view or 1, tensor axis, (start, stop, step)]."""

    def by_dimension(self) -> dict[str, Array]:
        return dict(zip(self.field.layout.field.dims, self.positions, strict=True))


@dataclass(slots=True)
class Picks:
    """Views that can be stacked. `first` stands for what they share: the type, axes, labels and padding."""

    count: int
    first: Selection
    parts: list[Part]

    @classmethod
    def of(cls, views: Sequence[Selection]) -> Picks:
        first = views[0]
        groups: dict[Any, list[int]] = defaultdict(list)
        for row, view in enumerate(views):
            if view.field is not first.field or view.kept != first.kept or view.sizes != first.sizes:
                _check_alike(first, view)
            groups[view.field, view.kept and view.kept_places].append(row)
        parts = []
        for rows in groups.values():
            own = views if len(groups) == 1 else [views[row] for row in rows]
            columns = list(zip(*[view.index for view in own], strict=True))
            parts.append(_part(own, np.array(rows), columns))
        return cls(len(views), first, parts)

    @classmethod
    def at_keys(cls, view: Selection, keys: Mapping[str, Array], count: int) -> Picks:
        """The view for each of `count` keys, whose positions stand in along the dimensions that it keeps."""
        dims, places = view.field.layout.field.dims, view.kept_places
        bound = {place: keys[dims[place]] for place in places if dims[place] in keys}
        index = [int(bound[place][0]) if place in bound else at for place, at in enumerate(view.index)]
        kept = tuple(size for place, size in zip(places, view.kept, strict=True) if place not in bound)
        first = Selection(view.field, index, kept, view.slices, view.sizes)
        columns = [bound.get(place, [at]) for place, at in enumerate(index)]
        return cls(count, first, [_part([first], np.arange(count), columns)])

    @classmethod
    def join(cls, shares: Sequence[tuple[Array, Picks]]) -> Picks:
        """Several as one. Each comes with the places of its views."""
        first = shares[0][1].first
        for _, picks in shares:
            _check_alike(first, picks.first)
        parts = [dataclasses.replace(x, rows=rows[x.rows]) for rows, picks in shares for x in picks.parts]
        return cls(sum(picks.count for _, picks in shares), first, parts)

    def slices(self, place: int) -> Array:
        """int64 [view, (start, stop, step)] along a tensor axis."""
        found = np.empty((self.count, 3), np.int64)
        for part in self.parts:
            found[part.rows] = part.slices[:, place]
        return found

    def sliced(self, place: int, slices: Array) -> Picks:
        """With other `slices` along a tensor axis."""
        parts = []
        for part in self.parts:
            changed = np.broadcast_to(part.slices, (len(part.rows), *part.slices.shape[1:])).copy()
            changed[:, place] = slices[part.rows]
            parts.append(dataclasses.replace(part, slices=changed))
        return Picks(self.count, self.first, parts)


def _part(views: Sequence[Selection], rows: Array, columns: Sequence[Any]) -> Part:
    """`columns` has each dimension's index in every view, or in one that stands for all."""
    first = views[0]
    if (count := prod(first.kept)) > MAX_VIEW_CELLS:
        raise UsageError(f"{first} has {count:,} cells, over the limit of {MAX_VIEW_CELLS:,} for one read")
    positions = np.empty((len(columns), len(rows), *first.kept), np.int64)
    for place, column in enumerate(columns):
        if first.kept:
            kept = zip(first.kept_places, first.kept, strict=True)
            column = np.reshape(column, (len(column), *(size if at == place else 1 for at, size in kept)))
        positions[place] = column
    axes = len(first.field.layout.sizes)
    if any(map(attrgetter("slices"), views)):
        slices = np.array([list(map(_numbers, x.slices)) if x.slices else [WHOLE] * axes for x in views])
    else:
        slices = np.array(WHOLE * axes, np.int64).reshape(1, axes, 3)
    return Part(first.field, rows, positions.reshape(len(columns), len(rows) * count), slices)


def _numbers(part: slice) -> list[int]:
    given = zip((part.start, part.stop, part.step), WHOLE, strict=True)
    return [default if value is None else max(-_FAR, min(int(value), _FAR)) for value, default in given]


def _check_alike(first: Selection, other: Selection) -> None:
    def kind(view: Selection) -> tuple[Any, ...]:
        field = view.field.layout.field
        return field.dtype, view.kept, [axis in field.ragged for axis in field.axes], view.sizes

    if kind(first) != kind(other):
        raise UsageError(
            f"cannot stack {first} and {other}: they differ in type, axes, padding or the number of labels. "
            "Batch samples of one shape, as `Sampler(group_by=...)` does"
        )
