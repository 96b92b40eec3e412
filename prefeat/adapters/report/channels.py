"""A field's mean and deviation by channel, for normalising."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from prefeat.adapters.keys import PlacedKeys, check_keys, finished, own_view, place
from prefeat.adapters.report.grid import channel_axis
from prefeat.adapters.report.sample import cuts, draw
from prefeat.adapters.report.tally import Moments
from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.errors import LabelError, MissingError, UsageError
from prefeat.common.threads import default_threads, map_in_threads
from prefeat.store import Stack, Store, StoredField, Template, View, consistently
from prefeat.store.schema import ENCODED

_READ_BYTES = 16 << 20
_TASK_CELLS = 2048
_SUM_ITEMS = 1 << 16  # as float64, these stay in the processor's cache


@dataclass(frozen=True)
class Statistics:
    """Arrays of [*kept dimensions, channel]. They are float32, unless the field has 64 bits."""

    mean: Array
    std: Array
    count: Array
    """int64 [*kept dimensions]: how many values each channel had."""


def statistics(
    store: Store,
    field: str | StoredField | View,
    *,
    keys: Iterable[Mapping[str, Any]] | None = None,
    records: int | None = None,
    axis: str | Sequence[str] | None = None,
    seed: int = 0,
) -> Statistics:
    """Each channel's `mean` and `std` over real tokens: padding and skipped cells do not count.

    A dimension that the view keeps and the keys lack, such as the block, has figures for each label.

    Args:
        store: From `open`.
        field: Its name, or a view as a `Dataset` takes it.
        keys: The records that count, such as the training side of a split. By default all finished ones do.
        records: The size of a random sample of those to read instead.
        axis: The tensor axis of the channels, or several. By default it is the one named so, or the last.
        seed: Of the sample.

    Example:
        found = pf.statistics(store, store["hidden"].at(block=7, token=slice(1, None)), records=1000)
        normalised = (batch["x"] - torch.tensor(found.mean)) / torch.tensor(found.std)
    """
    if not isinstance(store, Store):
        raise UsageError(f"statistics takes a store from `prefeat.open`, and then a field, not {store!r}")
    view = own_view(store, store[field] if isinstance(field, str) else field, "the field")
    places = _channel_places(view.field, axis)
    chosen = finished(store, [view.field.stage.name]) if keys is None else place(store, check_keys(keys))
    if records is not None:
        seed = check_count(seed, "seed", 0, 1 << 64)
        chosen = chosen.take(draw(np.arange(len(chosen)), check_count(records, "records"), seed))
    if not len(chosen):
        raise MissingError(f"field {view.field.name!r} has no finished records to take statistics of")
    template, done = Template.of(view, chosen.positions), keys is None
    first = template.pick(view.field, chosen[:1].positions, 1).first
    shape = (*first.kept, *(first.empty_shape()[at] for at in places))

    def measure(part: PlacedKeys) -> list[Moments]:
        stack = Stack(template.pick(view.field, part.positions, len(part)), allow_absent=done)
        if len(part) > 1 and prod(stack.shape) * view.dtype.itemsize > _READ_BYTES:
            return _joined([measure(half) for half in (part[: len(part) // 2], part[len(part) // 2 :])])
        return _moments(stack, places)

    size = max(1, min(_TASK_CELLS // max(1, prod(first.kept)), len(chosen) // (4 * default_threads())))
    tasks = (chosen[part] for part in cuts(len(chosen), size))
    found = _joined(
        map_in_threads("tally", lambda x: consistently(lambda: measure(x)), tasks, default_threads())
    )
    dtype = np.float64 if view.dtype.itemsize == 8 else np.float32
    empty = np.full(prod(shape[len(first.kept) :]), np.nan)
    mean = np.array([x.mean if x.count else empty for x in found], dtype).reshape(shape)
    std = np.array([x.deviation if x.count else empty for x in found], dtype).reshape(shape)
    return Statistics(mean, std, np.array([x.count for x in found], np.int64).reshape(first.kept))


def _channel_places(field: StoredField, axis: str | Sequence[str] | None) -> list[int]:
    declared = field.declared
    if declared.dtype in ENCODED:
        raise UsageError(f"field {field.name!r} holds {declared.dtype}, which has no statistics")
    fixed = [name for name in declared.axes if name not in declared.ragged]
    default = [found] if (found := channel_axis(declared)) else fixed[-1:]
    names = default if axis is None else [axis] if isinstance(axis, str) else list(axis)
    if len(set(names) & set(fixed)) < len(names):
        raise LabelError(
            f"channels lie along fixed axes, and those of {field.name!r} are {fixed}, not {names}"
        )
    return [list(declared.axes).index(name) for name in names]


def _moments(stack: Stack, places: Sequence[int]) -> list[Moments]:
    """For each label that the views keep, over all the views."""
    count, cells, rest = stack.shape[0], prod(stack.kept), range(len(stack.cell_shape))
    others = [at for at in rest if at not in places]
    values = stack.read(threads=1).reshape(count, cells, *stack.cell_shape)
    values = values.transpose(1, 0, *(2 + at for at in (*others, *places)))
    lengths = stack.boxes()["count"].reshape(count, cells, len(rest))
    channels, found = prod(stack.cell_shape[at] for at in places), []
    for cell, present in enumerate(stack.present().reshape(count, cells).T):
        real = present
        for at in others:
            inside = np.arange(stack.cell_shape[at]) < lengths[:, cell, at, None]
            real = real[..., None] & np.expand_dims(inside, tuple(range(1, real.ndim)))
        rows = values[cell][real].reshape(np.count_nonzero(real), channels)
        found.append(total := Moments())
        for part in cuts(len(rows), max(16, _SUM_ITEMS // max(1, channels))):
            total.add(Moments.of(rows[part].astype(np.float64)))
    return found


def _joined(parts: Iterable[list[Moments]]) -> list[Moments]:
    totals: list[Moments] = []
    for part in parts:
        totals = totals or [Moments() for _ in part]
        for total, moments in zip(totals, part, strict=True):
            total.add(moments)
    return totals
