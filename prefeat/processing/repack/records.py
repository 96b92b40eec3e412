"""Which source gives each record of a repacked stage, and where the sources contradict each other."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, Shape, groups
from prefeat.common.errors import ContractError, StaleError, UsageError
from prefeat.processing.repack.schema import Dimensions
from prefeat.store import Store, Table, find_labels, keep_table, stored_stage, wanted
from prefeat.store.schema import Key, Stage, Status, describe_some


class Claim(enum.IntEnum):
    """What a source has at a key. The highest counts, and of equal ones the first."""

    NONE = 0
    DROPPED = 1
    MISSING = 2
    FAILED = 3
    DONE = 4


def positions(numbers: Array, shape: Shape) -> Array:
    """int64 [record, per dimension], from the records' row-major numbers."""
    return np.stack(np.unravel_index(numbers, shape), axis=1) if shape else np.zeros((len(numbers), 0), int)


class Part:
    """One store's stage. Arrays are by the row-major numbers that its records have in the new store."""

    def __init__(self, store: Store, stage: Stage, dimensions: Dimensions) -> None:
        self.store = store
        self.stored = stored = stored_stage(store, stage.name)
        self._along = [find_labels(store, dim, dimensions[dim]) for dim in stage.per]
        # Versions first: a record that changes after this is noticed when it is copied.
        self.versions = self._placed(stored.gather(lambda ledger: ledger.versions, np.uint32))
        status = self._placed(stored.status())
        found = [status == Status.DONE, status == Status.FAILED]
        found += [self._placed(wanted(stored)), self._placed(stored.dropped())]
        claims = [Claim.DONE, Claim.FAILED, Claim.MISSING, Claim.DROPPED]
        self.claims = np.select(found, claims, Claim.NONE).astype(np.uint8)

    def _placed(self, values: Array) -> Array:
        """This store's [*per, ...] as [record of the new store, ...], with zeros where it has none."""
        inner = values.shape[len(self._along) :]
        placed = np.zeros((*map(len, self._along), *inner), values.dtype)
        ours = np.ix_(*(at[at >= 0] for at in self._along))
        placed[np.ix_(*(np.flatnonzero(at >= 0) for at in self._along))] = values[ours]
        return placed.reshape(-1, *inner)

    def fingerprints(self) -> Array:
        return self._placed(self.stored.fingerprints())

    def raw_bytes(self) -> Array:
        return self._placed(self.stored.gather(lambda ledger: ledger.raw_bytes, np.uint64))

    def positions(self, numbers: Array) -> Array:
        """Where these records lie in this store."""
        found = positions(numbers, tuple(map(len, self._along)))
        for place, along in enumerate(self._along):
            found[:, place] = along[found[:, place]]
        return found

    def keys(self, numbers: Array) -> list[Key]:
        return self.stored.keys(self.positions(numbers))


class Twins(NamedTuple):
    """Records that two stores have at the same keys, and that name no input. Only their values can tell."""

    first: Part
    second: Part
    numbers: Array


class Records:
    """Raises if two parts made one key from different inputs.

    Attributes:
        claims: The highest `Claim` to each record.
        givers: The place among `parts` of the one that gives each record.
        twins: What is yet to be compared.
    """

    def __init__(self, stage: Stage, parts: Sequence[Part], dimensions: Dimensions) -> None:
        self.stage, self.parts = stage, parts
        self.shape = tuple(len(dimensions[dim]) for dim in stage.per)
        self.claims, self.givers = np.zeros(prod(self.shape), np.uint8), np.zeros(prod(self.shape), np.int32)
        self.twins: list[Twins] = []
        for place, part in enumerate(parts):
            self.check(part)
            higher = part.claims > self.claims
            self.claims[higher], self.givers[higher] = part.claims[higher], place
        if len({tuple(table["dims"]) for part in parts if (table := part.stored.table)}) > 1:
            raise ContractError(
                f"the input tables of stage {stage.name!r} have other key columns in each source"
            )

    def given_by(self, chosen: Array) -> Iterator[tuple[Part, Array]]:
        """Each part that gives some of the chosen records, with their numbers."""
        numbers = np.flatnonzero(chosen)
        return ((self.parts[giver], numbers[places]) for giver, places in groups(self.givers[numbers]))

    def check(self, other: Part) -> None:
        """Hold a store's records against those that the parts give."""
        for part, numbers in self.given_by((self.claims == Claim.DONE) & (other.claims == Claim.DONE)):
            ours = part.fingerprints()[numbers]
            if len(differing := numbers[(ours != other.fingerprints()[numbers]).any(axis=1)]):
                raise conflict(Twins(part, other, differing), "were made from other inputs")
            if len(unbound := numbers[~ours.any(axis=1)]):
                self.twins.append(Twins(part, other, unbound))

    def keep_tables(self, store: Store) -> Array:
        """Give the new store the row of each record's own source. Returns the edition that each must name."""
        editions, per = np.zeros(len(self.claims), np.uint32), self.stage.per
        for part, numbers in self.given_by(self.claims >= Claim.MISSING):
            if not (table := part.store.table(self.stage.name)):
                continue
            along = [find_labels(store, dim, table[dim]) for dim in table.dims]
            inside, places = np.flatnonzero(np.min(along, axis=0) >= 0), list(map(per.index, table.dims))
            row_at = np.full([self.shape[place] for place in places], -1)
            row_at[tuple(at[inside] for at in along)] = inside
            rows = row_at[tuple(positions(numbers, self.shape).T[places])]
            needed, of_record = np.unique(rows[rows >= 0], return_inverse=True)
            kept = keep_table(
                store,
                self.stage.name,
                _rows(table, needed),
                positions={dim: at[needed] for dim, at in zip(table.dims, along, strict=True)},
                is_current=lambda rows, _: np.zeros(len(rows), bool),
                origin=(part.stored.table or {}).get("origin"),
            )
            editions[numbers[rows >= 0]] = kept[of_record]
        return editions


def _rows(table: Table, rows: Array) -> Mapping[str, Any]:
    columns = {}
    for name in table:
        try:
            columns[name] = table.column_array(name).take(rows)
        except UsageError:  # it holds lists or dicts
            columns[name] = list(map(table[name].__getitem__, rows.tolist()))
    return columns


def conflict(twins: Twins, how: str) -> StaleError:
    first, second, numbers = twins
    return StaleError(
        f"{len(numbers):,} record(s) of stage {first.stored.name!r} {how} in {first.store.location} than in "
        f"{second.store.location}:{describe_some(first.keys(numbers[:10]), len(numbers))}\n"
        "Refresh or drop them in one of the two, or leave them out with --select"
    )
