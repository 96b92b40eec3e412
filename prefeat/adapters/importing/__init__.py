"""Taking in safetensors, .npy and HDF5 files, bit for bit. The source is only ever read."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from prefeat.adapters.export.containers import HDF5_SUFFIXES
from prefeat.adapters.export.fields import ABOUT
from prefeat.adapters.importing.collect import MAX_RECORD_CELLS
from prefeat.adapters.importing.exports import Arrays, plan_export
from prefeat.adapters.importing.folder import Folder
from prefeat.adapters.importing.general import plan_patterns
from prefeat.adapters.importing.hdf5 import list_datasets, plan_hdf5
from prefeat.adapters.importing.layouts import plan_decisions, plan_predictor, plan_trajectories
from prefeat.adapters.importing.plan import ImportPlan, ImportReport, Options
from prefeat.adapters.importing.rollouts import plan_rollouts
from prefeat.adapters.importing.sources import SourceFile, list_tensors
from prefeat.adapters.importing.write import write_plan
from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.store import find_store, labels_of, local_folder

if TYPE_CHECKING:
    from distributed import Client

__all__ = ["LAYOUTS", "ImportReport", "import_files"]

LAYOUTS: Mapping[str, tuple[Callable[[Folder, Options], ImportPlan], Sequence[str]]] = {
    "rollouts": (plan_rollouts, ["tensors", "counts", "allow_missing"]),
    "trajectories": (plan_trajectories, ["cases", "counts"]),
    "decisions": (plan_decisions, []),
    "predictor": (plan_predictor, ["counts"]),
}
"""Each layout's planner, and the options that it takes beside `allow_nonfinite`."""

_PATTERN_OPTIONS = ["pattern", "tensors", "per", "counts", "stage", "drop_batch_axis", "allow_missing"]


def import_files(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    layout: str | None = None,
    pattern: str | Sequence[str] = (),
    tensors: str | Sequence[str] = (),
    per: str | Sequence[str] = (),
    counts: Mapping[str, int] | None = None,
    stage: str | None = None,
    cases: str | os.PathLike[str] | None = None,
    labels: str | None = None,
    drop_batch_axis: bool = False,
    allow_missing: bool = False,
    allow_nonfinite: bool = False,
    refresh: bool = False,
    client: Client | str | None = None,
    progress: bool = True,
) -> ImportReport:
    """Import a folder, by `layout` or by `pattern`, or an HDF5 file, or an export. Run it again to resume.

    What cannot be imported is named in the report, and the rest is imported: look at its `ok`.

    Args:
        source: A folder, an HDF5 file, or a file that `export` wrote.
        store: A new folder, or the store of an earlier import.
        layout: A known layout of the folder: "rollouts", "trajectories", "decisions" or "predictor".
        pattern: The files' paths, like "case_{case}/chunk_{chunk}.safetensors".
        tensors: The tensors' names, like "step_{step}_{field}".
        per: The dimensions that name a record. By default it is the pattern's first.
        counts: For a dimension, how many labels a whole record has. By default it is those found.
        stage: The stage's name, by default "imported".
        cases: The case list of trajectories, if it lies elsewhere.
        labels: The HDF5 dataset that names the cases.
        drop_batch_axis: Drop the tensors' leading axis of size 1.
        allow_missing: Import records that lack cells, or rollouts that end early, and skip those cells.
        allow_nonfinite: Allow NaN and Inf.
        refresh: Replace records whose source has changed since an earlier import, and do not report them.
        client: A Dask client or a scheduler's address. Without one, threads are used.
        progress: Show progress bars.

    Example:
        report = pf.import_files("old", "features.zarr", pattern="case_{case}.safetensors")
        assert report.ok, str(report)
    """
    paths, names, dims = ([x] if isinstance(x, str) else list(x) for x in (pattern, tensors, per))
    counts = {
        x: check_count(n, f"the count of {x!r}", high=MAX_RECORD_CELLS) for x, n in (counts or {}).items()
    }
    options = Options(
        paths,
        names,
        dims,
        counts,
        stage,
        cases,
        labels,
        drop_batch_axis,
        allow_missing,
        allow_nonfinite,
    )
    root, report = Path(source).expanduser().absolute(), ImportReport()
    if Path(local_folder(store) or store).expanduser().resolve().is_relative_to(root.resolve()):
        raise UsageError(f"the store {store} would lie in the source, which an import never changes")
    earlier = find_store(store)
    with _without_gc():
        if root.is_dir():
            plan = _plan_folder(Folder(root, report, labels_of(earlier) if earlier else {}), layout, options)
        else:
            plan = _plan_file(root, layout, options, report)
    if earlier or any(not record.problem for _, records in plan.stages for record in records):
        with _frozen():
            write_plan(plan, store, report, refresh=refresh, client=client, progress=progress)
    else:
        report.problems += [record.left_out(x) for x, records in plan.stages for record in records]
    if not report.stages:
        report.problems.append(f"{root} has no record that can be imported")
    return report


@contextmanager
def _without_gc() -> Iterator[None]:
    """A plan is many small objects that all stay, and the collector would go through them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _frozen() -> Iterator[None]:
    """Have the collector pass over what exists now, unless the caller keeps objects frozen itself."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


def _allow(options: Options, allowed: Sequence[str], what: str) -> None:
    if unused := [name for name, value in vars(options).items() if value and name not in allowed]:
        raise UsageError(f"the option {unused[0]!r} does not apply to {what}")


def _plan_folder(folder: Folder, layout: str | None, options: Options) -> ImportPlan:
    root, report = folder.root, folder.report
    if layout not in LAYOUTS and (layout or not options.pattern):
        raise UsageError(f"say how {root} is laid out: give --pattern, or a --layout of {', '.join(LAYOUTS)}")
    planner, allowed = LAYOUTS[layout] if layout else (plan_patterns, _PATTERN_OPTIONS)
    _allow(options, [*allowed, "allow_nonfinite"], f"the layout {layout}" if layout else "a pattern")
    plan = planner(folder, options)
    if unused := folder.take_unused():
        report.notes.append(f"{len(unused):,} file(s) of tensors fit no pattern, such as {unused[0]}")
    return plan


def _plan_file(path: Path, layout: str | None, options: Options, report: ImportReport) -> ImportPlan:
    file, suffix = SourceFile.at(str(path)), path.suffix.lower()
    if layout or options.pattern:
        raise UsageError(f"a layout or a pattern describes a folder, and {path} is a file")
    arrays: Arrays
    if suffix in HDF5_SUFFIXES:
        arrays = datasets = list_datasets(file, report)
        if ABOUT not in datasets:
            _allow(options, ["per", "stage", "labels", "allow_nonfinite"], "an HDF5 file")
            return plan_hdf5(file, datasets, options, report)
    elif suffix != ".safetensors" or ABOUT not in (arrays := list_tensors(file.path)):
        raise InputError(
            f"{path} is neither HDF5 nor an export of prefeat's. For other safetensors or .npy files, "
            "give their folder and a --pattern. Pickles, such as .pt files, are never read"
        )
    _allow(options, [], "an export")
    return plan_export(file, arrays)
