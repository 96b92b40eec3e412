"""What a build says: while it runs, and at its end."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqdm import tqdm

from prefeat.common.progress import format_bytes
from prefeat.common.results import Result
from prefeat.processing.build.extraction.tasks import Tally
from prefeat.store import Store
from prefeat.store.schema import Key, describe

_FAILURES_SHOWN = 20


class Failure(NamedTuple):
    key: Key
    reason: str

    def __str__(self) -> str:
        return f"failed: {describe(self.key)}: {self.reason}"


@dataclass(frozen=True)
class BuildReport(Result):
    """What one build did, of the records that its inputs and its part name."""

    store: Store
    stage: str
    already_done: int
    built: int
    failures: list[Failure]
    not_tried: int
    """Records left because too many in a row failed."""
    raw_bytes: int
    seconds: float
    notes: list[str]
    """What is worth knowing though it is no failure: of the inputs, of batches and of workers."""
    invalid: list[str]
    """The rows that `skip_invalid` passed over, each with its place and fault."""

    @property
    def ok(self) -> bool:
        return not self.failures and not self.not_tried

    def to_json(self) -> dict[str, Any]:
        failures = [failure._asdict() for failure in self.failures]
        return super().to_json() | {"store": self.store.location, "failures": failures}

    def __str__(self) -> str:
        lines = [*(f"note: {note}" for note in self.notes), *map(str, self.failures[:_FAILURES_SHOWN])]
        if (more := len(self.failures) - _FAILURES_SHOWN) > 0:
            lines.append(f"and {more:,} more; `prefeat info --failures` lists all")
        if self.not_tried:
            lines.append(f"stopped early, since one record after another failed; {self.not_tried:,} are left")
        if self.ok and not self.built:
            lines.append(
                f"nothing to do: all {self.already_done:,} records of stage {self.stage!r} are built"
            )
        else:
            work = (
                f"built {self.built:,} records ({format_bytes(self.raw_bytes)} raw) in {self.seconds:.1f} s"
            )
            lines.append(f"{work}; {self.already_done:,} already done, {len(self.failures):,} failed")
        return "\n".join(lines)


class Notes:
    """One note on each topic. It is printed when that first comes up, and kept up to date for the report."""

    def __init__(self, *, shown: bool) -> None:
        self.by_topic: dict[str, str] = {}
        self._shown, self._ended, self._losses = shown, Tally(), 0
        self._first_loss = ""

    def say(self, note: str, *, topic: str = "", urgent: bool = False) -> None:
        if (topic or note) not in self.by_topic and (self._shown or urgent):
            printable = "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in note)
            tqdm.write(f"note: {printable}", file=sys.stderr)
        self.by_topic[topic or note] = note

    def lost_worker(self, reason: str) -> None:
        self._losses, self._first_loss = self._losses + 1, self._first_loss or reason
        self.say(f"{self._losses:,} worker(s) were lost. The first: {self._first_loss}", topic="losses")

    def ended(self, tally: Tally) -> None:
        self._ended = self.update([tally])

    def update(self, running: Iterable[Tally]) -> Tally:
        """Returns the batches' counts, of these tasks and those that have ended."""
        tallies = [self._ended, *running]
        for note in (note for tally in tallies for note in tally.slow):
            self.say(note, urgent=True)  # else a build that hangs would say nothing
        total = Tally(
            overflows=sum(x.overflows for x in tallies),
            batch_records=next((x.batch_records for x in reversed(tallies) if x.batch_records), 0),
            batch_errors=sum(x.batch_errors for x in tallies),
            first_batch_error=next((x.first_batch_error for x in tallies if x.batch_errors), ""),
        )
        if total.overflows:
            size = f"; the last that memory limited had {total.batch_records:,} record(s)" * bool(
                total.batch_records
            )
            self.say(
                f"{total.overflows:,} batch(es) ran out of memory, and were made smaller{size}",
                topic="memory",
            )
        if total.batch_errors:
            self.say(
                f"{total.batch_errors:,} batch(es) raised, though their records then succeeded singly, "
                f"which is slow. The first: {total.first_batch_error}",
                topic="batches",
            )
        return total
