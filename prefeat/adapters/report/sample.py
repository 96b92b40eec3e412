"""Which records a report reads, and in which blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from prefeat.adapters.blocks import block_shape
from prefeat.common.arrays import Array
from prefeat.store import StoredField
from prefeat.store.schema import Status

DEFAULT_RECORDS = 256
DEFAULT_BYTES = 1 << 30
MIN_RECORDS = 2
BLOCK_ITEMS = 1 << 20

Records = int | Literal["all"] | None


def choose(status: Array, raw_bytes: int, records: Records, seed: int) -> Array:
    """The sorted `positions` of a random sample of the done records, which hold `raw_bytes` in all."""
    done = np.flatnonzero(status == Status.DONE)
    if records is None:
        records = min(DEFAULT_RECORDS, max(MIN_RECORDS, DEFAULT_BYTES * len(done) // max(1, raw_bytes)))
    return positions(done if records == "all" else draw(done, records, seed), status.shape)


def draw(numbers: Array, most: int, seed: int) -> Array:
    """A sorted random sample."""
    return (
        numbers if most >= len(numbers) else np.sort(np.random.default_rng(seed).choice(numbers, most, False))
    )


def positions(numbers: Array, shape: Sequence[int]) -> Array:
    """int64 [record, per dimension]: the positions of the records with these row-major numbers."""
    if not shape or not len(numbers):
        return np.zeros((len(numbers), len(shape)), np.int64)
    return np.stack(np.unravel_index(numbers, shape), axis=1)


@dataclass(frozen=True)
class Block:
    """Whole cells of records that differ along the first `per` dimension only."""

    index: Mapping[str, Sequence[int]]
    """The positions along each of the field's dimensions."""
    records: Array
    """The records' places in the sample."""
    others: Mapping[str, Sequence[int]]
    """Like `index`, with an unrelated record of the sample for each record, or itself if there is none."""


def blocks(field: StoredField, sizes: Mapping[str, int], keys: Array, seed: int) -> Iterator[Block]:
    """Blocks that hold each of the field's cells once, for the records at `keys`, [record, per dimension]."""
    per, rng = field.stage.per, np.random.default_rng(seed)
    shape = block_shape(field, {**sizes, **dict.fromkeys(per[1:], 1)}, BLOCK_ITEMS)
    inner = [[range(sizes[dim])[part] for part in cuts(sizes[dim], shape[dim])] for dim in field.inner_dims]
    for group in _groups(keys):
        ring = rng.permutation(len(group))
        partners = group[np.roll(ring, 1)[np.argsort(ring)]]
        for run in cuts(len(group), shape[per[0]] if per else 1):
            own, other = _index(per, keys[group[run]]), _index(per, keys[partners[run]])
            for parts in itertools.product(*inner):
                rest = dict(zip(field.inner_dims, parts, strict=True))
                yield Block(own | rest, group[run], other | rest)


def cuts(size: int, step: int) -> list[slice]:
    return [slice(start, min(size, start + step)) for start in range(0, size, step)]


def _groups(keys: Array) -> list[Array]:
    """The places of the keys that agree in all but their first position."""
    if keys.shape[1] < 2:
        return [np.arange(len(keys))]
    order = np.lexsort(keys.T)
    return np.split(order, np.flatnonzero(np.diff(keys[order, 1:], axis=0).any(axis=1)) + 1)


def _index(per: Sequence[str], keys: Array) -> dict[str, Sequence[int]]:
    return {dim: keys[: 1 if place else None, place].tolist() for place, dim in enumerate(per)}
