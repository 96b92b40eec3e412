"""Where each cell of a stage lies: its shard, its slot in that shard, and its tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, TypeVar

from prefeat.common.arguments import check_count
from prefeat.common.arrays import Shape, ceil_div, strides
from prefeat.common.errors import UsageError
from prefeat.store.format.tiles import choose_tile, tile_grid
from prefeat.store.schema.dtypes import ENCODED, stored_dtype
from prefeat.store.schema.stage import Field, Stage

T = TypeVar("T")

Shard = tuple[int, ...]
"""The run's number along the first `per` dimension, then the positions along the others."""

MAX_TILE_BYTES = 64 << 20
MAX_TILES_PER_FILE = 1 << 24
MAX_RECORDS_PER_SHARD = 1 << 20

_SHARD_BYTES = 256 << 20
_INDEX_TILES = 1 << 16


def chunk_path(array: str, coordinates: Sequence[int]) -> str:
    """A file of a Zarr array. Dots separate the coordinates, which spares a folder for each of them."""
    return ".".join([f"{array}/c", *map(str, coordinates)])


class LengthLayout:
    """The lengths of one ragged axis, indexed by the dimensions that all its fields have."""

    def __init__(self, stage: Stage, axis: str, sizes: Mapping[str, int]) -> None:
        fields = [field for field in stage.fields.values() if axis in field.ragged]
        shared = [dim for dim in fields[0].dims if all(dim in field.dims for field in fields)]
        self.name = f"{stage.name}_{axis}_length"
        self.inner = tuple(dim for dim in shared if dim not in stage.per)
        self.inner_shape = tuple(sizes[dim] for dim in self.inner)
        self.dims = (*stage.per, *self.inner)
        self.per_record = prod(self.inner_shape)
        self.maximum = fields[0].sizes[list(fields[0].axes).index(axis)]


class FieldLayout:
    """One field's array. `positions` are always given in the order of `field.dims`."""

    def __init__(self, name: str, stage: StageLayout, tile: Sequence[int], sizes: Mapping[str, int]) -> None:
        per, field = stage.stage.per, stage.stage.fields[name]
        self.name, self.field = name, field
        self.stored = name in stage.padded
        """Whether its tiles are frames that compress their padding alone."""
        self.compress = stage.stage.compress or self.stored
        """Whether its tiles are Blosc frames."""
        self.dtype = stored_dtype(field.dtype)
        self.sizes = field.sizes
        self.tile = tuple(check_count(step, "a tile's size") for step in tile)
        self.tile_bytes = prod(self.tile) * self.dtype.itemsize
        self.grid = tile_grid(self.sizes, self.tile)
        self.tiles_per_cell = prod(self.grid)
        self.records_per_shard = stage.records_per_shard
        self.per_axes = tuple(field.dims.index(dim) for dim in per)
        self.inner = tuple(dim for dim in field.dims if dim not in per)
        self.inner_shape = tuple(sizes[dim] for dim in self.inner)
        run = dict.fromkeys(per, 1) | dict.fromkeys(per[:1], stage.records_per_shard)
        self.shard_cells = tuple(run.get(dim) or sizes[dim] for dim in field.dims)
        self.tiles_per_file = prod(self.shard_cells) * self.tiles_per_cell
        steps = strides(self.shard_cells)
        self.slot_step = steps[self.per_axes[0]] if per else prod(self.shard_cells)
        self._inner_steps = [(axis, steps[axis]) for axis, dim in enumerate(field.dims) if dim not in per]
        self.ragged = [self._ragged(axis, stage.lengths[axis]) for axis in field.ragged]
        if self.tile_bytes > MAX_TILE_BYTES or self.tiles_per_file > MAX_TILES_PER_FILE:
            raise UsageError(
                f"field {name!r} would have {self.tiles_per_file:,} tiles of {self.tile_bytes:,} bytes in a "
                f"shard, over the limits of {MAX_TILES_PER_FILE:,} and {MAX_TILE_BYTES:,}"
            )

    def _ragged(self, axis: str, lengths: LengthLayout) -> tuple[int, str, int, list[tuple[int, int]]]:
        """The axis's place and name, its lengths per record, and the stride of each dimension among them."""
        steps = zip(map(self.field.dims.index, lengths.inner), strides(lengths.inner_shape), strict=True)
        return list(self.field.axes).index(axis), axis, lengths.per_record, list(steps)

    def locate(self, positions: Sequence[int]) -> tuple[Shard, int, int]:
        """The shard, the record's slot in it, and the cell's row-major number in the field's file."""
        per_axes = self.per_axes
        if not per_axes:
            shard: Shard = ()
            slot = 0
        else:
            run, slot = divmod(positions[per_axes[0]], self.records_per_shard)
            shard = (run,) if len(per_axes) == 1 else (run, *[positions[axis] for axis in per_axes[1:]])
        cell = slot * self.slot_step
        for axis, step in self._inner_steps:
            cell += positions[axis] * step
        return shard, slot, cell

    def slot_of(self, cell: Any) -> Any:
        """The slot of a cell number, or of each in an array."""
        return cell // self.slot_step % self.records_per_shard

    def positions(self, key: Sequence[T], inner: Sequence[T]) -> list[T]:
        """Interleave a record's positions with those of the other dimensions."""
        rest, of_key = iter(inner), dict(zip(self.per_axes, key, strict=True))
        return [of_key[axis] if axis in of_key else next(rest) for axis in range(len(self.field.dims))]

    def path(self, shard: Shard) -> str:
        coordinates = self.positions(shard, [0] * len(self.inner))
        return chunk_path(self.name, coordinates + [0] * len(self.sizes))


