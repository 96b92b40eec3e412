"""An ordinary HDF5 file of features, whose datasets have the case as their first axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from prefeat.adapters.importing.collect import Collector, Hint, make_plan
from prefeat.adapters.importing.plan import ImportPlan, ImportReport, Options
from prefeat.adapters.importing.sources import Slab, SourceFile, open_hdf5, reading
from prefeat.common.errors import InputError, UsageError
from prefeat.store.schema import DTYPE_NAMES, MAX_LABELS, Label, check_labels

_ROWS_PER_READ = 256


def list_datasets(file: SourceFile, report: ImportReport) -> dict[str, Slab]:
    """Every dataset that lies in the file itself. Strings have the type "text", and lists "vlen <type>"."""
    import h5py

    found: dict[str, Slab] = {}

    def visit(path: str, link: Any) -> None:
        item = root[path] if isinstance(link, h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)):
            report.problems.append(f"{path!r} is a link, or has its data in other files")
        elif isinstance(item, h5py.Dataset):
            found[path] = Slab(file, _type_name(item.dtype), item.shape or (), path)

    with reading(file.path, "HDF5"), open_hdf5(file.path) as root:
        root.visititems_links(visit)
    return found


def _type_name(dtype: Any) -> str:
    import h5py

    if h5py.check_string_dtype(dtype):
        return "text"
    items = h5py.check_vlen_dtype(dtype)
    return str(dtype.name) if items is None else f"vlen {items.name}"


def plan_hdf5(
    file: SourceFile, datasets: Mapping[str, Slab], options: Options, report: ImportReport
) -> ImportPlan:
    if not any(dataset.shape for dataset in datasets.values()):
        raise InputError(f"{file.path} has no dataset with a first axis")
    if len(per := options.per or ["case"]) != 1:
        raise UsageError(f"an HDF5 file's first axis is one dimension, not {list(per)}")
    collector = Collector(options.stage or "imported", per, Hint(ragged=None), drop_batch_axis=False)
    with reading(file.path, "HDF5"), open_hdf5(file.path) as root:
        labels = _labels(root, datasets, options.labels)
        if root.attrs or any(root[name].attrs for name in datasets):
            report.notes.append("the file's attributes are not imported")
        for name, dataset in datasets.items():
            if problem := _problem(dataset, len(labels)):
                report.problems.append(f"the dataset {name!r} {problem}")
            elif name != options.labels:
                for label, cell in zip(labels, _rows(root[name], dataset), strict=True):
                    collector.add(name, {per[0]: label}, cell)
    return make_plan("hdf5", [collector], options, report, known={per[0]: labels})


def _labels(root: Any, datasets: Mapping[str, Slab], name: str | None) -> Sequence[Label]:
    """The named dataset's values, or a count of the largest one's rows."""
    if name is None:
        count = max((dataset.shape for dataset in datasets.values() if dataset.shape), key=prod)[0]
        if count > MAX_LABELS:
            raise InputError(f"the file has {count:,} cases, over the limit of {MAX_LABELS:,}")
        return range(count)
    if name not in datasets or len(datasets[name].shape) != 1:
        lists = [key for key, dataset in datasets.items() if len(dataset.shape) == 1]
        raise UsageError(
            f"labels come from a dataset with one axis, of which the file has {lists}, not {name!r}"
        )
    values = root[name].asstr("utf-8") if datasets[name].dtype == "text" else root[name]
    try:
        return check_labels(name, values[()].tolist())
    except UsageError as error:
        raise InputError(str(error)) from None


def _problem(dataset: Slab, count: int) -> str | None:
    if dataset.shape[:1] != (count,):
        return f"has the shape {list(dataset.shape)}, and there are {count:,} cases"
    varies = dataset.dtype == "text" or dataset.dtype.startswith("vlen")
    if dataset.dtype.removeprefix("vlen ") not in DTYPE_NAMES or (varies and len(dataset.shape) > 1):
        return f"is {dataset.dtype} {list(dataset.shape)}, which no field can hold"
    return None


def _rows(opened: Any, dataset: Slab) -> Iterator[Slab]:
    dtype, count = dataset.dtype.removeprefix("vlen "), dataset.shape[0]
    for start in range(0, count, _ROWS_PER_READ):
        rows = range(start, min(count, start + _ROWS_PER_READ))
        if dataset.dtype in DTYPE_NAMES and dtype != "text":
            shapes = [dataset.shape[1:]] * len(rows)
        else:
            shapes = [(len(value),) for value in opened[rows.start : rows.stop]]
        for row, shape in zip(rows, shapes, strict=True):
            yield Slab(dataset.file, dtype, shape, dataset.name, (row,))
