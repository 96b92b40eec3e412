"""Fixed targets for on-policy training: a student rolls a prompt out, and fetches one step's at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prefeat.adapters.torch.collate import Batch, Sample
from prefeat.adapters.torch.dataset import Dataset, is_batch
from prefeat.adapters.torch.loader import Loader
from prefeat.adapters.torch.sampler import Sampler
from prefeat.adapters.torch.transfer import Device
from prefeat.adapters.workloads.axes import HIDDEN, LATENT, named
from prefeat.adapters.workloads.cases import Case, read_cases
from prefeat.common.errors import RefusedError, StaleError
from prefeat.store import Record, Store
from prefeat.store.schema import Field, Label, Stage, describe, describe_some

_TARGETS = ("hidden", "flow", "timestep")
_CASES_PER_READ = 1024


def trajectory_stage(
    *,
    contract: Mapping[str, Any],
    hidden: Sequence[int] = (4680, 1536),
    flow: Sequence[int] = (3, 16, 60, 104),
) -> Stage:
    """One record for each case, in a store with the dimensions case, chunk and step.

    Its field `source` takes the case itself, as `read_cases` gives it, which binds the targets to it.
    """
    steps = ("case", "chunk", "step")
    fields = {
        "hidden": Field(steps, named("hidden", HIDDEN, hidden), "bfloat16"),
        "flow": Field(steps, named("flow", LATENT, flow), "bfloat16"),
        "timestep": Field(steps, {"frame": flow[0]}, "float32", round=True),
        "source": Field("case", dtype="json"),
    }
    return Stage("trajectory", per="case", fields=fields, contract=contract)


def put_target(record: Record, *, chunk: Label, step: Label, hidden: Any, flow: Any, timestep: Any) -> None:
    """Put one step's target. `hidden` and `flow` must be bf16 already."""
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

    `cases` is what `read_cases` takes. A missing target, or one made from another prompt or seed, is
    reported here.
    """

    def __init__(self, store: Store, cases: Any, *, max_cases: int | None = None) -> None:
        self.cases = read_cases(cases, max_cases=max_cases)
        super().__init__(store, _all_targets, [{"case": case["case_id"]} for case in self.cases])
        ids = [case["case_id"] for case in self.cases]
        runs = (ids[start : start + _CASES_PER_READ] for start in range(0, len(ids), _CASES_PER_READ))
        _check_bound(self.cases, (source for run in runs for source in store["source"].at(case=run).value()))

    def __getitem__(self, index: Any) -> Any:
        return self.batch(index) if is_batch(index) else self.cases[operator.index(index)].copy()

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
            _check_bound([case], batch["source"])  # the record may have been refreshed since the start
            return {name: batch[name][0] for name in _TARGETS} | dict(batch["key"][0])

        data, alone = Dataset(self.store, _one_target, keys, check=False), [[at] for at in range(len(keys))]
        return iter(Loader(data, alone, device=device, collate=unbatch, prefetch=prefetch))

    def target(self, case: Case, *, chunk: Label, step: Label, device: Device | None = None) -> Batch:
        """One target. Its copy to a GPU does not block."""
        (found,) = self.targets(case, order=[(chunk, step)], device=device)
        return found


def _check_bound(cases: Sequence[Case], sources: Iterable[Any]) -> None:
    edited = [
        {"case": case["case_id"]}
        for case, source in zip(cases, sources, strict=True)
        if not isinstance(source, dict) or any(source.get(n) != case.get(n) for n in ("prompt", "seed"))
    ]
    if edited:
        raise StaleError(
            f"the targets of {len(edited):,} case(s) were made from another prompt or seed than the list has:"
            f"{describe_some(edited, len(edited))}\nRestore the list, or write them again with refresh=True"
        )
