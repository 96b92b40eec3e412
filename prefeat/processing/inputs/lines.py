"""The lines of a text file, and the JSON objects on them."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefeat.common.errors import InputError

BOM = "\ufeff"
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
def input_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the inputs at {error.filename}: {error.strerror}.") from error


def refuse(path: str | os.PathLike[str]) -> Report:
    def report(number: int, fault: str) -> None:
        raise InputError(f"{path}, line {number}: {fault}.") from None

    return report


def text_lines(path: str | os.PathLike[str], report: Report) -> Iterator[str]:
    """Each line, blank if it was reported. Newlines are universal, so that Windows changes no fingerprint."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if number == 1 and "\0" in line:
                report(number, _NOT_UTF8.format("NUL bytes"))
            if not line.isascii() and (byte := re.search("[\udc80-\udcff]", line)):
                report(number, _NOT_UTF8.format(f"the byte 0x{ord(byte[0]) & 0xFF:02x}"))
                line = "\n"
            yield line


def filled_lines(path: str | os.PathLike[str], report: Report) -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is not blank."""
    for number, line in enumerate(text_lines(path, report), 1):
        if text := line.removeprefix(BOM).strip():  # Joined files have a mark at each seam.
            yield number, text


def json_lines(path: str | os.PathLike[str], report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and the object of each line. A whole object that follows a torn one counts."""
    for number, text in filled_lines(path, report):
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
