"""Captioned videos with a read-through cache of a teacher's features."""

from __future__ import annotations

import logging
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from prefeat.adapters.torch.buffers import Allocate
from prefeat.adapters.torch.collate import Batch, Sample, check_not_empty, stack_plain
from prefeat.adapters.torch.dataset import Dataset, is_batch
from prefeat.adapters.torch.transfer import Device
from prefeat.adapters.workloads.videos.manifest import open_to_fill, open_to_serve
from prefeat.adapters.workloads.videos.misses import Miss, decode_miss, is_lasting
from prefeat.common.arrays import to_torch
from prefeat.common.errors import InputError, LabelError, MissingError, RefusedError, StaleError, UsageError
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.common.threads import default_threads, share_work
from prefeat.processing.models.video import VideoTeacher
from prefeat.store import (
    Keys,
    Location,
    Record,
    Store,
    Writer,
    begin_record,
    stage_of,
    stage_writer,
    stale_error,
)
from prefeat.store.schema import Label, RecordState, Status, as_label, describe_some

MAX_STAND_INS = 200
"""How many other clips are tried in the place of one that cannot be used."""

_LISTS = ("sample_id", "video_name", "caption", "cache_key", "miss")
_TENSORS = ("index", "hit", "stand_in")


def _sample(store: Store, case: Label, *, field: str) -> Sample:
    return {"features": store[field].at(case=case)}


