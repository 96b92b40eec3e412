"""The clips of a video cache: their names, captions and files, in the manifest's order."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from prefeat.common.errors import InputError, LabelError, UsageError
from prefeat.processing.build.plan import BuildPlan, row_fingerprint
from prefeat.processing.inputs.columns import USUAL_NAMES
from prefeat.processing.inputs.raw import loose
from prefeat.processing.inputs.rows import Inputs, Rows, load_rows
from prefeat.processing.models.video import VideoTeacher
from prefeat.store import Store
from prefeat.store.schema import Label


class Manifest:
    """What a cache needs of its rows. It is small, since a DataLoader pickles it for each worker."""

    def __init__(self, rows: Rows, ids: list[Label], *, has_videos: bool) -> None:
        table = rows.table()
        rivals = [name for name in table if loose(name) in map(loose, USUAL_NAMES["text"])]
        if rivals and "text" not in rows.roles:
            raise InputError(f"any of {rivals} could be the captions. Choose with Inputs(text_column=...)")
        self.ids, self._folder = ids, rows.root if has_videos else None
        self._names, self._captions = (table.get(rows.roles.get(role, "")) for role in ("media", "text"))

    def path(self, index: int) -> Path:
        return Path(self._folder or "", (self._names or ())[index])

    def fingerprint(self, index: int) -> bytes | None:
        """That of the video as it is now, and as a build would store it. None without the videos."""
        return row_fingerprint({"media": self.path(index)}, VideoTeacher.columns) if self._folder else None

    def describe(self, index: int) -> dict[str, Any]:
        return {
            "index": index,
            "sample_id": self.ids[index],
            "video_name": self._names[index] if self._names else None,
            "caption": self._captions[index] if self._captions else None,
        }


def declare_manifest(plan: BuildPlan) -> tuple[Store, Manifest]:
    """Create or extend the store as a build does, with no record yet."""
    if plan.rows is None:
        raise UsageError("a cache with a teacher needs a manifest, or a folder of videos")
    manifest, store = Manifest(plan.rows, plan.columns["case"], has_videos=True), plan.declare()
    kept, table = store.table(plan.stage.name), plan.rows.table() | plan.columns
    if any(kept.get(name) != values for name, values in table.items()):  # comparing is the cheaper
        plan.keep_table(store)
    return store, manifest


def served_manifest(store: Store, stage: str, inputs: Any) -> Manifest:
    """Clips that the store has labels for. Without `inputs`, they are those of the table that it keeps."""
    source, root = (inputs.source, inputs.root) if isinstance(inputs, Inputs) else (inputs, None)
    is_folder = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()
    has_videos = is_folder or root is not None
    if inputs is not None:
        suffixes = VideoTeacher.suffixes
        rows = load_rows(inputs, columns=VideoTeacher.columns, suffixes=suffixes, check_files=has_videos)
    elif kept := store.table(stage):
        rows = load_rows(dict(kept))
    else:
        raise UsageError(f"{store.location} keeps no table of its clips. Give their manifest as `inputs`")
    # By their spelling, since a CSV has "7" for what a JSONL has as 7.
    known, ids = {str(label): label for label in store.dimensions["case"]}, rows.keys["case"]
    if unknown := [row for row, label in enumerate(ids) if str(label) not in known]:
        raise LabelError(
            f"{store.location} lacks {len(unknown):,} of the clips, such as {ids[unknown[0]]!r} "
            f"({rows.where(unknown[0])}). Give the cache a teacher, or run `prefeat build` on this manifest"
        )
    return Manifest(rows, [known[str(label)] for label in ids], has_videos=has_videos)
