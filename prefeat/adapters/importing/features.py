"""Taking files of features as a teacher's own records, on the user's word that this teacher made them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from prefeat.adapters.importing.plan import ImportReport
from prefeat.adapters.importing.sources import Handles, Span, list_tensors
from prefeat.common.arrays import Shape, to_torch
from prefeat.common.errors import InputError, RefusedError, UsageError
from prefeat.common.progress import progress_bar
from prefeat.common.threads import default_threads, map_ahead, own_pool
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.store import Location, Store, stage_writer
from prefeat.store.schema import Status, describe

if TYPE_CHECKING:
    from prefeat.processing.models.vision import VisionTeacher

Name = str | Callable[[Mapping[str, Any]], str]


def import_features(
    source: str | os.PathLike[str],
    store: Store | Location,
    teacher: VisionTeacher,
    inputs: Any,
    *,
    name: Name,
    tensor: str = "features",
    progress: bool = True,
) -> ImportReport:
    """Store each input's file of features, bit for bit, as the record that `teacher` would make of it.

    Nothing is decoded and the model does not run, so only shapes and types are checked. Each record is bound
    to its video or image as that is now. A build or a `VideoCache` then computes only what is left.
    Run it again to resume.

    Args:
        source: The folder of safetensors or .npy files.
        store: As for `build`.
        teacher: The video or image teacher that gives these features. It stores one field.
        inputs: As for `build`.
        name: A row's file within `source`: a pattern over the table's columns, or a function of the row.
        tensor: The features' name in a safetensors file.
        progress: Show a progress bar.

    Example:
        teacher = pf.VideoTeacher.vjepa2()
        pf.import_features("old", "cache.zarr", teacher, "clips.csv", name="{cache_key}.safetensors")
    """
    plan = BuildPlan(store, teacher, inputs)
    if len(plan.stage.fields) != 1 or plan.stage.per != ("case",) or not hasattr(teacher, "put"):
        raise UsageError(
            "import_features takes a video or image teacher with one field and one record a case"
        )
    (field,) = plan.stage.fields.values()
    shape = (*(len(plan.labels(dim)) for dim in field.dims[1:]), *field.sizes)
    paths = _paths(Path(source).expanduser(), plan, name)
    everything = np.arange(plan.count)
    plan.stale(everything, allowed=False, progress=progress)
    left = everything[plan.status(everything) != Status.DONE].tolist()
    present = [number for number in left if os.path.lexists(paths[number])]
    if len(left) == plan.count:  # A wrong name or teacher must not leave a store behind.
        _check_any(paths, present, lambda path: _find(path, tensor, shape, field.dtype))
    store, report = plan.declare(), ImportReport()
    plan.keep_table(store)

    def take(number: int) -> str | None:
        (item,) = plan.items([number])
        try:
            span = _find(paths[number], tensor, shape, field.dtype)
            values = to_torch(np.ascontiguousarray(span.read(Handles())).reshape(shape))
            span.file.check_unchanged()
            with item.begin(writer, item.binding(teacher)) as record:
                teacher.put(record, values)
        except (InputError, RefusedError) as error:
            return f"{describe(plan.key(number))}: {error}"
        return None

    with (
        stage_writer(store, plan.stage.name) as writer,
        progress_bar("importing", len(present), "record", shown=progress) as bar,
        own_pool("import", threads := 2 * default_threads()) as pool,  # half of them wait for the disk
    ):
        for problem in map_ahead(pool, take, present, 4 * threads):
            report.problems += filter(None, [problem])
            bar.update()
    if absent := len(left) - len(present):
        report.notes.append(f"{absent:,} input(s) have no file, and are left for the teacher")
    imported, kept = len(present) - len(report.problems), plan.count - len(left)
    report.stages[plan.stage.name] = {"imported": imported, "kept": kept, "left_out": len(report.problems)}
    return report


def _paths(folder: Path, plan: BuildPlan, name: Name) -> list[str]:
    table = (plan.rows.table() if plan.rows else {}) | plan.columns
    table = dict.fromkeys(("sample_id", "id"), table["case"]) | table  # The store calls each of them `case`.
    rows = (dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True))
    try:
        paths = [os.path.join(folder, name(row) if callable(name) else name.format_map(row)) for row in rows]
    except KeyError as error:
        raise UsageError(f"name asks for the column {error}, and the inputs have {list(table)}") from error
    path, count = Counter(paths).most_common(1)[0]
    if count > 1 and os.path.lexists(path):
        raise UsageError(f"name gives {path} for {count:,} rows. Each needs a file of its own")
    return paths


def _check_any(paths: list[str], present: list[int], find: Callable[[str], Span]) -> None:
    """Raise unless one of the files fits."""
    first = InputError(f"none of the {len(paths):,} inputs has a file, such as {paths[0]}. Check `name`")
    for number in present:
        try:
            find(paths[number])
        except InputError as error:
            first = error if number == present[0] else first
        else:
            return
    raise first


def _find(path: str, tensor: str, shape: Shape, dtype: str) -> Span:
    tensors = list_tensors(path)
    if (span := tensors.get(tensor, tensors.get(""))) is None:
        raise InputError(f"{path} has no tensor {tensor!r}, but {list(tensors)}. Name it with tensor=")
    if _squeezed(span.shape) != _squeezed(shape) or span.dtype != dtype:
        raise InputError(
            f"{path} holds {span.dtype} {list(span.shape)}, and the teacher stores {dtype} {list(shape)}. "
            "Give the teacher the options that made the files"
        )
    return span


def _squeezed(shape: Shape) -> list[int]:
    """Files may have a batch axis of 1, and lack the axis of a single block."""
    return [size for size in shape if size != 1]