class VideoCache(Dataset):
    """Clips whose features are read if they are stored. Others are decoded, and `fill` computes them.

    `store`, `teacher` and `inputs` are those of `prefeat.build`. Without a teacher, the cache serves `stage`
    alone, and clips that are not built are reported here unless `check=False`. A clip that cannot be used is
    recorded as failed, and another stands in for it. A video that has changed raises, unless `refresh`.
    `weights_sha256` and `contract_hash` refuse any other.
    """

    def __init__(
        self,
        store: Store | Location,
        teacher: VideoTeacher | None = None,
        inputs: Any = None,
        *,
        stage: str | None = None,
        refresh: bool = False,
        check: bool = True,
        weights_sha256: str | None = None,
        contract_hash: str | None = None,
    ) -> None:
        pins = {"weights_sha256": weights_sha256, "contract_hash": contract_hash}
        if teacher is None and refresh:
            raise UsageError("refresh=True needs a teacher, to compute the features of changed videos")
        if teacher is None:
            self._clips = open_to_serve(store, stage, inputs, pins)
        elif stage is None:
            self._clips, teacher = open_to_fill(store, teacher, inputs, pins)
        else:
            raise UsageError("a teacher names its own stage: give stage= to the teacher, not to the cache")
        self._teacher, self._refresh, self._loaded = teacher, refresh, False
        declared = self._clips.store.stages[self._clips.stage]
        self.contract_hash: str = declared.contract_hash
        (self._field,) = declared.fields
        keys = Keys({"case": self._clips.ids})
        super().__init__(self._clips.store, partial(_sample, field=self._field), keys, check=False)
        if check and teacher is None:
            self._check_built()

    def __getstate__(self) -> dict[str, Any]:
        """The teacher's weights do not travel."""
        return self.__dict__ | {"_loaded": False}

    def _check_built(self) -> None:
        missing = np.flatnonzero(
            self.store.status(self._clips.stage)[self._clips.positions] == Status.MISSING
        )
        if len(missing):
            some = describe_some([self.keys[index] for index in missing[:10]], len(missing))
            raise MissingError(
                f"{len(missing):,} of the {len(self):,} clips are not in the cache:{some}\nGive it a "
                "teacher, finish it with `prefeat build`, or let others stand in for them with check=False"
            )

    # Loading: in the Loader's threads, or in a DataLoader's workers.

    def __getitem__(self, index: Any) -> Any:
        if is_batch(index):
            return self.batch(index)
        item = self._item(index)
        return item | super().__getitem__(item["index"]) if item["hit"] else item

    def batch(
        self, indices: Sequence[Any], *, allocate: Allocate | None = None, threads: int | None = None
    ) -> Any:
        """The items' values by name, and `hit_features` [hit, block, ...] for those that were stored."""
        items: list[Any] = [None] * len(indices)

        def find(row: int) -> None:
            items[row] = self._item(indices[row])

        share_work(find, range(len(items)), threads or default_threads())
        hits = [item["index"] for item in items if item["hit"]]
        return self._join(items, self._read(hits, allocate=allocate, threads=threads))

    def collate(self, samples: Sequence[Sample]) -> Batch:
        hits = [item["features"] for item in samples if item["hit"]]
        return self._join(samples, torch.stack(hits) if hits else self._read([]))

    def _join(self, items: Sequence[Sample], hit_features: torch.Tensor) -> Batch:
        check_not_empty(items)
        lists = {name: [item[name] for item in items] for name in _LISTS}
        tensors = {name: stack_plain(name, [item[name] for item in items]) for name in _TENSORS}
        return lists | tensors | {"hit_features": hit_features}

    def _read(self, indices: Sequence[int], **options: Any) -> torch.Tensor:
        field = self.store[self._field]
        if not indices:
            return to_torch(np.empty((0, *field.shape[1:]), field.dtype))
        features: torch.Tensor = super().batch(indices, **options)["features"]
        return features

    def _item(self, index: Any) -> Batch:
        """The clip at `index`, or the first that can be used of a sequence that only `index` decides."""
        index = range(len(self))[operator.index(index)]
        try:
            return self._look_up(index) | {"stand_in": False}
        except InputError as error:
            reason = str(error)
        others = np.random.default_rng(index).choice(len(self), min(len(self), MAX_STAND_INS), replace=False)
        for other in others[others != index].tolist():
            try:
                return self._look_up(other) | {"stand_in": True}
            except InputError:
                continue
        raise InputError(
            f"the clip {self._clips.ids[index]!r} cannot be used, nor can any of the "
            f"{(others != index).sum()} that were tried in its place: {reason}"
        )

    def _look_up(self, index: int) -> Batch:
        """An item without its features. An `InputError` says why the clip cannot be used."""
        with _warning_if_unusable(self._clips.ids[index]):
            found = self._clips.fingerprint(index)
        record = self._record(index)
        found = found or record.fingerprint
        if record.status == Status.FAILED and record.fingerprint == found:
            raise InputError(record.reason)
        hit = record.is_current(found)
        if record.is_stale(found) and not self._refresh:
            raise stale_error(self._clips.stage, [dict(self.keys[index])], 1)
        miss = None if hit else self._decode(index, found)
        key = self._cache_key(index, found)
        return self._clips.describe(index) | {"cache_key": key, "hit": hit, "miss": miss}

    def _record(self, index: int) -> RecordState:
        return stage_of(self.store[self._field]).state([self._clips.positions.item(index)])

    def _decode(self, index: int, fingerprint: bytes) -> Miss:
        teacher, path = self._teacher, self._clips.path(index)
        if teacher is None or path is None:
            raise InputError("it is not in the cache, which has no teacher")
        try:
            with _warning_if_unusable(self._clips.ids[index]):
                return decode_miss(teacher, path)
        except InputError as error:
            if is_lasting(error):
                with self._writer() as writer:
                    self._begin(writer, index, fingerprint).fail(str(error))
            raise

    # Publishing: in the trainer.

    def fill(self, batch: Mapping[str, Any], device: Device | None = None) -> torch.Tensor:
        """Compute and publish the batch's misses, and give all its features as [batch, block, ...].

        They are the stored bits, on `device` or else where the Loader put the batch. The first miss loads
        the teacher onto that device. When this returns, every rank finds these clips stored.
        """
        if not isinstance(batch, Mapping) or "hit_features" not in batch:
            raise UsageError(
                "fill takes a batch from a Loader, or from a DataLoader with the cache's collate"
            )
        hits: torch.Tensor = batch["hit_features"].to(device=device)
        missed = [row for row, miss in enumerate(batch["miss"]) if miss]
        if not missed:
            return hits
        keys = [self._parse(batch["sample_id"][row], batch["cache_key"][row]) for row in missed]
        self._compute({key: batch["miss"][row] for key, row in zip(keys, missed, strict=True)}, hits.device)
        features = hits.new_empty((len(batch["miss"]), *hits.shape[1:]))
        features[[row for row, miss in enumerate(batch["miss"]) if not miss]] = hits
        # Read back, since the store rounds, and keeps the features of whichever rank was first.
        features[missed] = self._read([index for index, _ in keys]).to(hits.device)
        return features

    def publish(self, sample_id: Label, cache_key: str, features: torch.Tensor) -> None:
        """Store [block, ...] features that you computed for a miss. Any that are there already stand."""
        teacher, key = self._require_teacher(), self._parse(sample_id, cache_key)
        if len(features) != len(teacher.blocks):
            raise RefusedError(
                f"the features of {sample_id!r} have the shape {tuple(features.shape)}, "
                f"and the cache takes {self.store[self._field].shape[1:]}, with the blocks first"
            )
        with self._writer() as writer:
            self._put(writer, *key, features)

    def _compute(self, misses: Mapping[tuple[int, bytes], Miss], device: torch.device) -> None:
        teacher = self._require_teacher()
        left = [key for key in misses if not self._record(key[0]).is_current(key[1])]
        # The trainer's autocast must not reach the features, nor loading the model its random numbers.
        with self._writer() as writer, torch.autocast(device.type, enabled=False):
            if left and not self._loaded:
                with torch.random.fork_rng(devices=[]):
                    teacher.load(str(device))
                self._loaded = True
            for start in range(0, len(left), teacher.batch_size):
                keys = left[start : start + teacher.batch_size]
                for key, features in zip(
                    keys, teacher.features([misses[k].pixels for k in keys]), strict=True
                ):
                    self._put(writer, *key, features)

    def _put(self, writer: Writer, index: int, fingerprint: bytes, features: torch.Tensor) -> None:
        if self._clips.fingerprint(index) != fingerprint:
            raise StaleError(
                f"{self._clips.path(index)} has changed since it was decoded, so its features were not "
                "stored. Load the clip again"
            )
        with self._begin(writer, index, fingerprint) as record:
            self._require_teacher().put(record, features)

    def _require_teacher(self) -> VideoTeacher:
        if self._teacher is None:
            raise UsageError("this cache only serves. Give it a teacher and a manifest to add features")
        return self._teacher

    def _writer(self) -> closing[Writer]:
        """A new one each time, which leaves no threads behind to trouble a fork and nothing to close."""
        return closing(stage_writer(self.store, self._clips.stage))

    def _begin(self, writer: Writer, index: int, fingerprint: bytes) -> Record:
        return begin_record(writer, [self._clips.positions.item(index)], fingerprint, replace=self._refresh)

    # A cache key holds all that it stands for, since the process that makes it is not the one that uses it.

    def _cache_key(self, index: int, fingerprint: bytes) -> str:
        return f"{self.contract_hash[:16]}-{self._clips.positions[index]}-{fingerprint.hex()}"

    def _parse(self, sample_id: Label, cache_key: str) -> tuple[int, bytes]:
        """The index and fingerprint that a sample's key stands for."""
        if (index := self._indices.get(as_label(sample_id))) is None:
            raise LabelError(f"the manifest has no sample {sample_id!r}")
        pattern = rf"{self.contract_hash[:16]}-(\d+)-([0-9a-f]{{{2 * FINGERPRINT_BYTES}}})"
        if not (found := re.fullmatch(pattern, str(cache_key))):
            raise LabelError(
                f"the cache key {cache_key!r} is unknown. Give that of the item for {sample_id!r}"
            )
        if int(found[1]) != self._clips.positions[index]:
            raise RefusedError(f"the cache key {cache_key!r} belongs to another sample than {sample_id!r}")
        return index, bytes.fromhex(found[2])

    @cached_property
    def _indices(self) -> dict[Label | None, int]:
        return {label: index for index, label in enumerate(self._clips.ids)}


@contextmanager
def _warning_if_unusable(sample_id: Label) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        logging.getLogger("prefeat").warning("another clip stands in for %r: %s", sample_id, error)
        raise
