"""What a packet's first bytes say about it, codec by codec. Only the codecs here are decoded in part."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias


class Traits(NamedTuple):
    plain: bool = True
    """A full decode turns this packet into exactly one frame."""
    clean: bool = True
    """If it is flagged as a key, no frame shown from it on depends on an earlier packet's pixels."""
    parameters: bool = False
    """It carries settings that later packets may rely on."""
    remarks: bool = True
    """It may tell the decoder something that lasts once its picture is decoded, such as a rotation."""


Inspect: TypeAlias = Callable[[memoryview], Traits]

_START_CODE = re.compile(b"\0\0\1")
# A unit of remarks that holds this and nothing else.
_X264_BANNER = re.compile(rb"\x06\x05\xff*.{17}x264 - core (?P<build>\d{1,4}) [^\0]*\0\x80", re.DOTALL)
_LAST_QUIRKY_X264 = 151  # FFmpeg's decoder adapts to the faults of earlier builds.


def inspector(codec: str, extradata: bytes) -> Inspect | None:
    """The reader of a stream's packets, or None where the codec is not known to be safe to enter midway."""
    if codec == "h264":
        return partial(_h264, _length_bytes(extradata, at=4))
    if codec == "hevc":
        return partial(_hevc, _length_bytes(extradata, at=21))
    return {"vp8": _vp8, "vp9": _vp9, "mpeg4": _mpeg4, "av1": _one, "mjpeg": _one, "prores": _one}.get(codec)


def _length_bytes(extradata: bytes, *, at: int) -> int:
    """The width of each unit's length prefix, or 0 where start codes separate the units."""
    return (extradata[at] & 3) + 1 if len(extradata) > at and extradata[0] == 1 else 0


def _units(data: memoryview, length_bytes: int) -> Iterator[bytes]:
    """The first four bytes of each unit in a packet."""
    return (_head(data, at) for at in _unit_starts(data, length_bytes))


def _head(data: memoryview, at: int) -> bytes:
    return bytes(data[at : at + 4]).ljust(4, b"\0")


def _unit_starts(data: memoryview, length_bytes: int) -> Iterator[int]:
    if not length_bytes:
        yield from (match.end() for match in _START_CODE.finditer(data))
        return
    at = length_bytes
    while at < len(data) and (length := int.from_bytes(data[at - length_bytes : at])):
        yield at
        at += length + length_bytes


def _h264(length_bytes: int, data: memoryview) -> Traits:
    pictures, clean, parameters, remarks = 0, False, False, False
    for at in _unit_starts(data, length_bytes):
        unit = _head(data, at)
        kind = unit[0] & 31
        pictures += kind in (1, 5) and unit[1] >= 0x80  # A slice that starts at macroblock 0.
        # An IDR, or a recovery point that is exact at once. Intra refresh flags keys that are neither.
        clean |= kind == 5 or (kind == 6 and unit[1] == 6 and unit[3] >= 0xC0)
        parameters |= kind in (7, 8)
        if kind == 6:
            x264 = _X264_BANNER.match(data, at)
            remarks |= not x264 or int(x264["build"]) <= _LAST_QUIRKY_X264
    return Traits(pictures == 1, clean, parameters, remarks)


def _hevc(length_bytes: int, data: memoryview) -> Traits:
    units = [(unit[0] >> 1 & 63, unit[2] >= 0x80) for unit in _units(data, length_bytes)]
    kinds = {kind for kind, _ in units}
    pictures = sum(kind < 32 and first_slice for kind, first_slice in units)
    spliced = kinds & {16, 17, 18, 36, 37}  # The decoder drops frames after a broken link or a sequence end.
    return Traits(pictures == 1 and not spliced, bool(kinds & {19, 20, 21}), bool(kinds & {32, 33, 34}))


def _mpeg4(data: memoryview) -> Traits:
    kinds = [unit[0] for unit in _units(data, 0)]
    # A tiny packet may be a frame that is not coded, which yields nothing.
    return Traits(kinds.count(0xB6) == 1 and len(data) > 8, parameters=0x20 in kinds)


def _vp8(data: memoryview) -> Traits:
    return Traits(plain=bool(data[0] & 0x10))


def _vp9(data: memoryview) -> Traits:
    superframe = data[-1] & 0xE0 == 0xC0  # Hidden frames packed with the next shown one.
    flags = data[0] << (data[0] & 0x30 == 0x30)  # Profile 3 has one more bit before them.
    return Traits(plain=superframe or bool(flags & 0b1010))  # It repeats a frame, or shows its own.


def _one(data: memoryview) -> Traits:
    return Traits()
