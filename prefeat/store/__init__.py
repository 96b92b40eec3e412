"""The format on disk, with the one write path and the one read path.

The layers above import only these names, and those of `schema`, `check` and `copy`.
"""

from prefeat.store.access import (
    add_stage,
    find_labels,
    find_store,
    is_store,
    keep_table,
    labels_of,
    mark_dropped,
    refuse_inside,
    scratch_store,
    stage_writer,
)
from prefeat.store.commits.consistency import consistently
from prefeat.store.commits.stage import StoredStage
from prefeat.store.format.layout import StageLayout
from prefeat.store.read.keys import Keys, addition_of
from prefeat.store.read.picks import WHOLE, Picks
from prefeat.store.read.plan import Stack
from prefeat.store.read.run import Plan, reading_past_cache, run_plans
from prefeat.store.read.snapshot import Snapshot
from prefeat.store.read.views import (
    StoredField,
    Template,
    View,
    describe_cell,
    first_view,
    pick_views,
    stack_views,
    stage_of,
    view_at,
)
from prefeat.store.storage.locations import Location, local_folder
from prefeat.store.store import Store, create, done_mask, open, stored_stage
from prefeat.store.summary import as_text
from prefeat.store.tables.history import wanted
from prefeat.store.tables.joins import Join, find_joins
from prefeat.store.tables.table import Table
from prefeat.store.write.batches import put_batch
from prefeat.store.write.copying import copy_record
from prefeat.store.write.pending import find_stale, in_part, shard_order, stale_error
from prefeat.store.write.record import Record
from prefeat.store.write.rounding import Rounding, try_roundings
from prefeat.store.write.writer import Writer, at_once, begin_record

__all__ = [  # noqa: RUF022 - in groups
    # What users hold
    "Keys",
    "Location",
    "Record",
    "Store",
    "StoredField",
    "Table",
    "View",
    "Writer",
    "create",
    "open",
    # Stores
    "add_stage",
    "done_mask",
    "labels_of",
    "as_text",
    "find_labels",
    "find_store",
    "is_store",
    "keep_table",
    "local_folder",
    "refuse_inside",
    "scratch_store",
    # A stage's records, by position
    "StageLayout",
    "StoredStage",
    "at_once",
    "begin_record",
    "copy_record",
    "Join",
    "find_joins",
    "mark_dropped",
    "put_batch",
    "Rounding",
    "try_roundings",
    "wanted",
    "find_stale",
    "in_part",
    "shard_order",
    "stage_of",
    "stage_writer",
    "stale_error",
    "stored_stage",
    # Reading many views at once
    "WHOLE",
    "Picks",
    "Plan",
    "Snapshot",
    "Stack",
    "Template",
    "addition_of",
    "consistently",
    "describe_cell",
    "first_view",
    "pick_views",
    "reading_past_cache",
    "run_plans",
    "stack_views",
    "view_at",
]
