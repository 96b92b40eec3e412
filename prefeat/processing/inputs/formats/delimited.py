"""CSV and TSV as people save them.

Arrow reads the blocks that are regular. The standard library's parser, which is strict, reads the others:
Arrow's would take every row after an unclosed quote into one cell without a word.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from prefeat.common.arrays import Array
from prefeat.common.errors import InputError
from prefeat.processing.inputs.formats.texts import Run, join_runs, line_numbers
from prefeat.processing.inputs.lines import BOM, Block, Report, refuse, text_blocks
from prefeat.processing.inputs.raw import Part, RawTable, Reading, loose, named_table
from prefeat.processing.inputs.vectors import Vector, vector, where

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
_NO_QUOTES = "If quotes are part of the text, read it with --no-quotes (quotes=False in Inputs)"


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """A space follows each delimiter, as in a typed table, and is no part of the values."""

    @property
    def doubtful(self) -> set[str]:
        """The first cells of rows that may be empty, or the header again."""
        first = self.names[0]
        return {"", first, BOM + first, f'{BOM}"{first}"'}

    def reader(self, lines: Any, *, quotes: bool = True) -> Any:
        style: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.padded, quoting=style, strict=True
        )


def read_delimited(path: Path, _: str, reading: Reading, *, usual: str) -> RawTable:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with closing(text_blocks(path)) as blocks:
            top = list(islice(_lines(path, blocks), HEADER_WITHIN_LINES))
        if (header := _find_header(top, usual, reading.known)) is None:
            return named_table(path, [], [], Part(0))
        if titles := [line.strip() for line in top[: header.line - 1] if line.strip(DELIMITERS + '" \n')]:
            reading.notes.append(
                f"{path}: took {len(titles)} line(s) above the header on line {header.line} for a title, "
                f"from {titles[0][:60]!r} on."
            )
        is_tabbed, quotes = header.delimiter == "\t", reading.quotes
        if quotes is None and is_tabbed:
            quotes = _has_quoting(path, header, reading)
        columns, part = join_runs(_runs(path, header, quotes is not False, reading), reading)
        if quotes is None and any(where(pc.match_substring(x, "\n")).any() for x in columns.values()):
            _has_quoting(path, header, reading)
    finally:
        csv.field_size_limit(limit)
    table = named_table(path, header.names[: len(columns)], columns.values(), part)
    table.header_line = header.line
    return table


def _lines(path: Path, blocks: Iterator[Block]) -> Iterator[str]:
    return chain.from_iterable(block.lines(refuse(path)) for block in blocks)


# The header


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


# Whether quotes enclose cells or are text. Many programs write TSV with no quoting at all.


@dataclass
class _Quotes:
    """The uses of quotes in a file's lines, each taken alone."""

    enclosing: bool = False
    as_text: bool = False
    opening_line: int | None = None
    """The first on which a cell opens with a quote, and does not end with one."""


def _has_quoting(path: Path, header: _Header, reading: Reading) -> bool:
    """Raises if both ways make sense of the file, and differ."""
    found, is_tabbed = _find_quotes(path, header), header.delimiter == "\t"
    if found is None:
        return True
    line = found.opening_line
    if line and _parses(path, header):
        problem = f"line {line}: a quote opens a cell that runs on over lines which could be rows"
    elif is_tabbed and found.enclosing and found.as_text:
        problem = "some cells are in quotes, and others have quotes as text"
    elif is_tabbed and line:
        reading.notes.append(f"{path}: quotes are read as text, since that on line {line} encloses no cell.")
        return False
    else:
        return True
    raise InputError(f"{path}, {problem}. {_NO_QUOTES}; if they enclose cells, with --quotes (quotes=True).")


def _find_quotes(path: Path, header: _Header) -> _Quotes | None:
    """None if a line cannot be a row, and so shows that cells do run over several."""
    delimiter, gaps = header.delimiter, len(header.names) - 1
    gap, pad = re.escape(delimiter), " *" if header.padded else ""
    quoted = f'{pad}"(?:[^"]|"")*"'
    found = _Quotes()
    for block in (block for block in text_blocks(path, skip=header.line) if '"' in block.text):
        lines = pc.utf8_rtrim(vector(block.lines(refuse(path))), "\n")
        has_text = ~_all_cells(lines, f'{quoted}|[^"{gap}]*', gap)
        opens = ~_all_cells(lines, f'{quoted}|{pad}(?:[^"{gap}{pad[:1]}][^{gap}]*)?', gap)
        encloses = _matching(lines, f"(?:^|{gap}){quoted}(?:{gap}|$)")
        is_short = pc.count_substring(lines, delimiter).to_numpy() < gaps
        is_long = pc.count_substring(pc.utf8_rtrim(lines, delimiter + " "), delimiter).to_numpy() > gaps
        # Among tabs only a line with a quote tells, so that one broken row does not decide for all.
        tells = _matching(lines, '"' if delimiter == "\t" else f"[^{gap} ]")
        if (tells & (is_short | (is_long & ~opens & ~encloses))).any():
            return None
        found.enclosing |= bool(encloses.any())
        found.as_text |= bool(has_text.any())
        if opens.any() and not found.opening_line:
            found.opening_line = block.first + int(opens.argmax())
    return found


