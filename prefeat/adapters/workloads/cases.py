"""Lists of prompts, each with an id and a seed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypedDict

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError
from prefeat.processing.inputs.lines import is_unicode
from prefeat.processing.inputs.raw import RawTable, Reading, loose
from prefeat.processing.inputs.tables import read_table
from prefeat.processing.inputs.vectors import as_list


class Case(TypedDict):
    case_id: int
    prompt: str
    seed: int


def read_cases(source: Any, *, max_cases: int | None = None) -> list[Case]:
    """Check a list of cases, and give each as a dict of `case_id`, `prompt` and `seed`.

    Args:
        source: A JSONL file or other table, or Python rows. Without a `case_id` column the ids count from 0,
            and without a `seed` column every seed is 0.
        max_cases: Keep only this many of the first.

    Example:
        cases = {case["case_id"]: case for case in read_cases("cases.jsonl")}
    """
    table, _ = read_table(source, Reading(set(map(loose, Case.__annotations__)), bare="prompt"))
    if not table:
        raise InputError(f"{table.name}: expected at least one case, found none.")
    prompts = as_list(table.values(table.column("prompt")))
    ids, seeds = _integers(table, "case_id", range(len(table))), _integers(table, "seed", [0] * len(table))
    seen: dict[int, int] = {}
    for row, (case_id, prompt) in enumerate(zip(ids, prompts, strict=True)):
        if not isinstance(prompt, str) or not prompt.strip() or not is_unicode(prompt):
            raise _fault(table, row, "expected a prompt with some text, found", prompt)
        if (first := seen.setdefault(case_id, row)) != row:
            raise _fault(table, row, f"the case_id is repeated from {table.places[first]}:", case_id)
    cases = [Case(case_id=i, prompt=p, seed=s) for i, p, s in zip(ids, prompts, seeds, strict=True)]
    return cases[: None if max_cases is None else check_count(max_cases, "max_cases")]


def _integers(table: RawTable, name: str, default: Sequence[int]) -> list[int]:
    values = as_list(table.values(table.column(name))) if table.matches([name]) else default
    for row, value in enumerate(values):
        is_spelled = table.header_line and re.fullmatch(r"\s*-?[0-9]{1,20}\s*", str(value))  # in a CSV
        if type(value) is not int and not is_spelled:
            raise _fault(table, row, f"expected an integer {name}, found", value)
    return list(map(int, values))


def _fault(table: RawTable, row: int, problem: str, value: Any) -> InputError:
    found = "null, or no such key" if value is None else f"{value!r:.60}"
    return InputError(f"{table.name}, {table.places[row]}: {problem} {found}. Fix or remove it.")
