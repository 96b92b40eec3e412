"""How long a video file should be, by its container's framing.

FFmpeg ends most cut files without an error, and the lower count of frames moves the window. Each function
says how many of 100 random cuts do so without it (`python benchmarks/video.py --cuts`). MediaInfo 24.12 is no
substitute: it found no cut in FLV, ASF, IVF, Ogg, Y4M, GIF or DV, and called a whole live Matroska file cut.
"""

import re
import struct
from collections.abc import Callable
from functools import partial

from prefeat.processing.video.elements import SEGMENT, Read, boxes, ebml

_HEAD_BYTES = 1024
_MXF_KEY = b"\x06\x0e\x2b\x34"


def declared_size(read: Read, size: int) -> int:
    """The least size in bytes that the container's framing implies, or 0 where it says nothing."""
    head = read(0, _HEAD_BYTES)
    return next((f(read, size) for start, f in _CONTAINERS.items() if re.match(start, head, re.DOTALL)), 0)


def _walk(length_of: Callable[[bytes], int], read: Read, size: int, *, at: int = 0) -> int:
    """Where a chain of elements ends. `length_of` takes an element's first bytes, and gives 0 for none."""
    while at < size and (length := length_of(read(at, _HEAD_BYTES))):
        at += length
    return at


def _whole_blocks(block_bytes: int, read: Read, size: int) -> int:
    """94 to 100 in transport streams and DV."""
    return size + -size % block_bytes


def _mp4_size(read: Read, size: int) -> int:
    """2 in a fragmented file, and in any the cuts between two frames."""
    # Cameras append trailers that are no boxes, so only the boxes that matter may overrun.
    return max(
        (box.end for box in boxes(read, 0, size) if box.kind in (b"mdat", b"moov", b"moof")), default=0
    )


def _matroska_size(read: Read, size: int) -> int:
    """All 100."""
    end = 0
    for element in ebml(read, 0, size):
        end = element.end
        if element.kind == SEGMENT:  # It holds everything.
            break
    return end


def _riff_chunk(head: bytes) -> int:
    """6 in AVI, and the cuts between two frames."""
    length = int.from_bytes(head[4:8], "little")
    written_to_a_pipe = length == 0xFFFFFFFF
    return 8 + length if head.startswith(b"RIFF") and not written_to_a_pipe else 0


def _flv_size(read: Read, size: int) -> int:
    """About 10."""

    def tag(head: bytes) -> int:  # From the four bytes before it.
        return 15 + int.from_bytes(head[5:8]) if head[4] in (8, 9, 18) else 0

    stated = re.search(b"\0\x08filesize\0(.{8})", read(0, _HEAD_BYTES), re.DOTALL)
    (total,) = struct.unpack(">d", stated[1]) if stated else (0,)
    end = _walk(tag, read, size, at=9)
    # Tools that edit the metadata leave the total a little off.
    return int(total) if end + _HEAD_BYTES < total < 1 << 60 else end


def _ivf_frame(head: bytes) -> int:
    """1: a cut inside a frame's header."""
    return 12 + int.from_bytes(head[:4], "little")


def _ogg_page(head: bytes) -> int:
    """All 100."""
    return 27 + head[26] + sum(head[27 : 27 + head[26]]) if head.startswith(b"OggS") else 0


def _mxf_size(read: Read, size: int) -> int:
    """60."""

    def triplet(head: bytes) -> int:
        more = head[16] & 0x7F if head[16] & 0x80 else 0
        length = int.from_bytes(head[17 : 17 + more]) if more else head[16]
        return 17 + more + length if head.startswith(_MXF_KEY) else 0

    (first,) = read(16, 1)
    footer = int.from_bytes(read(17 + (first & 0x7F if first & 0x80 else 0) + 24, 8))
    return max(_walk(triplet, read, size), footer + 1)


def _asf_size(read: Read, size: int) -> int:
    """92."""
    head = read(0, _HEAD_BYTES)
    at = head.find(b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11")  # The file properties object.
    broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
    return 0 if at < 0 or broadcast else int.from_bytes(head[at + 40 : at + 48], "little")


def _program_stream_size(read: Read, size: int) -> int:
    """96 to 98."""
    start = max(size - 65536, 0)
    tail = read(start, 65536 + 32)
    at = tail.rfind(b"\0\0\1\xba")  # The last pack.
    if at < 0:
        return 0
    at += 14 + (tail[at + 13] & 7) if tail[at + 4] >> 6 == 1 else 12  # MPEG-2's header, or MPEG-1's.
    while tail.startswith(b"\0\0\1", at) and tail[at + 3] > 0xBA:
        at += 6 + int.from_bytes(tail[at + 4 : at + 6])
    cut_start_code = 0 < size - start - at < 4 and tail.startswith(b"\0\0", at)
    return start + at + 4 * cut_start_code


def _y4m_size(read: Read, size: int) -> int:
    """All 100."""
    # All frames are as long as the first, which is simpler to measure than to derive from the pixel format.
    first = read(0, _HEAD_BYTES).find(b"\nFRAME\n") + 1
    for at in range(first + 1, size if first else 0, 1 << 20):
        if (found := read(at, (1 << 20) + 5).find(b"FRAME\n")) >= 0:
            return size + (first - size) % (at + found - first)
    return 0


def _gif_size(read: Read, size: int) -> int:
    """All 100. A whole file has a trailer."""
    return size + (b"\0;" not in read(max(size - 64, 0), 64))


# By a pattern for the file's first bytes.
_CONTAINERS: dict[bytes, Callable[[Read, int], int]] = {
    b"....(ftyp|moov|mdat|wide|free)": _mp4_size,
    b"\x1a\x45\xdf\xa3": _matroska_size,
    b"RIFF": partial(_walk, _riff_chunk),
    b"\x30\x26\xb2\x75": _asf_size,
    b"FLV\x01.\0\0\0\x09": _flv_size,
    b"DKIF": partial(_walk, _ivf_frame, at=32),
    b"OggS": partial(_walk, _ogg_page),
    b"\0\0\1\xba": _program_stream_size,
    re.escape(_MXF_KEY): _mxf_size,
    b"YUV4MPEG2": _y4m_size,
    b"GIF8": _gif_size,
    b"\x1f\x07\x00": partial(_whole_blocks, 12000),
    b"(G.{187}){5}G": partial(_whole_blocks, 188),
    b"(....G.{187}){5}....G": partial(_whole_blocks, 192),
}
