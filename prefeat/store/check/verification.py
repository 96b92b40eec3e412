"""What `verify` found, as an object, as JSON and as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prefeat.common.results import Result
from prefeat.store.schema.labels import Key, describe

GAP = "is gone, which hides the commits after it"


class BadFile(NamedTuple):
    file: str
    """Its path within the store."""
    reason: str

    def __str__(self) -> str:
        return f"{self.file} {self.reason}"


class BadRecord(NamedTuple):
    """One field of one record. A record may be listed with several."""

    stage: str
    field: str
    key: Key
    file: str
    reason: str

    def __str__(self) -> str:
        return f"field {self.field!r} at {describe(self.key)}: {self.file} {self.reason}"


class Mismatch(NamedTuple):
    """A key at which two stages read different content of the same input."""

    stages: tuple[str, str]
    key: Key

    def __str__(self) -> str:
        return f"{self.stages[0]!r} and {self.stages[1]!r} at {describe(self.key)}"


@dataclass
class Counts:
    """A stage's records. `done` includes the damaged ones."""

    done: int = 0
    failed: int = 0
    missing: int = 0


@dataclass
class Verification(Result):
    """The state of a store, after the repair and the cleaning if those were asked for."""

    location: str
    partial: bool = False
    """Whether the store counts as ok while it is incomplete."""
    stages: dict[str, Counts] = field(default_factory=dict)
    bad_records: list[BadRecord] = field(default_factory=list)
    bad_files: list[BadFile] = field(default_factory=list)
    """Damage that is not one record's: commits, lists, Zarr metadata, files without a commit."""
    unreadable: list[BadFile] = field(default_factory=list)
    """Files that met an I/O error, and so were not checked."""
    mismatched: list[Mismatch] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    """Commits whose files are not in place yet. prefeat reads them, but other Zarr readers do not."""
    staging: list[str] = field(default_factory=list)
    """What is not committed: left by dead writers, or in use by live ones."""
    dropped: list[BadRecord] = field(default_factory=list)
    repaired: list[BadFile] = field(default_factory=list)
    cleaned: list[str] = field(default_factory=list)

    @property
    def missing(self) -> int:
        return sum(counts.missing for counts in self.stages.values())

    @property
    def failed(self) -> int:
        return sum(counts.failed for counts in self.stages.values())

    @property
    def damaged(self) -> bool:
        return bool(self.bad_records or self.bad_files)

    @property
    def complete(self) -> bool:
        return not (self.missing or self.failed or self.unsettled)

    @property
    def state(self) -> str:
        """The first that holds of "damaged", "unreadable", "stale", "incomplete" and "sound"."""
        if self.damaged or self.unreadable:
            return "damaged" if self.damaged else "unreadable"
        if self.mismatched:
            return "stale"
        return "sound" if self.complete else "incomplete"

    @property
    def ok(self) -> bool:
        return self.state == "sound" or (self.state == "incomplete" and self.partial)

    def to_json(self) -> dict[str, Any]:
        head = {name: getattr(self, name) for name in ("location", "ok", "state", "missing", "failed")}
        rows = ("bad_records", "bad_files", "unreadable", "mismatched", "dropped", "repaired")
        return {
            **head,
            "stages": {name: dict(vars(counts)) for name, counts in self.stages.items()},
            **{name: [row._asdict() for row in getattr(self, name)] for name in rows},
            **{name: list(getattr(self, name)) for name in ("unsettled", "staging", "cleaned")},
        }

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for name, counts in self.stages.items():
            yield f"stage {name}: {counts.done:,} done, {counts.failed:,} failed, {counts.missing:,} missing"
        yield from _section(self.dropped, f"dropped {_count(self.dropped)}, which the next build redoes")
        yield from _section(self.repaired, "repaired")
        yield from _section(self.cleaned, "deleted staging")
        yield from _section(self.staging, "staging of live or dead writers, which --clean deletes")
        yield from _section(
            self.unsettled, "commits that are not settled, which --repair or any writer settles"
        )
        yield from _section(self.unreadable, "not checked, and never dropped, because of I/O errors")
        yield from _section(self.mismatched, "stages that read different content of the same input")
        yield from _section(self.bad_files, "damaged files")
        yield from _section(self.bad_records, f"damage in {_count(self.bad_records)}")
        yield f"{self.location} {self._verdict()}"

    def _verdict(self) -> str:
        if self.state == "incomplete":
            return "is incomplete, but not damaged" + (
                "" if self.ok else ". Build the rest, or pass --partial"
            )
        return {
            "damaged": "is damaged. Run `prefeat verify --repair`, then build again",
            "unreadable": "could not be read in full. Check the storage and its permissions, then run again",
            "stale": "pairs different inputs. Build those stages with --refresh",
            "sound": "is sound and complete",
        }[self.state]


def _count(records: Sequence[BadRecord]) -> str:
    return f"{len({(record.stage, *record.key.values()) for record in records}):,} record(s)"


def _section(rows: Sequence[object], title: str) -> list[str]:
    return [f"{title}:", *(f"  {row}" for row in rows)] if rows else []
