"""The nested elements that MP4 and Matroska files are made of."""

import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

Read: TypeAlias = Callable[[int, int], bytes]
"""Takes a position and a length, and gives that many bytes, with zeros for those past the end."""

SEGMENT = b"\x18\x53\x80\x67"


class Element(NamedTuple):
    kind: bytes
    start: int
    """Where its content begins."""
    end: int


def reader(descriptor: int, size: int) -> Read:
    return lambda at, length: os.pread(descriptor, length, min(at, size)).ljust(length, b"\0")


def boxes(read: Read, at: int, end: int) -> Iterator[Element]:
    """The MP4 boxes that begin in a range, up to the first that has no length."""
    while at < end:
        length, kind, long_length = struct.unpack(">I4sQ", read(at, 16))
        head, length = (16, long_length) if length == 1 else (8, length)
        if length < head:
            return
        yield Element(kind, at + head, at + length)
        at += length


def ebml(read: Read, at: int, end: int) -> Iterator[Element]:
    """The Matroska elements that begin in a range.

    A live recording leaves the lengths of its outer elements open. Their children come in their place.
    """
    while at < end:
        head = read(at, 12)
        id_bytes = 9 - head[0].bit_length()
        length_bytes = 9 - head[min(id_bytes, 4)].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        at += id_bytes + length_bytes
        if length != unknown or at > end:
            yield Element(head[:id_bytes], at, at + length)
            at += length
