"""The data types that a field may have."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from prefeat.common.arrays import Array, is_float
from prefeat.common.errors import UsageError

FLOATS = ("bfloat16", "float16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
ENCODED = ("text", "json", "bytes")
"""Types whose cells are Python values, kept as ragged uint8."""
DTYPE_NAMES = (*FLOATS, *INTEGERS, "bool", *ENCODED)


def dtype_name(dtype: object) -> str:
    """The name of a type given as a string, or as a NumPy or torch type."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise UsageError(f"unknown data type {name!r}; choose one of {', '.join(DTYPE_NAMES)}")
    return name


def stored_dtype(name: str) -> np.dtype[Any]:
    return np.dtype("uint8" if name in ENCODED else name)


@cache
def fill_value(dtype: np.dtype[Any]) -> Array:
    """What Zarr readers see in padding and in absent tiles, as a 0-d array."""
    return np.array(np.nan if is_float(dtype) else 0, dtype)
