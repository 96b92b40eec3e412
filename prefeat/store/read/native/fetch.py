"""The loops that run a plan: read, check and decode each tile into its place, without the GIL.

Numba notices changes to this file only. After editing another of its folder, delete `__pycache__`.
"""

from __future__ import annotations

import os

import numpy as np
from numba import boolean, int64

from prefeat.common.arrays import Array
from prefeat.store.read.native.calls import (
    CAN_ADVISE,
    array_of,
    compiled,
    crc32c,
    fadvise,
    helper,
    pread,
    preadv,
    preadv2,
)
from prefeat.store.read.native.frames import decode, word
from prefeat.store.read.native.places import LOOP, copy_piece, find_piece, pad
from prefeat.store.read.rows import AXIS, BOX, IN_MEMORY, PADDING, PAGE_BYTES, READ, RUN_BYTES, Outcome

_CRC_BYTES = 4
_PROBES = 4
_NO_WAIT, _WILL_NEED = (os.RWF_NOWAIT, os.POSIX_FADV_WILLNEED) if CAN_ADVISE else (0, 0)


@helper
def _is_from_file(read: Array) -> bool:
    return bool(read["tile"] != PADDING and read["descriptor"] != IN_MEMORY)


@compiled(array_of(READ), hold_gil=True)
def is_cached(reads: Array) -> bool:
    """Whether a few of the tiles are in the page cache. Asking for all of them would not be free."""
    vector = np.zeros(3, np.int64)
    vector[0], vector[1] = vector.ctypes.data + 16, 1
    for row in range(0, len(reads) * CAN_ADVISE, max(1, len(reads) // _PROBES)):
        read = reads[row - (row > 0 and reads[row]["tile"] == PADDING)]
        middle = read["offset"] + read["size"] // 2
        if _is_from_file(read) and preadv2(read["descriptor"], vector.ctypes.data, 1, middle, _NO_WAIT) < 1:
            return False
    return True


@compiled(array_of(READ))
def advise(reads: Array) -> None:
    """Ask for all the tiles at once, since a disk serves many requests at a time."""
    for read in reads:
        if _is_from_file(read):
            fadvise(read["descriptor"], read["offset"], read["size"], _WILL_NEED)


@helper
def _run_end(reads: Array, row: int) -> int:
    """Where the tiles end that follow this one closely in its file."""
    first = reads[row]
    end = first["offset"] + first["size"]
    for later in range(row + 1, len(reads)):
        read = reads[later]
        if read["tile"] != PADDING:
            near = first["offset"] <= read["offset"] <= end + PAGE_BYTES
            stop = read["offset"] + read["size"]
            if read["descriptor"] != first["descriptor"] or not near or stop > first["offset"] + RUN_BYTES:
                break
            end = max(end, stop)
    return int(end)


@helper
def _read_in_place(read: Array, target: int, size: int, rest: int, vector: Array) -> Outcome:
    """Read the first `size` bytes of a raw tile to `target`, and the others to `rest`."""
    left = read["size"] - size
    vector[0], vector[1], vector[2], vector[3] = target, size, rest, left
    if preadv(read["descriptor"], vector.ctypes.data, 2, read["offset"]) != read["size"]:
        return Outcome.UNREAD
    found = crc32c(crc32c(0, target, size), rest, left - _CRC_BYTES)
    return Outcome.DONE if found == read["crc"] == word(rest + left - _CRC_BYTES) else Outcome.BAD_CHECKSUM


@compiled(array_of(READ), array_of(BOX, 2), array_of(AXIS), array_of(np.int64), boolean, *[int64] * 5)
def run(
    reads: Array,
    boxes: Array,
    axes: Array,
    targets: Array,
    framed: bool,
    item_bytes: int,
    fill: int,
    align: int,
    scratch: int,
    decoder: int,
) -> tuple[int, int]:
    """Returns the `Outcome`, and the row that it ended at. `targets` has each cell's address in the output.

    Files are read in multiples of `align`. `scratch` is so aligned, and holds two tiles and a run of reads.
    """
    tile_bytes = item_bytes
    for axis in axes:
        tile_bytes *= axis["tile"]
    loops, numbers = np.empty(len(axes), LOOP), np.empty(8, np.int64)
    plain, room, held = scratch, scratch + tile_bytes, scratch + -(-2 * tile_bytes // PAGE_BYTES) * PAGE_BYTES
    held_file, held_start, held_end = IN_MEMORY, 0, 0
    for row in range(len(reads)):
        read = reads[row]
        box, target, offset, size = boxes[read["cell"]], targets[read["cell"]], read["offset"], read["size"]
        if read["tile"] == PADDING:
            pad(box, axes, target, fill, item_bytes)
            continue
        start, stop, place, run_bytes, depth = find_piece(box, axes, read["tile"], item_bytes, loops)
        file, stored = read["descriptor"], offset
        if file != IN_MEMORY:
            if not (framed or start or depth) and align == 1 and 8 * size > RUN_BYTES:
                outcome = _read_in_place(read, target + place, stop, held, numbers)
                if outcome != Outcome.DONE:
                    return outcome.value, row
                held_file = IN_MEMORY
                continue
            if file != held_file or offset < held_start or offset + size > held_end:
                held_file, held_start = file, offset // align * align
                wanted = -((held_start - _run_end(reads, row)) // align) * align
                held_end = held_start + pread(file, held, wanted, held_start)
                if offset + size > held_end:
                    return Outcome.UNREAD.value, row
            stored = held + offset - held_start
        size -= _CRC_BYTES
        if not crc32c(0, stored, size) == read["crc"] == word(stored + size):
            return Outcome.BAD_CHECKSUM.value, row
        if framed:
            out = plain if depth else target + place
            outcome = decode(stored, size, tile_bytes, item_bytes, start, stop, out, numbers, room, decoder)
            if outcome != Outcome.DONE:
                return outcome.value, row
        if depth or not framed:
            copy_piece(plain if framed else stored + start, target + place, run_bytes, loops, depth)
    return Outcome.DONE.value, len(reads)
