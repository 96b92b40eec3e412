"""Where the part of a box that lies in one tile belongs in the output, and what is left to pad."""

from __future__ import annotations

import numpy as np

from prefeat.common.arrays import Array
from prefeat.store.read.native.calls import helper, memcpy, memset, uint8_at

LOOP = np.dtype([(name, np.int64) for name in ("count", "source_step", "target_step")])
"""One of the nested loops of a copy, innermost first. Steps are in bytes."""


@helper
def find_piece(boxes: Array, axes: Array, tile: int, item_bytes: int, loops: Array) -> tuple[int, ...]:
    """Fill `loops` for copying the piece out of the tile, in runs that are as long as they can be.

    Returns its first byte in the tile, one past its last, its first in the output, a run's bytes, and the
    number of loops, which is 0 if it is one run.
    """
    start, reach, target, run_bytes, depth, source_step = 0, item_bytes, 0, item_bytes, 0, item_bytes
    for place in range(len(axes) - 1, -1, -1):
        box, axis = boxes[place], axes[place]
        edge = tile % axis["tiles"] * axis["tile"]
        before = max(0, -((box["start"] - edge) // box["step"]))
        first = box["start"] + before * box["step"] - edge
        count = min(box["count"] - before, -((first - axis["tile"]) // box["step"]))
        step = source_step * box["step"] if count > 1 else 0
        start, target = start + first * source_step, target + before * axis["step"]
        reach += (count - 1) * step
        if not depth and step == run_bytes == axis["step"]:
            run_bytes *= count
        elif count > 1:
            loop = loops[depth]
            loop["count"], loop["source_step"], loop["target_step"] = count, step, axis["step"]
            depth += 1
        tile, source_step = tile // axis["tiles"], source_step * axis["tile"]
    return start, start + reach, target, run_bytes, depth


@helper
def copy_piece(source: int, target: int, run_bytes: int, loops: Array, depth: int) -> None:
    if not depth:
        memcpy(target, source, run_bytes)
        return
    inner, turns = loops[0], 1
    for level in range(1, depth):
        turns *= loops[level]["count"]
    for turn in range(turns):
        read, write, rest = source, target, turn
        for level in range(1, depth):
            loop = loops[level]
            read += rest % loop["count"] * loop["source_step"]
            write += rest % loop["count"] * loop["target_step"]
            rest //= loop["count"]
        for at in range(inner["count"]):
            memcpy(write + at * inner["target_step"], read + at * inner["source_step"], run_bytes)


@helper
def _fill(target: int, size: int, fill: int, item_bytes: int) -> None:
    """`fill` holds an item's bytes, as a little-endian number."""
    if not fill or not size:
        memset(target, 0, size)
        return
    first, done = uint8_at(target), item_bytes
    for byte in range(item_bytes):
        first[byte] = fill >> 8 * byte & 0xFF
    while done < size:
        memcpy(target + done, target, min(done, size - done))
        done *= 2


@helper
def pad(boxes: Array, axes: Array, target: int, fill: int, item_bytes: int) -> None:
    """Fill what a box leaves of a C-contiguous cell. Only a cell that is absent can have no axes."""
    if not len(axes):
        _fill(target, item_bytes, fill, item_bytes)
    inside = 1
    for place in range(len(axes)):
        count, axis = boxes[place]["count"], axes[place]
        for turn in range(inside if count < axis["size"] else 0):
            write, rest = target + count * axis["step"], turn
            for outer in range(place - 1, -1, -1):
                write += rest % boxes[outer]["count"] * axes[outer]["step"]
                rest //= boxes[outer]["count"]
            _fill(write, (axis["size"] - count) * axis["step"], fill, item_bytes)
        inside *= count
