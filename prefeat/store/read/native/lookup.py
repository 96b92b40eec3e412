"""The loops that plan a read: from cells to their shards, their boxes and their tiles."""

from __future__ import annotations

import numpy as np
from numba import boolean, int64

from prefeat.common.arrays import Array
from prefeat.store.read.native.calls import array_of, compiled, helper, int64_at, uint8_at, uint32_at
from prefeat.store.read.rows import AXIS, BOX, PADDING, READ, SHARD

_INTS, _TABLE, _FLAGS = array_of(np.int64), array_of(np.int64, 2), array_of(np.bool_)


@helper
def _same(keys: Array, first: int, second: int) -> bool:
    same = True
    for part in range(len(keys)):
        same &= keys[part, first] == keys[part, second]
    return same


@compiled(_TABLE, hold_gil=True)
def distinct(keys: Array) -> tuple[Array, Array]:
    """For the columns of `keys`: the number of each one's kind, and the first column of each kind."""
    count, size, found = keys.shape[1], 2, 0
    while size < 2 * count:
        size *= 2
    table, kinds, firsts = np.zeros(size, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    for column in range(count):
        at = 0
        for part in range(len(keys)):
            at = (at * 1000003 + keys[part, column] * 2654435761) & (size - 1)
        while table[at] and not _same(keys, firsts[table[at] - 1], column):
            at = (at + 1) & (size - 1)
        if not table[at]:
            firsts[found] = column
            found += 1
            table[at] = found
        kinds[column] = table[at] - 1
    return kinds, firsts[:found]


@compiled(_INTS, int64, int64, _INTS, _INTS, hold_gil=True)
def gather(addresses: Array, length: int, item_bytes: int, which: Array, places: Array) -> Array:
    """`arrays[which[i]][places[i]]`, of the uint8 or int64 arrays of `length` items at these addresses."""
    found = np.empty(len(which), np.int64)
    for row in range(len(which)):
        start, place = addresses[which[row]], places[row]
        if not 0 <= place < length:
            raise IndexError("a cell lies outside its shard")
        found[row] = uint8_at(start)[place] if item_bytes == 1 else int64_at(start)[place]
    return found


@helper
def _clip(place: int, size: int) -> int:
    return max(0, place + size) if place < 0 else min(place, size)


@compiled(_TABLE, array_of(np.int64, 3), _FLAGS, hold_gil=True)
def find_boxes(extents: Array, slices: Array, present: Array) -> tuple[Array, Array]:
    """What slices leave of cells, as BOX [cell, axis], and the least and most that is left, [2, axis].

    `slices` is [view, axis, (start, stop, step)], and each view has equally many of the cells.
    """
    boxes, limits = np.empty(extents.shape, BOX), np.zeros((2, extents.shape[1]), np.int64)
    first = True
    for cell in range(len(extents)):
        for axis in range(extents.shape[1]):
            size = extents[cell, axis] if present[cell] else 0
            start, stop, step = slices[cell // (len(extents) // len(slices)), axis]
            box = boxes[cell, axis]
            box["start"], box["step"] = _clip(start, size), step
            box["count"] = max(0, -((box["start"] - _clip(stop, size)) // step))
            if present[cell]:
                limits[0, axis] = box["count"] if first else min(limits[0, axis], box["count"])
                limits[1, axis] = max(limits[1, axis], box["count"])
        first &= not present[cell]
    return boxes, limits


@helper
def _tiles_spanned(box: Array, axis: Array) -> int:
    last = box["start"] + (box["count"] - 1) * box["step"]
    return last // axis["tile"] - box["start"] // axis["tile"] + 1 if box["count"] else 0


@helper
def _tile_number(boxes: Array, axes: Array, nth: int) -> int:
    """The number in its cell of the `nth` tile that a box spans, or -1 if the box steps over that one."""
    number, step = 0, 1
    for place in range(len(axes) - 1, -1, -1):
        box, axis = boxes[place], axes[place]
        spanned = _tiles_spanned(box, axis)
        along = box["start"] // axis["tile"] + nth % spanned
        edge = along * axis["tile"]
        if edge > box["start"] and (box["start"] - edge) % box["step"] >= axis["tile"]:
            return -1
        number, step, nth = number + along * step, step * axis["tiles"], nth // spanned
    return number


@compiled(array_of(BOX, 2), array_of(AXIS), _FLAGS, _INTS, _INTS, array_of(SHARD), boolean, hold_gil=True)
def cut(
    boxes: Array, axes: Array, present: Array, numbers: Array, which: Array, shards: Array, pad: bool
) -> tuple[Array, int, int]:
    """A READ for each tile that a box touches and each cell to pad; their bytes; and the most of one.

    The bytes are negative if a tile is not in its file's index. Then the last READ is that tile's.
    """
    spans, per_cell, most = np.empty(len(boxes), np.int64), 1, len(boxes) * pad
    for axis in axes:
        per_cell *= axis["tiles"]
    for cell in range(len(boxes)):
        spans[cell] = present[cell]
        for place in range(len(axes)):
            spans[cell] *= _tiles_spanned(boxes[cell, place], axes[place])
        most += spans[cell]
    reads, count, total, largest = np.zeros(most, READ), 0, 0, 0
    for cell in range(len(boxes)):
        short = not present[cell]
        for place in range(len(axes)):
            short |= boxes[cell, place]["count"] < axes[place]["size"]
        for nth in range(spans[cell]):
            tile = _tile_number(boxes[cell], axes, nth)
            if tile < 0:
                continue
            read, shard, at = reads[count], shards[which[cell]], numbers[cell] * per_cell + tile
            read["cell"], read["tile"], read["descriptor"] = cell, tile, shard["descriptor"]
            places = int64_at(shard["places"])
            count += 1
            if not 0 <= at < shard["tiles"] or places[2 * at] < 0:
                return reads[:count], -1, 0
            read["offset"], read["size"] = places[2 * at], places[2 * at + 1]
            read["crc"] = uint32_at(shard["crcs"])[at]
            total, largest = total + read["size"], max(largest, read["size"])
        if pad and short:
            reads[count]["cell"], reads[count]["tile"] = cell, PADDING
            count += 1
    return reads[:count], total, largest
