"""What users declare, and the words for it: stages, fields, types, labels and status. It touches no file."""

from prefeat.store.schema.dtypes import DTYPE_NAMES, ENCODED, FLOATS, INTEGERS, stored_dtype
from prefeat.store.schema.labels import (
    MAX_LABELS,
    Key,
    Label,
    as_label,
    check_labels,
    describe,
    describe_some,
)
from prefeat.store.schema.stage import (
    DEFAULT_ENCODED_BYTES,
    Field,
    Ragged,
    Stage,
    check_name,
    check_same_stage,
    plain_json,
)
from prefeat.store.schema.status import (
    FILE_SOURCE,
    MAX_REASON_CHARACTERS,
    STATUS_FLAGS,
    Binding,
    RecordState,
    Status,
)

__all__ = [
    "DEFAULT_ENCODED_BYTES",
    "DTYPE_NAMES",
    "ENCODED",
    "FILE_SOURCE",
    "FLOATS",
    "INTEGERS",
    "MAX_LABELS",
    "MAX_REASON_CHARACTERS",
    "STATUS_FLAGS",
    "Binding",
    "Field",
    "Key",
    "Label",
    "Ragged",
    "RecordState",
    "Stage",
    "Status",
    "as_label",
    "check_labels",
    "check_name",
    "check_same_stage",
    "describe",
    "describe_some",
    "plain_json",
    "stored_dtype",
]
