"""The crop that an MP4 or Matroska file declares beside its stream. PyAV 18 does not show it."""

import math
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from prefeat.processing.video.elements import SEGMENT, Element, Read, boxes, ebml

_TRACKS, _TRACK, _VIDEO = b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_PIXEL_CROPS = (b"\x54\xbb", b"\x54\xaa", b"\x54\xcc", b"\x54\xdd")
_SAMPLE_ENTRY_BYTES = 78


class Crop(NamedTuple):
    """The pixels to take off each side of a decoded frame, before it is turned."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def within(self, height: int, width: int) -> tuple[slice, slice]:
        """The rows and columns to keep. Players pass over a crop that does not fit, and so does this."""
        if min(self) < 0 or self.top + self.bottom >= height or self.left + self.right >= width:
            return slice(0, height), slice(0, width)
        return slice(self.top, height - self.bottom), slice(self.left, width - self.right)


def mp4_crop(read: Read, size: int, track_id: int) -> Crop:
    """The track's clean aperture, which is a size and an offset from the centre, in fractions."""

    def inside(start: int, end: int, *path: bytes) -> Iterator[Element]:
        for box in boxes(read, start, min(end, size)):
            if box.kind == path[0]:
                yield from inside(box.start, box.end, *path[1:]) if path[1:] else [box]
                if box.kind != b"trak":  # There is one of each other kind, and fragments may follow.
                    return

    for track in inside(0, size, b"moov", b"trak"):
        heads = [read(box.start, 24) for box in inside(track.start, track.end, b"tkhd")]
        if not any(int.from_bytes(head[20:24] if head[0] else head[12:16]) == track_id for head in heads):
            continue
        for table in inside(track.start, track.end, b"mdia", b"minf", b"stbl", b"stsd"):
            for entry in boxes(read, table.start + 8, min(table.end, size)):
                for aperture in inside(entry.start + _SAMPLE_ENTRY_BYTES, entry.end, b"clap"):
                    return _aperture(
                        read(aperture.start, 32), *struct.unpack(">HH", read(entry.start + 24, 4))
                    )
    return Crop()


def _aperture(content: bytes, width: int, height: int) -> Crop:
    numbers = struct.unpack(">8i", content)
    if min(numbers[1::2]) <= 0:
        return Crop()
    clean_width, clean_height, across, down = map(Fraction, numbers[::2], numbers[1::2])
    return Crop(*_margins(height, clean_height, down), *_margins(width, clean_width, across))


def _margins(whole: int, clean: Fraction, offset: Fraction) -> tuple[int, int]:
    return math.trunc((whole - clean) / 2 + offset), math.ceil((whole - clean) / 2 - offset)


def matroska_crop(read: Read, size: int, place: int) -> Crop:
    """That of the video track at this place among the video tracks."""

    def inside(start: int, end: int, kind: bytes) -> Iterator[Element]:
        for element in ebml(read, start, min(end, size)):
            if element.kind == SEGMENT and not start:
                yield from inside(element.start, element.end, kind)
            elif element.kind == kind:
                yield element

    tracks = next(inside(0, size, _TRACKS), Element(_TRACKS, 0, 0))
    videos = [v for t in inside(tracks.start, tracks.end, _TRACK) for v in inside(t.start, t.end, _VIDEO)]
    settings = {
        e.kind: e
        for video in videos[place : place + 1]
        for e in ebml(read, video.start, min(video.end, size))
    }
    sides = (settings.get(kind, Element(kind, 0, 0)) for kind in _PIXEL_CROPS)
    return Crop(*(int.from_bytes(read(side.start, min(side.end - side.start, 8))) for side in sides))
