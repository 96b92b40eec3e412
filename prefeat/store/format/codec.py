"""Blosc-1 frames, written directly so that each byte plane gets the treatment that suits it.

Only the high byte of an activation compresses, and only by entropy coding. Stock Blosc searches every plane
for repeats, which is slower and larger. Any Blosc decoder reads these frames.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np
import zstandard
from zstandard._cffi import ffi, lib as zstd

from prefeat.common.arrays import Array, as_bytes, is_float
from prefeat.store.schema.dtypes import fill_value

# Format, codec format, flags, item bytes, tile bytes, block bytes and frame bytes.
_HEADER = struct.Struct("<4B3I")
_INT = struct.Struct("<I")
_SHUFFLED, _COPIED, _UNSPLIT, _ZSTD = 0x01, 0x02, 0x10, 0x80

_SPLIT_ITEMS = 128  # c-blosc keeps a stream per byte plane only in full blocks of at least this many items
_BLOCK_BYTES = 512 << 10
_SAMPLED_BYTES = 16 << 10  # in a shorter plane, looking for runs costs more than the search does
_MIN_BLOCKS, _MAX_BLOCKS = 4, 128
_DATA_BYTES_PER_BLOCK = 64  # each block has an offset of 4 bytes, which must not outweigh a tiny cell
_COPY_BYTES = 512  # up to here a frame's own overhead eats what compression would gain


Parts = list[Any]
"""Buffers of bytes, yet to be joined."""
Compress = Callable[[Any], Any]

_HUFFMAN_ALONE = {
    zstd.ZSTD_c_strategy: zstd.ZSTD_fast,
    zstd.ZSTD_c_targetLength: 1 << 17,  # the search steps over a whole block
    zstd.ZSTD_c_hashLog: 6,
    zstd.ZSTD_c_windowLog: 17,
    zstd.ZSTD_c_experimentalParam5: 1,  # ZSTD_c_literalCompressionMode, which that step would turn off
}


class _Compressors(threading.local):
    def __init__(self) -> None:
        little_search = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
        )
        self.runs: Compress = zstandard.ZstdCompressor(compression_params=little_search).compress
        self.general: Compress = zstandard.ZstdCompressor(level=1).compress
        # Only zstd's own interface can turn the search off and leave Huffman coding on.
        self._context = ffi.gc(zstd.ZSTD_createCCtx(), zstd.ZSTD_freeCCtx)
        for name, value in _HUFFMAN_ALONE.items():
            zstd.ZSTD_CCtx_setParameter(self._context, name, value)

    def entropy(self, plain: Array) -> Any:
        """Gives `plain` itself if it does not shrink."""
        packed = np.empty(len(plain), np.uint8)
        source, target = ffi.from_buffer(plain), ffi.from_buffer(packed)
        size = zstd.ZSTD_compress2(self._context, target, len(packed), source, len(plain))
        return packed[:size] if size < len(plain) else plain  # an error is a huge number


_compressors = _Compressors()


def _stream(plain: Any, compress: Compress | None) -> Parts:
    """A length and the bytes. A length equal to the plain one tells the decoder that they are stored."""
    packed = compress(plain) if compress else plain
    kept = packed if len(packed) < len(plain) else plain
    return [_INT.pack(len(kept)), kept]


def _compresses(plane: Array) -> bool:
    """Whether a mantissa plane holds padding or repeats, judged from a sample."""
    sample = plane[:: 64 if len(plane) >= 1 << 15 else max(1, len(plane) // 512)].tobytes()
    return len(_compressors.general(sample)) < 0.9 * len(sample)


def _has_runs(plane: Array) -> bool:
    """Whether a plane holds long runs of one byte, as zeros and padding give, judged from a sample."""
    words = plane[: len(plane) // 8 * 8].view("<u8")
    step = max(1, len(words) // 256)
    return bool(np.count_nonzero(words[:-1:step] == words[1::step]) > len(words) // step // 16)


def _plane(items: Array, byte: int) -> Array:
    """One byte of each item. NumPy narrows integers many times faster than it copies with a stride."""
    plane = np.empty(len(items), np.uint8)
    shifted = as_bytes(items)[byte:]
    plane[:-1] = shifted[: items.nbytes - items.itemsize].view(f"<u{items.itemsize}")
    plane[-1] = shifted[items.nbytes - items.itemsize]
    return plane


def _blocks(blocks: Array, flags: int, *, padding: bool = False, rounded: bool = False) -> list[Parts]:
    """The streams of each row of [block, item]."""
    size, items = blocks.itemsize, blocks.reshape(-1)
    if not flags & _SHUFFLED:
        return [_stream(as_bytes(block), _compressors.general if padding else None) for block in blocks]
    if flags & _UNSPLIT:
        return [_stream(as_bytes(x).reshape(-1, size).T.tobytes(), _compressors.general) for x in blocks]
    noisy = is_float(blocks.dtype) and not padding
    found: list[Parts] = [[] for _ in blocks]
    for byte in range(size):
        plane = _plane(items, byte)
        compress: Compress | None
        if noisy and (rounded or byte == size - 1):
            searched = len(plane) < _SAMPLED_BYTES or _has_runs(plane)
            compress = _compressors.runs if searched else _compressors.entropy
        else:
            compress = _compressors.general if not noisy or _compresses(plane) else None
        for parts, row in zip(found, plane.reshape(len(blocks), -1), strict=True):
            parts += _stream(row, compress)
    return found


@lru_cache(maxsize=4096)
def _padding_block(dtype: np.dtype[Any], count: int, flags: int) -> Parts:
    return _blocks(np.full((1, count), fill_value(dtype)), flags, padding=True)[0]


def pad(items: Array, count: int) -> Array:
    """The items, followed by fill values up to `count` along the last axis."""
    if items.shape[-1] == count:
        return items
    padded = np.full((*items.shape[:-1], count), fill_value(items.dtype))
    padded[..., : items.shape[-1]] = items
    return padded


def encode(items: Array, tile_items: int, *, stored: bool = False, rounded: bool = False) -> bytes:
    """The frame of a tile that starts with the flat `items` and is padded to `tile_items`."""
    return encode_many(items[None], tile_items, stored=stored, rounded=rounded)[0]


def encode_many(tiles: Array, tile_items: int, *, stored: bool = False, rounded: bool = False) -> list[bytes]:
    """A frame for each row of C-contiguous [tile, item], padded to `tile_items`.

    Blocks end where the data ends, so a reader can decode the data alone, straight into its place.
    All full blocks of padding share one body. With `stored`, only the padding is compressed.
    `rounded` says that the low bytes too have few values, and so are worth entropy coding.
    """
    size, tile_bytes = tiles.itemsize, tile_items * tiles.itemsize
    if tile_bytes <= _COPY_BYTES:
        header = _HEADER.pack(2, 1, _ZSTD | _COPIED, size, tile_bytes, tile_bytes, tile_bytes + _HEADER.size)
        return [header + tile.tobytes() for tile in pad(tiles, tile_items)]
    most_blocks = min(_MAX_BLOCKS, max(_MIN_BLOCKS, tiles.shape[1] * size // _DATA_BYTES_PER_BLOCK))
    if tiles.shape[1] < tile_items // most_blocks:
        tiles, stored = pad(tiles, tile_items // most_blocks), False  # the padding shares their block
    items = tiles.shape[1]
    data_blocks = gcd(items, 1 << ((items * size - 1) // _BLOCK_BYTES).bit_length())
    block_items = items // data_blocks
    padding_blocks, leftover = divmod(tile_items - items, block_items)
    # c-blosc2 goes by this flag alone, where c-blosc also knows that short blocks are not split.
    flags = _UNSPLIT if stored else _SHUFFLED if block_items >= _SPLIT_ITEMS else _SHUFFLED | _UNSPLIT
    padding = []
    if padding_blocks:
        padding.append((_padding_block(tiles.dtype, block_items, flags), padding_blocks))
    if leftover:
        padding.append((_padding_block(tiles.dtype, leftover, flags | _UNSPLIT), 1))
    blocks = [(body, 1) for body in _blocks(tiles.reshape(-1, block_items), flags, rounded=rounded)]
    first = _HEADER.size + _INT.size * (data_blocks + padding_blocks + bool(leftover))

    def frame(bodies: Sequence[tuple[Parts, int]]) -> bytes:
        """From each body, with the number of blocks that use it."""
        end, starts, parts = first, [], []
        for body, uses in bodies:
            starts.append(_INT.pack(end) * uses)
            parts += body
            end += sum(map(len, body))
        return b"".join(
            [_HEADER.pack(2, 1, _ZSTD | flags, size, tile_bytes, block_items * size, end), *starts, *parts]
        )

    return [frame(blocks[at : at + data_blocks] + padding) for at in range(0, len(blocks), data_blocks)]


def max_frame_bytes(tile_bytes: int) -> int:
    return tile_bytes + (64 << 10)
