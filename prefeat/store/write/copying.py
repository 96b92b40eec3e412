"""Making a record from one that is stored, without decoding it where its tiles fit as they are."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from prefeat.common.errors import MissingError
from prefeat.store.commits.consistency import consistently
from prefeat.store.format.layout import FieldLayout
from prefeat.store.read.views import StoredField, View, stack_views, stage_of
from prefeat.store.schema.dtypes import ENCODED
from prefeat.store.schema.labels import Label, describe
from prefeat.store.schema.status import Status
from prefeat.store.write.record import Record
from prefeat.store.write.writer import Writer, begin_record


def copy_record(
    writer: Writer,
    positions: Sequence[int],
    fields: Mapping[str, StoredField],
    source: Sequence[int],
    *,
    row: int,
) -> None:
    """Write the record at `positions` from the one at `source` of another stage, or of the same.

    `fields` gives the source of each of the writer's fields. Cells are matched by their labels, so the
    writer's stage may span fewer. The record keeps its input's fingerprint, and names the table's edition
    `row`. A failure is copied as such.
    """
    stage = stage_of(next(iter(fields.values())))
    shard, slot = stage.layout.locate(source)

    def copy() -> None:
        ledger = stage.pinned(shard, slot)
        if ledger.status[slot] == Status.MISSING:
            raise MissingError(
                f"the record at {describe(stage.key(source))} is gone from {stage.storage.location}"
            )
        with begin_record(writer, positions, ledger.binding(slot)._replace(row=row)) as record:
            if not ledger.done[slot]:
                record.fail(ledger.failures[slot])
                return
            for name, field in fields.items():
                spanned = [writer._catalog.dimensions[dim] for dim in field.inner_dims]
                for inner in itertools.product(*(dim.labels for dim in spanned)):
                    labels = dict(zip(field.inner_dims, inner, strict=True))
                    _copy_cell(record, name, labels, field.at(**stage.key(source), **labels))

    consistently(copy)


def _copy_cell(record: Record, name: str, labels: Mapping[str, Label], view: View) -> None:
    stack = stack_views([view], allow_absent=True)
    ours, theirs = record._layout.fields[name], stack.layout
    if not stack.present().item():
        record.skip(name, **labels)
    elif _encoding(ours) != _encoding(theirs):
        record.put(name, view.value() if ours.field.dtype in ENCODED else view.numpy(), **labels)
    else:
        record._put_tiles(name, labels, stack.cell_shape, stack.stored_tiles())


def _encoding(layout: FieldLayout) -> tuple[Any, ...]:
    field = layout.field
    return (
        field.dtype,
        field.finite,
        field.keep_bits,
        layout.sizes,
        layout.tile,
        layout.compress,
        layout.stored,
    )
