"""What each choice of `keep_bits` would do to some values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from prefeat.common.arrays import Array, ceil_div, round_mantissa
from prefeat.common.errors import RefusedError
from prefeat.store.format.codec import encode

_SAMPLE_ITEMS = 1 << 21
_TILE_ITEMS = 1 << 18


class Rounding(NamedTuple):
    keep_bits: int | None
    """None for the exact values."""
    size: float
    """The compressed share of the raw bytes."""
    error: float
    """The norm of the change, as a share of that of the values."""


def try_roundings(cells: Iterable[Array], choices: Sequence[int] = (5, 3, 1)) -> list[Rounding]:
    """From the first two million finite values of cells of one float type. Empty if there are none."""
    parts, count = [], 0
    for cell in cells:
        parts.append(cell[np.isfinite(cell)][: _SAMPLE_ITEMS - count])
        if (count := count + len(parts[-1])) >= _SAMPLE_ITEMS:
            break
    if not count:
        return []
    values = np.concatenate(parts)
    exact, found = values.astype(np.float64), []
    for bits in (None, *choices):
        with suppress(RefusedError):  # it would overflow
            kept = values if bits is None else round_mantissa(values, values.dtype, bits)
            tiles = np.array_split(kept, ceil_div(count, _TILE_ITEMS))
            size = sum(len(encode(tile, len(tile), rounded=bits is not None)) for tile in tiles)
            error = np.linalg.norm(kept.astype(np.float64) - exact) / (np.linalg.norm(exact) or 1)
            found.append(Rounding(bits, size / values.nbytes, float(error)))
    return found
