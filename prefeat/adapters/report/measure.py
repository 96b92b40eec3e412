"""Reading a field's sampled cells into a tally, a few megabytes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from prefeat.adapters.blocks import block_shape, read_padded
from prefeat.adapters.report.grid import channel_axis, is_named
from prefeat.adapters.report.sample import BLOCK_ITEMS, Block, blocks, cuts
from prefeat.adapters.report.tally import SKETCH, Likeness, Sums, Tally, Values, ratio
from prefeat.common.arrays import Array, Shape, all_finite, ceil_div, is_float
from prefeat.processing.cluster.tasks import run_tasks
from prefeat.store import Store, StoredField, consistently, view_at

if TYPE_CHECKING:
    from distributed import Client

MAX_PROFILED_LABELS = 1024
MAX_CHANNELS = 1 << 15
_MAX_TASKS = 128
_MIN_TASK_BLOCKS = 4

Index = Mapping[str, Sequence[int]]


def measure(
    store: Store,
    name: str,
    sizes: Mapping[str, int],
    keys: Array,
    *,
    seed: int,
    client: Client | str | None,
    progress: bool = False,
) -> Tally:
    """Tally the field's cells in the records at `keys`. `sizes` has each ragged axis's longest length."""
    work = list(blocks(store[name], sizes, keys, seed))
    step = max(_MIN_TASK_BLOCKS, ceil_div(len(work), _MAX_TASKS))
    shares = [work[part] for part in cuts(len(work), step)]
    total, task = Reader(store[name], sizes).new_tally(), partial(_tally_blocks, store, name, sizes)
    for tally in run_tasks(task, shares, store=store, client=client, title=name, progress=progress):
        total.add(tally)
    return total


def _tally_blocks(store: Store, name: str, sizes: Mapping[str, int], share: Sequence[Block]) -> Tally:
    reader = Reader(store[name], sizes)
    total = reader.new_tally()
    with np.errstate(all="ignore"):  # the square of a float64 may overflow, and then shows as such
        for block in share:
            total.add(consistently(partial(reader.tally, block)))
    return total


class Reader:
    """Measures blocks of one field."""

    def __init__(self, field: StoredField, sizes: Mapping[str, int]) -> None:
        self.field, self.sizes = field, sizes
        per, declared = field.stage.per, field.declared
        self._record_places = [field.dims.index(dim) for dim in per[:1]]
        ordered = [dim for dim in field.dims if dim not in per or is_named(dim, "step", "chunk", "block")]
        self.profiled = {dim: sizes[dim] for dim in ordered if 1 < sizes[dim] <= MAX_PROFILED_LABELS}
        channel = channel_axis(declared) if is_float(field.dtype) else None
        self.channel = channel if channel and sizes[channel] <= MAX_CHANNELS else None
        self.channel_place = [*field.dims, *field.axes].index(self.channel) if self.channel else 0
        self.dtype = np.dtype("f4" if is_float(field.dtype) and field.dtype.itemsize < 8 else "f8")
        self.compared = is_float(field.dtype) and prod(sizes[axis] for axis in field.axes) > 1

    def new_tally(self) -> Tally:
        return Tally(self.profiled, self.sizes[self.channel] if self.channel else 0)

    def tally(self, block: Block) -> Tally:
        """Use it inside `consistently`."""
        tally, extents = self.new_tally(), self._extents(block.index)
        cells = Sums.zeros(*extents.shape[:-1])
        pairs = list(self._pairs(block, extents)) if self.compared else []
        products = np.zeros((len(pairs), 2, *cells.count.shape))
        sketch = np.zeros((len(block.records), SKETCH), np.float32)
        for box in self._boxes(extents):
            values = self._read(block.index, box)
            cells.add(self._add_values(tally, values, box))
            if self.channel:
                sketch += self._sketch(values, box[self.channel])
            for place, (_, index, _) in enumerate(pairs):
                other = self._read(index, box)
                _zero_nonfinite(other)
                products[place] += [self._dot(values, other), self._dot(other, other)]
        cells.nonfinite[...] = extents.clip(0).prod(axis=-1) - cells.count
        for (dim, _, alike), (dots, squares) in zip(pairs, products, strict=True):
            self._add_likeness(
                tally, block, dim, alike & (cells.nonfinite == 0), dots, squares, cells.squares
            )
        self._add_cells(tally, block, cells)
        tally.sketches += [(block.records, sketch)] if self.channel else []
        return tally

    def _extents(self, index: Index) -> Array:
        """int64 [*dims, 1 + tensor axis]: 1 and each cell's shape, or -1 throughout for an absent cell."""
        view, declared = view_at(self.field, [index[dim] for dim in self.field.dims]), self.field.declared
        extents = np.tile(np.array([1, *declared.sizes]), (*view.kept, 1))
        if declared.ragged:
            extents[..., [1 + place for place in declared.ragged_places]] = view.lengths()
        extents[~view.present()] = -1
        return extents

    def _pairs(self, block: Block, extents: Array) -> Iterator[tuple[str | None, Index, Array]]:
        """The dimension, or None for another record; the cells to compare with; and which of them can be."""
        before = {
            dim: {**block.index, dim: [max(0, at - 1) for at in block.index[dim]]} for dim in self.profiled
        }
        for dim, index in [*before.items(), (None, block.others)] if before else ():
            changed = (np.not_equal(index[d], block.index[d]).astype(int) for d in self.field.dims)
            moved = np.asarray(sum(np.ix_(*changed))) > 0
            if moved.any() and (alike := moved & (self._extents(index) == extents).all(axis=-1)).any():
                yield dim, index, alike

    def _boxes(self, extents: Array) -> Iterator[dict[str, slice]]:
        longest = extents.reshape(-1, extents.shape[-1]).max(axis=0).clip(0).tolist()
        sizes = dict(zip(self.field.axes, longest[1:], strict=True))
        shape = block_shape(self.field, {**self.sizes, **sizes}, BLOCK_ITEMS)
        for parts in itertools.product(*(cuts(size, shape[axis]) for axis, size in sizes.items())):
            yield dict(zip(sizes, parts, strict=True))

    def _read(self, index: Index, box: Mapping[str, slice]) -> Array:
        view = view_at(self.field, [index[dim] for dim in self.field.dims], box)
        return read_padded(view, tuple(part.stop - part.start for part in box.values()), self.dtype)

    def _dot(self, first: Array, second: Array) -> Array:
        """float64 [*dims]: the inner product of each pair of cells."""
        kept: Shape = first.shape[: len(self.field.dims)]
        rows = first.reshape(prod(kept), -1), second.reshape(prod(kept), -1)
        return np.asarray(np.einsum("ij,ij->i", *rows, dtype=np.float64).reshape(kept))

    def _add_values(self, tally: Tally, values: Array, box: Mapping[str, slice]) -> Sums:
        """Tally the values and their channels, and return each cell's sums. Zeroes what is not finite."""
        finite = _zero_nonfinite(values)
        tally.values.add(Values.of(values.reshape(-1) if finite is None else values[finite]))
        sizes, places = np.abs(values), range(values.ndim)
        if self.channel:
            tally.channels.add(_sums(sizes, finite, [self.channel_place]), box[self.channel])
        return _sums(sizes, finite, places[: len(self.field.dims)])

    def _sketch(self, values: Array, channels: slice) -> Array:
        """[record, SKETCH]: a random projection keeps distances, in far less room than a vector for each."""
        kept = [*self._record_places, self.channel_place]
        sums = np.atleast_2d(np.einsum(values, list(range(values.ndim)), kept, dtype=np.float64))
        return np.asarray(np.einsum("ij,jk->ik", sums, _projection(self.sizes[str(self.channel)])[channels]))

    def _add_likeness(
        self,
        tally: Tally,
        block: Block,
        dim: str | None,
        alike: Array,
        dots: Array,
        theirs: Array,
        ours: Array,
    ) -> None:
        cosines = ratio(dots, np.sqrt(ours) * np.sqrt(theirs))
        changes = np.sqrt(ratio((ours + theirs - 2 * dots).clip(0), ours))
        alike = alike & np.isfinite(cosines + changes)
        rest = tuple(place for place, name in enumerate(self.field.dims) if name != dim)
        found = Likeness(*(np.sum(part, rest, where=alike) for part in (alike, cosines, changes)))
        if dim is None:
            tally.unrelated.add(found)
        else:
            tally.neighbours[dim].add(found, list(block.index[dim]))

    def _add_cells(self, tally: Tally, block: Block, cells: Sums) -> None:
        tally.records.append((block.records, cells.along(next(iter(self._record_places), None))))
        for dim, sums in tally.by_label.items():
            sums.add(cells.along(self.field.dims.index(dim)), list(block.index[dim]))


@lru_cache(maxsize=4)
def _projection(channels: int) -> Array:
    return np.random.default_rng(0).standard_normal((channels, SKETCH))


def _zero_nonfinite(values: Array) -> Array | None:
    """Returns which values were finite, or None if all were."""
    if all_finite(values):
        return None
    finite: Array = np.isfinite(values)
    values[~finite] = 0
    return finite


def _sums(sizes: Array, finite: Array | None, kept: Sequence[int]) -> Sums:
    places = list(range(sizes.ndim))
    rest = tuple(place for place in places if place not in kept)
    squares = np.einsum(sizes, places, sizes, places, list(kept), dtype=np.float64)
    count = (
        np.full(squares.shape, prod(sizes.shape[at] for at in rest)) if finite is None else finite.sum(rest)
    )
    return Sums(count, squares, sizes.max(rest), np.zeros(squares.shape))
