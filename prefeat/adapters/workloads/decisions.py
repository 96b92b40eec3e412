"""A frozen language model's features, each example with the decisions that a small head is to make on it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from prefeat.common.errors import RefusedError
from prefeat.store import Record
from prefeat.store.schema import describe, plain_json

_LARGEST = float(np.finfo(np.float32).max)
_EXAMPLE_KEYS = ("id", "source", "n_prompt", "n_canvas", "decisions")
_DECISION_KEYS = ("qid", "type", "slot", "spans", "alias", "prior")


def put_example(record: Record, example: Mapping[str, Any], feats: Any) -> None:
    """Check and put an example and its features.

    Args:
        record: One of a `decision_stage`, at the example's id.
        example: Its `id`, `source`, `n_prompt`, `n_canvas` and `decisions`.
        feats: [row, width], prompt rows and then canvas rows. They are rounded to fp16.

    Example:
        with writer.record(case=example["id"]) as record:
            put_example(record, example, feats)
    """
    try:
        plain = json.loads(json.dumps(example, default=plain_json))
        problem = example_problem(plain, len(feats))
    except (TypeError, ValueError) as error:
        problem = f"it is not JSON with a matrix of features ({error})"
    if not problem and plain["id"] != record.key["case"]:
        problem = f"its id is {plain['id']!r}"
    if problem:
        raise RefusedError(f"refused the example at {describe(record.key)}: {problem}")
    record.put("feats", feats)
    record.put("example", plain)


def example_problem(example: Any, rows: int) -> str | None:
    """What is wrong with an example, given as JSON values, whose features have this many rows."""
    if problem := _lacking(example, _EXAMPLE_KEYS):
        return problem
    prompt, canvas = example["n_prompt"], example["n_canvas"]
    if not _integers([prompt, canvas]) or min(prompt, canvas) < 0:
        return f"expected integers of at least 0 as n_prompt and n_canvas, found {prompt!r} and {canvas!r}"
    if prompt + canvas != rows:
        return f"its features have {rows} rows, but n_prompt is {prompt!r} and n_canvas is {canvas!r}"
    if type(example["decisions"]) is not list:
        return "its decisions are not a list"
    for place, decision in enumerate(example["decisions"]):
        if problem := _lacking(decision, _DECISION_KEYS):
            return f"decision {place}: {problem}"
        if problem := _decision_problem(decision, prompt, rows):
            return f"question {decision['qid']!r}: {problem}"
    return None


def _lacking(value: Any, keys: tuple[str, ...]) -> str | None:
    absent = [key for key in keys if type(value) is not dict or key not in value]
    return f"it lacks {absent}" if absent else None


def _decision_problem(decision: dict[str, Any], prompt: int, rows: int) -> str | None:
    slot, spans, gold = decision["slot"], decision["spans"], decision.get("gold")
    if type(slot) is not int:
        return f"expected an integer as its slot, found {slot!r}"
    if not prompt <= slot < rows:
        return f"the slot {slot!r} is not in the canvas, rows [{prompt}, {rows})"
    if type(decision["type"]) is not str or type(spans) is not list or not _integers(decision["alias"]):
        return "expected a name as its type, a list of spans, and a list of integers as its alias"
    for span in spans:
        if not _integers(span) or len(span) != 2:
            return f"expected two integers as a span, found {span!r:.80}"
        if not 0 <= span[0] < span[1] <= prompt:
            return f"the span {span!r} is empty or not inside the prompt, rows [0, {prompt})"
    if not _numbers(prior := decision["prior"], len(spans), -_LARGEST, _LARGEST, -np.inf):
        return f"expected a log-prior for each of {len(spans)} spans, found the prior {prior!r:.80}"
    if gold is not None and not _numbers(gold, len(spans), 0, 1):
        return f"expected a probability for each of {len(spans)} spans, found the gold {gold!r:.80}"
    return None


def _integers(values: Any) -> bool:
    return type(values) is list and all(type(value) is int for value in values)


def _numbers(values: Any, count: int, low: float, high: float, also: float | None = None) -> bool:
    is_list = type(values) is list and len(values) == count
    return is_list and all(type(x) in (int, float) and (low <= x <= high or x == also) for x in values)
