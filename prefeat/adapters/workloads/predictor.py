"""Lazy samples for training a step predictor off-policy, from stored denoising trajectories."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from prefeat.adapters.torch.buffers import Allocate
from prefeat.adapters.torch.collate import Batch, Sample, columns
from prefeat.adapters.torch.dataset import Dataset, is_batch
from prefeat.common.errors import LabelError, UsageError
from prefeat.store import Keys, Store
from prefeat.store.schema import Label, as_label


def _sample(
    store: Store, prompt: Label, chunk: int, target_step: int, *, block: Label, previous: bool
) -> Sample:
    target = {"prompt": prompt, "chunk": chunk, "step": target_step}
    anchor, hidden = target | {"step": target_step - 1}, store["hidden"]
    return {
        "noisy_latent": store["noisy_latent"].at(**target),
        "target_flow": store["flow"].at(**target),
        "target_hidden": hidden.at(**target),
        "timestep": store["timestep"].at(**target),
        "anchor_hidden": hidden.at(**anchor),
        "anchor_timestep": store["timestep"].at(**anchor),
        **({"previous_hidden": hidden.at(**target | {"chunk": chunk - 1})} if previous else {}),
        "history_prefeature": store["prefeature"].at(prompt=prompt, chunk=range(chunk), block=block),
        "cross_k": store["cross_k"].at(prompt=prompt, block=block),
        "cross_v": store["cross_v"].at(prompt=prompt, block=block),
    }


class PredictorSamples(Dataset):
    """Every (prompt, chunk >= 1, target step >= 1), by position or by that tuple. Only what it names is read.

    A batch shares one chunk and target step, as `Sampler(group_by=("chunk", "target_step"))` arranges.

    Args:
        store: One with a `predictor_stage`.
        block: That of the prefeatures and the text K and V.
        previous: With False, `previous_hidden` is zeros and is not read.
        prompts: Some of the store's. By default it is all.
        check: Look for missing records now.

    Example:
        data = PredictorSamples(store, block=17)
        data[3, 2, 1]["history_prefeature"]
    """

    def __init__(
        self,
        store: Store,
        *,
        block: Label = 17,
        previous: bool = True,
        prompts: Iterable[Label] | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError(f"PredictorSamples takes a store from `prefeat.open`, not {store!r}")
        store.keys(block=block)
        chosen = store.keys(prompt=... if prompts is None else prompts).labels["prompt"]
        keys = Keys({"prompt": chosen, "chunk": _later(store, "chunk"), "target_step": _later(store, "step")})
        self._ranges = [set(chosen), keys.labels["chunk"], keys.labels["target_step"]]
        super().__init__(store, partial(_sample, block=block, previous=previous), keys, check=check)

    def key(self, index: Any) -> tuple[Any, ...]:
        """The (prompt, chunk, target_step) of a position, or that triple itself once it is checked."""
        if not isinstance(index, tuple | list) and not getattr(index, "ndim", 0):
            return tuple(self.keys[operator.index(index)].values())
        triple = tuple(map(as_label, index))
        if len(triple) != 3 or not all(map(operator.contains, self._ranges, triple)):
            prompts, chunks, steps = map(len, self._ranges)
            raise LabelError(
                f"there is no sample {index!r}: expected (prompt, chunk, target_step), with one of the "
                f"{prompts:,} prompts, a chunk from 1 to {chunks} and a target step from 1 to {steps}"
            )
        return triple

    def views(self, index: Any) -> Sample:
        return self.sample(self.store, *self.key(index))

    def __getitem__(self, index: Any) -> Any:
        if is_batch(index):
            return self.batch(index)
        prompt, chunk, step = key = self.key(index)
        tensors = {name: rows[0] for name, rows in self.batch([key]).items() if torch.is_tensor(rows)}
        return tensors | {"prompt_id": prompt, "chunk": chunk, "target_step": step}

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """torch's DataLoader fetches a batch through this, so a mixed one is refused before any read."""
        keys = [self.key(index) for index in indices]
        _describe_batch(keys)
        return [self[key] for key in keys]

    def batch(
        self, indices: Sequence[Any], *, allocate: Allocate | None = None, threads: int | None = None
    ) -> Any:
        """Tensors as [sample, ...], with `prompt_ids` (a list), `chunk`, `anchor_step` and `target_step`."""
        keys = [self.key(index) for index in indices]
        about, allocate = _describe_batch(keys), allocate or self._buffers.for_batch()
        batch: Batch = super().batch(keys, allocate=allocate, threads=threads) | about
        batch["history_prefeature"] = batch["history_prefeature"].flatten(1, 2)
        distances = (batch["timestep"].float() - batch["anchor_timestep"].float()).abs()
        batch["anchor_distance"] = distances.reshape(len(keys), -1).mean(dim=1)
        if "previous_hidden" not in batch:
            _, memory = allocate(tuple(batch["target_hidden"].shape), self.store["hidden"].dtype)
            batch["previous_hidden"] = memory.zero_()
        return batch

    def collate(self, samples: Sequence[Sample]) -> Batch:
        values = columns(samples)
        keys = zip(*map(values.pop, ("prompt_id", "chunk", "target_step")), strict=True)
        about = _describe_batch(list(keys))
        return {name: torch.stack(rows) for name, rows in values.items()} | about


def _later(store: Store, dimension: str) -> range:
    """All chunks or steps but the first, which has none before it."""
    labels = list(store.keys(**{dimension: ...}).labels[dimension])
    if len(labels) < 2 or labels != list(range(len(labels))):
        raise UsageError(
            f"predictor samples need the {dimension}s 0, 1, ..., and the store has {labels[:10]}"
        )
    return range(1, len(labels))


def _describe_batch(keys: Sequence[tuple[Any, ...]]) -> Batch:
    if len(groups := {key[1:] for key in keys}) != 1:
        raise UsageError(
            f"a batch needs samples that share one (chunk, target_step), and this one has {sorted(groups)}. "
            'Use Sampler(group_by=("chunk", "target_step"))'
        )
    _, chunk, step = keys[0]
    return {"prompt_ids": [x[0] for x in keys], "chunk": chunk, "anchor_step": step - 1, "target_step": step}
