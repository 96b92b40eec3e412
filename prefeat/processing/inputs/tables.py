"""Read a file, a folder or Python rows into plain columns, remembering where each row came from."""

from __future__ import annotations

import csv
import json
import os
import re
import sys
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from prefeat.common.errors import InputError, UsageError
from prefeat.store import is_store

Columns = dict[str, list[Any]]

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
BOM = "\ufeff"


@dataclass(frozen=True)
class RawTable:
    """Columns of equal length under their cleaned names. No value's type depends on another row."""

    name: str
    columns: Columns
    lines: Sequence[int] | None = None
    """The line on which each row starts, if the source is a text file."""
    header_line: int | None = None
    """Set for CSV and TSV alone."""
    is_folder: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, index: int) -> str:
        """A row's place as an editor shows it, counted from 1. A folder's row is its file."""
        if self.is_folder:
            return f"file {next(iter(self.columns.values()))[index]!r}"
        return f"row {index + 1}" if self.lines is None else f"line {self.lines[index]}"


def loose(name: str) -> str:
    """A column's name without letter case and separators, so that `Sample ID` matches `sample_id`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_path(path: Path, *, known: Collection[str], bare: str, suffixes: Sequence[str]) -> RawTable:
    """Read a table or list a folder.

    `known` holds column names by which a header is told from a title above it. `bare` names the one
    column of a source that has no header.
    """
    try:
        return _read_path(path, {loose(name) for name in known}, bare, tuple(map(str.lower, suffixes)))
    except OSError as error:
        raise InputError(f"Cannot read the inputs at {error.filename or path}: {error.strerror}.") from error


def _read_path(path: Path, known: set[str], bare: str, suffixes: tuple[str, ...]) -> RawTable:
    if path.is_dir():
        return _read_folder(path, bare, suffixes)
    path.stat()  # A mistyped folder is reported as missing, not as an unknown format.
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _read_delimited(path, "," if suffix == ".csv" else "\t", known)
    if suffix in (".jsonl", ".ndjson"):
        return _read_jsonl(path)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path)
    if suffix == ".txt":
        return _read_lines(path, bare, known)
    if suffix in suffixes:
        return RawTable(str(path.parent), {bare: [path.name]}, is_folder=True)
    raise InputError(
        f"{path}: expected a folder, or a .csv, .tsv, .jsonl, .parquet or .txt file. "
        "Save the table in one of these formats, under that ending."
    )


def _named(source: str, names: Sequence[object], values: Iterable[list[Any]]) -> Columns:
    """Clean the names. Two that differ only in letter case, such as `T` and `t`, keep it."""
    tidy = [" ".join(str(name).split()) or f"column {i}" for i, name in enumerate(names, 1)]
    if repeated := [name for name, count in Counter(tidy).items() if count > 1]:
        raise InputError(f"{source}: more than one column is named {repeated[0]!r}. Rename or remove one.")
    counts = Counter(name.lower() for name in tidy)
    cleaned = [name.lower() if counts[name.lower()] == 1 else name for name in tidy]
    return dict(zip(cleaned, values, strict=True))


# Folders


def _read_folder(folder: Path, bare: str, suffixes: tuple[str, ...]) -> RawTable:
    if _is_store(str(folder)):
        raise InputError(f"{folder}: expected a folder of inputs, found a store. Check the arguments' order.")
    names = list(_walk(str(folder), "", frozenset()))
    kept = sorted(name for name in names if name.lower().endswith(suffixes or ""))
    if not kept:
        ending = f" ending in {', '.join(suffixes)}" if suffixes else ""
        others = ", ".join(sorted({os.path.splitext(name)[1].lower() for name in names} - {""})[:8])
        advice = "Hidden files are skipped."
        if others:
            advice = f"It has {others}: check the teacher's kind, which --frames makes video."
        raise InputError(f"{folder}: expected files{ending}, found none. {advice}")
    return RawTable(str(folder), {bare: kept}, is_folder=True)


def _walk(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back to a folder above.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif not _is_store(entry.path):  # A rerun would take a store among its inputs for more inputs.
                yield from _walk(entry.path, f"{prefix}{entry.name}/", parents | {real})


def _is_store(folder: str) -> bool:
    return is_store(folder)


# Text files


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open with universal newlines, so that Windows line ends change no fingerprint."""
    advice = 'Save the file as UTF-8 (in a spreadsheet: "CSV UTF-8").'
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.readline(4096):
                raise InputError(f"{path}, line 1: expected UTF-8 text, found NUL bytes. {advice}")
            file.seek(0)
            yield file
    except UnicodeDecodeError as error:
        found = f"the byte 0x{error.object[error.start]:02x}"
        where = f"{path}, line {_first_undecodable_line(path)}"
        raise InputError(f"{where}: expected UTF-8 text, found {found}. {advice}") from None


