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


@dataclass(slots=True)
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


def _checked(arrays: Arrays, name: str, shape: Sequence[int], *dtypes: str) -> Span | Slab:
    found = arrays[name]
    if found.dtype not in dtypes or found.shape != tuple(shape):
        raise ValueError(f"{name!r} is {found.dtype} {list(found.shape)}, and not {dtypes[0]} {list(shape)}")
    return found


def _stage(
    stage: Stage, keys: Sequence[Any], dimensions: Mapping[str, Any], arrays: Arrays, handles: Handles
) -> tuple[Stage, list[PlannedRecord]]:
    shape = (len(keys), FINGERPRINT_BYTES)
    inputs = _checked(arrays, export.INPUTS.format(stage.name), shape, "uint8").read(handles)
    records = [
        PlannedRecord(tuple(key), fingerprint=x.tobytes()) for key, x in zip(keys, inputs, strict=True)
    ]
    for name, field in stage.fields.items():
        inner = [dimensions[dim] for dim in field.dims if dim not in stage.per]
        cells = _cells(name, field, (len(records), *map(len, inner)), arrays, handles)
        places = itertools.product(records, itertools.product(*inner))
        for (record, labels), cell in zip(places, cells, strict=True):
            if cell is not None:
                record.cells[name, labels] = cell
    return stage, records


def _cells(
    name: str, field: Field, shape: tuple[int, ...], arrays: Arrays, handles: Handles
) -> list[Source | None]:
    """A field's cells in row-major order, with None for those that were skipped."""
    dtypes = ["bfloat16", "float32"] if field.dtype == "bfloat16" else [stored_dtype(field.dtype).name]
    present = _checked(arrays, export.PRESENT.format(name), shape, "bool").read(handles).reshape(-1)
    parts: Iterable[Source]
    if field.ragged:
        saved = _checked(arrays, export.LENGTHS.format(name), (*shape, len(field.ragged)), "int64")
        lengths = saved.read(handles)
        offsets = export.row_offsets(field, lengths).tolist()
        if (lengths < 0).any():
            raise ValueError(f"{name!r} has a negative length")
        values = _checked(arrays, name, (offsets[-1], *field.sizes[export.joined_axes(field) :]), *dtypes)
        shapes = export.cell_shapes(field, lengths).reshape(-1, len(field.axes)).tolist()
        parts = map(values.part, itertools.starmap(slice, itertools.pairwise(offsets)), map(tuple, shapes))
    else:
        values = _checked(arrays, name, (*shape, *field.sizes), *dtypes)
        parts = map(values.part, itertools.product(*map(range, shape)), itertools.repeat(field.sizes))
    if values.dtype != field.dtype:
        parts = (_Restored(values.file, field.dtype, part.shape, part) for part in parts)
    return [part if is_there else None for part, is_there in zip(parts, present, strict=True)]
