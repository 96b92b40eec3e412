"""Batches of decision features, with the decisions both as a list and as flat tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from prefeat.adapters.torch.collate import Sample, check_not_empty, pad_tensors
from prefeat.adapters.torch.dataset import Dataset
from prefeat.adapters.torch.transfer import Device, to_device
from prefeat.common.arrays import Array
from prefeat.common.errors import UsageError
from prefeat.store import Store
from prefeat.store.schema import Label, Status

Example = Mapping[str, Any]


@dataclasses.dataclass
class DecisionBatch:
    """A batch of `DecisionExamples`. Indices are int64 and values float32.

    The list and the flat tensors have the decisions in one order.

    Example:
        batch = batch.to("cuda")
        slots = batch.feats[batch.dec_b, batch.dec_slot]
    """

    feats: torch.Tensor
    """[example, row, width], padded with zeros. `mask` and `seg` are [example, row]."""
    mask: torch.Tensor
    seg: torch.Tensor
    decisions: list[dict[str, Any]]
    """Each one's `prior` and `gold` are views of `opt_prior` and `opt_gold`."""
    dec_b: torch.Tensor
    dec_slot: torch.Tensor
    dec_type: torch.Tensor
    dec_has_gold: torch.Tensor
    opt_dec: torch.Tensor
    opt_pos: torch.Tensor
    opt_prior: torch.Tensor
    opt_gold: torch.Tensor
    span_len: torch.Tensor
    span_rows: torch.Tensor
    span_opt: torch.Tensor
    counts: list[int]
    n_gold: int

    def to(self, device: Device) -> DecisionBatch:
        """A batch on that device, but for the `spans` in the list, which Python loops index with."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        moved = to_device(tensors, torch.device(device))
        priors, golds = moved["opt_prior"].split(self.counts), moved["opt_gold"].split(self.counts)
        decisions = [
            old | {"prior": prior, "gold": None if old["gold"] is None else gold}
            for old, prior, gold in zip(self.decisions, priors, golds, strict=True)
        ]
        return dataclasses.replace(self, decisions=decisions, **moved)


def _sample(store: Store, case: Label) -> Sample:
    return {"example": store["example"].at(case=case), "feats": store["feats"].at(case=case)}


class DecisionExamples(Dataset):
    """Item i is (example, feats), and a batch is a `DecisionBatch`.

    Args:
        store: One with a `decision_stage`.
        type_ids: The id of each type's name.
        cases: The ids of the examples. By default it is all but those that the store notes as failed.

    Example:
        data = DecisionExamples(store, type_ids={"choice": 0})
        batch = data[[0, 1]]
    """

    def __init__(
        self, store: Store, *, type_ids: Mapping[str, int], cases: Iterable[Label] | None = None
    ) -> None:
        if cases is None:
            failed = store.status(store["feats"].stage.name) == Status.FAILED
            cases = [case for case, bad in zip(store.dimensions["case"], failed, strict=False) if not bad]
        self.type_ids = dict(type_ids)
        super().__init__(store, _sample, store.keys(case=cases))

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if isinstance(item, DecisionBatch) else (item["example"], item["feats"])

    def batch(self, indices: Sequence[Any], **options: Any) -> Any:
        read = super().batch(indices, **options)
        return decision_batch(read["example"], read["feats"], self.type_ids)

    def collate(self, samples: Sequence[Any]) -> Any:
        check_not_empty(samples)
        examples, feats = zip(*samples, strict=True)
        return decision_batch(examples, pad_tensors(feats, self._buffers.for_batch()), self.type_ids)


def decision_batch(
    examples: Sequence[Example], feats: torch.Tensor, type_ids: Mapping[str, int]
) -> DecisionBatch:
    """Finish a batch whose features are padded already."""
    decisions = [decision for example in examples for decision in example["decisions"]]
    counts = [len(decision["spans"]) for decision in decisions]
    ends = chain.from_iterable(chain.from_iterable(decision["spans"] for decision in decisions))
    spans = np.fromiter(ends, np.int64).reshape(-1, 2)
    arrays = _rows(examples, feats.shape[1]) | _per_decision(examples, decisions, type_ids)
    arrays |= _per_option(decisions, counts, arrays["dec_has_gold"])
    arrays |= _per_span_row(spans, arrays["dec_b"][arrays["opt_dec"]] * feats.shape[1])
    flat = {name: torch.from_numpy(array) for name, array in arrays.items()}
    listed = _listed(decisions, counts, torch.from_numpy(spans), flat)
    n_gold = int(arrays["dec_has_gold"].sum())
    return DecisionBatch(feats, decisions=listed, counts=counts, n_gold=n_gold, **flat)


def _runs(lengths: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each item's run, and its place in that run."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (lengths.cumsum() - lengths)[run]


def _rows(examples: Sequence[Example], longest: int) -> dict[str, Array]:
    prompt, canvas = np.array([(x["n_prompt"], x["n_canvas"]) for x in examples]).T[..., None]
    rows = np.arange(longest)
    mask = rows < prompt + canvas
    return {"mask": mask, "seg": (mask & (rows >= prompt)).astype(np.int64)}


def _per_decision(
    examples: Sequence[Example], decisions: Sequence[Example], type_ids: Mapping[str, int]
) -> dict[str, Array]:
    rows = np.repeat(np.arange(len(examples)), [len(example["decisions"]) for example in examples])
    try:
        types = [type_ids[decision["type"]] for decision in decisions]
    except KeyError as error:
        at = next(at for at, decision in enumerate(decisions) if decision["type"] not in type_ids)
        raise UsageError(
            f"question {decisions[at]['qid']!r} of example {examples[rows[at]]['id']!r} has the type "
            f"{error}, and type_ids has only {list(type_ids)}"
        ) from None
    return {
        "dec_b": rows,
        "dec_slot": np.array([decision["slot"] for decision in decisions], np.int64),
        "dec_type": np.array(types, np.int64),
        "dec_has_gold": np.array([decision.get("gold") is not None for decision in decisions], bool),
    }


def _per_option(decisions: Sequence[Example], counts: Sequence[int], has_gold: Array) -> dict[str, Array]:
    owner, place = _runs(np.array(counts, np.int64))
    prior = np.fromiter(chain.from_iterable(decision["prior"] for decision in decisions), np.float32)
    gold = np.zeros_like(prior)
    gold[has_gold[owner]] = [value for decision in decisions for value in decision.get("gold") or ()]
    return {"opt_dec": owner, "opt_pos": place, "opt_prior": prior, "opt_gold": gold}


def _per_span_row(spans: Array, first_rows: Array) -> dict[str, Array]:
    lengths = spans[:, 1] - spans[:, 0]
    option, place = _runs(lengths)
    rows = (first_rows + spans[:, 0])[option] + place
    return {"span_len": lengths.astype(np.float32), "span_rows": rows, "span_opt": option}


def _listed(
    decisions: Sequence[Example], counts: list[int], spans: torch.Tensor, flat: Mapping[str, torch.Tensor]
) -> list[dict[str, Any]]:
    numbers = (flat[name].tolist() for name in ("dec_b", "dec_type", "dec_has_gold"))
    parts = (tensor.split_with_sizes(counts) for tensor in (spans, flat["opt_prior"], flat["opt_gold"]))
    return [
        {
            "b": row,
            "slot": decision["slot"],
            "type_id": type_id,
            "qid": decision["qid"],
            "type": decision["type"],
            "spans": its_spans,
            "prior": prior,
            "gold": gold if has_gold else None,
        }
        for decision, row, type_id, has_gold, its_spans, prior, gold in zip(
            decisions, *numbers, *parts, strict=True
        )
    ]
