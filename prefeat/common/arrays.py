"""Shapes, NumPy and torch arrays, and the checks that keep their values exact."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from prefeat.common.errors import RefusedError

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]
Shape = tuple[int, ...]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def as_bytes(array: Array) -> Array:
    """A flat uint8 view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def to_torch(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory."""
    import torch

    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_torch(tensor: torch.Tensor) -> Array:
    """An array of the tensor's values, which shares its memory if it is on the CPU."""
    import torch

    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16))
    return tensor.numpy(force=True)


@cache
def _infinity_bits(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], int, np.dtype[Any], int]:
    signed, unsigned = np.dtype(f"i{dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    infinities = np.array([np.inf, -np.inf], dtype)
    return signed, int(infinities.view(signed)[0]), unsigned, int(infinities.view(unsigned)[1])


def all_finite(array: Array) -> bool:
    """Two integer maxima find NaN and Inf, many times faster than `isfinite` does on half precision."""
    if not array.size or not is_float(array.dtype):
        return True
    signed, positive, unsigned, negative = _infinity_bits(array.dtype)
    return bool(array.view(signed).max() < positive and array.view(unsigned).max() < negative)


def check_finite(array: Array) -> None:
    if not all_finite(array):
        raise RefusedError("it holds NaN or Inf; if that is meant, declare the field with finite=False")


def cast(array: Array, dtype: np.dtype[Any], *, rounding: bool) -> Array:
    """A copy in another type. Refuses overflow, and any other change unless `rounding` a float."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if not all_finite(result):
            _refuse_any(array, np.isinf(result) & ~np.isinf(array), f"overflows {dtype}")
        if is_float(dtype) and rounding:
            return result
        if not is_float(dtype):
            _check_range(array, dtype)
        changed = (result.astype(array.dtype) != array) & (array == array)
        if array.dtype.kind in "iu" and is_float(dtype):  # some processors saturate on the way back
            changed |= result.astype(np.float64) >= float(np.iinfo(array.dtype).max + 1)
    advice = "; if rounding is meant, declare the field with round=True" if is_float(dtype) else ""
    _refuse_any(array, changed, f"is not exact in {dtype}{advice}")
    return result


def _check_range(array: Array, dtype: np.dtype[Any]) -> None:
    """A wrapped integer can survive the cast back, so the range is checked on Python numbers."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for value in (array.min().item(), array.max().item()):
        if not low <= value <= high:
            raise RefusedError(f"the value {value} is outside the range of {dtype}")


def _refuse_any(array: Array, wrong: Array, why: str) -> None:
    if wrong.any():
        raise RefusedError(f"the value {array[wrong].flat[0]} {why}")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def strides(shape: Sequence[int]) -> Shape:
    """Row-major strides, in items."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def groups(values: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct integer in ascending order, with the places where it stands."""
    order = np.argsort(values, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(values) else ():
        yield values.item(places[0]), places


def shared(
    mask: Array, dims: Sequence[str], onto: Sequence[str], shape: Shape, reduce: Callable[..., Any]
) -> Array:
    """A bool [*dims] as [*onto] of this shape. Other dimensions are reduced, and new labels are False."""
    kept = [dim for dim in dims if dim in onto]
    mask = np.asarray(reduce(mask, axis=tuple(at for at, dim in enumerate(dims) if dim not in onto)))
    sizes = [shape[onto.index(dim)] for dim in kept]
    fitted, both = (
        np.zeros(sizes, bool),
        tuple(slice(min(pair)) for pair in zip(sizes, mask.shape, strict=True)),
    )
    fitted[both] = mask[both]
    return np.broadcast_to(spread(fitted, kept, onto), shape)


def spread(values: Array, dims: Sequence[str], wider: Sequence[str]) -> Array:
    """A view of [*dims] that broadcasts against [*wider]."""
    ordered = values.transpose([dims.index(dim) for dim in wider if dim in dims])
    return np.expand_dims(ordered, [place for place, dim in enumerate(wider) if dim not in dims])


def round_mantissa(array: Array, dtype: np.dtype[Any], bits: int) -> Array:
    """A copy in a float type with only that many mantissa bits, rounded to nearest even. Refuses overflow."""
    # It is rounded once, in a type that holds it exactly. The cast after that changes only subnormals.
    exact = (
        dtype
        if array.dtype == dtype
        else np.dtype(np.float32 if array.itemsize <= 2 or array.dtype == np.float32 else np.float64)
    )
    values = array.astype(exact, order="C", copy=False).reshape(-1)
    if (spare := ml_dtypes.finfo(exact).nmant - bits) <= 0:
        return cast(array, dtype, rounding=True)
    codes = values.view(f"u{exact.itemsize}")
    rounded = codes >> spare
    rounded &= 1
    rounded += codes
    rounded += (1 << spare - 1) - 1
    rounded &= ~codes.dtype.type((1 << spare) - 1)
    result = rounded.view(exact)
    if not (all_finite(values) and all_finite(result)):
        finite = np.isfinite(values)
        _refuse_any(values, finite & ~np.isfinite(result), f"overflows {dtype} when rounded to {bits} bits")
        result[~finite] = values[~finite]
    result = result.reshape(array.shape)
    return result if exact == dtype else cast(result, dtype, rounding=True)
