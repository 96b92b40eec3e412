"""CSV and TSV as people save them.

The standard library's parser is used because it is strict and counts lines: pyarrow's takes every row after
an unclosed quote into one cell without a word.
"""

import csv
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from prefeat.common.errors import InputError
from prefeat.processing.inputs.lines import BOM, refuse, text_lines
from prefeat.processing.inputs.raw import RawTable, loose, named

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """A space follows each delimiter, as in a typed table, and is no part of the values."""


def read_delimited(path: Path, usual: str, known: set[str]) -> RawTable:
    text, limit = text_lines(path, refuse(path)), csv.field_size_limit(2**31 - 1)
    try:
        top = list(islice(text, HEADER_WITHIN_LINES))
        if (header := _find_header(top, usual, known)) is None:
            return RawTable(str(path), {})
        cells, lines = _read_cells(path, chain(top[header.line :], text), header)
    finally:
        csv.field_size_limit(limit)
    width = len(header.names)
    columns = named(f"{path}, line {header.line}", header.names, (cells[i::width] for i in range(width)))
    return RawTable(str(path), columns, lines, header.line)


def _find_header(top: list[str], usual: str, known: set[str]) -> _Header | None:
    """The first line that has a known name and only titles above it, else the first with any text."""
    candidates = [_as_header(line, number, usual, known) for number, line in enumerate(top, 1)]
    filled = [header for header in candidates if header.names]
    found = [header for header in filled if known & set(map(loose, header.names))]
    if len(found) > 1 and len(found[0].names) == 1 and len(known & set(map(loose, found[1].names))) > 1:
        del found[0]  # A title that happens to be a column's name, such as "Video".
    if found and _only_titles(top[: found[0].line - 1], found[0]):
        return found[0]
    return filled[0] if filled else None


def _as_header(line: str, number: int, usual: str, known: set[str]) -> _Header:
    splits = {delimiter: _split(line, delimiter) for delimiter in usual + DELIMITERS}
    best = max(splits, key=lambda d: (len(known & set(map(loose, splits[d]))), len(splits[d])))
    is_blank = not line.strip(DELIMITERS + '" \n')
    padded = line.count(best + " ") >= max(1, len(splits[best]) - 1)
    return _Header(number, best, [] if is_blank else splits[best], padded)


def _split(line: str, delimiter: str) -> list[str]:
    """One line's cells, less the empty ones at its end."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _only_titles(above: list[str], header: _Header) -> bool:
    """Whether no line could be a row: all are comments or narrower than the header, or set apart."""
    widths = [len(_split(line, header.delimiter)) for line in above if not line.startswith("#")]
    return not widths or widths[-1] == 0 or max(widths) < len(header.names)


def _read_cells(path: Path, text: Iterable[str], header: _Header) -> tuple[list[str], "array[int]"]:
    """All cells in row-major order, and each row's first line. One flat list spares the garbage collector."""
    reader = csv.reader(text, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    cells: list[str] = []
    lines = array("q")
    width, line = len(header.names), header.line + 1
    doubtful = {"", header.names[0], BOM + header.names[0], f'{BOM}"{header.names[0]}"'}
    try:
        for row in reader:
            if len(row) != width or row[0].strip() in doubtful:
                row = _fit(row, header, f"{path}, line {line}")
            if row:
                cells += row
                lines.append(line)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell opens with a quote, and does not end with one ({error}). "
            'Put the whole cell in quotes and double those inside it: """Hi"", she said".'
        ) from None
    return cells, lines


def _fit(row: list[str], header: _Header, where: str) -> list[str]:
    """The row at the header's width. Nothing for an empty row, or for the header again in joined files."""
    width = len(header.names)
    stripped = [cell.strip() for cell in row]
    is_header = width > 1 and stripped[1:width] == header.names[1:] and header.names[0] in row[0]
    if is_header or not any(stripped):
        return []
    if len(row) >= width and not any(stripped[width:]):
        return row[:width]
    advice = f"Quote a cell that holds {header.delimiter!r}" if len(row) > width else "Complete or remove it"
    raise InputError(
        f"{where}: expected the {width} cell(s) of the header on line {header.line} {header.names[:12]}, "
        f"found {len(row)}: {header.delimiter.join(row)[:60]!r}. {advice}. "
        "If that is not the header, remove the lines above the real one."
    )
