"""Lists of lines, JSONL and JSON arrays."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from prefeat.common.errors import InputError
from prefeat.processing.inputs.formats.python import from_rows
from prefeat.processing.inputs.lines import BOM, Block, Report, json_objects, refuse, text_blocks
from prefeat.processing.inputs.raw import Part, RawTable, Reading, loose, named_table
from prefeat.processing.inputs.vectors import (
    Column,
    Vector,
    joined,
    stacked,
    to_column,
    transpose,
    vector,
    where,
)

_SAMPLE_CHARACTERS = 16_384
_EXACT = [pa.string(), pa.int64(), pa.bool_()]
_EXACT += [*map(pa.list_, _EXACT), pa.float64(), pa.null()]


class Run(NamedTuple):
    """Some of a file's rows, and the line on which each starts."""

    columns: dict[str, Column]
    lines: Vector


def line_numbers(numbers: Iterable[int]) -> Vector:
    return vector(numbers, pa.uint32())


def join_runs(runs: Iterator[Run], reading: Reading) -> tuple[dict[str, Column], Part]:
    found = list(islice((run for run in runs if len(run.lines)), 1 if reading.head else None))
    counts = [len(run.lines) for run in found]
    lines = joined([run.lines for run in found])
    return stacked([run.columns for run in found], counts), Part(sum(counts), "line", lines)


def _table(path: Path, runs: Iterator[Run], reading: Reading) -> RawTable:
    columns, part = join_runs(runs, reading)
    return named_table(path, columns, columns.values(), part)


def read_lines(path: Path, _: str, reading: Reading) -> RawTable:
    def read(block: Block) -> Run:
        lines = vector(block.lines(refuse(path)))
        texts = pc.utf8_trim_whitespace(pc.utf8_ltrim(lines, BOM))  # Joined files have a mark at each seam.
        filled = np.flatnonzero(where(pc.not_equal(texts, "")))
        # Spreadsheets save tab-separated tables as .txt. A prompt may hold commas, but hardly a tab.
        first = texts[filled[0]].as_py() if block.first == 1 and len(filled) else ""
        if "\t" in first and reading.known & set(map(loose, first.split("\t"))):
            refuse(path)(1 + filled[0], "expected an input, found a header. Rename it to .tsv")
        return Run({reading.bare: texts.take(filled)}, line_numbers(block.first + filled))

    return _table(path, map(read, text_blocks(path)), reading)


def read_jsonl(path: Path, _: str, reading: Reading) -> RawTable:
    report = reading.report(path)
    return _table(
        path, (_by_arrow(block) or _by_python(block, report) for block in text_blocks(path)), reading
    )


def _by_python(block: Block, report: Report) -> Run:
    rows = dict(json_objects(block, report))
    columns = {name: to_column(values, is_json=True) for name, values in transpose([*rows.values()]).items()}
    return Run(columns, line_numbers(list(rows)))


def _by_arrow(block: Block) -> Run | None:
    """None unless the values are sure to be Python's: Arrow would make 1 into 1.0, and text into dates."""
    text, count = block.text, block.text.count("\n")
    is_regular = text.startswith("{") and text.endswith("}\n") and text.count("}\n{") == count - 1
    if not is_regular or (data := block.encoded()) is None:
        return None
    sample = Block(block.first, text[: text.find("\n", _SAMPLE_CHARACTERS) + 1 or None])
    columns = _by_python(sample, lambda *_: None).columns
    kinds = {name: None if isinstance(column, list) else column.type for name, column in columns.items()}
    if not kinds or not all(kind in _EXACT for kind in kinds.values()):
        return None
    for name in (name for name, kind in kinds.items() if kind == pa.float64()):
        has_one_spelling = re.fullmatch(r"[\w .()-]*", name, re.ASCII)
        if not has_one_spelling or re.search(rf'"{re.escape(name)}"\s*:\s*-?\d+\s*[,}}]', text):
            return None
    with suppress(pa.ArrowException, UnicodeError):
        parsing = pa.json.ParseOptions(explicit_schema=pa.schema(kinds), unexpected_field_behavior="error")
        whole = pa.json.ReadOptions(use_threads=False, block_size=len(data))
        table = pa.json.read_json(pa.BufferReader(data), whole, parsing)
        table.validate(full=True)
        if len(table) == count:
            lines = line_numbers(np.arange(block.first, block.first + count))
            return Run(dict(zip(kinds, table.columns, strict=True)), lines)
    return None


def read_json(path: Path, shard: str, reading: Reading) -> RawTable:
    """An array of objects or strings. Many `.json` files hold an object on each line instead."""
    blocks = text_blocks(path)
    first = next(blocks, Block(1, "\n"))
    if not first.text.lstrip().startswith("["):
        blocks.close()
        if re.match(r"\s*\{\s*\n", first.text):
            raise InputError(
                f"{path}: expected an array of rows, found one object. Save only its list of rows."
            )
        return read_jsonl(path, shard, reading)
    try:
        rows = json.loads("".join("".join(block.lines(refuse(path))) for block in chain([first], blocks)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: expected JSON ({error.msg}). Correct it.") from None
    except RecursionError:
        raise InputError(f"{path}: expected an array of rows, found too deep a nesting.") from None
    columns = from_rows(str(path), rows, reading.bare)
    return named_table(path, columns, (to_column(x, is_json=True) for x in columns.values()), Part(len(rows)))
