"""How long a video file should be, by its container's framing.

FFmpeg ends most cut files without an error, and the lower count of frames moves the window. Each function
says how many of 100 random cuts do so without it (`python benchmarks/video.py --cuts`). MediaInfo 24.12 is no
substitute: it found no cut in FLV, ASF, IVF, Ogg, Y4M, GIF or DV, and called a whole live Matroska file cut.
"""

import os
import re
import struct
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

Read: TypeAlias = Callable[[int, int], bytes]

_HEAD_BYTES = 1024
_MXF_KEY = b"\x06\x0e\x2b\x34"


def declared_size(descriptor: int, size: int) -> int:
    """The least size in bytes that the container's framing implies, or 0 where it says nothing."""

    def read(at: int, length: int) -> bytes:
        return os.pread(descriptor, length, min(at, size)).ljust(length, b"\0")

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
    at = 0
    while at < size:
        length, kind, long_length = struct.unpack(">I4sQ", read(at, 16))
        length = long_length if length == 1 else length
        # Cameras append trailers that are no boxes, so only the boxes that matter may overrun.
        if length < 8 or (at + length > size and kind not in (b"mdat", b"moov", b"moof")):
            return 0
        at += length
    return at


def _matroska_size(read: Read, size: int) -> int:
    """All 100."""
    at = 0
    while at < size:
        head = read(at, 12)
        id_bytes = 9 - head[0].bit_length()
        length_bytes = 9 - head[min(id_bytes, 4)].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return 0
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        # A live recording leaves the lengths of its outer elements open; their children have lengths.
        at += id_bytes + length_bytes + (0 if length == unknown else length)
        if head.startswith(b"\x18\x53\x80\x67") and length != unknown:  # The segment holds everything.
            break
    return at


def _riff_chunk(head: bytes) -> int:
    """6 in AVI, and the cuts between two frames."""
    length = int.from_bytes(head[4:8], "little")
    written_to_a_pipe = length == 0xFFFFFFFF
    return 8 + length if head.startswith(b"RIFF") and not written_to_a_pipe else 0


def _flv_tag(head: bytes) -> int:
    """About 10. A tag is counted from the four bytes before it."""
    return 15 + int.from_bytes(head[5:8]) if head[4] in (8, 9, 18) else 0


def _ivf_frame(head: bytes) -> int:
    """1: a cut inside a frame's header."""
    return 12 + int.from_bytes(head[:4], "little")


def _ogg_page(head: bytes) -> int:
    """All 100."""
    return 27 + head[26] + sum(head[27 : 27 + head[26]]) if head.startswith(b"OggS") else 0


def _mxf_triplet(head: bytes) -> int:
    """60."""
    more = head[16] & 0x7F if head[16] & 0x80 else 0
    length = int.from_bytes(head[17 : 17 + more]) if more else head[16]
    return 17 + more + length if head.startswith(_MXF_KEY) else 0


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
    b"FLV\x01.\0\0\0\x09": partial(_walk, _flv_tag, at=9),
    b"DKIF": partial(_walk, _ivf_frame, at=32),
    b"OggS": partial(_walk, _ogg_page),
    b"\0\0\1\xba": _program_stream_size,
    re.escape(_MXF_KEY): partial(_walk, _mxf_triplet),
    b"YUV4MPEG2": _y4m_size,
    b"GIF8": _gif_size,
    b"\x1f\x07\x00": partial(_whole_blocks, 12000),
    b"(G.{187}){5}G": partial(_whole_blocks, 188),
    b"(....G.{187}){5}....G": partial(_whole_blocks, 192),
}
