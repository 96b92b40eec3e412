"""The inputs' labels on one dimension, spelled as the store spells them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store.schema import Label

if TYPE_CHECKING:
    import pyarrow as pa

_RUN_ROWS = 1 << 16


class RowLabels(Sequence[Label]):
    """One for each row. They stay in an Arrow array, since ten million Python strings take a gigabyte."""

    def __init__(self, dim: str, array: pa.Array, known: Sequence[Label]) -> None:
        """A CSV spells as "7" what a JSONL or the `known` labels have as 7."""
        import pyarrow as pa

        self.array = array
        if not known or not len(array) or type(known[-1]) is type(self[0]):
            return
        if isinstance(known[-1], str):
            self.array = array.cast(pa.large_string())
            return
        for label in map(str, self):
            if not re.fullmatch("0|-?[1-9][0-9]{0,18}", label) or not -(1 << 63) <= int(label) < 1 << 63:
                raise UsageError(
                    f"the labels of {dim!r} are ints such as {known[0]}, and the inputs have {label!r}"
                )
        self.array = array.cast(pa.int64())

    def __len__(self) -> int:
        return len(self.array)

    @overload
    def __getitem__(self, index: int) -> Label: ...
    @overload
    def __getitem__(self, index: slice) -> list[Label]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self.array[index].to_pylist() if isinstance(index, slice) else self.array[index].as_py()

    def __iter__(self) -> Iterator[Label]:
        for start in range(0, len(self), _RUN_ROWS):
            yield from self[start : start + _RUN_ROWS]

    def take(self, rows: Array) -> list[Label]:
        labels: list[Label] = self.array.take(rows).to_pylist()
        return labels
