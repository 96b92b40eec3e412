"""Rows of single tokens, shuffled across records through a bounded buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from prefeat.adapters.torch.buffers import Allocate, BufferPool
from prefeat.adapters.torch.collate import Batch, Gathered, read_batch, views_in
from prefeat.adapters.torch.dataset import (
    Dataset,
    check_plain,
    first_sample,
    gather,
    recently,
    scan,
    uneven_in,
)
from prefeat.adapters.torch.loader import Loader
from prefeat.adapters.torch.ranks import Ranks
from prefeat.adapters.torch.runs import Deal, Tokens, TokenSteps, Window
from prefeat.adapters.torch.transfer import Device
from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array, from_torch
from prefeat.common.errors import StaleError, UsageError
from prefeat.common.threads import MAX_THREADS, shared_pool
from prefeat.store import WHOLE, Picks, Stack, reading_past_cache, run_plans
from prefeat.store.schema import ENCODED

_INDEX_BYTES = 16
"""What the buffer holds for each row beside its values: its place in the shuffle, and its run."""


@dataclass
class _Buffer:
    """A window's rows, as they were read."""

    rows: dict[str, Array]
    """The views that have the axis, as [row, ...]."""
    others: Batch
    """The other values, as [run, ...]."""
    runs: Array
    """int64 [row]: the run that each came from."""
    order: Array
    """int64 [row]: the order in which they are dealt."""


class TokenLoader(Loader):
    """Batches of single tokens from many records. An epoch has each token once, and never padding.

    A view with the axis arrives as [row, *its other axes], and a sample's other values are repeated for its
    rows. A view without a slice of the axis takes that of the others.

    Args:
        data: A `Dataset`.
        batch_size: The rows in one rank's batch.
        axis: The tensor axis that counts tokens.
        buffer_bytes: The memory in which this rank shuffles. One half is dealt while the other is read.
        seed: Of the order, together with the epoch.
        rank: This process's number. By default it is found when a pass begins.
        world_size: The number of ranks, likewise.
        drop_last: Leave out an epoch's last batch if it is not full.
        device: Where batches are moved, ahead of their use.
        collate: Finishes each batch, in the loader's threads.
        threads: How many threads read. By default it is this rank's share of the CPUs.

    Example:
        data = pf.Dataset(store, {"x": store["hidden"].at(block=7, token=slice(1, None))})
        for batch in pf.TokenLoader(data, batch_size=4096, buffer_bytes=4 << 30):
            loss = autoencoder(batch["x"])
    """

    def __init__(
        self,
        data: Dataset,
        *,
        batch_size: int,
        axis: str = "token",
        buffer_bytes: int = 1 << 30,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        device: Device | None = None,
        collate: Callable[[Any], Any] | None = None,
        threads: int | None = None,
    ) -> None:
        self.axis, self._halves = axis, BufferPool()
        tokens = _measure(check_plain(data, "a TokenLoader"), axis)
        self._lengths, self._names = tokens.lengths, list(first_sample(data))
        steps = TokenSteps(
            data,
            Ranks(rank, world_size),
            tokens,
            batch_size=check_count(batch_size, "batch_size"),
            buffer_bytes=check_count(buffer_bytes, "buffer_bytes", high=1 << 50),
            seed=check_count(seed, "seed", 0, 1 << 64),
            drop_last=drop_last,
        )
        super().__init__(data, steps, device=device, collate=collate, prefetch=2, threads=threads)

    def _jobs(self, batches: Iterator[Deal]) -> Iterator[tuple[Future[_Buffer], slice]]:
        pool, coming = shared_pool("fill", MAX_THREADS), None
        for window, deals in itertools.groupby(batches, lambda deal: deal.window):
            buffer, coming = coming or pool.submit(self._fill, window), None
            for step, deal in enumerate(deals):
                # By now the window before has made its last batch, so its half of the memory is free.
                if step == self.prefetch and window.next:
                    coming = pool.submit(self._fill, window.next)
                yield buffer, deal.rows

    def _fill(self, window: Window) -> _Buffer:
        samples, starts, counts = window.runs()

        def read() -> tuple[dict[str, Array], Batch]:
            gathered, allocate = gather(self.data, samples), self._halves.for_batch()
            rows, plans = {}, []
            for name, picks in _aligned(gathered, self.axis).items():
                place, boxes = _along(picks, self.axis)
                if (changed := boxes["count"] != self._lengths[samples, None]).any():
                    key = dict(self.data.keys[samples[changed.any(axis=1)][0]])
                    raise StaleError(f"the sample {key} has changed its length. Make a new TokenLoader")
                first, step = boxes["start"][:, 0] + starts * boxes["step"][:, 0], boxes["step"][:, 0]
                stack = Stack(
                    picks.sliced(place, np.stack([first, first + counts * step, step], 1)), rows=place
                )
                shape = (int(counts.sum()), *stack.kept, *np.delete(stack.cell_shape, place).tolist())
                rows[name] = allocate(shape, stack.layout.dtype)[0]
                plans += stack.plan_rows(rows[name], counts)
            run_plans(plans, self.threads)
            rest = {name: values for name, values in gathered.items() if name not in rows}
            return rows, read_batch(rest, uneven_in(self.data), allocate, self.threads)

        with reading_past_cache(self._past_cache):
            rows, others = recently(read)
        for name, values in others.items():
            listed = isinstance(values, list)
            others[name] = np.fromiter(values, object, len(values)) if listed else from_torch(values)
        return _Buffer(rows, others, np.repeat(np.arange(len(counts)), counts), window.order())

    def _make(self, job: tuple[Future[_Buffer], slice], allocate: Allocate) -> Batch:
        buffer = job[0].result()
        chosen = buffer.order[job[1]]
        batch = dict.fromkeys(self._names) | {n: _take(x, chosen, allocate) for n, x in buffer.rows.items()}
        runs = buffer.runs[chosen] if buffer.others else chosen
        return batch | {name: _take(values, runs, allocate) for name, values in buffer.others.items()}


