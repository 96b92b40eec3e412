"""Finding the records where two stages read different content of one input.

Two stages read the same input if it is the same column of a table or folder of the same name. They do too if
they found the same content for at least one record in ten: that sees through a renamed folder, and needs no
more than the fingerprints, which are all that a plain writer's records have.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from prefeat.common.arrays import Array, spread
from prefeat.common.errors import StaleError
from prefeat.store.commits.consistency import consistently
from prefeat.store.commits.ledger import Ledger
from prefeat.store.commits.stage import StoredStage
from prefeat.store.schema.labels import describe_some
from prefeat.store.schema.status import FILE_SOURCE, Status

_WHOLE_INPUT = ""
_AGREEING = 0.1


def _digests(source: str, ledger: Ledger) -> Array:
    """uint64 [slot]: 0 where a record is not done, or does not say.

    The lowest bit marks the whole input of a record that names its columns too.
    """
    whole, named = (
        ledger.inputs.view("<u8")[:, 0],
        np.any([*ledger.sources.values(), ledger.status * 0], axis=0),
    )
    found = whole << 1 | named if source == _WHOLE_INPUT else ledger.sources.get(source, whole * 0) << 1
    return np.asarray(found * (ledger.status == Status.DONE))


def _compare(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Where two arrays of digests can be compared, and where they differ. Named columns say more."""
    both = (ours != 0) & (theirs != 0) & (ours & theirs & 1 == 0)
    return both, both & (ours >> 1 != theirs >> 1)


class _Side(NamedTuple):
    stage: StoredStage
    source: str

    def everywhere(self, dims: Sequence[str]) -> Array:
        return spread(
            self.stage.gather(partial(_digests, self.source), np.uint64), self.stage.stage.per, dims
        )

    def at(self, positions: Mapping[str, Array]) -> Array:
        records = np.stack([positions[dim] for dim in self.stage.stage.per], axis=1)
        return self.stage.pinned_values(records, partial(_digests, self.source), np.uint64)


def _compare_all(wide: _Side, narrow: _Side) -> tuple[Array, Array]:
    while True:  # until no label is added meanwhile
        shape = wide.stage.shape
        ours, theirs = (side.everywhere(wide.stage.stage.per) for side in (wide, narrow))
        if shape == wide.stage.shape:
            return _compare(ours, theirs)


@dataclass(frozen=True)
class Join:
    """Two stages, and the inputs that both read. The first runs per all the dimensions of the second."""

    pairs: Sequence[tuple[_Side, _Side]]

    @property
    def stages(self) -> tuple[StoredStage, StoredStage]:
        wide, narrow = self.pairs[0]
        return wide.stage, narrow.stage

    @property
    def dims(self) -> tuple[str, ...]:
        return self.stages[0].stage.per

    def mismatches(self, positions: Mapping[str, Array] | None = None) -> Array:
        """The [record, dimension] positions where they differ, among these pinned ones or among all."""
        if positions is None or not all(dim in positions for dim in self.dims):
            differing = [np.argwhere(_compare_all(*pair)[1]) for pair in self.pairs]
            found = np.concatenate(differing)
            for place, dim in enumerate(self.dims):
                found = (
                    found[np.isin(found[:, place], positions[dim])]
                    if positions and dim in positions
                    else found
                )
        else:
            digests = consistently(lambda: [[side.at(positions) for side in pair] for pair in self.pairs])
            differ = np.any([_compare(*pair)[1] for pair in digests], axis=0)
            found = np.stack([positions[dim][differ] for dim in self.dims], axis=1)
        return np.unique(found, axis=0) if len(found) else found

    def check(self, positions: Mapping[str, Array] | None = None) -> None:
        if len(found := self.mismatches(positions)):
            wide, narrow = self.stages
            raise StaleError(
                f"the stages {wide.name!r} and {narrow.name!r} read different content of the same input for "
                f"{len(found):,} record(s):{describe_some(wide.keys(found[:10]), len(found))}\n"
                "Build both with --refresh (refresh=True in Python). If their inputs are meant to differ, "
                "give those folders or tables different names, or the columns"
            )


def _pairs(wide: StoredStage, narrow: StoredStage) -> Iterator[tuple[_Side, _Side]]:
    ours, theirs = ({name for ledger in stage.scan() for name in ledger.sources} for stage in (wide, narrow))
    origins = [(stage.table or {}).get("origin") for stage in (wide, narrow)]
    for one, other in [*itertools.product(sorted(ours), sorted(theirs)), (_WHOLE_INPUT, _WHOLE_INPUT)]:
        pair = _Side(wide, one), _Side(narrow, other)
        if one == other != _WHOLE_INPUT and origins[0] == origins[1]:
            yield pair
        elif one == other or (one.startswith(FILE_SOURCE) and other.startswith(FILE_SOURCE)):
            both, differing = (int(mask.sum()) for mask in _compare_all(*pair))
            if both and both - differing >= _AGREEING * both:
                yield pair


def find_joins(stages: Iterable[StoredStage]) -> list[Join]:
    """A join for each two of these stages that share a store and read the same input."""
    joins = []
    ordered = sorted(dict.fromkeys(stages), key=lambda stage: (-len(stage.per), stage.name))
    for wide, narrow in itertools.combinations(ordered, 2):
        related = wide.store_id == narrow.store_id and narrow.per and {*narrow.stage.per} <= {*wide.stage.per}
        if related and (pairs := list(_pairs(wide, narrow))):
            joins.append(Join(pairs))
    return joins
