"""On a GPU: how long a teacher waits for a put, and how well the Loader overlaps a training step.

python benchmarks/gpu.py
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import prefeat as pf

TOKENS, WIDTH, BATCH = 4096, 2048, 2
FIELD = pf.Field("case", {"token": TOKENS, "width": WIDTH}, "bfloat16")
STAGE = pf.Stage("features", per="case", fields={"hidden": FIELD})


class Model:
    def __init__(self, depth: int) -> None:
        torch.manual_seed(0)
        self.depth = depth
        self.weights = torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16) / WIDTH**0.5
        self.start = torch.randn(TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        for _ in range(self.depth):
            hidden = (hidden @ self.weights).tanh()
        return hidden


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(ways: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The first round warms up, and does not count."""
    rounds = [[way() for way in ways.values()] for _ in range(repeats + 1)]
    return dict(zip(ways, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def teach(model: Model, count: int, keep: Callable[[int, torch.Tensor], object]) -> float:
    return seconds(lambda: [keep(case, model(model.start + case / count)) for case in range(count)])


def teach_into(path: Path, model: Model, count: int, move: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """Records end after the timed loop, as a build ends them behind the teacher."""
    shutil.rmtree(path, ignore_errors=True)
    with pf.create(path, {"case": range(count)}).writer(STAGE) as writer, ExitStack() as stack:
        records = [stack.enter_context(writer.record(case=case)) for case in range(count)]
        elapsed = teach(model, count, lambda case, hidden: records[case].put("hidden", move(hidden)))
    torch.testing.assert_close(pf.open(path)["hidden"].at(case=0).torch(), model(model.start).cpu())
    return elapsed


def compare_puts(path: Path, model: Model, count: int, repeats: int) -> None:
    ways = {
        "teacher alone": partial(teach, model, count, lambda *_: None),
        "put(tensor.cpu())": partial(teach_into, path, model, count, torch.Tensor.cpu),
        "put(tensor)": partial(teach_into, path, model, count, lambda tensor: tensor),
    }
    found = medians(ways, repeats)
    bare = found.pop("teacher alone")
    print(f"teacher alone: {bare / count * 1e3:.1f} ms for each {TOKENS * WIDTH * 2 / 1e6:.0f} MB")
    for name, elapsed in found.items():
        print(f"  {name}: waits {(elapsed - bare) / count * 1e3:.2f} ms a put ({elapsed / bare - 1:+.1%})")


def compare_loaders(path: Path, model: Model, count: int, repeats: int) -> None:
    store, totals = pf.open(path), []
    data = pf.Dataset(store, lambda store, case: {"x": store["hidden"].at(case=case)}, store.keys(case=...))
    order = [range(start, min(count, start + BATCH)) for start in range(0, count, BATCH)]
    resident = [{"x": batch["x"].cuda()} for batch in pf.Loader(data, order)]

    def train(batches) -> None:
        totals.append(sum(model(batch["x"].cuda()).float().abs().mean().item() for batch in batches))

    sources = {
        "batches already on the GPU": resident,
        "Loader, then .cuda()": pf.Loader(data, order),
        'Loader(device="cuda")': pf.Loader(data, order, device="cuda"),
    }
    found = medians({name: partial(seconds, partial(train, x)) for name, x in sources.items()}, repeats)
    torch.testing.assert_close(totals, [totals[0]] * len(totals), rtol=1e-4, atol=0)
    for name, elapsed in found.items():
        print(f"{name}: {elapsed:.2f} s an epoch, {elapsed / found[next(iter(sources))]:.2f} times the first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=128)
    parser.add_argument("--depth", type=int, default=200, help="layers in a pass of the model")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        for compare in (compare_puts, compare_loaders):
            compare(Path(folder, "store"), Model(args.depth), args.records, args.repeats)


if __name__ == "__main__":
    main()
