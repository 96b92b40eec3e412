"""Blosc-1 frames, written directly so that each byte plane gets the treatment that suits it.

Only the high byte of an activation compresses, and only by entropy coding. Stock Blosc searches every plane
for repeats, which is slower and larger. Any Blosc decoder reads these frames.
"""

from __future__ import annotations

import struct
import threading
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np
import zstandard

from prefeat.common.arrays import Array, as_bytes, is_float
from prefeat.store.schema.dtypes import fill_value

# Format, codec format, flags, item bytes, tile bytes, block bytes and frame bytes.
_HEADER = struct.Struct("<4B3I")
_INT = struct.Struct("<I")
_SHUFFLED, _COPIED, _UNSPLIT, _ZSTD = 0x01, 0x02, 0x10, 0x80

_SPLIT_ITEMS = 128  # c-blosc keeps a stream per byte plane only in full blocks of at least this many items
_BLOCK_BYTES = 512 << 10
_MIN_BLOCKS, _MAX_BLOCKS = 4, 128
_DATA_BYTES_PER_BLOCK = 64  # each block has an offset of 4 bytes, which must not outweigh a tiny cell
_COPY_BYTES = 512  # up to here a frame's own overhead eats what compression would gain


Parts = list[Any]
"""Buffers of bytes, yet to be joined."""


class _Compressors(threading.local):
    def __init__(self) -> None:
        no_search = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
        )
        self.entropy = zstandard.ZstdCompressor(compression_params=no_search)
        self.general = zstandard.ZstdCompressor(level=1)


_compressors = _Compressors()


def _stream(plain: Any, compressor: zstandard.ZstdCompressor | None) -> Parts:
    """A length and the bytes. A length equal to the plain one tells the decoder that they are stored."""
    packed = compressor.compress(plain) if compressor else plain
    kept = packed if len(packed) < len(plain) else plain
    return [_INT.pack(len(kept)), kept]


def _compresses(plane: Array) -> bool:
    """Whether a mantissa plane holds padding or repeats, judged from a sample."""
    sample = plane[:: 64 if len(plane) >= 1 << 15 else max(1, len(plane) // 512)].tobytes()
    return len(_compressors.general.compress(sample)) < 0.9 * len(sample)


def _plane(items: Array, byte: int) -> Array:
    """One byte of each item. NumPy narrows integers many times faster than it copies with a stride."""
    plane = np.empty(len(items), np.uint8)
    shifted = as_bytes(items)[byte:]
    plane[:-1] = shifted[: items.nbytes - items.itemsize].view(f"<u{items.itemsize}")
    plane[-1] = shifted[items.nbytes - items.itemsize]
    return plane


def _block(items: Array, flags: int, *, padding: bool = False, rounded: bool = False) -> Parts:
    size = items.itemsize
    if not flags & _SHUFFLED:
        return _stream(as_bytes(items), _compressors.general if padding else None)
    if flags & _UNSPLIT:
        return _stream(as_bytes(items).reshape(-1, size).T.tobytes(), _compressors.general)
    noisy = is_float(items.dtype) and not padding
    parts = []
    for byte in range(size):
        plane = _plane(items, byte)
        if noisy and (rounded or byte == size - 1):
            parts += _stream(plane, _compressors.entropy)
        else:
            parts += _stream(plane, _compressors.general if not noisy or _compresses(plane) else None)
    return parts


@lru_cache(maxsize=4096)
def _padding_block(dtype: np.dtype[Any], count: int, flags: int) -> Parts:
    return _block(np.full(count, fill_value(dtype)), flags, padding=True)


def pad(items: Array, count: int) -> Array:
    """The flat `items`, followed by fill values up to `count`."""
    if len(items) == count:
        return items
    return np.concatenate([items, np.full(count - len(items), fill_value(items.dtype))])


def encode(items: Array, tile_items: int, *, stored: bool = False, rounded: bool = False) -> bytes:
    """The frame of a tile that starts with the flat `items` and is padded to `tile_items`.

    Blocks end where the data ends, so a reader can decode the data alone, straight into its place.
    All full blocks of padding share one body. With `stored`, only the padding is compressed.
    `rounded` says that the low bytes too have few values, and so are worth entropy coding.
    """
    size, tile_bytes = items.itemsize, tile_items * items.itemsize
    if tile_bytes <= _COPY_BYTES:
        header = _HEADER.pack(2, 1, _ZSTD | _COPIED, size, tile_bytes, tile_bytes, tile_bytes + _HEADER.size)
        return header + pad(items, tile_items).tobytes()
    most_blocks = min(_MAX_BLOCKS, max(_MIN_BLOCKS, items.nbytes // _DATA_BYTES_PER_BLOCK))
    if len(items) < tile_items // most_blocks:
        items, stored = pad(items, tile_items // most_blocks), False  # its padding shares its block
    data_blocks = gcd(len(items), 1 << ((items.nbytes - 1) // _BLOCK_BYTES).bit_length())
    block_items = len(items) // data_blocks
    padding_blocks, leftover = divmod(tile_items - len(items), block_items)
    # c-blosc2 goes by this flag alone, where c-blosc also knows that short blocks are not split.
    flags = _UNSPLIT if stored else _SHUFFLED if block_items >= _SPLIT_ITEMS else _SHUFFLED | _UNSPLIT
    bodies = [(_block(block, flags, rounded=rounded), 1) for block in items.reshape(data_blocks, -1)]
    if padding_blocks:
        bodies.append((_padding_block(items.dtype, block_items, flags), padding_blocks))
    if leftover:
        bodies.append((_padding_block(items.dtype, leftover, flags | _UNSPLIT), 1))
    end, starts = _HEADER.size + _INT.size * sum(uses for _, uses in bodies), []
    for body, uses in bodies:
        starts.append(_INT.pack(end) * uses)
        end += sum(map(len, body))
    header = _HEADER.pack(2, 1, _ZSTD | flags, size, tile_bytes, block_items * size, end)
    return b"".join([header, *starts, *(part for body, _ in bodies for part in body)])


def max_frame_bytes(tile_bytes: int) -> int:
    return tile_bytes + (64 << 10)
