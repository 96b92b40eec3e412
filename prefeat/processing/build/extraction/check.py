"""Trying a teacher before a build: it must give what is stored, and the same twice, alone and in a batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress

from prefeat.common.errors import ContractError, DamageError, InputError, MissingError
from prefeat.processing.build.extraction.batches import Entry, by_group, is_sorted, measure
from prefeat.processing.build.extraction.compare import Comparer
from prefeat.processing.build.extraction.runner import Mishap
from prefeat.processing.build.extraction.tasks import Check
from prefeat.processing.build.extraction.watch import Watch
from prefeat.processing.build.planning.items import input_fingerprint
from prefeat.store import Store, stored_stage
from prefeat.store.schema import describe

_STORED_RECORDS = 2
_MOST_TRIES = 10

_TWICE = (
    "a record does not come out the same twice",
    "Look for dropout that is left on, or an unseeded random number. A teacher that is random on purpose "
    "sets `repeatable = False`",
)
_IN_A_BATCH = (
    "a record does not come out the same alone and in a batch",
    "Look for padding that is not masked, or a layer in training mode. --batch-size 1 avoids both",
)
_AGAIN = (
    "a stored record does not come out again",
    "Its code or an argument has changed, and its contract has not. Undo that, or use another stage or store",
)


def check_teacher(store: Store | None, check: Check, watch: Watch) -> None:
    """Records on which the teacher fails are passed over: they are for the build to report."""
    with ExitStack() as lifetime:
        examiner = _Examiner(watch, lifetime)
        examiner.check_new(range(check.stored, len(check.items)))
        if store:
            examiner.check_stored(store, range(check.stored))
    watch.announce([])


class _Examiner:
    def __init__(self, watch: Watch, lifetime: ExitStack) -> None:
        self._watch, self._runner, self._lifetime = watch, watch.runner, lifetime
        self._comparer = Comparer(watch.runner)

    def _make(self, *places: int) -> Store | Mishap:
        self._watch.announce(places)
        with self._watch.timing(f"a trial of {len(places)}", places):
            made = self._runner.trial([self._watch.items[place] for place in places], self._lifetime)
        if isinstance(made, Store):
            self._watch.tally.sound = places[0]
        return made

    def _require_same(self, place: int, old: Store, new: Store, check: tuple[str, str]) -> None:
        found = self._comparer.differences(old, new, self._watch.items[place], same_pass=check is _TWICE)
        if (worst := max(found, key=lambda difference: difference.excess)).excess > 0:
            allowed = "" if worst.error is None else f", where {worst.tolerance:.2g} is allowed"
            raise self._failed(place, check, worst.detail + allowed)

    def _failed(self, place: int, check: tuple[str, str], detail: str) -> ContractError:
        (what, advice), key = check, self._runner.job.key(self._watch.items[place].row)
        return ContractError(
            f"the teacher failed its check, so nothing was stored: {what}. "
            f"At {describe(key)}, {detail}. {advice}"
        )

    def _alone(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Store]]:
        for entry in itertools.islice(entries, _MOST_TRIES):
            if isinstance(made := self._make(entry.place), Store):
                self._watch.tally.built += 1
                self._watch.tally.raw_bytes += made.info()["stages"][self._runner.teacher.stage.name][
                    "raw_bytes"
                ]
                yield entry, made

    def check_new(self, places: Sequence[int]) -> None:
        """A short record and a long one of its group, so that the batch has padding."""
        teacher = self._runner.teacher
        entries = [measure(self._watch, place) if is_sorted(teacher) else Entry(place) for place in places]
        entries = [entry for group in sorted(by_group(entries), key=len, reverse=True) for entry in group]
        for short, alone in itertools.islice(self._alone(entries), 1):
            if isinstance(again := self._make(short.place), Store):
                self._require_same(short.place, alone, again, _TWICE)
            mates = [x for x in entries[entries.index(short) + 1 :] if x.group == short.group]
            # The longest may not fit in a batch, so the next ones to try are ever shorter.
            steps = [mates[(len(mates) - 1) >> n] for n in range(len(mates).bit_length())]
            for long, long_alone in self._alone(steps if teacher.batch_size > 1 else []):
                if isinstance(both := self._make(short.place, long.place), Store):
                    self._require_same(short.place, alone, both, _IN_A_BATCH)
                    self._require_same(long.place, long_alone, both, _IN_A_BATCH)
                if isinstance(both, Store) or not both.no_memory:
                    break

    def check_stored(self, store: Store, places: Sequence[int]) -> None:
        current = (place for place in places if self._is_current(store, place))
        for place in itertools.islice(current, _STORED_RECORDS):
            if isinstance(made := self._make(place), Store):
                with suppress(DamageError, MissingError):  # those are for `verify` to report
                    self._require_same(place, store, made, _AGAIN)
                    self._watch.tally.skipped += 1
            elif not made.no_memory:
                raise self._failed(place, _AGAIN, f"the teacher fails ({made.reason})")

    def _is_current(self, store: Store, place: int) -> bool:
        item, teacher = self._watch.items[place], self._runner.teacher
        try:
            found = input_fingerprint(teacher, item.row)
        except (InputError, KeyError):
            return False
        return stored_stage(store, teacher.stage.name).state(item.positions).is_current(found)
