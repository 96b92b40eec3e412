"""One generation of a store's schema: its dimensions, stages and input tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import LabelError, UsageError
from prefeat.store.commits.dimensions import Dimension
from prefeat.store.commits.dropping import Dropping, check_folder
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
        self.folders: dict[str, str] = {}
        for saved in body["stages"]:
            stage = Stage.from_json(saved["stage"])
            check_dimensions(stage, self.sizes)
            if stage.name.lower() in map(str.lower, self.stages):
                raise UsageError(f"the stage name {stage.name!r} differs from another only in letter case")
            self.stages[stage.name] = StageLayout(stage, saved["tiles"], self.sizes, saved.get("padded", ()))
            self.folders[stage.name] = check_folder(saved.get("folder", stage.name))
        self.tables: Mapping[str, Any] = body["tables"]
        self.drops = check_count(body.get("drops", 0), "the count of dropped stages", 0)
        self.dropping = Dropping.from_json(body["dropping"]) if "dropping" in body else None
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
        if self.dropping and {*self.dropping.arrays} & {*self.dimensions, *arrays}:
            raise ValueError("it drops an array that is in use")
        seen: set[str] = set()
        for name in [*self.dimensions, *arrays]:
            if name.lower() in seen or name in axes:
                raise UsageError(f"the name {name!r} is taken by another field, dimension or axis")
            seen.add(name.lower())

    def files(self, unchanged: Mapping[str, int] | None = None) -> Iterator[tuple[str, bytes]]:
        """The files that follow from it. `unchanged` gives the counts of labels that are in place."""
        labels = {name: dimension.labels for name, dimension in self.dimensions.items()}
        return schema_files(self.commit, labels, self.stages, unchanged or {})


def check_dimensions(stage: Stage, sizes: Mapping[str, int]) -> None:
    for name, field in stage.fields.items():
        for dim in field.dims:
            if dim not in sizes:
                raise LabelError(f"field {name!r} has the dimension {dim!r}, but the store has {list(sizes)}")
            if not sizes[dim] and dim not in stage.per:
                raise UsageError(f"field {name!r} has the dimension {dim!r}, which has no labels")
    if (count := prod(sizes[dim] for dim in stage.per)) > MAX_RECORDS:
        raise UsageError(f"stage {stage.name!r} has {count:,} records, over the limit of {MAX_RECORDS:,}")
