"""How a build scales from one worker to two, and what it adds to the teacher's own time.

python benchmarks/build.py --only scaling      # two workers against one, on a single-threaded teacher
python benchmarks/build.py --only overhead     # one worker against the same teacher in a plain loop

A build is timed on a cluster that is already up, from the call of `pf.build` to its return.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import prefeat as pf
from prefeat.processing.build.devices import worker_environments
from prefeat.processing.cluster.clients import local_cluster

TOKENS, WIDTH = 512, 768


class Layers(pf.Teacher):
    """One dense layer, applied `depth` times. It keeps 0.8 MB a record."""

    columns = ("seed",)
    stage = pf.Stage(
        "features",
        per="case",
        fields={"hidden": pf.Field("case", {"token": TOKENS, "width": WIDTH}, "bfloat16", round=True)},
    )

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def load(self, device: str) -> None:
        self.weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5

    def forward(self, seed: int) -> np.ndarray:
        hidden = np.random.default_rng(seed).standard_normal((TOKENS, WIDTH), np.float32)
        for _ in range(self.depth):
            hidden = np.tanh(hidden @ self.weights)
        return hidden

    def extract(self, batch, records) -> None:
        for row, record in zip(batch, records, strict=True):
            record.put("hidden", self.forward(row["seed"]))


def alone(depth: int, count: int) -> float:
    teacher, start = Layers(depth), time.perf_counter()
    teacher.load("cpu")
    for seed in range(count):
        teacher.forward(seed)
    return time.perf_counter() - start


def built(client, path: Path, depth: int, count: int) -> float:
    teacher, rows = Layers(depth), [{"case": seed, "seed": seed} for seed in range(count)]
    start = time.perf_counter()
    report = pf.build(path, teacher, rows, client=client, progress=False)
    elapsed = time.perf_counter() - start
    assert report.ok and report.built == count, report
    teacher.load("cpu")
    stored = report.store["hidden"].at(case=count - 1).numpy().astype(np.float32)
    np.testing.assert_allclose(stored, teacher.forward(count - 1), rtol=2**-7, atol=1e-4)
    shutil.rmtree(path)
    return elapsed


def medians(ways: list[Callable[[int], float]], count: int, repeats: int) -> list[float]:
    for way in ways:
        way(2)  # the workers import prefeat
    rounds = [[way(count) for way in ways] for _ in range(repeats)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["scaling", "overhead"])
    parser.add_argument("--seconds", type=float, default=7, help="the teacher's own time in each run")
    parser.add_argument("--depth", type=int, default=32, help="layers a record")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    count = 2 * max(1, round(args.seconds / alone(args.depth, 2)))
    print(f"{count} records of {TOKENS * WIDTH * 2 / 1e6:.1f} MB, {args.depth} layers each")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def on_cluster(workers: int) -> Callable[[int], float]:
            client = stack.enter_context(local_cluster(worker_environments(workers, [])))
            return partial(built, client, Path(folder, "store"), args.depth)

        single = on_cluster(1)
        if args.only != "scaling":
            bare, one = medians([partial(alone, args.depth), single], count, args.repeats)
            print(f"teacher alone {bare:.2f} s, build {one:.2f} s: {one / bare - 1:+.1%} (target: within 5%)")
        if args.only != "overhead":
            one, two = medians([single, on_cluster(2)], count, args.repeats)
            print(f"one worker {one:.2f} s, two {two:.2f} s: {one / two:.2f} times as fast (target: 1.8)")


if __name__ == "__main__":
    main()
