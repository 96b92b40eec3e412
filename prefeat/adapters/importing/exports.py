"""A file that `prefeat export` wrote, back into the stages that it came from."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefeat.adapters.export import fields as export
from prefeat.adapters.importing.plan import ImportPlan, PlannedRecord
from prefeat.adapters.importing.sources import Handles, Slab, Source, SourceFile, Span, reading
from prefeat.common.arrays import BFLOAT16
from prefeat.common.errors import InputError
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.store.schema import Field, Stage, stored_dtype

Arrays = Mapping[str, Span | Slab]

_DECODE: Mapping[str, Callable[[bytes], Any]] = {"bytes": bytes, "text": bytes.decode, "json": json.loads}


@dataclass(frozen=True, slots=True)
class _Restored(Source):
    """A cell whose type the file lacks: bf16 that was widened, or the bytes of text, json or bytes."""

    file: SourceFile
    stored: Source

    def read(self, handles: Handles) -> Any:
        array = self.stored.read(handles)
        if self.dtype == "bfloat16":
            low, high = array.reshape(-1).view(np.uint16).reshape(-1, 2).T
            if low.any():
                raise InputError(f"{self.file.path} has a value that its bfloat16 field cannot hold exactly")
            return high.view(BFLOAT16).reshape(self.shape)
        with reading(self.file.path):
            return _DECODE[self.dtype](array.tobytes())

    def place(self) -> Any:
        return self.stored.place()


def plan_export(file: SourceFile, arrays: Arrays) -> ImportPlan:
    with reading(file.path, "as prefeat exported it"), Handles() as handles:
        about = json.loads(arrays[export.ABOUT].read(handles).tobytes())
        if about["format"] != export.FORMAT:
            raise InputError(
                f"{file.path} has the export format {about['format']}. Upgrade prefeat to read it"
            )
        dimensions, saved = about["dimensions"], about["stages"].values()
        stages = [_stage(Stage.from_json(x["stage"]), x["keys"], dimensions, arrays, handles) for x in saved]
        return ImportPlan(dimensions, stages, {x["stage"]["name"]: x["table"] for x in saved if x["table"]})


def _small(arrays: Arrays, name: str, dtype: str, shape: Sequence[int], handles: Handles) -> Any:
    _check(arrays, name, [dtype], shape)
    return arrays[name].read(handles)


def _check(arrays: Arrays, name: str, dtypes: Sequence[str], shape: Sequence[int]) -> None:
    found = arrays[name]
    if found.dtype not in dtypes or found.shape != tuple(shape):
        raise ValueError(f"{name!r} is {found.dtype} {list(found.shape)}, and not {dtypes[0]} {list(shape)}")


def _stage(
    stage: Stage, keys: Sequence[Any], dimensions: Mapping[str, Any], arrays: Arrays, handles: Handles
) -> tuple[Stage, list[PlannedRecord]]:
    inputs = _small(
        arrays, export.INPUTS.format(stage.name), "uint8", (len(keys), FINGERPRINT_BYTES), handles
    )
    records = [
        PlannedRecord(tuple(key), fingerprint=row.tobytes()) for key, row in zip(keys, inputs, strict=True)
    ]
    for name, field in stage.fields.items():
        inner = [dimensions[dim] for dim in field.dims if dim not in stage.per]
        cells = _cells(name, field, (len(records), *map(len, inner)), arrays, handles)
        for (planned, labels), cell in zip(
            itertools.product(records, itertools.product(*inner)), cells, strict=True
        ):
            if cell is not None:
                planned.cells[name, labels] = cell
    return stage, records


def _cells(
    name: str, field: Field, shape: tuple[int, ...], arrays: Arrays, handles: Handles
) -> list[Source | None]:
    """A field's cells in row-major order, with None for those that were skipped."""
    values = arrays[name]
    dtypes = ["bfloat16", "float32"] if field.dtype == "bfloat16" else [stored_dtype(field.dtype).name]
    present = _small(arrays, export.PRESENT.format(name), "bool", shape, handles).reshape(-1)
    parts: Iterable[Source]
    if field.ragged:
        lengths = _small(arrays, export.LENGTHS.format(name), "int64", (*shape, len(field.ragged)), handles)
        offsets = export.row_offsets(field, lengths).tolist()
        if (lengths < 0).any():
            raise ValueError(f"{name!r} has a negative length")
        _check(arrays, name, dtypes, (offsets[-1], *field.sizes[export.joined_axes(field) :]))
        shapes = export.cell_shapes(field, lengths).reshape(-1, len(field.axes)).tolist()
        parts = map(values.part, itertools.starmap(slice, itertools.pairwise(offsets)), map(tuple, shapes))
    else:
        _check(arrays, name, dtypes, (*shape, *field.sizes))
        parts = map(values.part, itertools.product(*map(range, shape)), itertools.repeat(field.sizes))
    if values.dtype != field.dtype:
        parts = (_Restored(values.file, field.dtype, part.shape, part) for part in parts)
    return [part if is_there else None for part, is_there in zip(parts, present, strict=True)]
