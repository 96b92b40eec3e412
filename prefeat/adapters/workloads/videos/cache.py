"""Captioned videos with a read-through cache of a teacher's features."""

from __future__ import annotations

import copy
import logging
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from prefeat.adapters.torch.collate import Batch, Sample, check_not_empty, stack_plain
from prefeat.adapters.torch.dataset import Dataset, is_batch
from prefeat.adapters.torch.transfer import Device
from prefeat.adapters.workloads.videos.manifest import Manifest, served_manifest
from prefeat.adapters.workloads.videos.misses import Miss, decode_miss
from prefeat.common.arrays import to_torch
from prefeat.common.errors import (
    ContractError,
    InputError,
    LabelError,
    MissingError,
    RefusedError,
    StaleError,
    UsageError,
)
from prefeat.common.fingerprints import FINGERPRINT_BYTES
from prefeat.common.threads import default_threads, share_work
from prefeat.processing.build.devices import chosen_device, plain_precision
from prefeat.processing.build.planning.items import input_fingerprint
from prefeat.processing.build.planning.plan import BuildPlan
from prefeat.processing.inputs.rows import Rows
from prefeat.processing.models.video import VideoTeacher
from prefeat.processing.video.window import has_pyav, is_lasting
from prefeat.store import (
    Keys,
    Location,
    Store,
    find_labels,
    find_store,
    open,
    stage_of,
    stage_writer,
    stale_error,
    stored_stage,
)
from prefeat.store.schema import Label, RecordState, Stage, Status, as_label, describe_some

MAX_STAND_INS = 200
"""How many other clips are tried in the place of one that cannot be used."""

_log = logging.getLogger("prefeat")
_LISTS = ("sample_id", "video_name", "caption", "cache_key", "miss")
_TENSORS = ("index", "hit", "stand_in")


class _Clip(NamedTuple):
    """One content of one row's video."""

    row: int
    fingerprint: bytes


_Outcome = tuple[_Clip, torch.Tensor | InputError]


def _sample(store: Store, case: Label, *, field: str) -> Sample:
    return {"features": store[field].at(case=case)}


