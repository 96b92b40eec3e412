"""Lists of prompts, each with an id and a seed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError
from prefeat.processing.inputs.tables import RawTable, is_unicode, loose, read_path, read_python


class Case(TypedDict):
    case_id: int
    prompt: str
    seed: int


def read_cases(source: Any, *, max_cases: int | None = None) -> list[Case]:
    """Check a JSONL file or other table, or Python rows, and give the first `max_cases` of them.

    Without a `case_id` column the ids count from 0, and without a `seed` column every seed is 0.
    """
    if isinstance(source, str | os.PathLike):
        table = read_path(Path(source).expanduser(), known=Case.__annotations__, bare="prompt", suffixes=())
    else:
        table = read_python(source, bare="prompt", bare_paths="path")
    if not table:
        raise InputError(f"{table.name}: expected at least one case, found none.")
    return list(_cases(table))[: None if max_cases is None else check_count(max_cases, "max_cases")]


def _column(table: RawTable, name: str, default: Any = None) -> Any:
    found = [column for column in table.columns if loose(column) == loose(name)]
    if len(found) > 1 or (not found and default is None):
        raise InputError(f"{table.name}: expected one column {name!r}, found {list(table.columns)}.")
    return table.columns[found[0]] if found else default


def _cases(table: RawTable) -> Iterator[Case]:
    ids, seeds = _column(table, "case_id", range(len(table))), _column(table, "seed", [0] * len(table))
    seen: dict[int, int] = {}
    for row, prompt in enumerate(_column(table, "prompt")):
        case_id, seed = _integer(table, row, "case_id", ids[row]), _integer(table, row, "seed", seeds[row])
        if not isinstance(prompt, str) or not prompt.strip() or not is_unicode(prompt):
            raise _fault(table, row, f"expected a prompt with some text, found {_show(prompt)}")
        if (first := seen.setdefault(case_id, row)) != row:
            raise _fault(table, row, f"the case_id {case_id} is repeated from {table.place(first)}")
        yield {"case_id": case_id, "prompt": prompt, "seed": seed}


def _integer(table: RawTable, row: int, name: str, value: Any) -> int:
    if table.header_line and re.fullmatch(r"\s*-?[0-9]{1,20}\s*", str(value)):  # a CSV's cells are all text
        return int(value)
    if type(value) is not int:
        raise _fault(table, row, f"expected an integer {name}, found {_show(value)}")
    return value


def _show(value: Any) -> str:
    return "null, or no such key" if value is None else f"{value!r:.60}"


def _fault(table: RawTable, row: int, problem: str) -> InputError:
    return InputError(f"{table.name}, {table.place(row)}: {problem}. Fix or remove it.")
