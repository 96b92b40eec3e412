"""A store's schema: its dimensions, stages and input tables. It changes by commits, as shards do."""

from __future__ import annotations

import copy
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from prefeat.common.errors import ContractError, FormatError, LabelError, UsageError
from prefeat.common.files import storage_errors
from prefeat.store.commits.consistency import is_trusted
from prefeat.store.commits.dimensions import Dimension, write_segments
from prefeat.store.commits.dropping import Dropping
from prefeat.store.commits.log import FORMAT, NO_COMMIT, SCHEMA_COPY, Commit, Staging, parsing
from prefeat.store.commits.open_files import OpenFiles
from prefeat.store.commits.schema import EMPTY, Body, Schema, check_dimensions
from prefeat.store.commits.schema_log import SchemaLog
from prefeat.store.commits.stage import StoredStage
from prefeat.store.format.layout import FieldLayout, StageLayout
from prefeat.store.schema.labels import Label, as_label, check_labels, describe
from prefeat.store.schema.stage import Stage, check_name, check_same_stage
from prefeat.store.storage.base import Storage
from prefeat.store.storage.disk import Disk


class Catalog:
    """The newest schema seen, with handles on dimensions and stages that stay valid as it grows."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.log = SchemaLog(storage)
        self.schema = Schema(storage, NO_COMMIT)
        self.dimensions: dict[str, Dimension] = {}
        self.stages: dict[str, StoredStage] = {}
        self._files, self._checked_at = OpenFiles(storage), 0.0
        self._load(self.log.find())

    @property
    def store_id(self) -> str:
        return str(self.log.store_id)

    def reload(self) -> None:
        """Look for a newer schema. Raises if the store is gone, or another has taken its place."""
        self._checked_at = time.monotonic()
        self.log.check_present()
        self._load(self.log.newest(self.schema.commit.generation))

    def refresh(self) -> None:
        """`reload`, unless the running `consistently` call still trusts what was found last."""
        if not is_trusted(self._checked_at):
            self.reload()

    def _load(self, generation: int) -> None:
        if generation <= self.schema.commit.generation:
            return
        commit = self.log.read_from(generation)
        with parsing(f"the schema {self.storage.location}/{self.log.path(commit.generation)}"):
            schema = Schema(self.storage, commit)
        self.log.store_id = str(commit.body["store"])
        stages = {name: x for name, x in self.stages.items() if x.folder == schema.folders.get(name)}
        # A dimension may have gone with a dropped stage, and come back with other labels.
        kept = {dim for x in stages.values() for field in x.stage.fields.values() for dim in field.dims}
        for name, known in self.dimensions.items():
            if name in schema.dimensions and (name in kept or schema.drops == self.schema.drops):
                known.update(commit.body["dimensions"][name])
                schema.dimensions[name] = known
        for name, layout in schema.stages.items():
            if name not in stages:
                stages[name] = StoredStage(
                    self.log, schema.folders[name], layout, schema.dimensions, self._files
                )
        if commit.generation > self.schema.commit.generation:  # another thread may have been quicker
            for name, stage in stages.items():
                stage.table = schema.tables.get(name)
            self.dimensions, self.stages = schema.dimensions, {name: stages[name] for name in schema.stages}
            self.schema = schema

    def require_store(self) -> None:
        if not self.schema.commit.generation:
            kind = (
                "holds no prefeat store, or only part of one"
                if self.storage.list("")
                else "is absent or empty"
            )
            raise FormatError(f"{self.storage.location} {kind}")

    def refuse_orphans(self) -> None:
        """Arrays without a schema are a damaged or half-copied store, which a new schema must not adopt."""
        arrays = {*self.storage.list("")} - {"commits", "lost+found"}
        stages = {*self.storage.list("commits")} - {"zarr.json"}
        self.reload()  # another process may have made them since we looked
        if any(name[0] not in "._" for name in arrays | stages):
            self.require_store()

    def stage(self, name: str) -> StoredStage:
        if name not in self.stages:
            self.reload()
        if name not in self.stages:
            raise LabelError(f"{self.storage.location} has no stage {name!r}; it has {list(self.stages)}")
        return self.stages[name]

    def dimension(self, name: str) -> Dimension:
        if name not in self.dimensions:
            self.reload()
        if name not in self.dimensions:
            raise LabelError(f"the store has no dimension {name!r}; it has {list(self.dimensions)}")
        return self.dimensions[name]

    def position(self, dimension: Dimension, wanted: Any, what: str) -> int:
        """The position of one label. `what` says whose label it is, for the error."""
        label = as_label(wanted)
        if label is not None and dimension.find(label) is None:
            self.reload()
        if label is None or (position := dimension.find(label)) is None:
            known = ", ".join(map(repr, dimension.labels[:5])) + (", ..." if len(dimension) > 5 else "")
            raise LabelError(f"{what} has no {dimension.name}={wanted!r}; the labels are {known or 'none'}")
        return position

    def select(self, dimension: Dimension, wanted: Any, what: str) -> int | Sequence[int]:
        """The position of a label, or the positions of several. An Ellipsis stands for all."""
        if wanted is ...:
            if self.storage.is_local:
                self.refresh()
            return range(len(dimension))
        if isinstance(wanted, slice | set | frozenset):
            raise LabelError(f"{dimension.name} takes a label, or a list or range of labels, not {wanted!r}")
        if (
            as_label(wanted) is not None
            or getattr(wanted, "ndim", 1) == 0
            or not isinstance(wanted, Iterable)
        ):
            return self.position(dimension, wanted, what)
        return self.positions(dimension, wanted, what)

    def positions(self, dimension: Dimension, wanted: Iterable[Any], what: str) -> list[int]:
        found = ((dimension.find(x) if type(x) in (int, str) else None, x) for x in wanted)
        return [self.position(dimension, label, what) if at is None else at for at, label in found]

    def key_positions(self, stage: StoredStage, key: Mapping[str, Any]) -> tuple[int, ...]:
        if key.keys() != set(stage.stage.per):
            raise LabelError(f"a key of stage {stage.name!r} has {list(stage.stage.per)}, not {list(key)}")
        return tuple([self.position(dim, key[dim.name], "the store") for dim in stage.per])

    def describe(self, layout: FieldLayout, positions: Sequence[int]) -> str:
        labels = zip(layout.field.dims, positions, strict=True)
        key = {dim: self.dimensions[dim].labels[at] for dim, at in labels}
        return f"field {layout.name!r} at {describe(key)}"

    @cached_property
    def disk(self) -> Disk:
        if not self.storage.is_local:
            raise UsageError(
                f"cannot write to {self.storage.location}: commits need a file system. "
                "Build the store in a folder, then move it with `prefeat copy`"
            )
        return Disk(self.storage.location)

    def change(self, edit: Callable[[Body], None], *, restore: bool = False) -> None:
        """Commit an edit of the schema's JSON, made anew on the newest schema until it wins or has no effect.

        `restore` commits even so, which puts back derived files that were damaged.
        """
        disk = self.disk
        with storage_errors(f"change the schema of {disk.location}"):
            offered = None
            self.log.check_present()
            self._load(self.log.find())  # sees past a commit that was deleted
            while True:
                self.reload()
                base, sizes = self.schema.commit, self.schema.sizes
                if disk.exists(self.log.staging(base.files)) or offered:
                    self.log.settle(disk, base)
                if dropping := self.schema.dropping:  # before any of its names can be used again
                    self.log.settle(disk, base)
                    dropping.finish(disk)
                elif offered and self.log.read_from(offered.generation).files == offered.files:
                    return
                body = copy.deepcopy(dict(base.body) or {"store": secrets.token_hex(16), **EMPTY})
                body.pop("dropping", None)
                edit(body)
                if body == base.body and not restore:
                    return
                schema = Schema(self.storage, Commit(base.generation + 1, "", body | {"format": FORMAT}))
                in_place = base.body.get("format") == FORMAT and not restore
                offered = self._offer(schema, sizes if in_place else {})

    def _offer(self, schema: Schema, unchanged: Mapping[str, int]) -> Staging:
        disk = self.disk
        self.log.settle(disk, self.schema.commit)
        staging = Staging(disk, self.log, schema.commit.generation)
        try:
            for path, content in schema.files(unchanged):
                if not disk.holds(path, content):
                    disk.create(staging.add(path), content)
            staging.offer(schema.commit.body, check=self.log.check_present, copy=SCHEMA_COPY)
        except FileNotFoundError:
            self.log.check_present()
            if not disk.exists(self.log.path(staging.generation)):  # else a cleaner took this generation
                raise
        finally:
            staging.drop()
        return staging

    def _extend(self, body: Body, name: str, labels: Sequence[Label]) -> None:
        segments = body["dimensions"].setdefault(name, [])
        if not labels:
            return
        if stage := self._fixed_by(name):
            raise ContractError(
                f"cannot add {labels[0]!r} to {name!r}: each record of stage {stage!r} spans that dimension. "
                "Write the new labels as a new stage, with a dimension of another name"
            )
        if segments and type(labels[0]) is not type(first := self.dimensions[name].labels[-1]):
            raise UsageError(f"the labels of {name!r} are like {first!r}, so {labels[0]!r} cannot join them")
        segments.extend(write_segments(self.disk, labels))

    def _fixed_by(self, name: str) -> str | None:
        """A stage whose records span the dimension, which therefore cannot grow."""
        stages = self.schema.stages.items()
        return next((key for key, s in stages if any(name in f.inner for f in s.fields.values())), None)

    def declare(self, dimensions: Mapping[str, Iterable[Any]]) -> None:
        """Make the store have these labels in this order. A dimension that can grow may have more."""
        wanted = {check_name(name, "dimension"): check_labels(name, v) for name, v in dimensions.items()}

        def edit(body: Body) -> None:
            for name, labels in wanted.items():
                stored = self.dimensions[name].labels if name in body["dimensions"] else ()
                _check_prefix(name, stored, labels, fixed=bool(self._fixed_by(name)))
                self._extend(body, name, labels[len(stored) :])

        self.change(edit)

    def append(self, name: str, labels: Iterable[Any]) -> None:
        wanted = check_labels(name, labels)

        def edit(body: Body) -> None:
            lacking = self.dimension(name).find_all(wanted) < 0
            self._extend(body, name, list(itertools.compress(wanted, lacking.tolist())))

        self.change(edit)

    def add_stage(self, stage: Stage, record_bytes: float | None = None) -> StoredStage:
        def edit(body: Body) -> None:
            if stage.name in self.schema.stages:
                check_same_stage(self.schema.stages[stage.name].stage, stage)
                return
            check_dimensions(stage, self.schema.sizes)
            folder = f"{stage.name}~{self.schema.drops}" if self.schema.drops else stage.name
            layout = StageLayout.choose(stage, self.schema.sizes, record_bytes)
            body["stages"].append(layout.to_json() | {"folder": folder})

        self.change(edit)
        return self.stage(stage.name)

    def drop_stage(self, name: str) -> None:
        """Remove a stage with its files and its table, and the dimensions that only its records spanned."""
        self.reload()
        dropped = self.stage(name)

        def edit(body: Body) -> None:
            if self.schema.folders.get(name) != dropped.folder:
                return
            others = [x for other, x in self.schema.stages.items() if other != name]
            used = {dim for x in others for field in x.fields.values() for dim in field.field.dims}
            unused = sorted({dim for field in dropped.layout.fields.values() for dim in field.inner} - used)
            body["stages"] = [saved for saved in body["stages"] if saved["stage"]["name"] != name]
            body["dimensions"] = {dim: x for dim, x in body["dimensions"].items() if dim not in unused}
            body["tables"].pop(name, None)
            body["drops"] = self.schema.drops + 1
            body["dropping"] = Dropping(dropped.folder, [*dropped.layout.array_names, *unused])._asdict()

        self.change(edit)


def _check_prefix(name: str, stored: Sequence[Label], given: Sequence[Label], *, fixed: bool) -> None:
    for position, (old, new) in enumerate(zip(stored, given, strict=False)):
        if old != new:
            raise ContractError(
                f"the store has {old!r} as label {position} of {name!r}, and this run has {new!r}. "
                "Labels keep their order: add new ones at the end, or with `store.append`"
            )
    if fixed and len(given) < len(stored):
        raise ContractError(f"the store has {len(stored)} labels of {name!r}, and this run has {len(given)}")
