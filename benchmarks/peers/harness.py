"""Timing contenders side by side, warm and cold. It needs no torch, so another Python can run it too."""

import gc
import os
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batches = Sequence[Sequence[Any]]
"""Each batch's samples."""

STATES = ("warm", "cold")


@dataclass
class Contender:
    """`run(batches, check)` reads them, and returns their digests if `check`. `release` unmaps its files."""

    name: str
    folder: Path
    run: Callable[[Batches, bool], Any]
    release: Callable[[], Any] = lambda: None


def consumer(read: Callable[[Batches], Iterable[dict[str, Any]]], names: Sequence[str]) -> Callable:
    """Takes batches as a trainer would: it touches every page of each, and holds one at a time."""

    def run(batches: Batches, check: bool) -> list[list[int]]:
        digests = []
        for batch in read(batches):
            contents = [_bytes_of(batch[name]) for name in names]
            digests.append([zlib.crc32(x) if check else int(x[::4096].max()) for x in contents])
        return digests

    return run


def _bytes_of(values: Any) -> np.ndarray:
    if not isinstance(values, np.ndarray):
        import torch

        values = values.view(torch.uint8).numpy()
    return values.reshape(-1).view(np.uint8)


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in files(folder))


def evict(folder: Path) -> None:
    """Drop a folder's content from the page cache. Inodes and directories stay cached."""
    for path in files(folder):
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    gc.collect()
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def medians(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of what each run returns, with the runs taking turns."""
    taken = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in taken) for name in runs}


def race(
    contenders: Sequence[Contender], passes: Sequence[Batches], rounds: int
) -> dict[str, dict[str, float]]:
    """Median seconds for all passes, by cache state and contender. A pass reads no byte twice."""
    os.sync()
    expected = contenders[0].run(passes[0], True)
    for contender in contenders[1:]:
        if contender.run(passes[0], True) != expected:
            raise SystemExit(f"{contender.name} and {contenders[0].name} returned different bits")

    def warm_and_cold(contender: Contender, batches: Batches) -> tuple[float, float]:
        """The cold run gets the pages that the warm one had: a virtual machine is slow to give new ones."""
        contender.run(batches, False)
        warm = seconds(contender.run, batches, False)
        for sharer in (other for other in contenders if other.folder == contender.folder):
            sharer.release()
        evict(contender.folder)
        return warm, seconds(contender.run, batches, False)

    taken = [[[warm_and_cold(c, batches) for batches in passes] for c in contenders] for _ in range(rounds)]
    by_state = np.median(np.sum(taken, axis=2), axis=0).T.tolist()
    names = [contender.name for contender in contenders]
    return {state: dict(zip(names, row, strict=True)) for state, row in zip(STATES, by_state, strict=True)}


def print_table(title: str, columns: dict[str, dict[str, float]]) -> None:
    """A Markdown table, from each column's values by row."""
    print(f"\n| {title} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for row in {name: None for column in columns.values() for name in column}:
        cells = [_number(column[row]) if row in column else "" for column in columns.values()]
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"


def best(speeds: dict[str, float], *prefixes: str) -> float:
    """The highest speed among the rows that start with one of these words."""
    return max(speed for name, speed in speeds.items() if name.startswith(prefixes))