def _take(values: Array, rows: Array, allocate: Allocate) -> Any:
    if values.dtype == object:
        return values[rows].tolist()
    out, tensor = allocate((len(rows), *values.shape[1:]), values.dtype)
    # As bytes and unchecked, or NumPy would hold the GIL for bfloat16 and copy twice.
    source, target = (x.reshape(len(x), prod(x.shape[1:])).view(np.uint8) for x in (values, out))
    np.take(source, rows, axis=0, out=target, mode="clip")
    return tensor


def _place(picks: Picks, axis: str) -> int:
    return list(picks.first.field.layout.field.axes).index(axis)


def _aligned(gathered: Gathered, axis: str) -> dict[str, Picks]:
    """The views that have the axis. One without a slice of it takes that of the others, if they share one."""
    fields = {name: picks.first.field.layout.field for name, picks in views_in(gathered).items()}
    views = {
        n: x
        for n, x in views_in(gathered).items()
        if axis in fields[n].axes and fields[n].dtype not in ENCODED
    }
    if not views:
        axes = list(dict.fromkeys(name for field in fields.values() for name in field.axes))
        raise UsageError(f"no view has the axis {axis!r}. Give axis=, out of {axes}")
    if others := [name for name in views if set(fields[name].ragged) - {axis}]:
        raise UsageError(f"{others[0]!r} has a ragged axis beside {axis!r}, so its rows would differ in size")
    slices = np.stack([picks.slices(_place(picks, axis)) for picks in views.values()])
    given = (slices != WHOLE).any(axis=2, keepdims=True)
    shared = np.take_along_axis(slices, given.argmax(axis=0)[None], axis=0)
    agreed = (~given | (slices == shared)).all(axis=(0, 2), keepdims=True)
    slices = np.where(agreed, shared, slices)
    return {
        name: x.sliced(_place(x, axis), own) for (name, x), own in zip(views.items(), slices, strict=True)
    }


def _along(picks: Picks, axis: str) -> tuple[int, Array]:
    """The axis's place, and BOX [sample, cell] along it."""
    place = _place(picks, axis)
    return place, Stack(picks, rows=place).boxes()[..., place].reshape(picks.count, -1)


def _row_items(picks: Picks, axis: str) -> int:
    stack = Stack(picks, rows=(place := _place(picks, axis)))
    return prod(stack.kept) * prod(np.delete(stack.cell_shape, place).tolist())


def _measure(data: Dataset, axis: str) -> Tokens:
    """From commits alone. Runs follow the tiles of the largest view, so that none of those is read twice."""
    if not len(data):
        raise UsageError("a TokenLoader needs a Dataset with samples")
    first = first_sample(data)
    views = _aligned(first, axis)
    layouts = {name: picks.first.field.layout for name, picks in views_in(first).items()}
    sizes = {n: recently(partial(_row_items, x, axis)) * layouts[n].dtype.itemsize for n, x in views.items()}
    if not all(prod(picks.first.kept) for picks in views.values()):
        raise UsageError("a view of a TokenLoader keeps no label of one of its dimensions")
    largest = max(sizes, key=sizes.__getitem__)

    def along(gathered: Gathered) -> Array:
        boxes = {name: _along(picks, axis)[1] for name, picks in _aligned(gathered, axis).items()}
        for name, own in boxes.items():
            if (odd := own["count"] != boxes[largest]["count"][:, :1]).any():
                row, cell = np.argwhere(odd)[0]
                raise UsageError(
                    f"the views must have equally many of {axis!r} in a sample, but {name!r} has "
                    f"{own['count'][row, cell]} where {largest!r} has {boxes[largest]['count'][row, 0]}"
                )
        return boxes[largest][:, 0].copy()

    boxes = np.concatenate(list(scan(data, along)))
    rest = [name for name in layouts if name not in views]
    shapes = [recently(partial(Stack, views_in(first)[name])).shape for name in rest]
    run_bytes = sum(prod(shape) * layouts[n].dtype.itemsize for n, shape in zip(rest, shapes, strict=True))
    tile = layouts[largest].tile[_place(views[largest], axis)]
    run_tokens = max(1, tile // int(boxes["step"].max()))
    skipped = boxes["start"] // boxes["step"] % run_tokens
    return Tokens(boxes["count"].copy(), skipped, run_tokens, sum(sizes.values()) + _INDEX_BYTES, run_bytes)
