"""What an import means to write, and its account of what happened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from prefeat.adapters.importing.sources import Source
from prefeat.store.labels import Label
from prefeat.store.schema import Stage

Labels = tuple[Label, ...]


@dataclass(slots=True)
class Job:
    """One record. `cells` is keyed by a field's name and its other labels; a cell not in it is skipped."""

    key: Labels
    cells: dict[tuple[str, Labels], Source] = field(default_factory=dict)
    problem: str | None = None
    """Why the record is left out, if that is known before reading it."""
    fingerprint: bytes | None = None
    """The input that an exported record was bound to."""


@dataclass
class Plan:
    dimensions: Mapping[str, Sequence[Label]]
    stages: Sequence[tuple[Stage, Sequence[Job]]]
    tables: Mapping[str, Mapping[str, Sequence[Any]]] = field(default_factory=dict)


@dataclass
class ImportReport:
    """`problems` name what was left out. `notes` name what was passed over without losing anything."""

    dimensions: dict[str, int] = field(default_factory=dict)
    stages: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each stage, the records `imported` now, `kept` from an earlier import, and `left_out`."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}
