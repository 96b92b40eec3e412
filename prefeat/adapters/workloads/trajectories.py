"""Fixed targets for on-policy training: a student rolls a prompt out, and fetches one step's at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefeat.adapters.torch.collate import Batch, Sample
from prefeat.adapters.torch.dataset import Dataset, is_batch
from prefeat.adapters.torch.loader import Loader
from prefeat.adapters.torch.sampler import Sampler
from prefeat.adapters.torch.transfer import Device
from prefeat.adapters.workloads.cases import Case, read_cases
from prefeat.common.errors import RefusedError
from prefeat.store import Record, Store, stale_error
from prefeat.store.schema import Key, Label, describe

_TARGETS = ("hidden", "flow", "timestep")
_CASES_PER_READ = 1024


def put_target(record: Record, *, chunk: Label, step: Label, hidden: Any, flow: Any, timestep: Any) -> None:
    """Put one step's target.

    Args:
        record: One of a `trajectory_stage`.
        chunk: The chunk's label.
        step: The step's label.
        hidden: bf16 [token, width]. No other type is cast.
        flow: bf16 [frame, channel, row, column].
        timestep: [frame]. It is rounded to float32.

    Example:
        put_target(record, chunk=0, step=2, hidden=hidden, flow=flow, timestep=[833.33] * 3)
    """
    for name, tensor in (("hidden", hidden), ("flow", flow)):
        if not str(found := getattr(tensor, "dtype", type(tensor))).endswith("bfloat16"):
            where = describe(record.key | {"chunk": chunk, "step": step})
            raise RefusedError(f"refused field {name!r} at {where}: expected bfloat16, found {found}")
    for name, tensor in zip(_TARGETS, (hidden, flow, timestep), strict=True):
        record.put(name, tensor, chunk=chunk, step=step)


def _all_targets(store: Store, case: int, **_: Any) -> Sample:
    return {name: store[name].at(case=case) for name in (*_TARGETS, "source")}


def _one_target(store: Store, case: int, chunk: Label, step: Label) -> Sample:
    views = {name: store[name].at(case=case, chunk=chunk, step=step) for name in _TARGETS}
    return views | {"source": store["source"].at(case=case), "key": {"chunk": chunk, "step": step}}


class TrajectoryCases(Dataset):
    """Item i is a case: `case_id`, `prompt` and `seed`. A batch is a list of them.

    A missing target, or one made from another prompt or seed, is reported here.

    Args:
        store: One with a `trajectory_stage`.
        cases: What `read_cases` takes.
        max_cases: Keep only this many of the first.

    Example:
        data = TrajectoryCases(store, "cases.jsonl")
        for case in data.loader(seed=0):
            for target in data.targets(case, device="cuda"):
                loss = student(case["prompt"], target)
    """

    def __init__(self, store: Store, cases: Any, *, max_cases: int | None = None) -> None:
        self.cases = read_cases(cases, max_cases=max_cases)
        super().__init__(store, _all_targets, [{"case": case["case_id"]} for case in self.cases])
        ids = [case["case_id"] for case in self.cases]
        runs = (ids[start : start + _CASES_PER_READ] for start in range(0, len(ids), _CASES_PER_READ))
        self._check_bound(self.cases, (x for run in runs for x in store["source"].at(case=run).value()))

    def _check_bound(self, cases: Sequence[Case], sources: Iterable[Any]) -> None:
        """By `source`, since a record's fingerprint may be that of imported files, or none."""
        edited: list[Key] = [
            {"case": case["case_id"]}
            for case, source in zip(cases, sources, strict=True)
            if not isinstance(source, dict) or any(source.get(n) != case.get(n) for n in ("prompt", "seed"))
        ]
        if edited:
            raise stale_error(self.store["source"].stage.name, edited, len(edited), what="case")

    def __getitem__(self, index: Any) -> Any:
        return self.batch(index) if is_batch(index) else self.cases[index].copy()

    def batch(self, indices: Sequence[Any], **_: Any) -> Any:
        return [self[index] for index in indices]

    def collate(self, samples: Sequence[Sample]) -> Any:
        return list(samples)

    def loader(self, **options: Any) -> Loader:
        """One unbatched case for each rank at each step. The options are the Sampler's, but for the size."""
        return Loader(self, Sampler(self, batch_size=1, **options), collate=operator.itemgetter(0))

    def targets(
        self,
        case: Case,
        *,
        order: Iterable[tuple[Label, Label]] | None = None,
        device: Device | None = None,
        prefetch: int = 2,
    ) -> Iterator[Batch]:
        """A case's targets, read and moved `prefetch` ahead: `hidden`, `flow`, `timestep`, `chunk`, `step`.

        `order` lists (chunk, step) pairs. By default it is every step of every chunk.
        """
        every = itertools.product(*self.store.keys(chunk=..., step=...).labels.values())
        pairs = every if order is None else order
        keys = [{"case": case["case_id"], "chunk": chunk, "step": step} for chunk, step in pairs]

        def unbatch(batch: Batch) -> Batch:
            self._check_bound([case], batch["source"])  # the record may have been refreshed since the start
            return {name: batch[name][0] for name in _TARGETS} | dict(batch["key"][0])

        data, alone = Dataset(self.store, _one_target, keys, check=False), [[at] for at in range(len(keys))]
        return iter(Loader(data, alone, device=device, collate=unbatch, prefetch=prefetch))

    def target(self, case: Case, *, chunk: Label, step: Label, device: Device | None = None) -> Batch:
        """One target. Its copy to a GPU does not block."""
        (found,) = self.targets(case, order=[(chunk, step)], device=device)
        return found
