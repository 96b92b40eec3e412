"""How long a video file should be, by its container's framing. FFmpeg does not report this."""

import os
import struct
from collections.abc import Callable
from typing import TypeAlias

Read: TypeAlias = Callable[[int, int], bytes]


def declared_size(descriptor: int, size: int) -> int:
    """The least size in bytes that the container's framing implies, or 0 where it says nothing."""

    def read(at: int, length: int) -> bytes:
        return os.pread(descriptor, length, min(at, size)).ljust(length, b"\0")

    head = read(0, 1024)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _mp4_size(read, size)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska_size(read, size)
    if head.startswith(b"RIFF"):
        return _riff_size(read)
    if head.startswith(b"\x30\x26\xb2\x75"):
        return _asf_size(head)
    if head.startswith(b"FLV\x01"):
        return _flv_size(read, size)
    if head.startswith(b"DKIF"):
        return _ivf_size(read, size)
    if head.startswith(b"OggS"):
        return _ogg_size(read)
    if head.startswith(b"\0\0\1\xba"):
        return _program_stream_size(read, size)
    if head.startswith(b"\x06\x0e\x2b\x34"):
        return _mxf_size(read)
    if head.startswith(b"YUV4MPEG2"):
        return _y4m_size(read, size)
    if head.startswith(b"GIF8"):
        return size + (b"\0;" not in read(max(size - 64, 0), 64))  # The trailer.
    if head.startswith(b"\x1f\x07\x00"):  # DV is whole sequences of blocks.
        return size + -size % 12000
    for first, step in ((0, 188), (4, 192)):
        if set(head[first::step]) == {0x47}:  # A transport stream is whole packets.
            return size + -size % step
    return 0


def _mp4_size(read: Read, size: int) -> int:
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


def _riff_size(read: Read) -> int:
    at = 0
    while (head := read(at + at % 2, 8)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:], "little")
        if length == 0xFFFFFFFF:  # Written to a pipe.
            return 0
        at += at % 2 + 8 + length
    return at


def _asf_size(head: bytes) -> int:
    at = head.find(b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11")  # The file properties object.
    broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
    return 0 if at < 0 or broadcast else int.from_bytes(head[at + 40 : at + 48], "little")


def _flv_size(read: Read, size: int) -> int:
    at = int.from_bytes(read(5, 4))
    while at + 4 < size and (head := read(at + 4, 4))[0] in (8, 9, 18):
        at += 15 + int.from_bytes(head[1:])
    return at


def _ivf_size(read: Read, size: int) -> int:
    at = 32
    while at < size:
        at += 12 + int.from_bytes(read(at, 4), "little")
    return at


def _ogg_size(read: Read) -> int:
    at = 0
    while (head := read(at, 27 + 255)).startswith(b"OggS"):
        at += 27 + head[26] + sum(head[27 : 27 + head[26]])
    return at


def _program_stream_size(read: Read, size: int) -> int:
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


def _mxf_size(read: Read) -> int:
    at = 0
    while (head := read(at, 25)).startswith(b"\x06\x0e\x2b\x34"):
        more = head[16] & 0x7F if head[16] & 0x80 else 0
        at += 17 + more + (int.from_bytes(head[17 : 17 + more]) if more else head[16])
    return at


def _y4m_size(read: Read, size: int) -> int:
    # All frames are as long as the first, which is simpler to measure than to derive from the pixel format.
    first = read(0, 1024).find(b"\nFRAME\n") + 1
    for at in range(first + 1, size if first else 0, 1 << 20):
        if (found := read(at, (1 << 20) + 5).find(b"FRAME\n")) >= 0:
            return size + (first - size) % (at + found - first)
    return 0
