"""One generation of a store's schema: its dimensions, stages and input tables."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from prefeat.common.errors import LabelError, UsageError
from prefeat.store.commits.dimensions import Dimension
from prefeat.store.commits.log import Commit
from prefeat.store.commits.metadata import schema_files
from prefeat.store.format.layout import StageLayout
from prefeat.store.schema.stage import Stage, check_name
from prefeat.store.storage.base import Storage

MAX_RECORDS = 1 << 28
Body = dict[str, Any]
EMPTY: Body = {"dimensions": {}, "stages": [], "tables": {}}


class Schema:
    """One generation of the schema, checked. Labels and tables are not read yet."""

    def __init__(self, storage: Storage, commit: Commit) -> None:
        self.commit = commit
        self.dimensions: dict[str, Dimension] = {}
        body = commit.body if commit.generation else EMPTY
        for name, segments in body["dimensions"].items():
            self.dimensions[name] = Dimension(storage, check_name(name, "dimension"))
            self.dimensions[name].update(segments)
        self.sizes = {name: len(dimension) for name, dimension in self.dimensions.items()}
        self.stages: dict[str, StageLayout] = {}
        for saved in body["stages"]:
            stage = Stage.from_json(saved["stage"])
            check_dimensions(stage, self.sizes)
            if stage.name.lower() in map(str.lower, self.stages):
                raise UsageError(f"the stage name {stage.name!r} differs from another only in letter case")
            self.stages[stage.name] = StageLayout(stage, saved["tiles"], self.sizes)
        self.tables: Mapping[str, Any] = body["tables"]
        if [type(body[part]) for part in EMPTY] != [dict, list, dict]:
            raise ValueError("its parts are not of the right kinds")
        self._check_names()

    def _check_names(self) -> None:
        """Arrays share one folder, perhaps on a disk that ignores case, and xarray one set of names."""
        axes: dict[str, int] = {}
        for layout in self.stages.values():
            for name, field in layout.stage.fields.items():
                for axis, size in zip(field.axes, field.sizes, strict=True):
                    if axes.setdefault(axis, size) != size:
                        raise UsageError(
                            f"the axis {axis!r} of field {name!r} has size {size}, but {axes[axis]} "
                            "elsewhere in the store. An axis name has one size: choose another name"
                        )
        arrays = [name for layout in self.stages.values() for name in layout.array_names]
        seen: set[str] = set()
        for name in [*self.dimensions, *arrays]:
            if name.lower() in seen or name in axes:
                raise UsageError(f"the name {name!r} is taken by another field, dimension or axis")
            seen.add(name.lower())

    def files(self) -> dict[str, bytes]:
        labels = {name: dimension.labels for name, dimension in self.dimensions.items()}
        return schema_files(self.commit.generation, labels, self.stages)


def check_dimensions(stage: Stage, sizes: Mapping[str, int]) -> None:
    for name, field in stage.fields.items():
        for dim in field.dims:
            if dim not in sizes:
                raise LabelError(f"field {name!r} has the dimension {dim!r}, but the store has {list(sizes)}")
            if not sizes[dim] and dim not in stage.per:
                raise UsageError(f"field {name!r} has the dimension {dim!r}, which has no labels")
    if (count := prod(sizes[dim] for dim in stage.per)) > MAX_RECORDS:
        raise UsageError(f"stage {stage.name!r} has {count:,} records, over the limit of {MAX_RECORDS:,}")
