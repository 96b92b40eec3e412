"""Which rank this process is, out of how many, and whether the ranks mean the same samples."""

from __future__ import annotations

import itertools
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, UsageError

_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SHARDING = ("BatchSamplerShard.", "DataLoaderDispatcher.")
_MEETING_S = 3.0
_PACKAGE = str(Path(__file__).parents[2]) + os.sep

_made: Counter[str] = Counter()


class Ranks:
    """What was given, or else what the process group or the launcher says when it is asked."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._world_size = None if world_size is None else check_count(world_size, "world_size")
        self._rank = None if rank is None else check_count(rank, "rank", low=0)
        if self._world_size is not None and self._rank is not None:
            self.find()
        # All ranks run one program, so the place where a sampler is made tells its fellows from others.
        frames = (x for x in traceback.walk_stack(None) if not x[0].f_code.co_filename.startswith(_PACKAGE))
        place = ",".join(f"{frame.f_code.co_name}:{line}" for frame, line in itertools.islice(frames, 3))
        _made[place] += 1
        self._name, self._compared = f"{place}#{_made[place]}", False

    def find(self) -> tuple[int, int]:
        """The rank and the world size."""
        rank, size = self._rank, self._world_size
        if size is None or (rank is None and size != 1):
            found_rank, found_size = _launched()
            if rank is None and size is not None and found_size == 1:
                raise UsageError("give rank= with world_size=, or start torch.distributed first")
            rank, size = found_rank if rank is None else rank, size or found_size
        return check_count(rank or 0, f"the rank in a world of {size}", 0, size - 1), size

    def begin_pass(self, order: Callable[[], str]) -> None:
        """Raise if the ranks' shares would overlap or leave gaps. `order` is a hash of what decides them."""
        size = self.find()[1]
        if size > 1 and any(
            frame.f_globals.get("__name__") == "accelerate.data_loader"
            and frame.f_code.co_qualname.startswith(_SHARDING)
            for frame, _ in traceback.walk_stack(None)
        ):
            raise UsageError(
                "Accelerate would shard these batches a second time, and most samples would never be read. "
                "Leave the DataLoader out of `accelerator.prepare`, or use `pf.Loader`"
            )
        if not self._compared and _started() and dist.get_world_size() == size > 1:
            if not _all_agree(self._name, order(), size):
                raise ContractError(
                    "the ranks differ in their keys, seed or options, so their samples would overlap. "
                    "During a build each finds other records finished: choose the keys on one rank, and send "
                    "them to the others. For a rank that has data of its own, give world_size=1"
                )
            self._compared = True


def _started() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _launched() -> tuple[int, int]:
    if _started():
        return dist.get_rank(), dist.get_world_size()
    found = {name: int(os.environ[name]) for name in (*_SIZES, *_RANKS) if os.environ.get(name, "").isdigit()}
    if "RANK" in found and "WORLD_SIZE" in found:
        return found["RANK"], found["WORLD_SIZE"]
    if signs := [f"{name}={value}" for name, value in found.items() if value > (name in _SIZES)]:
        raise UsageError(
            f"this process is one of several ({', '.join(signs)}), and torch.distributed is not started. "
            "Start it before the first pass, or give rank= and world_size=; world_size=1 reads every sample"
        )
    return 0, 1


def _all_agree(name: str, value: str, size: int) -> bool:
    """Through the group's key-value store: a collective would hang if only some ranks began a pass.

    A rank that comes late still compares itself with the first.
    """
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
    key = f"prefeat/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{name}"
    store.add(f"{key}/odd", int(store.compare_set(key, "", value).decode() != value))
    store.add(f"{key}/here", 1)
    deadline = time.monotonic() + _MEETING_S
    while store.add(f"{key}/here", 0) < size and time.monotonic() < deadline:
        time.sleep(0.02)
    return not store.add(f"{key}/odd", 0)
