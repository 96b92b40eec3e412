"""The rows' keys, with ids for rows that have no column of them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefeat.common.arrays import Array
from prefeat.common.fingerprints import fingerprint
from prefeat.processing.inputs.columns import Choice
from prefeat.processing.inputs.raw import Reading
from prefeat.processing.inputs.vectors import Column, Vector, filtered, is_text, repeats, runs, vector, where


def make_keys(choice: Choice, clean: Mapping[str, Column], reading: Reading) -> dict[str, Vector]:
    """From checked columns. A key is null where its row has none."""
    table = choice.table
    keys = {name: clean[source] for name, source in choice.keys.items()}
    dimension, source = next(iter(choice.keys.items()))
    ids = names = keys[dimension]
    if choice.hashed:
        ids = _spelled(names, _digest)
    elif choice.by_media and source in table.packed:
        ids = reading.archives.places(table.packed[source])
    elif choice.by_media and len(keys) == 1:
        for start in table.matches(["start"])[:1]:
            ids = _told_apart(ids, table.arrays[start], _seconds, blanks=False)
        if choice.unread_media and choice.content:
            by_start, ids = ids, _told_apart(ids, clean[choice.content], _digest, blanks=True)
            if ids is not by_start:
                reading.notes.append(
                    f"{table.name}: where {source!r} is repeated or blank, the id has a hash of "
                    f"{choice.content!r}. For the same ids in a stage that reads the files, add an id column."
                )
    return keys | {dimension: ids}


def key_array(labels: Vector) -> pa.Array:
    return (
        labels.cast(pa.large_string()) if is_text(labels) and labels.nbytes >= 2**31 else labels
    ).combine_chunks()


def skipped_keys(keys: dict[str, Vector], valid: Array, has_key: Array) -> dict[str, pa.Array]:
    """Those that only invalid rows have, once each."""
    gone = has_key & ~valid
    if gone.any():
        rows, earlier = repeats(list(keys.values()), has_key)
        gone[rows] = False
        gone[earlier[valid[rows]]] = False
    return {name: key_array(labels.filter(gone)) for name, labels in keys.items()}


def _digest(value: Any) -> str:
    if isinstance(value, str):
        return hashlib.sha256(value.encode()).hexdigest()[:16]
    return fingerprint(value).hex()[:16]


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


def _told_apart(names: Vector, values: Column, spell: Callable[[Any], str], *, blanks: bool) -> Vector:
    """A name on several rows is followed by each row's value: "a.mp4@3.5". So is no name, with `blanks`."""
    named = where(names.is_valid())
    chosen = ~named if blanks else np.zeros(len(names), bool)
    chosen[np.concatenate(repeats([names], named))] = True
    if not chosen.any():
        return names
    names = names.cast(pa.large_string()).combine_chunks()
    own, marks = names.filter(chosen), _spelled(filtered(values, chosen), spell).cast(names.type)
    longer = pc.coalesce(pc.binary_join_element_wise(own, marks, pa.scalar("@", names.type)), own, marks)
    return pa.chunked_array([pc.replace_with_mask(names, pa.array(chosen), longer.combine_chunks())])
