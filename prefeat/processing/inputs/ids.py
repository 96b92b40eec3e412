"""Ids for rows that have no column of them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.fingerprints import fingerprint
from prefeat.processing.inputs.vectors import Column, Vector, filtered, repeats, runs, vector, where


def _digest(value: Any) -> str:
    return (
        hashlib.sha256(value.encode()).hexdigest() if isinstance(value, str) else fingerprint(value).hex()
    )[:16]


def _seconds(value: Any) -> str:
    """One spelling for 3, 3.0 and a CSV's "3.00"."""
    with suppress(OverflowError, TypeError, ValueError):
        return repr(float(value)).removesuffix(".0")
    return str(value).strip().encode(errors="backslashreplace").decode()


def _spelled(column: Column, spell: Callable[[Any], str]) -> Vector:
    texts = ([None if value is None else spell(value) for value in run] for run in runs(column))
    return pa.chunked_array(
        [chunk for run in texts for chunk in vector(run, pa.string()).chunks], pa.string()
    )


def hashed(contents: Column) -> Vector:
    return _spelled(contents, _digest)


def with_starts(names: Vector, starts: Column) -> Vector:
    """Several clips of one file are told apart by their starts: "a.mp4@3.5"."""
    return _told_apart(names, starts, _seconds, blanks=False)


def with_hashes(names: Vector, contents: Column) -> Vector:
    """Several texts of one file are told apart by their hashes. A text with no file has its hash alone."""
    return _told_apart(names, contents, _digest, blanks=True)


def _told_apart(names: Vector, values: Column, spell: Callable[[Any], str], *, blanks: bool) -> Vector:
    named = where(names.is_valid())
    chosen = ~named if blanks else np.zeros(len(names), bool)
    chosen[np.concatenate(repeats([names], named))] = True
    if not chosen.any():
        return names
    names = names.cast(pa.large_string()).combine_chunks()
    own, marks = names.filter(chosen), _spelled(filtered(values, chosen), spell).cast(names.type)
    longer = pc.coalesce(pc.binary_join_element_wise(own, marks, pa.scalar("@", names.type)), own, marks)
    return pa.chunked_array([pc.replace_with_mask(names, pa.array(chosen), longer.combine_chunks())])