def _first_undecodable_line(path: Path) -> int:
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        return next((number for number, line in enumerate(file, 1) if not is_unicode(line)), 1)


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate: half an emoji, or a file name that is not UTF-8."""
    return text.isascii() or re.search("[\ud800-\udfff]", text) is None


def _filled_lines(file: TextIO, numbers: array[int]) -> Iterator[str]:
    """The lines that are not blank, stripped. Appends the number of each to `numbers`."""
    for number, line in enumerate(file, 1):
        if text := line.removeprefix(BOM).strip():  # Joined files have a mark at each seam.
            numbers.append(number)
            yield text


def _read_lines(path: Path, bare: str, known: set[str]) -> RawTable:
    lines = array("q")
    with _open_text(path) as file:
        texts = list(_filled_lines(file, lines))
    # Spreadsheets save tab-separated tables as .txt. A prompt may hold commas, but hardly a tab.
    names = set(map(loose, texts[0].split("\t"))) if texts and "\t" in texts[0] else set()
    if names & known:
        raise InputError(f"{path}, line {lines[0]}: expected an input, found a header. Rename it to .tsv.")
    return RawTable(str(path), {bare: texts}, lines)


def _read_jsonl(path: Path) -> RawTable:
    lines = array("q")
    with _open_text(path) as file:
        columns = _transpose(_json_objects(path, file, lines))
    return RawTable(str(path), _named(str(path), list(columns), columns.values()), lines)


def _json_objects(path: Path, file: TextIO, lines: array[int]) -> Iterator[dict[str, Any]]:
    # Not orjson: it rounds long integers to floats and refuses the NaN that json.dumps writes.
    decode = json.JSONDecoder().decode
    for text in _filled_lines(file, lines):
        try:
            row = decode(text)
        except (ValueError, RecursionError) as error:
            row = error
        if not isinstance(row, dict):
            cause = f" ({row.msg}: character {row.colno})" if isinstance(row, json.JSONDecodeError) else ""
            raise InputError(
                f"{path}, line {lines[-1]}: expected one JSON object a line, found {text[:60]!r}{cause}. "
                "Fix or remove the line."
            )
        yield row


# CSV and TSV. The standard library's parser is used because it is strict and counts lines:
# pyarrow's takes every row after an unclosed quote into one cell without a word.


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """A space follows each delimiter, as in a typed table, and is no part of the values."""


def _read_delimited(path: Path, usual: str, known: set[str]) -> RawTable:
    with _open_text(path) as file, _long_cells():
        top = list(islice(file, HEADER_WITHIN_LINES))
        header = _find_header(top, usual, known)
        if header is None:
            return RawTable(str(path), {})
        cells, lines = _read_cells(path, chain(top[header.line :], file), header)
    width = len(header.names)
    columns = _named(f"{path}, line {header.line}", header.names, (cells[i::width] for i in range(width)))
    return RawTable(str(path), columns, lines, header.line)


@contextmanager
def _long_cells() -> Iterator[None]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _find_header(top: list[str], usual: str, known: set[str]) -> _Header | None:
    """The first line that has a known name and only titles above it, else the first with any text."""
    candidates = [_as_header(line, number, usual, known) for number, line in enumerate(top, 1)]
    filled = [header for header in candidates if header.names]
    named = [header for header in filled if known & set(map(loose, header.names))]
    if len(named) > 1 and len(named[0].names) == 1 and len(known & set(map(loose, named[1].names))) > 1:
        del named[0]  # A title that happens to be a column's name, such as "Video".
    if named and _only_titles(top[: named[0].line - 1], named[0]):
        return named[0]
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


def _read_cells(path: Path, text: Iterable[str], header: _Header) -> tuple[list[str], array[int]]:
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


# Typed tables and Python rows


def _read_parquet(path: Path) -> RawTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        try:
            return _from_arrow(str(path), pq.ParquetFile(file).read())
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read as Parquet ({error}). Write it again.") from error


def _from_arrow(name: str, table: Any) -> RawTable:
    return RawTable(name, _named(name, table.column_names, (column.to_pylist() for column in table.columns)))


def read_python(source: Any, *, bare: str, bare_paths: str) -> RawTable:
    """Read rows, columns or a data frame. `bare` and `bare_paths` name a list of strings and one of paths."""
    name = "inputs"
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        names, values = _from_pandas(source)
    elif isinstance(source, Mapping):
        names, values = list(source), _from_columns(source)
    elif hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        import pyarrow as pa

        return _from_arrow(name, pa.table(source))
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        columns = _from_rows(list(source), bare, bare_paths)
        names, values = list(columns), list(columns.values())
    else:
        raise UsageError(f"Expected the inputs as a path, rows or columns, found {type(source).__name__}.")
    return RawTable(name, _named(name, names, map(_plain, values)))


def _from_pandas(frame: Any) -> tuple[list[Any], list[list[Any]]]:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=named)
    values = [column.astype(object).where(column.notna(), None).tolist() for _, column in frame.items()]
    return list(frame.columns), values


def _from_columns(columns: Mapping[Any, Any]) -> list[list[Any]]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
            raise InputError(
                f"inputs: expected a list of values for the column {name!r}, found {type(column).__name__}. "
                "Put a single row in a list."
            )
    values = [list(column) for column in columns.values()]
    if len(set(map(len, values))) > 1:
        lengths = dict(zip(columns, map(len, values), strict=True))
        raise InputError(f"inputs: expected columns of one length, found {lengths}.")
    return values


def _from_rows(rows: list[Any], bare: str, bare_paths: str) -> Columns:
    if not rows:
        return {}
    if isinstance(rows[0], str | os.PathLike | None):
        return {bare_paths if isinstance(rows[0], os.PathLike) else bare: rows}
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        index = next(i for i, row in enumerate(rows) if not isinstance(row, Mapping))
        raise InputError(
            f"inputs, row {index + 1}: expected rows that are all dicts, all strings or all paths, "
            f"found {type(rows[index]).__name__}."
        )
    return _transpose(iter(rows))


def _transpose(rows: Iterator[Mapping[str, Any]]) -> Columns:
    """Columns from dicts, a few thousand at a time. A key that a row lacks is None."""
    columns: Columns = {}
    count = 0
    while part := list(islice(rows, 4096)):
        for name in dict.fromkeys(chain.from_iterable(part)):
            if name not in columns:
                columns[name] = [None] * count
        for name, values in columns.items():
            values += [row.get(name) for row in part]
        count += len(part)
    return columns


def _plain(values: list[Any]) -> list[Any]:
    """NumPy's scalars as Python's own."""
    if not any(issubclass(kind, np.generic) for kind in set(map(type, values))):
        return values
    return [value.item() if isinstance(value, np.generic) else value for value in values]
