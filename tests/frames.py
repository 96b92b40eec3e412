"""Handing one frame to the compiled read loop, as if a file held it."""

import numpy as np

from prefeat.store.read import native, rows
from prefeat.store.storage.file import CRC, with_crc

DECODER, _KEPT = native.new_decoder()
GUARD = 64


def decode(frame, tile_items, out, start=0):
    """Fill the flat array `out` with the tile's items from `start` on. False if the frame is refused."""
    stored = with_crc(bytes(frame))
    read = (0, 0, rows.IN_MEMORY, native.address(stored), len(stored), CRC.unpack(stored[-4:])[0])
    scratch = np.zeros(2 * tile_items * out.itemsize + GUARD, np.uint8)
    guarded = np.concatenate([out.view(np.uint8), np.zeros(GUARD, np.uint8)])
    outcome, _ = native.run(
        np.array([read], rows.READ),
        np.array([[(start, len(out), 1)]], rows.BOX),
        np.array([(tile_items, 1, len(out), out.itemsize)], rows.AXIS),
        np.array([guarded.ctypes.data]),
        *(True, out.itemsize, 0, 1, scratch.ctypes.data, DECODER),
    )
    assert not scratch[-GUARD:].any() and not guarded[-GUARD:].any()
    out.view(np.uint8)[:] = guarded[:-GUARD]
    return outcome == rows.Outcome.DONE
