"""Putting a whole batch into its records at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from prefeat.common.arrays import Shape, from_torch, is_float
from prefeat.common.errors import LabelError, RefusedError
from prefeat.store.format.layout import FieldLayout
from prefeat.store.write.device import Coming
from prefeat.store.write.encoder import encode_small, is_small
from prefeat.store.write.record import Record, sent


def put_batch(
    records: Sequence[Record], field: str, values: Any, /, lengths: Sequence[int] | None = None, **labels: Any
) -> None:
    """Put `values[i]` into `records[i]`. On a GPU, the batch is rounded, checked and copied as one.

    `values` has an axis for each of the field's other dimensions that `labels` leaves out, then the tensor
    axes. `lengths` cuts the field's first ragged axis, where the batch is padded.
    """
    if not records:
        return
    layout, catalog = records[0]._layout.fields.get(field), records[0]._catalog
    if layout is None:
        raise LabelError(f"stage {records[0].stage.name!r} has no field {field!r}")
    spanned = [catalog.dimensions[dim] for dim in layout.inner if dim not in labels]
    leading = (len(records), *map(len, spanned))
    batch = sent(values, layout)
    batch = from_torch(batch) if hasattr(batch, "detach") else batch
    if not _begins_with(batch, leading):
        raise RefusedError(f"a batch of field {field!r} must begin with the shape {leading}")
    cells = [
        dict(zip([dim.name for dim in spanned], at, strict=True))
        for at in itertools.product(*(dim.labels for dim in spanned))
    ]
    if tiles := _small_tiles(layout, batch, leading):
        for (record, named), tile in zip(itertools.product(records, cells), tiles, strict=True):
            record._put_tiles(field, labels | named, layout.sizes, [(0, tile)])
        return
    for row, record in enumerate(records):
        cut = () if lengths is None else (*[slice(None)] * layout.field.ragged_places[0], slice(lengths[row]))
        for inner, named in zip(np.ndindex(leading[1:]), cells, strict=True):
            record.put(field, _part(batch, (row, *inner, *cut)), **labels, **named)


def _small_tiles(layout: FieldLayout, batch: Any, leading: Shape) -> Sequence[bytes | memoryview]:
    """The tile of each small cell on the host, or none if they have to be put one by one."""
    is_numbers = type(batch) is np.ndarray and (batch.dtype.kind in "biu" or is_float(batch.dtype))
    if is_numbers and is_small(layout) and batch.shape == (*leading, *layout.sizes):
        with suppress(RefusedError):  # one by one, the error names its cell
            return encode_small(layout, batch.reshape(-1, *layout.sizes))
    return ()


def _begins_with(values: Any, shape: Shape) -> bool:
    """Whether an array, or nested lists of them, has these leading sizes."""
    if not shape or hasattr(values, "shape"):
        return not shape or tuple(values.shape[: len(shape)]) == shape
    listed = isinstance(values, list | tuple) and len(values) == shape[0]
    return listed and all(_begins_with(item, shape[1:]) for item in values)


def _part(values: Any, index: tuple[int | slice, ...]) -> Any:
    if isinstance(values, Coming):
        return values.part(index)
    if index and isinstance(values, list | tuple) and isinstance(index[0], int):
        return _part(values[index[0]], index[1:])
    return (np.asarray(values) if isinstance(values, list | tuple) else values)[index] if index else values
