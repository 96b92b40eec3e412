"""Decoding part of a Blosc-1 frame, as docs/format.md describes it. Nothing in a frame is trusted."""

from __future__ import annotations

from prefeat.common.arrays import Array
from prefeat.store.read.native.calls import decompress, helper, memcpy, uint8_at, uint16_at, uint32_at
from prefeat.store.read.rows import Outcome

_HEADER_BYTES = 16
_VERSIONS = 0x0102
_SHUFFLED, _COPIED, _UNSPLIT, _ZSTD = 0x01, 0x02, 0x10, 0x80
_SPLIT_ITEMS = 128


@helper
def word(at: int) -> int:
    """The little-endian uint32 at any address."""
    parts = uint8_at(at)
    return int(parts[0] | parts[1] << 8 | parts[2] << 16 | parts[3] << 24)


@helper
def _interleave(planes: Array, item_bytes: int, first: int, count: int, out: int) -> None:
    """Join the bytes of `count` items from their planes. Each loop is one that LLVM vectorises."""
    if item_bytes == 1:
        memcpy(out, planes[0] + first, count)
    elif item_bytes == 2:
        low, high, pairs = uint8_at(planes[0] + first), uint8_at(planes[1] + first), uint16_at(out)
        for at in range(count):
            pairs[at] = low[at] | high[at] << 8
    else:
        words = uint32_at(out)
        for byte in range(0, item_bytes, 4):
            a, b = uint8_at(planes[byte] + first), uint8_at(planes[byte + 1] + first)
            c, d = uint8_at(planes[byte + 2] + first), uint8_at(planes[byte + 3] + first)
            if item_bytes == 4:
                for at in range(count):
                    words[at] = a[at] | b[at] << 8 | c[at] << 16 | d[at] << 24
            else:
                for at in range(count):
                    words[2 * at + byte // 4] = a[at] | b[at] << 8 | c[at] << 16 | d[at] << 24


@helper
def _find_planes(
    at: int, end: int, size: int, streams: int, count: int, planes: Array, room: int, decoder: int
) -> bool:
    """Put the addresses of a block's `count` planes in `planes`. Plain ones stay where they are."""
    stream_bytes, per_stream = size // streams, count // streams
    for stream in range(streams):
        if at + 4 > end or word(at) > end - at - 4:
            return False
        stored = word(at)
        plain = at + 4
        if stored != stream_bytes:
            plain = room + stream * stream_bytes
            if decompress(decoder, plain, stream_bytes, at + 4, stored) != stream_bytes:
                return False
        for plane in range(per_stream):
            planes[stream * per_stream + plane] = plain + plane * (size // count)
        at += 4 + stored
    return True


@helper
def decode(
    frame: int,
    frame_bytes: int,
    tile_bytes: int,
    item_bytes: int,
    start: int,
    stop: int,
    out: int,
    planes: Array,
    room: int,
    decoder: int,
) -> Outcome:
    """Write the tile's bytes from `start` to `stop` to `out`, decoding only their blocks.

    `room` has a tile's bytes to spare, and `planes` eight numbers.
    """
    if frame_bytes < _HEADER_BYTES:
        return Outcome.BAD_HEADER
    kind, block_bytes = word(frame), word(frame + 8)
    flags = kind >> 16 & 0xFF
    sized = word(frame + 4) == tile_bytes >= block_bytes > 0 and word(frame + 12) == frame_bytes
    known = kind & 0xFFFF == _VERSIONS and flags & ~(_SHUFFLED | _COPIED | _UNSPLIT) == _ZSTD
    if not sized or not known or kind >> 24 != item_bytes or block_bytes % item_bytes:
        return Outcome.BAD_HEADER
    if flags & _COPIED:
        if frame_bytes != tile_bytes + _HEADER_BYTES:
            return Outcome.BAD_HEADER
        memcpy(out, frame + _HEADER_BYTES + start, stop - start)
        return Outcome.DONE
    width = item_bytes if flags & _SHUFFLED else 1
    for block in range(start // block_bytes, (stop - 1) // block_bytes + 1):
        edge, listed = block * block_bytes, _HEADER_BYTES + 4 * block
        size = min(block_bytes, tile_bytes - edge)
        split = not flags & _UNSPLIT and size == block_bytes and size >= _SPLIT_ITEMS * item_bytes
        streams = item_bytes if split else 1
        if listed + 4 > frame_bytes or streams > width:
            return Outcome.BAD_HEADER
        at = frame + word(frame + listed)
        if not _find_planes(at, frame + frame_bytes, size, streams, width, planes, room, decoder):
            return Outcome.BAD_STREAM
        first, last = max(start, edge), min(stop, edge + size)
        _interleave(planes, width, (first - edge) // width, (last - first) // width, out + first - start)
    return Outcome.DONE