def _matching(lines: Vector, pattern: str) -> Array:
    return where(pc.match_substring_regex(lines, pattern))


def _all_cells(lines: Vector, cell: str, gap: str) -> Array:
    return _matching(lines, f"^(?:{cell})(?:{gap}(?:{cell}))*$")


def _parses(path: Path, header: _Header) -> bool:
    try:
        with closing(text_blocks(path, skip=header.line)) as blocks:
            for _ in header.reader(_lines(path, blocks)):
                pass
    except csv.Error:
        return False
    return True


# The rows


def _runs(path: Path, header: _Header, quotes: bool, reading: Reading) -> Iterator[Run]:
    blocks = text_blocks(path, skip=header.line)
    for block in blocks:
        yield _by_arrow(block, header, quotes) or _by_python(path, block, blocks, header, quotes, reading)


def _by_arrow(block: Block, header: _Header, quotes: bool) -> Run | None:
    """None unless the block has only whole rows of the header's width, with quotes in their places."""
    if header.padded or block.text.startswith(BOM) or (data := block.encoded()) is None:
        return None
    gap = re.escape(header.delimiter)
    cells = f'^(?:(?:"(?:[^"]|"")*"|[^"{gap}\\n][^{gap}\\n]*)?[{gap}\\n])*$'
    if quotes and b'"' in data and not pc.match_substring_regex(pa.scalar(data), cells).as_py():
        return None
    names = list(map(str, range(len(header.names))))
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data)),
            pa.csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char=quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if where(pc.is_in(pc.utf8_trim_whitespace(table[0]), pa.array([*header.doubtful, None]))).any():
        return None
    spans = np.ones(len(table), np.int64)
    if len(table) != data.count(b"\n"):
        spans += sum(pc.count_substring(column, "\n").fill_null(0).to_numpy() for column in table.columns)
    return Run(
        dict(zip(names, table.columns, strict=True)), line_numbers(block.first + spans.cumsum() - spans)
    )


def _by_python(
    path: Path, block: Block, later: Iterator[Block], header: _Header, quotes: bool, reading: Reading
) -> Run:
    """Takes the later blocks too, for as long as a cell runs on into the next."""
    lines = block.lines(refuse(path))

    def feed() -> Iterator[str]:
        yield from lines
        for more in (block.lines(refuse(path)) for block in later):
            lines.extend(more)
            yield from more

    reader, width, doubtful = header.reader(feed(), quotes=quotes), len(header.names), header.doubtful
    cells: list[str | None] = []  # One flat list spares the garbage collector.
    numbers = []
    while (start := reader.line_num) < len(lines):
        try:
            row = next(reader)
        except csv.Error as error:
            raise InputError(
                f"{path}, line {block.first + start}: a cell opens with a quote, and does not end with one "
                f'({error}). Put the whole cell in quotes and double those inside it: """Hi"", she said". '
                f"{_NO_QUOTES}."
            ) from None
        is_empty_text = width == 1 and reading.needs_text and lines[start] == '""\n'
        if (len(row) != width or row[0].strip() in doubtful) and not is_empty_text:
            row = _fit(row, header, block.first + start, reading.report(path))
        if row:
            if "" in row:
                row = _with_nulls(row, "".join(lines[start : reader.line_num]) if quotes else "", header)
            cells += row
            numbers.append(block.first + start)
    return Run({str(i): vector(cells[i::width], pa.string()) for i in range(width)}, line_numbers(numbers))


def _with_nulls(row: list[str], text: str, header: _Header) -> list[str | None]:
    """None for an empty cell that is not in quotes, which the parser does not tell."""
    marked, gap = row, re.escape(header.delimiter)
    if '""' in text:
        marked = next(header.reader([re.sub(f'(?<![^{gap} ])""(?![^{gap}\n])', "x", text)]))
    return [cell if mark else None for cell, mark in zip(row, marked, strict=False)]


def _fit(row: list[str], header: _Header, line: int, report: Report) -> list[str]:
    """The row at the header's width. Nothing for an empty row, or for the header again in joined files."""
    width = len(header.names)
    stripped = [cell.strip() for cell in row]
    is_header = width > 1 and stripped[1:width] == header.names[1:] and header.names[0] in row[0]
    if is_header or not any(stripped):
        return []
    if len(row) >= width and not any(stripped[width:]):
        return row[:width]
    advice = f"Quote a cell that holds {header.delimiter!r}" if len(row) > width else "Complete or remove it"
    report(
        line,
        f"expected the {width} cell(s) of the header on line {header.line} {header.names[:12]}, "
        f"found {len(row)}: {header.delimiter.join(row)[:60]!r}. {advice}. "
        "If that is not the header, remove the lines above the real one",
    )
    return []
