"""Blosc-1 frames, written directly so that each byte plane gets the treatment that suits it.

Only the high byte of an activation compresses, and only by entropy coding. Stock Blosc searches every plane
for repeats, which is slower and larger. Any Blosc decoder reads these frames.
"""

from __future__ import annotations

import multiprocessing
import struct
import threading
from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np
import zstandard
from numcodecs import blosc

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
_JOINED_BYTES = 8 << 20  # Blosc needs several times a block's memory, and tiny frames can hold a lot


Parts = list[Any]
"""Buffers of bytes, yet to be joined."""


class BadFrame(ValueError):
    """The bytes are not a frame of the expected tile."""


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


def decode(frame: memoryview, tile_bytes: int, out: memoryview) -> None:
    """Fill `out` with the tile's leading bytes, decoding only their blocks. Overwrites the frame's header."""
    if len(frame) < _HEADER.size:
        raise BadFrame("the frame is shorter than its header")
    _, _, flags, _, plain_bytes, block_bytes, frame_bytes = _HEADER.unpack_from(frame)
    # Blosc trusts these sizes, and would leave part of `out` unwritten for a frame that is too short.
    if plain_bytes != tile_bytes or frame_bytes != len(frame) or not 0 < block_bytes <= tile_bytes:
        raise BadFrame("the frame's sizes are not those of the tile")
    wanted = len(out)
    if flags & _COPIED:
        if frame_bytes != tile_bytes + _HEADER.size:
            raise BadFrame("the frame's sizes are not those of the tile")
        out[:] = frame[_HEADER.size : _HEADER.size + wanted]
        return
    target = out
    if wanted != tile_bytes:
        covered = min(tile_bytes, -(-wanted // block_bytes) * block_bytes)
        _INT.pack_into(frame, 4, covered)
        target = out if covered == wanted else np.empty(covered, np.uint8).data
    try:
        blosc.decompress(frame, target)
    except (RuntimeError, ValueError) as error:
        raise BadFrame(str(error)) from error
    if target is not out:
        out[:] = target[:wanted]


def decode_together(
    content: memoryview,
    starts: Array,
    sizes: Array,
    dtype: np.dtype[Any],
    tile_bytes: int,
    outs: Sequence[memoryview],
) -> bool:
    """`decode` many small frames in `content` by one call, or return False if they do not allow it.

    Setting Blosc up takes longer than decoding a few kilobytes. Joined zstd frames are one zstd stream, so
    the first blocks of many frames, joined plane by plane, are one block.
    """
    size, ends = dtype.itemsize, starts + sizes
    if sizes.min() < _HEADER.size + _INT.size:
        return False
    words = np.ndarray(len(content) - 3, "<u4", content, strides=(1,))
    kind, plain, block, stored, first = words[starts + np.arange(0, 20, 4)[:, None]].astype(np.int64)
    sound = (plain == tile_bytes) & (stored == sizes) & (block <= tile_bytes) & (block % size == 0)
    split = (kind == _INT.unpack(bytes([2, 1, _ZSTD | _SHUFFLED, size]))[0]) & (block >= _SPLIT_ITEMS * size)
    if not (sound & split & (block == list(map(len, outs)))).all():
        return False
    at, total = starts + first, int(block.sum())
    if total > _JOINED_BYTES and (half := len(outs) // 2):
        halves = slice(half), slice(half, None)
        return all(decode_together(content, starts[x], sizes[x], dtype, tile_bytes, outs[x]) for x in halves)
    streams: Parts = []
    for _ in range(size):
        lengths = words[np.minimum(at, len(words) - 1)]
        begin, at = at + _INT.size, at + _INT.size + lengths
        if (at > ends).any() or not ((lengths * size == block).all() or (lengths * size < block).all()):
            return False
        streams.append(_INT.pack(int(lengths.sum())))
        streams += [content[a:b] for a, b in zip(begin.tolist(), at.tolist(), strict=True)]
    body = b"".join(streams)
    head = _HEADER.pack(2, 1, _ZSTD | _SHUFFLED, size, total, total, _HEADER.size + _INT.size + len(body))
    joined = np.empty(total, np.uint8).data
    try:
        blosc.decompress(b"".join([head, _INT.pack(_HEADER.size + _INT.size), body]), joined)
    except (RuntimeError, ValueError):
        return False
    start = 0
    for out in outs:
        out[:] = joined[start : (start := start + len(out))]
    return True


def _start_blosc() -> None:
    """Blosc's first call makes a multiprocessing lock, which would fix the user's start method."""
    method = multiprocessing.get_start_method(allow_none=True)
    blosc.decompress(encode(np.zeros(1, np.uint8), 1))
    multiprocessing.set_start_method(method, force=True)


_start_blosc()
