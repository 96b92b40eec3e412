"""Dropping records on request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.commits.catalog import Catalog
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.status import Status
from prefeat.store.write.drafts import Drafts


def set_dropped(
    catalog: Catalog, stage: StoredStage, records: Array, *, dropped: bool, finished: bool
) -> None:
    """`Drafts.discard`, for the records at [record, per dimension] positions."""
    with closing(Drafts(catalog.disk, stage)) as drafts:
        drafts.discard(records.tolist(), dropped=dropped, finished=finished)


def drop_records(
    catalog: Catalog, stages: Sequence[StoredStage], keys: Sequence[Mapping[str, Any]], *, failed: bool
) -> int:
    """See `Store.drop`. All keys are checked before any record goes."""
    places = [
        {dim: catalog.position(catalog.dimension(dim), label, "the store") for dim, label in key.items()}
        for key in keys
    ]
    for key in places:
        if not key or not any(key.keys() <= {*stage.stage.per} for stage in stages):
            raise UsageError(f"no stage of {[stage.name for stage in stages]} has records by {list(key)}")
    count = 0
    for stage in stages:
        status, per = stage.status(), stage.stage.per
        named = np.zeros(status.shape, bool)
        for key in places:
            if key.keys() <= {*per}:
                named[tuple(key.get(dim, slice(None)) for dim in per)] = True
        for chosen in (named, np.asarray((status == Status.FAILED) & failed & ~named)):
            count += int(status[chosen].astype(bool).sum())
            set_dropped(catalog, stage, np.argwhere(chosen), dropped=True, finished=chosen is named)
    return count
