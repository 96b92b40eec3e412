"""Fields and lazy views of their cells, as users hold them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Array, Shape, cast, to_torch
from prefeat.common.errors import LabelError, RefusedError, UsageError
from prefeat.store.commits.consistency import consistently
from prefeat.store.commits.stage import StoredStage
from prefeat.store.read.cells import FieldReader, Index, Selection
from prefeat.store.read.picks import Picks
from prefeat.store.read.plan import Stack
from prefeat.store.schema.dtypes import ENCODED

if TYPE_CHECKING:
    import torch


class StoredField:
    """One array of a store, as `store["name"]` gives it.

    Attributes:
        name: The field's name.
        declared: The `Field` that declared it.
        stage: The `Stage` that it belongs to.
        dims: The names of its dimensions.
        inner_dims: Those of them that each record spans, since its stage does not run per them.
        axes: The size of each tensor axis, by name.
        dtype: The NumPy type of its values.
        tile_shape: The part of a cell that is stored and decoded in one piece.

    Example:
        store["hidden"].at(case="cat", block=7).torch()
    """

    def __init__(self, reader: FieldReader) -> None:
        layout, self._reader = reader.layout, reader
        self.name, self.declared, self.stage = reader.name, layout.field, reader.stage.stage
        self.dims, self.inner_dims, self.axes = layout.field.dims, layout.inner, layout.field.axes
        self.dtype, self.tile_shape = layout.dtype, layout.tile
        self._dimensions = [reader.catalog.dimensions[dim] for dim in self.dims]

    @property
    def shape(self) -> Shape:
        """The number of labels of each dimension, then the tensor axes, ragged ones at their maximum."""
        return (*map(len, self._dimensions), *self.declared.sizes)

    def at(self, /, **selection: Any) -> View:
        """A lazy view. Nothing is read until it is asked for its values.

        Args:
            selection: For a dimension, one label drops it, and a list or range keeps it, as leaving it out
                does. A tensor axis takes a slice.

        Example:
            store["hidden"].at(case="cat", block=[3, 7], token=slice(1, None))
        """
        reader = self._reader
        index: list[Any] = []
        kept: Shape = ()
        for dimension in self._dimensions:
            wanted = selection.pop(dimension.name, ...)
            found = dimension.find(wanted) if type(wanted) is int or type(wanted) is str else None
            if found is None:
                chosen = reader.catalog.select(dimension, wanted, f"field {self.name!r}")
                kept = kept if isinstance(chosen, int) else (*kept, len(chosen))
                index.append(chosen)
            else:
                index.append(found)
        return View(
            self, Selection(reader, index, kept, reader.check_slices(selection) if selection else None)
        )

    def lengths(self, axis: str | None = None) -> Array:
        """A ragged axis's length in every cell, as int64 [*dims], with 0 for records that are not built.

        Reads no tensor data.

        Args:
            axis: The axis's name, which may be left out if only one is ragged.
        """
        ragged = self.declared.ragged
        name = ragged[0] if axis is None and len(ragged) == 1 else axis
        if name is None or name not in ragged:
            raise LabelError(f"field {self.name!r} has the ragged axes {list(ragged)}; name one of them")
        stage = self._reader.stage
        layout = stage.layout.lengths[name]
        stored = stage.gather(lambda ledger: ledger.lengths[name], np.int64, layout.inner_shape)
        ordered = stored.transpose([layout.dims.index(dim) for dim in self.dims if dim in layout.dims])
        lacking = [place for place, dim in enumerate(self.dims) if dim not in layout.dims]
        return np.broadcast_to(np.expand_dims(ordered, lacking), self.shape[: len(self.dims)])

    def __repr__(self) -> str:
        sizes = dict(zip((*self.dims, *self.axes), self.shape, strict=True))
        return f"<field {self.name!r} {self.declared.dtype} {sizes}>"


class View:
    """Cells of one field, not read yet. Its axes are the kept dimensions, then the tensor axes.

    Attributes:
        field: The `StoredField` that it shows.

    Example:
        view = store["hidden"].at(case=["cat", "dog"], block=7)
        view.pad().torch()  # [2, longest, width]
    """

    __slots__ = ("_selection", "field")

    def __init__(self, field: StoredField, selection: Selection) -> None:
        self.field, self._selection = field, selection

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its values."""
        return self.field.dtype

    @property
    def kept(self) -> Shape:
        """The number of labels of each dimension that it keeps."""
        return self._selection.kept

    @property
    def shape(self) -> Shape:
        """Ragged axes have the length of the longest cell. Reads no tensor data."""
        if not self.field.declared.ragged:
            return (*self.kept, *self._selection.empty_shape())
        return consistently(lambda: stack_views([self]).shape[1:])

    def pad(self, /, **sizes: int) -> View:
        """The same cells, with zeros after their ends.

        Args:
            sizes: What to pad ragged axes to, such as `token=512`. By default it is the longest cell.
        """
        for axis, size in sizes.items():
            if axis not in self.field.declared.ragged:
                raise LabelError(f"field {self.field.name!r} has no ragged axis {axis!r}")
            check_count(size, f"the padded size of {axis!r}", low=0)
        return View(self.field, dataclasses.replace(self._selection, sizes=sizes))

    def numpy(self, *, fill: float | None = None) -> Array:
        """Read into a new array.

        Args:
            fill: Stands in for padding and for absent cells, which otherwise raise.
        """
        if fill is not None:
            try:
                cast(np.array([fill]), self.dtype, rounding=True)
            except RefusedError as error:
                raise UsageError(f"cannot fill {self} with {fill}: {error}") from None
        return consistently(lambda: self._read(fill))

    def _read(self, fill: float | None) -> Array:
        stack = stack_views([self], allow_absent=fill is not None)
        if stack.uneven and fill is None and not stack.padded:
            raise UsageError(
                f"the cells of {self} differ in length. Read them one by one, or call .pad() first"
            )
        return stack.read(fill or 0).reshape(stack.shape[1:])

    def torch(self, device: torch.device | str | None = None) -> torch.Tensor:
        """Read into a new tensor.

        Args:
            device: Where to put it. By default it stays on the CPU.
        """
        return to_torch(self.numpy()).to(device=device)

    def value(self) -> Any:
        """Read a text, json or bytes cell as its Python value, or several as nested lists."""
        if self.field.declared.dtype not in ENCODED or self._selection.slices:
            raise UsageError(f"{self} is not whole cells of text, json or bytes; use .numpy() or .torch()")
        return consistently(lambda: stack_views([self]).values()[0])

    def present(self) -> Array:
        """bool [*kept dimensions]: whether each cell is built and was not skipped."""
        return np.asarray(consistently(lambda: stack_views([self], allow_absent=True)).present()[0])

    def lengths(self) -> Array:
        """int64 [*kept dimensions, ragged axis]: each cell's lengths after slicing, 0 where it is absent."""
        return np.asarray(consistently(lambda: stack_views([self], allow_absent=True)).lengths()[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return repr(self._selection)


def view_at(field: StoredField, index: Sequence[Index], slices: Mapping[str, slice] | None = None) -> View:
    """`field.at`, by position along every dimension. The positions must be in range."""
    return View(field, field._reader.select(index, slices))


def stack_views(views: Sequence[View], *, allow_absent: bool = False) -> Stack:
    """Find the cells of views that are read into one array. Use it inside `consistently`."""
    return Stack([view._selection for view in views], allow_absent=allow_absent)


def pick_views(views: Sequence[View]) -> Picks:
    """Views that will be read into one array, for a `Stack`."""
    return Picks.of([view._selection for view in views])


def first_view(field: StoredField, picks: Picks) -> View:
    return View(field, picks.first)


@dataclasses.dataclass(frozen=True)
class Template:
    """A view whose open dimensions are filled in by keys. Unlike a view, it can be pickled."""

    name: str
    folder: str
    """That of the field's stage, to whose labels the positions belong."""
    index: Sequence[Index]
    slices: tuple[slice, ...] | None
    sizes: Mapping[str, int] | None

    @classmethod
    def of(cls, view: View, keyed: Collection[str]) -> Template:
        chosen = view._selection
        for dim, at in zip(view.field.dims, chosen.index, strict=True):
            if dim in keyed and not isinstance(at, int | range):
                raise UsageError(
                    f"{view} lists labels of {dim!r}, which the keys choose. "
                    f"Leave them out, and give keys=store.keys({dim}=[...])"
                )
        return cls(view.field.name, stage_of(view.field).folder, chosen.index, chosen.slices, chosen.sizes)

    def pick(self, field: StoredField, keys: Mapping[str, Array], count: int) -> Picks:
        """The view at each of `count` keys, given by position."""
        if stage_of(field).folder != self.folder:
            raise LabelError(f"the stage of field {self.name!r} was dropped after this view of it was made")
        view = dataclasses.replace(field._reader.select(self.index), slices=self.slices, sizes=self.sizes)
        return Picks.at_keys(view, keys, count)


def describe_cell(field: StoredField, positions: Sequence[int]) -> str:
    return field._reader.describe(positions)


def stage_of(field: StoredField) -> StoredStage:
    return field._reader.stage