class VideoCache(Dataset):
    """Clips whose features are read if they are stored. Others are decoded, and `fill` computes them.

    A clip that cannot be used is recorded as failed, and another stands in for it.

    Args:
        store: As for `prefeat.build`.
        teacher: Without one, the cache only serves what is stored.
        inputs: The manifest, as for `prefeat.build`. To serve, it defaults to the store's own table.
        stage: The stage to serve, if the store has several.
        refresh: Take a video that has changed as a miss, and not as an error.
        check: Without a teacher, raise now if a clip was never computed.
        weights_sha256: Refuse a teacher or store with other weights.
        contract_hash: Refuse one with another contract.

    Example:
        cache = VideoCache("cache.zarr", pf.VideoTeacher.vjepa2(), "clips.csv")
        for batch in pf.Loader(cache, pf.Sampler(cache, batch_size=4)):
            features = cache.fill(batch)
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
        self._plan: BuildPlan | None = None
        if teacher is None:
            store = store if isinstance(store, Store) else open(store)
            declared = _checked(stored_stage(store, stage).stage, pins)
            self._clips = served_manifest(store, declared.name, inputs)
        elif stage is None:
            if inputs is None:
                raise UsageError("a cache with a teacher needs a manifest, or a folder of videos")
            teacher = _copy_for(find_store(store), teacher)
            self._plan = plan = BuildPlan(store, teacher, inputs)
            declared = _checked(plan.stage, pins)
            self._clips = Manifest(cast("Rows", plan.rows), plan.columns["case"], has_videos=True)
            store = plan.declare()
            plan.keep_table(store)
        else:
            raise UsageError("a teacher names its own stage: give stage= to the teacher, not to the cache")
        self._refresh, self._loaded, self._has_pyav = refresh, False, has_pyav()
        self.contract_hash, self._stage = declared.contract_hash, declared.name
        (self._field,) = declared.fields
        self._positions = find_labels(store, "case", self._clips.ids)
        keys = Keys({"case": self._clips.ids})
        super().__init__(store, partial(_sample, field=self._field), keys, check=False)
        if check and teacher is None:
            self._check_built()

    def __getstate__(self) -> dict[str, Any]:
        """The teacher's weights do not travel."""
        return self.__dict__ | {"_loaded": False}

    def _check_built(self) -> None:
        missing = np.flatnonzero(self.store.status(self._stage)[self._positions] == Status.MISSING)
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

    def batch(self, indices: Sequence[Any], **options: Any) -> Any:
        """The items' values by name, and `hit_features` [hit, block, ...] for those that were stored."""
        items: list[Any] = [None] * len(indices)

        def find(row: int) -> None:
            items[row] = self._item(indices[row])

        share_work(find, range(len(items)), options.get("threads") or default_threads())
        hits = [item["index"] for item in items if item["hit"]]
        return self._join(items, self._read(hits, **options))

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
        if isinstance(item := self._look_up(index), dict):
            return item | {"stand_in": False}
        others = np.random.default_rng(index).choice(len(self), min(len(self), MAX_STAND_INS), replace=False)
        for other in map(self._look_up, others[others != index].tolist()):
            if isinstance(other, dict):
                return other | {"stand_in": True}
        raise InputError(
            f"the clip {self._clips.ids[index]!r} cannot be used, nor can any of the "
            f"{(others != index).sum()} that were tried in its place: {item}"
        )

    def _look_up(self, index: int) -> Batch | str:
        """An item without its features, or the reason why the clip cannot be used."""
        try:
            state = self._state(index)
            clip = _Clip(index, self._fingerprint(index, state.fingerprint))
            if state.status == Status.FAILED and state.fingerprint == clip.fingerprint:
                return str(state.reason)
            if state.is_stale(clip.fingerprint) and not self._refresh:
                raise stale_error(self._stage, [dict(self.keys[index])], 1)
            if not (hit := state.is_current(clip.fingerprint)) and self._plan is None:
                return "it is not in the cache, which has no teacher"
            miss = None if hit else self._decode(clip)
        except InputError as error:
            _log.warning("another clip stands in for %r: %s", self._clips.ids[index], error)
            return str(error)
        return self._clips.describe(index) | {"cache_key": self._cache_key(clip), "hit": hit, "miss": miss}

    def _fingerprint(self, index: int, stored: bytes) -> bytes:
        if self._plan is not None and self._has_pyav:  # A teacher may need it to tell a row's edition.
            return input_fingerprint(self._teacher, self._plan.row(index))
        return self._clips.fingerprint(index, stored)

    def _state(self, index: int) -> RecordState:
        return stage_of(self.store[self._field]).state([self._positions.item(index)])

    def _decode(self, clip: _Clip) -> Miss:
        try:
            return decode_miss(self._teacher, self._build.row(clip.row))
        except InputError as error:
            if is_lasting(error):
                self._store([(clip, error)])
            raise

    # Publishing: in the trainer.

    def fill(self, batch: Mapping[str, Any], device: Device | None = None) -> torch.Tensor:
        """Compute and publish the batch's misses, and give all its features as [batch, ...].

        They are the stored bits. When this returns, every rank finds these clips stored.

        Args:
            batch: From a Loader, or from a DataLoader with the cache's `collate`.
            device: Where the features go, and the teacher at the first miss. By default, where the batch is.
        """
        if not isinstance(batch, Mapping) or "hit_features" not in batch:
            raise UsageError(
                "fill takes a batch from a Loader, or from a DataLoader with the cache's collate"
            )
        hits: torch.Tensor = batch["hit_features"].to(device=device)
        missed = [row for row, miss in enumerate(batch["miss"]) if miss]
        if not missed:
            return hits
        clips = [self._parse(batch["sample_id"][row], batch["cache_key"][row]) for row in missed]
        self._store(self._compute(dict(zip(clips, filter(None, batch["miss"]), strict=True)), hits.device))
        features = hits.new_empty((len(batch["miss"]), *hits.shape[1:]))
        features[[row for row, miss in enumerate(batch["miss"]) if not miss]] = hits
        # Read back, since the store rounds, and keeps the features of whichever rank was first.
        features[missed] = self._read([clip.row for clip in clips]).to(hits.device)
        return features

    def publish(self, sample_id: Label, cache_key: str, features: torch.Tensor) -> None:
        """Store features that you computed for a miss. Any that are there already stand.

        Args:
            sample_id: The item's.
            cache_key: The item's.
            features: As `fill` would give them for this clip.
        """
        teacher, clip = self._teacher, self._parse(sample_id, cache_key)
        if tuple(features.shape) != (shape := self.store[self._field].shape[1:]):
            raise RefusedError(
                f"the features of {sample_id!r} have the shape {tuple(features.shape)}, and the cache takes "
                f"{shape}" + ", with the blocks first" * bool(teacher.blocks)
            )
        self._store([(clip, features)])

    def _compute(self, misses: Mapping[_Clip, Miss], device: torch.device) -> Iterable[_Outcome]:
        teacher, place = self._teacher, chosen_device(str(device))
        left = [clip for clip in misses if not self._state(clip.row).is_current(clip.fingerprint)]
        for start in range(0, len(left), teacher.batch_size):
            clips = left[start : start + teacher.batch_size]
            # The trainer's precision must not reach the features, nor loading the model its random numbers.
            with plain_precision(place), torch.random.fork_rng(devices=[]):
                if not self._loaded:
                    teacher.load(place)
                    self._loaded = True
                features = teacher.features([misses[clip].pixels for clip in clips])
            yield from zip(clips, features, strict=True)

    def _store(self, outcomes: Iterable[_Outcome]) -> None:
        """With a new writer each time, which leaves no threads behind to trouble a fork."""
        with closing(stage_writer(self.store, self._stage)) as writer:
            for clip, outcome in outcomes:
                (item,) = self._build.items([clip.row])
                binding = item.binding(self._teacher)
                if binding.fingerprint != clip.fingerprint and not isinstance(outcome, InputError):
                    raise StaleError(
                        f"{item.row['media']} has changed since it was decoded, so its features were not "
                        "stored. Load the clip again"
                    )
                binding = binding._replace(fingerprint=clip.fingerprint)
                with item._replace(replace=self._refresh).begin(writer, binding) as record:
                    if isinstance(outcome, InputError):
                        record.fail(str(outcome))
                    else:
                        self._teacher.put(record, outcome)

    @property
    def _build(self) -> BuildPlan:
        if self._plan is None:
            raise UsageError("this cache only serves. Give it a teacher and a manifest to add features")
        return self._plan

    @property
    def _teacher(self) -> VideoTeacher:
        return cast("VideoTeacher", self._build.teacher)

    # A cache key holds all that it stands for, since the process that makes it is not the one that uses it.

    def _cache_key(self, clip: _Clip) -> str:
        return f"{self.contract_hash[:16]}-{self._positions[clip.row]}-{clip.fingerprint.hex()}"

    def _parse(self, sample_id: Label, cache_key: str) -> _Clip:
        if (row := self._rows.get(as_label(sample_id))) is None:
            raise LabelError(f"the manifest has no sample {sample_id!r}")
        pattern = rf"{self.contract_hash[:16]}-\d+-([0-9a-f]{{{2 * FINGERPRINT_BYTES}}})"
        if not (found := re.fullmatch(pattern, str(cache_key))):
            raise LabelError(f"the cache key {cache_key!r} is unknown. Give the item's, for {sample_id!r}")
        if self._cache_key(clip := _Clip(row, bytes.fromhex(found[1]))) != cache_key:
            raise RefusedError(f"the cache key {cache_key!r} belongs to another sample than {sample_id!r}")
        return clip

    @cached_property
    def _rows(self) -> dict[Label | None, int]:
        return {label: row for row, label in enumerate(self._clips.ids)}


