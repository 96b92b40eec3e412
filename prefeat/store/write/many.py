"""Many tiny records at once. One by one, their checks and bookkeeping cost several times their encoding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from prefeat.common.arrays import Array, check_finite
from prefeat.common.errors import RefusedError
from prefeat.store.schema.status import Binding, Status
from prefeat.store.write.rewrite import Change
from prefeat.store.write.writer import Writer


def put_records(
    writer: Writer, records: Sequence[Sequence[int]], bindings: Sequence[Binding], values: Mapping[str, Array]
) -> None:
    """Write whole records at these positions of one shard. Those that are done stand.

    The stage has no ragged field. `values` has each field as [record, *other dimensions, *tensor axes].
    """
    drafts = writer._drafts
    stage = drafts.stored.layout
    shards, slots = zip(*map(stage.locate, records), strict=True)
    if len(set(shards)) > 1 or stage.lengths or values.keys() != stage.fields.keys():
        raise ValueError("expected the records of one shard, with all fields, none of them ragged")
    cells = {}
    for name, layout in stage.fields.items():
        shape = (len(records), *layout.inner_shape, *layout.sizes)
        if (values[name].dtype, values[name].shape) != (layout.dtype, shape):
            raise RefusedError(f"refused field {name!r}: expected {layout.dtype} {shape}")
        if layout.field.finite:
            check_finite(values[name])
        inner = np.ndindex(layout.inner_shape)
        cells[name] = {at: layout.locate(layout.positions([0] * len(stage.stage.per), at))[2] for at in inner}
    raw_bytes = sum(array.nbytes for array in values.values()) // len(records)
    # All count as begun now, and the last holds the draft open for the others.
    draft, last = drafts.begin(records[-1], bindings[-1], replace=False, force=False)
    try:
        for row, (slot, binding) in enumerate(zip(slots, bindings, strict=True)):
            change = last if row == len(slots) - 1 else Change(slot, last.seen, Status.DONE, False, binding)
            change.raw_bytes = raw_bytes
            for name, layout in stage.fields.items():
                tiles, file = change.tiles.setdefault(name, []), draft.spool.files[name]
                for at, cell in cells[name].items():
                    first = (slot * layout.slot_step + cell) * layout.tiles_per_cell
                    for number, tile in drafts.store(
                        layout, values[name][(row, *at, ...)], file, checked=True
                    ):
                        tiles.append((first + number, tile))
            if change is not last:
                with drafts._lock:
                    draft.open_records += 1
                    drafts.end(draft, change)
    except BaseException:
        drafts.end(draft, None)
        raise
    drafts.end(draft, last)
