"""Joining samples into a batch: views are decoded into their places, and other values are stacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from prefeat.adapters.torch.buffers import Allocate
from prefeat.common.arrays import Array, Shape, from_torch, is_float, to_torch
from prefeat.common.errors import UsageError
from prefeat.store import Picks, Plan, Stack, View, pick_views, run_plans
from prefeat.store.schema import ENCODED

Sample = Mapping[str, Any]
Batch = dict[str, Any]
Gathered = dict[str, Picks | Array | list[Any]]
"""Samples by name, with nothing read: their views, their numbers, or a list of their other values."""
Uneven = Mapping[str, int]
"""The plain values that differ in shape between samples, each with the number of axes that its mask has."""

MASK = "{}_mask"


def check_not_empty(samples: Sequence[Any]) -> None:
    if not len(samples):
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


def gather_samples(samples: Sequence[Sample]) -> Gathered:
    return {name: pick_views(x) if _holds_views(name, x) else x for name, x in columns(samples).items()}


def _holds_views(name: str, values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if View in kinds and len(kinds) > 1:
        raise UsageError(f"{name!r} is a view in only some samples of a batch")
    first = values[0]
    inner = first.values() if isinstance(first, dict) else first if isinstance(first, list | tuple) else ()
    if View in map(type, inner):
        raise UsageError(f"{name!r} holds views inside a {type(first).__name__}: give each a name of its own")
    return View in kinds


def views_in(gathered: Gathered) -> dict[str, Picks]:
    return {name: picks for name, picks in gathered.items() if isinstance(picks, Picks)}


def read_batch(gathered: Gathered, uneven: Uneven, allocate: Allocate, threads: int) -> Batch:
    """Each name as [sample, ...], and masks after them. Use it inside `consistently`."""
    batch = gathered | read_views(gathered, allocate, threads)
    for name, values in gathered.items():
        if isinstance(values, np.ndarray):
            batch[name] = to_torch(values)
        elif isinstance(values, list):
            batch |= stack_values(name, values, gathered, uneven.get(name, 0), allocate)
    return batch


def read_views(gathered: Gathered, allocate: Allocate, threads: int, *, always_mask: bool = True) -> Batch:
    """Read the names that hold views, each as [sample, ...], with masks. Use it inside `consistently`."""
    batch: Batch = {}
    plans: list[Plan] = []
    for name, picks in views_in(gathered).items():
        field = (stack := Stack(picks)).layout.field
        if field.dtype in ENCODED:
            batch[name] = stack.values()
            continue
        stack.check_size()
        array, batch[name] = allocate(stack.shape, stack.layout.dtype)
        plans += stack.plan(array)
        if field.ragged and (always_mask or stack.kept or stack.padded):
            sizes = [stack.cell_shape[place] for place in field.ragged_places]
            batch[_mask_name(name, gathered)] = mask(stack.mask_lengths(), sizes)
    run_plans(plans, threads)
    return batch


def _mask_name(name: str, taken: Mapping[str, Any]) -> str:
    if MASK.format(name) in taken:
        raise UsageError(f"{MASK.format(name)!r} is the name of the mask of {name!r}: choose another")
    return MASK.format(name)


def mask(lengths: Array, sizes: Sequence[int]) -> torch.Tensor:
    """bool [..., *sizes] from lengths [..., axis]: True where there is data."""
    ends = np.expand_dims(np.moveaxis(lengths, -1, 0), tuple(range(-len(sizes), 0)))
    return to_torch(reduce(np.logical_and, map(np.less, np.indices(sizes, sparse=True), ends)))


def _as_numbers(value: Any) -> torch.Tensor | None:
    """A tensor of a tensor, an array, a number or lists of numbers, if it holds those exactly."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return to_torch(np.array(value)) if value.dtype.kind in "biuc" or is_float(value.dtype) else None
    leaves = np.array(value, object) if isinstance(value, list) and _is_plain(value) else None
    if leaves is None or not (kinds := set(map(type, leaves.flat))) <= {bool, int, float}:
        return None
    array = np.array(value, None if kinds else bool)  # an empty list takes the type of those beside it
    return (
        to_torch(array)
        if array.dtype.kind in "bif" and (array.dtype.kind == "f") == (float in kinds)
        else None
    )


def _is_plain(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    return all(map(_is_plain, values)) if kinds == {list} else kinds <= {bool, int, float}


def _tensors(values: Sequence[Any]) -> list[torch.Tensor] | None:
    """The values as tensors, if all are numbers with equally many axes."""
    tensors = []
    for value in values:
        if (tensor := _as_numbers(value)) is None:
            return None
        tensors.append(tensor)
    full = [x for x, value in zip(tensors, values, strict=True) if not isinstance(value, list) or value]
    if len({tensor.ndim for tensor in full}) > 1:
        return None
    shape = (0,) * (full[0].ndim if full else 1)
    return [x if x.ndim == len(shape) else x.reshape(shape) for x in tensors]


def value_shapes(values: Sequence[Any]) -> set[Shape]:
    """The shapes of plain values that become a tensor."""
    return {tuple(tensor.shape) for tensor in _tensors(values) or ()}


def uneven_axes(shapes: set[Shape]) -> int:
    """The axes up to the last along which these shapes differ."""
    full = [shape for shape in shapes if all(shape)]
    differing = [place for place, sizes in enumerate(zip(*full, strict=False), 1) if len(set(sizes)) > 1]
    return max(differing, default=int(len(shapes) > 1))


def stack_plain(name: str, values: Sequence[Any]) -> Any:
    """Values that need no mask, as `stack_values` gives them."""
    return stack_values(name, values, {}, 0, None)[name]


def stack_values(
    name: str, values: Sequence[Any], taken: Mapping[str, Any], mask_axes: int, allocate: Allocate | None
) -> Batch:
    """Numbers, tensors, arrays and lists of numbers become one tensor. The rest stays a list.

    They are padded, with a mask, if their shapes differ here or, by `mask_axes`, in other batches.
    """
    if set(map(type, values)) <= {bool, int, float}:
        numbers = _as_numbers(list(values))
        return {name: list(values) if numbers is None else numbers}
    tensors = _tensors(values)
    if tensors is None or not (mask_axes or any(not isinstance(x, list) or x for x in values)):
        return {name: list(values)}
    if not (axes := min(max(mask_axes, uneven_axes({tuple(x.shape) for x in tensors})), tensors[0].ndim)):
        return {name: torch.stack(tensors)}
    padded = pad_tensors(tensors, allocate)
    if all(isinstance(value, list) and not value for value in values):
        padded = padded.long()
    lengths = np.array([tensor.shape[:axes] for tensor in tensors])
    return {name: padded, _mask_name(name, taken): mask(lengths, padded.shape[1 : 1 + axes])}


def pad_tensors(tensors: Sequence[torch.Tensor], allocate: Allocate | None = None) -> torch.Tensor:
    """Stack tensors, padded with zeros to the largest size along every axis. Each byte is written once."""
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    arrays = [from_torch(tensor.to(dtype)) for tensor in tensors]
    shape = (len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True)))
    out = allocate(shape, arrays[0].dtype)[0] if allocate else np.empty(shape, arrays[0].dtype)
    for row, array in zip(out, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
        for axis, size in enumerate(array.shape):
            row[(*map(slice, array.shape[:axis]), slice(size, None))].view(np.uint8).fill(0)
    return to_torch(out)
