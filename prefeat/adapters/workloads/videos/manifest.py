"""Opening a video cache: its store, its stage, and the clips that a manifest lists."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prefeat.common.arrays import Array
from prefeat.common.errors import ContractError, InputError, LabelError, UsageError
from prefeat.processing.build.plan import BuildPlan, row_fingerprint
from prefeat.processing.inputs.columns import USUAL_NAMES
from prefeat.processing.inputs.rows import Inputs, Rows, load_rows
from prefeat.processing.inputs.tables import Columns, loose
from prefeat.processing.models.video import VideoTeacher
from prefeat.store import Location, Store, find_store, open, stored_stage
from prefeat.store.schema import Label, Stage

Pins = Mapping[str, str | None]


@dataclass(frozen=True, eq=False, repr=False)
class Manifest:
    """Columns with one value a clip, in the manifest's order."""

    store: Store
    stage: str
    ids: Sequence[Label]
    positions: Array
    """Each clip's place along the store's `case`."""
    names: Sequence[str] | None
    captions: Sequence[Any] | None
    folder: Path | None
    """Where the names start from, or None if the videos are not at hand."""

    def path(self, index: int) -> Path | None:
        return None if self.folder is None or self.names is None else self.folder / self.names[index]

    def fingerprint(self, index: int) -> bytes | None:
        """That of the video as it is now, and as a build would store it. None without the videos."""
        path = self.path(index)
        return row_fingerprint({"media": path}, VideoTeacher.columns) if path else None

    def describe(self, index: int) -> dict[str, Any]:
        return {
            "index": index,
            "sample_id": self.ids[index],
            "video_name": self.names[index] if self.names else None,
            "caption": self.captions[index] if self.captions else None,
        }


def open_to_fill(
    target: Store | Location, teacher: VideoTeacher, inputs: Any, pins: Pins
) -> tuple[Manifest, VideoTeacher]:
    """Create or extend the store as a build does. Also gives a copy of the teacher, set to its stage."""
    if not isinstance(teacher, VideoTeacher):
        raise UsageError(f"a VideoCache takes a VideoTeacher, not {teacher!r}")
    teacher = copy.copy(teacher)
    teacher.stage = _stage_in(find_store(target), teacher)
    _check_pins(teacher.stage, pins)
    plan = BuildPlan(target, teacher, inputs)
    if plan.rows is None:
        raise UsageError("a cache with a teacher needs a manifest, or a folder of videos")
    table = plan.rows.table() | plan.columns
    names, captions = _names_and_captions(plan.rows, table)
    store, stage = plan.declare(), teacher.stage.name
    kept = store.table(stage)
    if any(kept.get(name) != values for name, values in table.items()):  # comparing is the cheaper
        plan.keep_table(store)
    return Manifest(
        store, stage, table["case"], plan.positions[:, 0], names, captions, plan.rows.root
    ), teacher


def open_to_serve(target: Store | Location, stage: str | None, inputs: Any, pins: Pins) -> Manifest:
    """Write nothing. Without `inputs`, the clips are those of the table that the store keeps."""
    store = target if isinstance(target, Store) else open(target)
    stored = stored_stage(store, stage)
    _check_pins(stored.stage, pins)
    if stored.stage.per != ("case",) or len(stored.stage.fields) != 1:
        raise UsageError(f"a video cache has one field and one record a case, unlike {stored.stage}")
    has_videos = _gives_folder(inputs)
    if inputs is not None:
        suffixes = VideoTeacher.suffixes
        rows = load_rows(inputs, columns=VideoTeacher.columns, suffixes=suffixes, check_files=has_videos)
    elif kept := store.table(stored.name):
        rows = load_rows(dict(kept))
    else:
        raise UsageError(f"{store.location} keeps no table of its clips. Give their manifest as `inputs`")
    labels = stored.per[0].labels
    positions = _locate(rows, labels, store.location)
    ids, columns = [labels[at] for at in positions], _names_and_captions(rows, rows.table())
    return Manifest(store, stored.name, ids, np.array(positions), *columns, rows.root if has_videos else None)


def _stage_in(store: Store | None, teacher: VideoTeacher) -> Stage:
    """With the store's own decoder versions, so that only a miss needs PyAV."""
    if stored := store and store.stages.get(teacher.stage_for({}).name):
        decoder = stored.contract.get("decoder")
        return teacher.stage_for(decoder.get("versions", {}) if isinstance(decoder, dict) else {})
    return teacher.stage.replace(records_per_shard=1)  # adding to a shard rewrites it


def _check_pins(stage: Stage, pins: Pins) -> None:
    found = {"weights_sha256": stage.contract.get("weights_sha256"), "contract_hash": stage.contract_hash}
    for name, pinned in pins.items():
        if pinned not in (None, found[name]):
            raise ContractError(
                f"{name} is pinned to {pinned!r}, but stage {stage.name!r} has {found[name]!r}. "
                "Use the model and store that were meant, or change the pin"
            )


def _gives_folder(inputs: Any) -> bool:
    source, root = (inputs.source, inputs.root) if isinstance(inputs, Inputs) else (inputs, None)
    return root is not None or (isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir())


def _locate(rows: Rows, labels: Sequence[Label], location: str) -> list[int]:
    """By their spelling, since a CSV has "7" for what a JSONL has as 7."""
    places = {str(label): at for at, label in enumerate(labels)}
    positions = [places.get(str(label), -1) for label in rows.keys["case"]]
    if unknown := positions.count(-1):
        first = positions.index(-1)
        raise LabelError(
            f"{location} lacks {unknown:,} of the clips, such as {rows.keys['case'][first]!r} "
            f"({rows.where(first)}). Give the cache a teacher, or run `prefeat build` on this manifest"
        )
    return positions


def _names_and_captions(rows: Rows, table: Columns) -> tuple[list[Any] | None, list[Any] | None]:
    rivals = [name for name in table if loose(name) in map(loose, USUAL_NAMES["text"])]
    if rivals and "text" not in rows.roles:
        raise InputError(f"any of {rivals} could be the captions. Choose with Inputs(text_column=...)")
    names, captions = (table[rows.roles[role]] if role in rows.roles else None for role in ("media", "text"))
    return names, captions
