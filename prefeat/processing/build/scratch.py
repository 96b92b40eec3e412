"""Running a teacher on a few records in a scratch store."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from prefeat.processing.build.extract import Extractor
from prefeat.processing.build.plan import BuildPlan, Item
from prefeat.store import add_stage, create


@contextmanager
def scratch(
    plan: BuildPlan, numbers: Sequence[int], device: str | None
) -> Iterator[tuple[Extractor, list[Item]]]:
    stage, keys = plan.stage, [plan.key(number) for number in numbers]
    labels = {dim: plan.labels(dim) for field in stage.fields.values() for dim in field.dims}
    labels |= {dim: list(dict.fromkeys(key[dim] for key in keys)) for dim in stage.per}
    with tempfile.TemporaryDirectory(prefix="prefeat-") as folder:
        store = create(folder, labels)
        stored = add_stage(store, stage.replace(records_per_shard=1))
        items = [Item(stored.positions(k.values()), plan.row(n)) for k, n in zip(keys, numbers, strict=True)]
        with closing(Extractor(store, plan.teacher, device)) as extractor:
            yield extractor, items


def sample(numbers: Any, count: int) -> list[int]:
    return sorted(np.random.default_rng(0).choice(numbers, min(count, len(numbers)), replace=False).tolist())
