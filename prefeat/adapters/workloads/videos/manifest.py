"""The clips of a video cache: their names, captions and files, in the manifest's order."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefeat.common.errors import InputError, LabelError, UsageError
from prefeat.common.fingerprints import hashed
from prefeat.processing.build.planning.items import row_fingerprint
from prefeat.processing.inputs.columns import USUAL_NAMES
from prefeat.processing.inputs.raw import loose
from prefeat.processing.inputs.rows import Inputs, Rows, load_rows
from prefeat.processing.inputs.vectors import values_at
from prefeat.processing.models.video import VideoTeacher
from prefeat.processing.video.window import CROPPED
from prefeat.store import Store, labels_of
from prefeat.store.schema import Label


class Manifest:
    """`ids` are the rows' labels as the store spells them."""

    def __init__(self, rows: Rows, ids: Sequence[Label], *, has_videos: bool) -> None:
        table = rows.key_arrays | rows.kept
        rivals = [name for name in table if loose(name) in map(loose, USUAL_NAMES["text"])]
        if rivals and "text" not in rows.roles:
            raise InputError(f"any of {rivals} could be the captions. Choose with Inputs(text_column=...)")
        for note in rows.notes:
            logging.getLogger("prefeat").warning(note)
        self.ids, self._rows = ids, rows if has_videos else None
        roles = {"video_name": "media", "caption": "text"}
        self._columns = {name: table.get(rows.roles.get(role, "")) for name, role in roles.items()}

    def fingerprint(self, index: int, stored: bytes) -> bytes:
        """`stored`, unless no teacher would give it for the video as it is now."""
        if self._rows is None:
            return stored
        (row,) = self._rows.take([index])
        media = {"media": hashed(row["media"])}
        readings = [media | {"start": row["start"]}, media] if "start" in row else [media]
        found = [row_fingerprint(values, edition) for values in readings for edition in ("", CROPPED)]
        return stored if stored in found else found[0]

    def describe(self, index: int) -> dict[str, Any]:
        values = {name: None if x is None else values_at(x, [index])[0] for name, x in self._columns.items()}
        return {"index": index, "sample_id": self.ids[index]} | values


def served_manifest(store: Store, stage: str, inputs: Any) -> Manifest:
    """Clips that the store has labels for. Without `inputs`, they are those of the table that it keeps."""
    source, root = (inputs.source, inputs.root) if isinstance(inputs, Inputs) else (inputs, None)
    is_folder = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()
    has_videos = is_folder or root is not None
    if inputs is not None:
        suffixes = VideoTeacher.suffixes
        rows = load_rows(
            inputs,
            columns=VideoTeacher.columns,
            optional=("start",),
            suffixes=suffixes,
            check_files=has_videos,
        )
    elif kept := store.table(stage):
        rows = load_rows(dict(kept))
    else:
        raise UsageError(f"{store.location} keeps no table of its clips. Give their manifest as `inputs`")
    # By their spelling, since a CSV has "7" for what a JSONL has as 7.
    known, ids = {str(label): label for label in labels_of(store)["case"]}, rows.keys["case"]
    if unknown := [row for row, label in enumerate(ids) if str(label) not in known]:
        raise LabelError(
            f"{store.location} lacks {len(unknown):,} of the clips, such as {ids[unknown[0]]!r} "
            f"({rows.where(unknown[0])}). Give the cache a teacher, or run `prefeat build` on this manifest"
        )
    return Manifest(rows, [known[str(label)] for label in ids], has_videos=has_videos)
