"""Records whose inputs are gone: noticing them, and dropping them or moving them to their new names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from prefeat.common.arrays import Array, Shape, shared
from prefeat.common.errors import InputError, MissingError, StaleError
from prefeat.common.progress import progress_bar
from prefeat.common.threads import default_threads, map_in_threads
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.store import Store, StoredStage, copy_record, mark_dropped, shard_order, stage_writer, wanted
from prefeat.store.schema import FILE_SOURCE, Binding, Status, describe_some

_HASHED_ROWS = 64


class Removed:
    """The records of a stage that its new inputs do not name."""

    def __init__(self, plan: BuildPlan, stored: StoredStage, *, progress: bool) -> None:
        self._plan, self._stored, self._progress = plan, stored, progress
        status, per = stored.status(), stored.stage.per
        known = status.astype(bool)
        if stored.table:
            known = known | shared(wanted(stored), per, per, status.shape, np.all)
        named = np.broadcast_to(self._named(status.shape), status.shape)
        self._shares_ids = bool((known & named).any())
        self.unnamed = np.argwhere(known & ~named)
        """The positions of all that were asked for before, whether they were built or not."""
        self.finished = np.argwhere((status == Status.DONE) & ~named)

    def _named(self, shape: Shape) -> Array:
        """bool, to broadcast against [*per]: the keys that have a row among the inputs."""
        plan, per = self._plan, self._stored.stage.per
        named = np.zeros(
            [size if dim in plan.columns else 1 for dim, size in zip(per, shape, strict=True)], bool
        )
        for positions in plan.named_positions():
            placed = np.all([at >= 0 for at in positions.values()], axis=0)
            named[tuple(positions[dim][placed] if dim in positions else 0 for dim in per)] = True
        return named

    def _new_bindings(self) -> Iterator[tuple[int, Binding]]:
        """Those of the records that are not built, if they are made from files."""
        plan = self._plan
        if not (plan.rows and plan.rows.files):
            return
        new = np.flatnonzero(plan.status(np.arange(plan.count)) != Status.DONE)
        runs = [new[start : start + _HASHED_ROWS] for start in range(0, len(new), _HASHED_ROWS)]
        with progress_bar("comparing files", len(new), "record", shown=self._progress) as bar:
            for run, found in zip(
                runs, map_in_threads("hash", self._bind, runs, default_threads()), strict=True
            ):
                yield from found
                bar.update(len(run))

    def _bind(self, numbers: Array) -> list[tuple[int, Binding]]:
        found = []
        for number, item in zip(numbers.tolist(), self._plan.items(numbers), strict=True):
            with suppress(InputError):  # its record will fail, and say why
                found.append((number, item.binding(self._plan.teacher)))
        return found

    def _shares_files(self) -> bool:
        held: set[int | bytes] = set()
        for binding in (
            self._stored.bindings(self.finished.tolist()) if self._plan.rows and self._plan.rows.files else ()
        ):
            held |= _contents(binding)
        return any(held & _contents(binding) for _, binding in self._new_bindings())

    def refuse(self) -> None:
        """Raise if these are the store's own inputs, less some. Wholly new ones are simply added."""
        if not len(self.finished) or not (self._shares_ids or self._shares_files()):
            return
        count, how = len(self.finished), "ids" if self._shares_ids else "files under other names"
        raise StaleError(
            f"the inputs have {how} that stage {self._stored.name!r} has, but lack {count:,} of its records:"
            f"{describe_some(self._stored.keys(self.finished[:10]), count)}\n"
            "Drop those with --prune, or keep them with --append (prune=True or append=True in Python)"
        )

    def prune(self, store: Store) -> None:
        """Drop them, after copying those that only moved to their new keys. Keep the table first."""
        plan, stored, moves = self._plan, self._stored, self.moves
        numbers = np.array(sorted(moves), np.int64)
        numbers = numbers[shard_order(plan.positions[numbers], stored.layout.records_per_shard)]
        fields = {name: store[name] for name in stored.stage.fields}
        with stage_writer(store, stored.name) as writer:
            for number in numbers.tolist():
                (item,) = plan.items([number])
                with suppress(MissingError):  # another part of this build was quicker
                    copy_record(writer, item.positions, fields, moves[number], row=item.edition)
        mark_dropped(store, stored.name, self.unnamed)
        moved = len(set(moves.values()))
        if len(self.finished):
            plan.notes.append(
                f"dropped {len(self.finished) - moved:,} record(s); kept {moved:,} whose files only moved"
            )

    @cached_property
    def moves(self) -> dict[int, tuple[int, ...]]:
        """For a new record's number, the positions of an old one that was made from the same content.

        Only the id may differ: a key's other labels, such as a clip's number, tell the teacher what to do.
        """
        if not (records := self.finished.tolist()):
            return {}
        old = {
            (state.fingerprint, *at[1:]): tuple(at)
            for at, state in zip(records, self._stored.states(records), strict=True)
        }
        new = {
            number: (binding.fingerprint, *self._plan.positions[number, 1:].tolist())
            for number, binding in self._new_bindings()
        }
        return {number: old[content] for number, content in new.items() if content in old}


def _contents(binding: Binding) -> set[int | bytes]:
    """The digests of its files. A record of format 1 has only that of its whole input."""
    files = (digest for name, digest in binding.sources.items() if name.startswith(FILE_SOURCE))
    return {binding.fingerprint, *files}
