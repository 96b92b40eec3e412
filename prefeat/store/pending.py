"""Which records are left to write: the missing ones, the stale ones, and one part's share of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from prefeat.store.dtypes import Array
from prefeat.store.errors import StaleError, UsageError
from prefeat.store.labels import Key, describe_some
from prefeat.store.schema import check_count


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
    if not isinstance(part, Sequence) or len(part) != 2:
        raise UsageError(f"a part is (index, number of parts), not {part!r}")
    parts = check_count(part[1], "the number of parts")
    index = check_count(part[0], f"the index of a part out of {parts}", 0, parts - 1)
    run = max(1, min(records_per_shard, count // (8 * parts)))
    return np.asarray(np.arange(count) // run % parts == index)


def stale_error(stage: str, keys: Sequence[Key], total: int) -> StaleError:
    return StaleError(
        f"{total:,} record(s) of stage {stage!r} were built from other inputs:{describe_some(keys, total)}\n"
        "Replace them with --refresh (refresh=True in Python), or restore those inputs"
    )
