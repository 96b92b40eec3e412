"""What an import was told, what it means to write, and its account of what happened."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefeat.adapters.importing.sources import Source
from prefeat.common.results import Result
from prefeat.store.schema import Label, Stage, describe

Labels = tuple[Label, ...]

NOTHING = "{}_nothing"
"""The one field of a stage whose records were all left out. That stage holds only their reasons."""

_SHOWN = 50


@dataclass(frozen=True)
class Options:
    """What `import_files` was told about its source."""

    pattern: Sequence[str]
    tensors: Sequence[str]
    per: Sequence[str]
    counts: Mapping[str, int]
    stage: str | None
    cases: str | os.PathLike[str] | None
    labels: str | None
    drop_batch_axis: bool
    allow_missing: bool
    allow_nonfinite: bool


@dataclass(slots=True)
class PlannedRecord:
    """One record. `cells` is keyed by a field's name and its other labels; a cell not in it is skipped."""

    key: Labels
    cells: dict[tuple[str, Labels], Source] = field(default_factory=dict)
    problem: str | None = None
    """Why the record is left out, if that is known before reading it."""
    fingerprint: bytes | None = None
    """The input that an exported record was bound to."""
    edition: int = 0
    """That of its row in the store's table."""

    def left_out(self, stage: Stage, why: str | None = None) -> str:
        return f"{stage.name} {describe(dict(zip(stage.per, self.key, strict=True)))}: {why or self.problem}"


@dataclass
class ImportPlan:
    dimensions: Mapping[str, Sequence[Label]]
    stages: Sequence[tuple[Stage, Sequence[PlannedRecord]]]
    tables: Mapping[str, Mapping[str, Sequence[Any]]] = field(default_factory=dict)


@dataclass
class ImportReport(Result):
    """`problems` name what was left out. `notes` name what was passed over without losing anything."""

    dimensions: dict[str, int] = field(default_factory=dict)
    stages: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each stage, the records `imported` now, `kept` from an earlier import, and `left_out`."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = _listed("note", self.notes) + _listed("left out", self.problems)
        if self.dimensions:
            lines.append("labels: " + ", ".join(f"{n:,} of {name}" for name, n in self.dimensions.items()))
        for name, n in self.stages.items():
            lines.append(
                f"{name}: {n['imported']:,} imported, {n['kept']:,} already there, {n['left_out']:,} left out"
            )
        return "\n".join(lines)


def _listed(title: str, lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _SHOWN:,} more; --json lists them all"] if len(lines) > _SHOWN else []
    return [f"{title}: {line}" for line in lines[:_SHOWN] + more]
