"""Telling quickly whether what was found out about a stage still holds for the records of a batch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from prefeat.common.arrays import Array
from prefeat.store.commits.stage import StoredStage
from prefeat.store.read import native


class Snapshot:
    """A stage's commits and table as they are now. Take it before working out what it will vouch for."""

    def __init__(self, stage: StoredStage) -> None:
        self._generations = {ledger.shard: ledger.commit.generation for ledger in stage.scan()}
        self._table = stage.table

    def holds(self, stage: StoredStage, positions: Mapping[str, Array]) -> bool:
        """Whether the records at these positions are pinned as they were. Use it inside `consistently`."""
        per = stage.stage.per
        if not per or not all(dim in positions for dim in per):
            return False
        shards = np.stack([positions[dim] for dim in per])
        shards[0], slots = np.divmod(shards[0], stage.layout.records_per_shard)
        firsts = native.distinct(shards)[1]
        ledgers = map(stage.pinned, map(tuple, shards.T[firsts].tolist()), slots[firsts].tolist())
        known = self._generations
        return all(known.get(x.shard) == x.commit.generation for x in ledgers) and stage.table == self._table