def _copy_for(store: Store | None, teacher: VideoTeacher) -> VideoTeacher:
    """The cache's own teacher. It takes the store's decoder versions, so that only a miss needs PyAV."""
    if not isinstance(teacher, VideoTeacher):
        raise UsageError(f"a VideoCache takes a VideoTeacher, not {teacher!r}")
    teacher = copy.copy(teacher)
    if stored := store and store.stages.get(teacher.stage_for({}).name):
        decoder = stored.contract.get("decoder")
        teacher.stage = teacher.stage_for(decoder.get("versions", {}) if isinstance(decoder, dict) else {})
    else:
        teacher.stage = teacher.stage.replace(records_per_shard=1)  # adding to a shard rewrites it
    return teacher


def _checked(stage: Stage, pins: Mapping[str, str | None]) -> Stage:
    found = {"weights_sha256": stage.contract.get("weights_sha256"), "contract_hash": stage.contract_hash}
    for name, pinned in pins.items():
        if pinned not in (None, found[name]):
            raise ContractError(
                f"{name} is pinned to {pinned!r}, but stage {stage.name!r} has {found[name]!r}. "
                "Use the model and store that were meant, or change the pin"
            )
    if stage.per != ("case",) or len(stage.fields) != 1:
        raise UsageError(f"a video cache has one field and one record a case, unlike {stage}")
    return stage
