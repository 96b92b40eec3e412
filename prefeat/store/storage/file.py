"""An open file, and the checked spans of bytes that are read from it."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

CRC = struct.Struct("<I")


_GAP_BYTES = 128 << 10  # cheaper to read and drop than to ask twice
_RUN_BYTES = 8 << 20
NOTHING = memoryview(b"")


class Span(NamedTuple):
    """Bytes of a file that end in their own checksum, which `size` counts."""

    offset: int
    size: int
    crc: int


class SpanList(Protocol):
    """A list of a file's spans."""

    def span_count(self) -> int: ...


IndexT = TypeVar("IndexT", bound=SpanList)


class File(ABC):
    """An open file, safe to share between threads."""

    scarce = False
    """Whether it has one of the process's last descriptors, and so must not be kept open."""

    @abstractmethod
    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        """Fill the buffers in order from `offset`. Returns the bytes read: fewer at the file's end."""

    def load_index(self, files: str, load: Callable[[File], IndexT | None]) -> IndexT | None:
        """`load` this file as that of the commit with the id `files`, from a cache if there is one."""
        return load(self)


def fill_buffers(buffers: Sequence[memoryview], content: memoryview) -> int:
    done = 0
    for buffer in buffers:
        part = content[done : done + len(buffer)]
        buffer[: len(part)] = part
        done += len(part)
    return done


class HeldFile(File):
    """Serves each read from `source(offset, size)`."""

    def __init__(self, source: Callable[[int, int], memoryview | None]) -> None:
        self._source = source

    def read_into(self, buffers: Sequence[memoryview], offset: int) -> int:
        return fill_buffers(buffers, self._source(offset, sum(map(len, buffers))) or NOTHING)


def with_crc(content: bytes) -> bytes:
    return content + CRC.pack(crc32c(content))


def has_crc(content: memoryview) -> bool:
    return content[-CRC.size :] == CRC.pack(crc32c(content[: -CRC.size]))


def is_sound(content: memoryview | None, span: Span) -> bool:
    """Whether these are the span's bytes."""
    if content is None or len(content) != span.size or content[-CRC.size :] != CRC.pack(span.crc):
        return False
    return crc32c(content[: -CRC.size]) == span.crc


def merge(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Runs of spans that lie close enough for one request."""
    run: list[Span] = []
    for span in sorted(spans):
        if run and (
            span.offset - run[-1].offset - run[-1].size > _GAP_BYTES
            or span.offset + span.size - run[0].offset > _RUN_BYTES
        ):
            yield run
            run = []
        run.append(span)
    if run:
        yield run


class BadSpan(Exception):
    """A span that fails its checksum."""

    def __init__(self, span: Span) -> None:
        self.span = span


def read_spans(file: File, spans: Iterable[Span]) -> Iterator[tuple[list[Span], memoryview]]:
    """Runs of checked spans in the file's order, each with the bytes from its first span to its last."""
    for run in merge(spans):
        start = run[0].offset
        content = np.empty(run[-1].offset + run[-1].size - start, np.uint8).data
        content = content[: file.read_into([content], start)]
        for span in run:
            if not is_sound(content[span.offset - start :][: span.size], span):
                raise BadSpan(span)
        yield run, content


def span_contents(file: File, spans: Iterable[Span]) -> Iterator[tuple[Span, memoryview]]:
    """Each checked span in the file's order, with its bytes less the checksum."""
    for run, content in read_spans(file, spans):
        for span in run:
            yield span, content[span.offset - run[0].offset :][: span.size - CRC.size]
