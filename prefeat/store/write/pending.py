"""Which records are left to write: the missing ones, the stale ones, and one part's share of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from prefeat.common.arguments import check_part
from prefeat.common.arrays import Array, ceil_div, strides
from prefeat.common.errors import StaleError
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.common.progress import progress_bar
from prefeat.common.threads import map_in_threads
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.labels import Key, describe_some
from prefeat.store.schema.status import Status

_HASHED_ROWS = 256


def shard_order(positions: Array, records_per_shard: int) -> Array:
    """The order of [record, per dimension] positions that finishes one shard before it starts the next."""
    if not positions.shape[1]:
        return np.arange(len(positions))
    first = positions[:, 0]
    return np.lexsort([first, *positions.T[:0:-1], first // records_per_shard])


def in_part(count: int, records_per_shard: int, part: tuple[int, int] | None) -> Array:
    """bool [count]: which of all the records, in shard order, belong to part (index, number of parts).

    It ignores what is done, so parts that start at different times still cover everything once.
    Parts take turns by whole shards, or by shorter runs where there are too few shards to go round.
    """
    if part is None:
        return np.ones(count, bool)
    index, parts = check_part(part)
    run = max(1, min(records_per_shard, count // (8 * parts)))
    return np.asarray(np.arange(count) // run % parts == index)


def find_stale(
    stored: StoredStage,
    positions: Array,
    inputs_of: Callable[[Array], Iterable[bytes | None]],
    *,
    allowed: bool,
    threads: int = 1,
    progress: bool = False,
) -> Array:
    """Which rows of [record, per dimension] positions are done, but were made from another input.

    `inputs_of(rows)` gives the fingerprint of each input as it is now, or None if there is none to compare.
    Raises if any are stale, unless that is `allowed`.
    """
    status = stored.status()
    index = positions @ np.array(strides(status.shape), np.int32)
    done = np.flatnonzero(status.reshape(-1)[index] == Status.DONE).astype(np.int32)
    if not len(done):
        return done
    earlier = stored.fingerprints().reshape(-1, FINGERPRINT_BYTES)

    def differing(rows: Array) -> list[int]:
        before = earlier[index[rows]].view(f"V{FINGERPRINT_BYTES}").reshape(-1).tolist()
        compared = zip(rows.tolist(), inputs_of(rows), before, strict=True)
        return [row for row, now, was in compared if now not in (None, was)]

    runs = np.array_split(done, ceil_div(len(done), _HASHED_ROWS if threads > 1 else 16 * _HASHED_ROWS))
    found = map_in_threads("hash", differing, runs, threads) if threads > 1 else map(differing, runs)
    stale: list[int] = []
    with progress_bar("checking inputs", len(done), "record", shown=progress) as bar:
        for run, rows in zip(runs, found, strict=True):
            stale += rows
            bar.update(len(run))
    if stale and not allowed:
        raise stale_error(stored.name, stored.keys(positions[stale[:10]]), len(stale))
    return np.array(stale, np.int64)


def stale_error(stage: str, keys: Sequence[Key], total: int, what: str = "record") -> StaleError:
    return StaleError(
        f"{total:,} {what}(s) of stage {stage!r} were built from other inputs:{describe_some(keys, total)}\n"
        "Those have changed, or are now read differently. "
        "Replace the records with --refresh (refresh=True in Python), or restore the inputs"
    )
