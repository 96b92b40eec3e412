"""The arrays that a read is planned in, as Python and the compiled loops both see them."""

from __future__ import annotations

import enum

import numpy as np


def _row(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


BOX = _row("start", "count", "step")
"""What is read of a cell along one tensor axis."""

AXIS = _row("tile", "tiles", "size", "step")
"""A tensor axis: a tile's size, a cell's tiles, and a cell's size and step in bytes in the output."""

SHARD = _row("places", "crcs", "tiles", "descriptor")
"""An open file: the addresses and the length of its index's arrays, and its descriptor or `IN_MEMORY`."""

READ = _row("cell", "tile", "descriptor", "offset", "size", "crc")
"""One stored tile: its number in its cell, or `PADDING`, and where its bytes are."""

PADDING = -1
"""In the place of a tile: fill what the cell's box leaves of its place in the output."""

IN_MEMORY = -1
"""In the place of a descriptor: Python fetches the tile, and then its offset is its address."""

RUN_BYTES = 256 << 10
"""Tiles that follow each other in a file are read together, up to this size."""

PAGE_BYTES = 4096


class Outcome(enum.IntEnum):
    DONE = 0
    UNREAD = 1
    BAD_CHECKSUM = 2
    BAD_HEADER = 3
    BAD_STREAM = 4
