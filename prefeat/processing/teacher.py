"""What a teacher must offer for `prefeat.build` to run it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefeat.store import Record
    from prefeat.store.schema import Stage

Row = Mapping[str, Any]


class Teacher(ABC):
    """A model that fills one stage.

    The instance is pickled to each worker before `load`, so `__init__` holds settings and no weights.
    A row has the record's key and the declared `columns`, and nothing else: those columns are what the
    record's fingerprint covers. A column that names a file arrives as an absolute `pathlib.Path`, or as a
    `PackedFile` if the file is inside a table or an archive. Both have `open("rb")` and `read_bytes()`.

    Example:
        class Lengths(pf.Teacher):
            columns = ("text",)
            stage = pf.Stage("lengths", per="case", fields={"length": pf.Field("case", {}, "int32")})

            def extract(self, batch, records):
                for row, record in zip(batch, records):
                    record.put("length", len(row["text"]))
    """

    stage: Stage
    """The fields that `extract` puts, and the contract that says what produced them."""

    columns: Sequence[str] = ()
    """The input columns that it reads. `media` and `text` stand for the table's media and text columns."""

    optional_columns: Sequence[str] = ()
    """Those that it reads where the inputs have them. A row whose cell is null or empty lacks the name."""

    files: Sequence[str] = ()
    """Those of `columns` that name files, besides `media`. Their content is fingerprinted, not their name."""

    suffixes: Sequence[str] = ()
    """The file endings to take from a folder of inputs, in lower case with the dot. Empty takes all files."""

    dimensions: Mapping[str, Iterable[int | str]] = MappingProxyType({})
    """Labels of the stage's dimensions that neither the inputs nor the store give, such as `block`."""

    batch_size: int = 1
    """The most records in one call of `extract`."""

    repeatable: bool = True
    """Whether an input always gives the same values. A teacher that is random on purpose sets False."""

    tolerance: float | None = None
    """The relative error that rounding may cause. By default it is 0.02, or 0.1 in torch's half precision."""

    def choose_columns(self, available: Collection[str]) -> None:  # noqa: B027
        """Called first, with the inputs' columns and roles. It may set `columns` and `stage` to suit them."""

    def adopt(self, stored: Stage) -> None:  # noqa: B027
        """Called with the store's stage of this name, if it has one, before the two are compared.

        A teacher that gives that stage's values under another description may set `stage` to it.
        """

    def edition(self, row: Row) -> str:
        """Names a change in how this one row is read, if there was one. It runs without `load`.

        It joins the row's fingerprint, so a record from before the change is stale, and all others stay.
        """
        return ""

    def load(self, device: str) -> None:  # noqa: B027
        """Load the model onto `device`, such as "cpu", "cuda:0" or "auto" (all GPUs), once in each worker."""

    def length(self, row: Row) -> int:
        """A row's size, such as its tokens. Rows of like length share a batch. Runs as `prepare` does."""
        return 0

    def group(self, row: Row) -> Hashable:
        """What the rows of one batch must have in common, such as an image's size. Runs as `prepare` does."""
        return None

    def prepare(self, row: Row) -> Any:
        """Turn one row into model input, on the CPU. Runs in threads, ahead of `extract` and after `load`."""
        return row

    @abstractmethod
    def extract(self, batch: Sequence[Any], records: Sequence[Record]) -> Mapping[str, Any] | None:
        """Run the model on prepared inputs, and put every cell of `records[i]` from `batch[i]`.

        It may return fields instead, each as a tensor [record, *other dimensions, *axes] or as a list with
        an item for each record. It runs without gradients, autocast and TF32, unless it enables them.
        """
