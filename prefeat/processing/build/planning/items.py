"""One record to make, and what binds it to its input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from prefeat.common.fingerprints import UNBOUND, fingerprint, hashed, is_file
from prefeat.processing.teacher import Row, Teacher
from prefeat.processing.video.window import crop_edition
from prefeat.store import Record, Writer, begin_record
from prefeat.store.schema import FILE_SOURCE, Binding


class Item(NamedTuple):
    """One record to make."""

    positions: tuple[int, ...]
    row: Row
    replace: bool = False
    edition: int = 0
    """That of its row in the store's table."""
    source_names: Mapping[str, str] = {}
    """The table's name for each column that the teacher reads."""

    def binding(self, teacher: Teacher) -> Binding:
        """Hash the input as it is now. Each file is read once."""
        values, sources = {}, {}
        for name, value in _read_by(teacher, self.row).items():
            values[name] = hashed(value)
            source = FILE_SOURCE * is_file(value) + self.source_names.get(name, name)
            sources[source] = int.from_bytes(fingerprint(values[name])[:8], "little")
        return Binding(row_fingerprint(values, _edition(teacher, self.row)), self.edition, sources)

    def begin(self, writer: Writer, binding: Binding | None = None) -> Record:
        """Without a binding, the record can only fail: its input could not even be hashed."""
        return begin_record(writer, self.positions, binding or Binding(), replace=self.replace)


def input_fingerprint(teacher: Teacher, row: Row) -> bytes:
    """The fingerprint of `Item.binding` alone."""
    return row_fingerprint(_read_by(teacher, row), _edition(teacher, row))


def row_fingerprint(values: Mapping[str, Any], edition: str = "") -> bytes:
    """From the columns that a teacher reads, and what its `edition` says of the row."""
    return fingerprint({**values, "$edition": edition} if edition else values) if values else UNBOUND


def _edition(teacher: Teacher, row: Row) -> str:
    """Any teacher may read its videos through `decode_window`."""
    return teacher.edition(row) or crop_edition(teacher.stage.contract, row)


def _read_by(teacher: Teacher, row: Row) -> dict[str, Any]:
    return {name: row[name] for name in (*teacher.columns, *teacher.optional_columns) if name in row}
