"""Whether what an epoch reads can stay in the page cache until the next."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from contextlib import suppress
from math import inf, prod
from pathlib import Path
from typing import Any

from prefeat.adapters.torch.collate import views_in
from prefeat.adapters.torch.dataset import Dataset, first_sample, parts_of
from prefeat.common.errors import PrefeatError

_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
]


def _figure(path: Path, name: str) -> int:
    return int(dict(re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE))[name])


def cache_room_bytes() -> float:
    """What the page cache may take, on this machine and within this container's or job's limits."""
    room = inf
    with suppress(OSError, KeyError):
        room = _figure(Path("/proc/meminfo"), "MemAvailable") << 10
        own = re.findall(r"^\d+:(?:memory)?:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        for group in {group for path in map(Path, own) for group in (path, *path.parents)}:
            for root, limit, used in _CGROUPS:
                with suppress(OSError, KeyError, ValueError):  # "max" is no limit
                    folder = Path(root, group)
                    room = min(
                        room, int((folder / limit).read_text()) - _figure(folder / "memory.stat", used)
                    )
    return room


def exceeds_memory(data: Dataset) -> bool:
    """Whether an epoch reads more stored bytes from folders than fit, going by one sample's views."""
    cells: Counter[Any] = Counter()
    try:
        for part in (part for part in parts_of(data) if part.store.is_local):
            for picks in views_in(first_sample(part)).values():
                cells[picks.first.field] += len(part) * prod(picks.first.kept)
        most = sum(n * prod(field.layout.sizes) * field.layout.dtype.itemsize for field, n in cells.items())
        room = cache_room_bytes()
        return most > room and sum(itertools.starmap(_stored_bytes, cells.items())) > room
    except PrefeatError:  # it is for the read of that sample to report
        return False


def _stored_bytes(field: Any, cells: int) -> float:
    """Of so many of a field's cells, or of all."""
    ledgers = list(field.stage.scan())
    stored = sum(ledger.done.count(1) for ledger in ledgers) * prod(field.layout.inner_shape)
    return float(min(1, cells / max(1, stored)) * sum(x.file_bytes.get(field.name, 0) for x in ledgers))
