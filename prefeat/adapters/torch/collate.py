"""Joining samples into a batch: views are decoded into their places, and other values are stacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from prefeat.adapters.torch.buffers import Allocate
from prefeat.common.arrays import Array, is_float, to_torch
from prefeat.common.errors import UsageError
from prefeat.store import TileRead, View, run_reads, stack_views
from prefeat.store.schema import ENCODED

Sample = Mapping[str, Any]
Batch = dict[str, Any]

MASK = "{}_mask"


def check_not_empty(samples: Sequence[Any]) -> None:
    if not samples:
        raise UsageError("a batch needs at least one sample")


def columns(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    """Each name's values, sample by sample."""
    check_not_empty(samples)
    for sample in samples:
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise UsageError(f"a sample is a dict of views and plain values, not a {type(sample).__name__}")
        if sample.keys() != samples[0].keys():
            raise UsageError(f"samples of one batch have other names: {list(samples[0])} and {list(sample)}")
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def read_views(
    values: Mapping[str, list[Any]], allocate: Allocate, threads: int, *, always_mask: bool = True
) -> Batch:
    """Read the names that hold views, each as [sample, ...], with masks. Use it inside `consistently`."""
    batch: Batch = {}
    reads: list[TileRead] = []
    for name, views in values.items():
        if not _holds_views(name, views):
            continue
        stack, field = stack_views(views), views[0].field.declared
        if field.dtype in ENCODED:
            batch[name] = stack.values()
            continue
        stack.check_size()
        array, batch[name] = allocate(stack.shape, views[0].dtype)
        reads += stack.plan(array)
        if field.ragged and (always_mask or stack.kept or stack.padded):
            if MASK.format(name) in values:
                raise UsageError(f"{MASK.format(name)!r} is the name of the mask of {name!r}: choose another")
            sizes = [stack.cell_shape[place] for place in field.ragged_places]
            batch[MASK.format(name)] = to_torch(mask(stack.mask_lengths(), sizes))
    run_reads(reads, threads)
    return batch


def _holds_views(name: str, values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if View in kinds and len(kinds) > 1:
        raise UsageError(f"{name!r} is a view in only some samples of a batch")
    first = values[0]
    inner = first.values() if isinstance(first, dict) else first if isinstance(first, list | tuple) else ()
    if View in map(type, inner):
        raise UsageError(f"{name!r} holds views inside a {type(first).__name__}: give each a name of its own")
    return View in kinds


def mask(lengths: Array, sizes: Sequence[int]) -> Array:
    """bool [..., *sizes] from lengths [..., axis]: True where there is data."""
    ends = np.expand_dims(np.moveaxis(lengths, -1, 0), tuple(range(-len(sizes), 0)))
    return np.asarray(reduce(np.logical_and, map(np.less, np.indices(sizes, sparse=True), ends)))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuc" or is_float(value.dtype)
    return isinstance(value, torch.Tensor)


def stack_plain(name: str, values: Sequence[Any]) -> Any:
    """Tensors, arrays and numbers become one tensor, as under torch's own collate. The rest stays a list."""
    kinds = set(map(type, values))
    if kinds <= {bool, int, float}:
        array = np.array(values)
        exact = array.dtype.kind in "bif" and (array.dtype.kind == "f") == (float in kinds)
        return to_torch(array) if exact else list(values)
    if not all(map(_is_numeric, values)):
        return list(values)
    tensors = [value if isinstance(value, torch.Tensor) else to_torch(np.array(value)) for value in values]
    if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
        raise UsageError(f"cannot stack {name!r}, whose shapes are {sorted(shapes)}: put each in a list")
    return torch.stack(tensors)


def pad_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack tensors, each padded with zeros to the largest size along every axis."""
    shape = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    padded = tensors[0].new_zeros((len(tensors), *shape))
    for row, tensor in zip(padded, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return padded
