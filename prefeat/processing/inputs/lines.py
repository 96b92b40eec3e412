"""The bytes and lines of a file that may be compressed, and the JSON objects on those lines."""

from __future__ import annotations

import io
import itertools
import json
import lzma
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import pyarrow as pa

from prefeat.common.errors import InputError

BOM = "\ufeff"
BLOCK_CHARACTERS = 4 << 20
CODECS = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}
CODECS |= {".zst": "zstd", ".zstd": "zstd"}
_MAX_BRACES = 1000
_NOT_UTF8 = 'expected UTF-8 text, found {}. Save the file as UTF-8 (in a spreadsheet: "CSV UTF-8")'
# Not orjson: it rounds long integers to floats and refuses the NaN that json.dumps writes.
_DECODER = json.JSONDecoder()

Report = Callable[[int, str], None]
"""Takes a line's number and what is wrong with it. Reading goes on unless it raises."""


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate: half an emoji, or a file name that is not UTF-8."""
    return text.isascii() or re.search("[\ud800-\udfff]", text) is None


@contextmanager
def input_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError) as error:
        where, cause = getattr(error, "filename", None) or path, getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the inputs at {where}: {cause}.") from error


def refuse(path: str | os.PathLike[str]) -> Report:
    def report(number: int, fault: str) -> None:
        raise InputError(f"{path}, line {number}: {fault}.") from None

    return report


def codec_of(path: str | os.PathLike[str]) -> str | None:
    return CODECS.get(os.path.splitext(path)[1].lower())


@contextmanager
def open_bytes(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Decompressed, if the name has a codec's ending."""
    with open(path, "rb") as file:
        if (codec := codec_of(path)) is None:
            yield file
        else:
            with lzma.open(file) if codec == "xz" else pa.input_stream(file, compression=codec) as stream:
                yield stream


def caption_text(content: bytes) -> str:
    """A small file as one text. A byte that is not UTF-8 is a lone surrogate."""
    return re.sub("\r\n?", "\n", content.decode("utf-8-sig", "surrogateescape")).strip()


class Block(NamedTuple):
    """Whole lines, and the number of the first. A byte that is not UTF-8 is a lone surrogate."""

    first: int
    text: str

    def lines(self, report: Report) -> list[str]:
        """Each with its end. One that was reported is blank."""
        lines = io.StringIO(self.text).readlines()
        if self.first == 1 and "\0" in lines[0]:
            report(1, _NOT_UTF8.format("NUL bytes"))
        if self.encoded() is None:
            for index, line in enumerate(lines):
                if byte := re.search("[\udc80-\udcff]", line):
                    report(self.first + index, _NOT_UTF8.format(f"the byte 0x{ord(byte[0]) & 0xFF:02x}"))
                    lines[index] = "\n"
        return lines

    def encoded(self) -> bytes | None:
        """None if it was not all UTF-8."""
        try:
            return self.text.encode()
        except UnicodeError:
            return None


def text_blocks(path: str | os.PathLike[str], *, skip: int = 0) -> Generator[Block, None, None]:
    """All but the first `skip` lines. Each ends in \\n, so that Windows' line ends change no fingerprint."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as file:
        first = 1 + len(list(itertools.islice(file, skip)))
        while text := file.read(BLOCK_CHARACTERS) + file.readline():
            yield Block(first, text if text.endswith("\n") else text + "\n")
            first += text.count("\n")


def json_lines(path: str | os.PathLike[str], report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and the object of each line. A whole object that follows a torn one counts."""
    for block in text_blocks(path):
        yield from json_objects(block, report)


def json_objects(block: Block, report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(block.lines(report), block.first):
        if not (text := line.removeprefix(BOM).strip()):  # Joined files have a mark at each seam.
            continue
        try:
            row = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            row = error
        if not isinstance(row, dict):
            cause = f" ({row.msg}: character {row.colno})" if isinstance(row, json.JSONDecodeError) else ""
            report(number, f"expected one JSON object a line, found {text[:60]!r}{cause}. Fix or remove it")
            row = _last_object(text)
        if row is not None:
            yield number, row


def _last_object(text: str) -> Any:
    """The object that ends a line, if any: a restarted writer appends right after a torn line."""
    if text[0] not in "{\0":  # a power loss leaves zeros; anything else may be a line that was commented out
        return None
    for brace in itertools.islice(re.finditer(r"\{", text), _MAX_BRACES):
        with suppress(RecursionError, ValueError):
            row, end = _DECODER.raw_decode(text, brace.start())
            if end == len(text):
                return row
    return None