class StageLayout:
    """A stage with its geometry, which never changes once committed."""

    def __init__(
        self,
        stage: Stage,
        tiles: Mapping[str, Sequence[int]],
        sizes: Mapping[str, int],
        padded: Sequence[str] = (),
    ) -> None:
        self.stage, self.padded = stage, list(padded)
        most = MAX_RECORDS_PER_SHARD if stage.per else 1
        self.records_per_shard = check_count(stage.records_per_shard, "records_per_shard", high=most)
        self.status_name = f"{stage.name}_status"
        axes = dict.fromkeys(axis for field in stage.fields.values() for axis in field.ragged)
        self.lengths = {axis: LengthLayout(stage, axis, sizes) for axis in axes}
        self.fields = {name: FieldLayout(name, self, tiles[name], sizes) for name in stage.fields}

    @classmethod
    def choose(cls, stage: Stage, sizes: Mapping[str, int], record_bytes: float | None = None) -> StageLayout:
        """Pick tile and shard sizes for a new stage, given how many labels each dimension has.

        `record_bytes` is the raw size of a typical record. Without it, that is guessed from the maxima.
        """
        tiles = {name: _field_tile(field) for name, field in stage.fields.items()}
        padded = [name for name, field in stage.fields.items() if field.ragged and not stage.compress]
        single = cls(stage.replace(records_per_shard=1), tiles, sizes, padded)
        if not stage.per:
            return single
        count = stage.records_per_shard or _records_per_shard(
            single, [sizes[dim] for dim in stage.per], record_bytes
        )
        return cls(stage.replace(records_per_shard=count), tiles, sizes, padded)

    def to_json(self) -> dict[str, Any]:
        tiles = {name: list(field.tile) for name, field in self.fields.items()}
        return {"stage": self.stage.to_json(), "tiles": tiles, "padded": self.padded}

    @property
    def array_names(self) -> list[str]:
        return [*self.fields, self.status_name, *(lengths.name for lengths in self.lengths.values())]

    def locate(self, key: Sequence[int]) -> tuple[Shard, int]:
        """The shard and slot of the record at these positions of the `per` dimensions."""
        if not key:
            return (), 0
        run, slot = divmod(key[0], self.records_per_shard)
        return (run, *key[1:]), slot

    def key_at(self, shard: Shard, slot: int) -> tuple[int, ...]:
        return (shard[0] * self.records_per_shard + slot, *shard[1:]) if shard else ()

    def record_shape(self, inner_shape: Shape = ()) -> Shape:
        """The shape of one shard's part of an array that is indexed by `per`, then by other dimensions."""
        return (*(self.records_per_shard, *[1] * len(self.stage.per))[: len(self.stage.per)], *inner_shape)


def _field_tile(field: Field) -> Shape:
    ragged = [axis in field.ragged for axis in field.axes]
    return choose_tile(field.sizes, ragged, stored_dtype(field.dtype).itemsize)


def _likely_bytes(layout: FieldLayout) -> int:
    """A guess at a field's bytes in one record. Ragged maxima are generous, above all those of text."""
    slack = 256 if layout.field.dtype in ENCODED else 4 ** len(layout.ragged)
    return prod(layout.inner_shape) * prod(layout.sizes) * layout.dtype.itemsize // slack


def _records_per_shard(single: StageLayout, counts: Sequence[int], typical_bytes: float | None) -> int:
    """Shards of up to 256 MB, but 16 or more of them, so that workers seldom share one."""
    record_bytes = max(1, int(typical_bytes or sum(map(_likely_bytes, single.fields.values()))))
    most_tiles = max(layout.tiles_per_file for layout in single.fields.values())
    limit = min(8192, _SHARD_BYTES // record_bytes, _INDEX_TILES // most_tiles)
    if not prod(counts):
        return max(1, min(limit, 1024))
    # A trial run on a few inputs often grows into the real store, which must not have a file per tiny record.
    floor = min(64, (1 << 20) // record_bytes)
    return max(1, min(limit, max(floor, min(counts[0], ceil_div(prod(counts), 16)))))
