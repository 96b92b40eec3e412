"""Take the metadata out of a picture's file, for when Pillow refuses sound pixels because of it.

Pillow parses metadata as it opens a file, and its only switch for that is global and admits cut files too.
"""

from __future__ import annotations

import re
import struct
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_TURNING = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_MAX_TEXT_BYTES = 64 << 20
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
# Application segments, but for JFIF's and Adobe's, which tell the colour transform.
_JPEG_METADATA = frozenset(range(0xE1, 0xF0)) - {0xEE}
# Resolution, XMP, IPTC, Photoshop, EXIF, ICC, GPS and interoperability.
_TIFF_METADATA = frozenset({282, 283, 296, 700, 33723, 34377, 34665, 34675, 34853, 40965})
_TIFF_UNUSED_TAG = 65000


class Stripped(NamedTuple):
    data: bytes
    info: dict[str, Any]
    """The removed parts that may say which way is up, as in Pillow's `info`."""


def strip_metadata(data: bytes) -> Stripped:
    """What cannot be understood is left in, for Pillow to judge."""
    if data.startswith(_PNG):
        return _strip_png(data)
    if data.startswith(b"\xff\xd8"):
        return _strip_jpeg(data)
    if data.startswith((b"II", b"MM")):
        return Stripped(_strip_tiff(data), {})
    if data[4:8] == b"ftyp":  # AVIF and HEIC keep their rotation elsewhere, and skip items of unknown type.
        return Stripped(re.sub(rb"(?s)(infe\x02.{7})Exif", rb"\1free", data), {})
    return Stripped(data, {})


def _strip_png(data: bytes) -> Stripped:
    kept, at = [_PNG], len(_PNG)
    info: dict[str, Any] = {}
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk, at = data[at : at + length + 12], at + length + 12
        keyword, _, text = chunk[8:-4].partition(b"\0")
        if kind[:1].isupper() or kind == b"tRNS":
            kept.append(chunk)
        elif kind == b"eXIf":
            info["exif"] = chunk[8:-4]
        elif kind in _PNG_TEXTS and keyword in _PNG_TURNING:
            with suppress(zlib.error):
                info[keyword.decode()] = _png_text(kind, text).decode("latin-1")
    return Stripped(b"".join(kept), info)


def _png_text(kind: bytes, text: bytes) -> bytes:
    compressed = kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1"))
    if kind != b"tEXt":
        text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if compressed else text


def _strip_jpeg(data: bytes) -> Stripped:
    kept, at = [data[:2]], 2
    info: dict[str, Any] = {}
    while header := re.match(rb"(?s)\xff([\xc0-\xcf\xdb-\xfe])(..)", data[at : at + 4]):
        end = at + 2 + int.from_bytes(header[2])
        body = data[at + 4 : end]
        if header[1][0] not in _JPEG_METADATA:
            kept.append(data[at:end])
        elif body.startswith((b"Exif\0\0", _JPEG_XMP)):
            info.setdefault("xmp" if body.startswith(_JPEG_XMP) else "exif", body)
        at = end
    return Stripped(b"".join([*kept, data[at:]]), info)


def _strip_tiff(data: bytes) -> bytes:
    """Gives the first page's metadata tags a number that means nothing."""
    order, big = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
    offset, count, entry_bytes = (order + "8xQ", order + "Q", 20) if big else (order + "4xI", order + "H", 12)
    changed = bytearray(data)
    with suppress(struct.error, OverflowError):
        (directory,) = struct.unpack_from(offset, data)
        (entries,) = struct.unpack_from(count, data, directory)
        first = directory + struct.calcsize(count)
        for at in range(first, first + entries * entry_bytes, entry_bytes):
            if struct.unpack_from(order + "H", data, at)[0] in _TIFF_METADATA:
                struct.pack_into(order + "H", changed, at, _TIFF_UNUSED_TAG)
    return bytes(changed)
