"""The rows that one change added to a table: a Parquet file, read and checked a column at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array
from prefeat.common.files import storage_errors
from prefeat.store.commits.dimensions import Dimension
from prefeat.store.commits.dropping import TABLES
from prefeat.store.commits.log import parsing
from prefeat.store.commits.schema import MAX_RECORDS
from prefeat.store.commits.stage import StoredStage
from prefeat.store.commits.twins import BOTH_LOST, LISTS, MAX_TWIN_BYTES, Twins, read_list
from prefeat.store.storage.disk import Disk
from prefeat.store.tables.columns import Column

POSITION = "__position_{}"
EDITION = "__edition"


def is_reserved(name: str) -> bool:
    return name == EDITION or name.startswith(POSITION.format(""))


class Segment(ABC):
    rows: int
    names: Sequence[str]
    """Those of its columns that users see."""
    twins: Sequence[Twins]

    def __init__(self, stage: StoredStage, saved: Mapping[str, Any]) -> None:
        self._stage, self._saved = stage, saved
        self.rows = check_count(saved["rows"], "a count of rows", 0, MAX_RECORDS)
        self._columns: dict[str, Column] = {}

    @abstractmethod
    def read(self, name: str) -> Column: ...

    @abstractmethod
    def positions(self, dimension: Dimension) -> Array:
        """int64 [row]: the position of each row's label."""

    @abstractmethod
    def editions(self) -> Array:
        """uint32 [row]: the edition that each row belongs to."""

    def column(self, name: str, *, keep: bool = True) -> Column | None:
        """None if its rows have no such column."""
        found = self._columns.get(name)
        if found is None and name in self.names:
            found = self.read(name)
            if keep:
                self._columns[name] = found
        return found


class _Lists(Segment):
    """A table of format 1: a JSON list for each column."""

    def __init__(self, stage: StoredStage, saved: Mapping[str, Any]) -> None:
        super().__init__(stage, saved)
        self.names = list(saved["columns"].keys())
        self.twins = [Twins(LISTS, digest) for digest in saved["columns"].values()]

    def _values(self, name: str) -> list[Any]:
        return read_list(self._stage.storage, self._saved["columns"][name], self.rows)

    def read(self, name: str) -> Column:
        return Column.of(self._values(name))

    def positions(self, dimension: Dimension) -> Array:
        return dimension.find_all(self._values(dimension.name))

    def editions(self) -> Array:
        return np.zeros(self.rows, np.uint32)


class _Parquet(Segment):
    def __init__(self, stage: StoredStage, saved: Mapping[str, Any]) -> None:
        super().__init__(stage, saved)
        self.names = [name for name in saved["spans"] if not is_reserved(name)]
        self.twins = [Twins(f"{TABLES}/{stage.folder}", saved["file"], ".parquet")]
        self._size = check_count(saved["bytes"], "a file's size", high=MAX_TWIN_BYTES)

    def _fetch(self, path: str, spans: Sequence[Sequence[int]]) -> Array | None:
        """The file with only these parts filled in, or None if one of them is damaged."""
        content, storage = np.zeros(self._size, np.uint8), self._stage.storage
        with storage_errors(f"read {storage.location}/{path}"):
            file = storage.open(path, self._size)
            for offset, size, crc in spans:
                part = content.data[offset : offset + size]
                if file is None or file.read_into([part], offset) != size or crc32c(part) != crc:
                    return None
        return content

    def read(self, name: str) -> Column:
        import pyarrow as pa
        import pyarrow.parquet as pq

        paths = self.twins[0].paths()
        with parsing(f"{self._stage.storage.location}/{paths[0]}"):
            spans = [self._saved["footer"], self._saved["spans"][name]]
            content = next((x for path in paths if (x := self._fetch(path, spans)) is not None), None)
            if content is None:
                self._stage.check_present()
                raise ValueError(BOTH_LOST)
            try:
                table = pq.ParquetFile(pa.BufferReader(content)).read([name], use_threads=False)
            except OSError as error:
                raise ValueError(error) from error
            if len(table) != self.rows:
                raise ValueError(f"it does not have {self.rows} rows")
            return Column(table.column(name).combine_chunks(), name in self._saved["json"])

    def positions(self, dimension: Dimension) -> Array:
        return np.asarray(self.read(POSITION.format(dimension.name)).array, np.int64)

    def editions(self) -> Array:
        return np.asarray(self.read(EDITION).array, np.uint32)


def saved_segments(table: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """What the schema says of each segment, oldest first. A table of format 1 is one."""
    return [] if table is None else list(table.get("segments", [table]))


def segments_of(
    stage: StoredStage, table: Mapping[str, Any] | None, known: Sequence[Segment] = ()
) -> list[Segment]:
    """The segments of a stage's table. Those that are `known` keep the columns that they have read."""
    with parsing(f"an input table of {stage.storage.location}"):
        found: list[Segment] = []
        for at, saved in enumerate(saved_segments(table)):
            same = at < len(known) and known[at]._saved == saved
            found.append(known[at] if same else (_Parquet if "file" in saved else _Lists)(stage, saved))
        return found


def write_segment(disk: Disk, stage: StoredStage, columns: Mapping[str, Column]) -> dict[str, Any]:
    """Write the file, and describe it for the schema."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table, sink = pa.table({name: column.array for name, column in columns.items()}), pa.BufferOutputStream()
    # A name with a dot would be taken for a path here, so no option names a user's column.
    counting = dict.fromkeys(filter(is_reserved, columns), "DELTA_BINARY_PACKED")
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, sink, row_group_size=len(table), column_encoding=counting, **options)
    content = sink.getvalue().to_pybytes()
    about = pq.read_metadata(pa.BufferReader(content))

    def span(offset: int, size: int) -> list[int]:
        return [offset, size, crc32c(memoryview(content)[offset : offset + size])]

    chunks = map(about.row_group(0).column, range(len(columns)))
    spans = [span(chunk.data_page_offset, chunk.total_compressed_size) for chunk in chunks]
    footer_bytes = about.serialized_size + 8
    return {
        "file": Twins.write(disk, f"{TABLES}/{stage.folder}", content, ".parquet").digest,
        "bytes": len(content),
        "rows": len(table),
        "footer": span(len(content) - footer_bytes, footer_bytes),
        "spans": dict(zip(columns, spans, strict=True)),
        "json": [name for name, column in columns.items() if column.is_json],
    }


def table_twins(stage: StoredStage) -> list[Twins]:
    """The files that a stage's table is kept in."""
    return [twins for segment in segments_of(stage, stage.table) for twins in segment.twins]
