"""How a build compares with the best plain loop, and how it scales from one worker to two.

python benchmarks/build.py --only texts      # texts of mixed length, against a loop that sorts them by tokens
python benchmarks/build.py --only images     # JPEG files, against a loop that decodes them in threads
python benchmarks/build.py --only tiny       # 2 KB records from a teacher that takes no time
python benchmarks/build.py --only overhead   # one worker against a loop that stores nothing
python benchmarks/build.py --only scaling    # two workers against one, on a single-threaded teacher

A build is timed on a cluster that is already up, from the call of `pf.build` to its return. For texts and
images that includes hashing the inputs, loading the model and checking it. The loops load the model too, use
the best of several batch sizes, and write a synced safetensors file for each record from other threads.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

import prefeat as pf
from prefeat.common.threads import map_ahead, usable_cpus
from prefeat.processing.build.devices import gpus_for, worker_environments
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
        way(2)  # the workers import their libraries
    rounds = [[way(count) for way in ways] for _ in range(repeats)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def compare_workers(args, folder: Path, stack: ExitStack) -> None:
    single = [{"OMP_NUM_THREADS": "1"}]
    bare_client = stack.enter_context(local_cluster(single))

    def bare(count: int) -> float:
        return bare_client.submit(alone, args.depth, count, pure=False).result()

    count = 2 * max(1, round(args.seconds / bare(2)))
    print(f"{count} records of {TOKENS * WIDTH * 2 / 1e6:.1f} MB, {args.depth} layers each")

    def on_cluster(workers: int) -> Callable[[int], float]:
        client = stack.enter_context(local_cluster(single * workers))
        return partial(built, client, folder / "store", args.depth)

    if args.only == "overhead":
        own, one = medians([bare, on_cluster(1)], count, args.repeats)
        print(f"teacher alone {own:.2f} s, build {one:.2f} s: {one / own - 1:+.1%} (target: within 5%)")
    else:
        one, two = medians([on_cluster(1), on_cluster(2)], count, args.repeats)
        print(f"one worker {one:.2f} s, two {two:.2f} s: {one / two:.2f} times as fast (target: 1.8)")


def save_each(folder: Path, outputs: Iterable[tuple[int, torch.Tensor]], threads: int = 4) -> None:
    def save(output: tuple[int, torch.Tensor]) -> None:
        with (folder / f"{output[0]}.safetensors").open("wb") as file:
            file.write(safetensors.torch.save({"x": output[1].contiguous()}))
            file.flush()
            os.fsync(file.fileno())

    with ThreadPoolExecutor(threads) as pool:
        for _ in map_ahead(pool, save, outputs, 256):
            pass


class Texts:
    field, count = "last_hidden_state", 2048
    model = "sentence-transformers/all-MiniLM-L6-v2"
    make_teacher = staticmethod(partial(pf.TextTeacher, outputs=[field]))

    def __init__(self, folder: Path, count: int) -> None:
        """Lengths are log-normal, and some texts have far more tokens for their characters than others."""
        random = np.random.default_rng(0)
        kinds = [["the", "house", "stands", "beside", "a", "river"], ["x7", "=", "0.25", "(", "q", ")"]]
        words = np.clip(random.lognormal(3, 0.8, count), 2, 80).astype(int)
        self.texts = [" ".join(random.choice(kinds[at % 4 == 0], size)) for at, size in enumerate(words)]
        self.rows = [{"case": at, "text": text} for at, text in enumerate(self.texts)]

    def outputs(self, count: int, size: int, device: str):
        tokenizer, model = AutoTokenizer.from_pretrained(self.model), AutoModel.from_pretrained(self.model)
        ids, model = tokenizer(self.texts[:count]).input_ids, model.to(device)
        order = sorted(range(count), key=lambda at: len(ids[at]))
        for start in range(0, count, size):
            chosen = order[start : start + size]
            batch = tokenizer.pad({"input_ids": [ids[at] for at in chosen]}, return_tensors="pt").to(device)
            hidden = model(**batch).last_hidden_state.bfloat16().cpu()
            yield from ((at, hidden[row, : len(ids[at])]) for row, at in enumerate(chosen))


class Images:
    field, count = "last_hidden_state", 192
    model = "facebook/dinov2-small"
    make_teacher = staticmethod(pf.ImageTeacher)

    def __init__(self, folder: Path, count: int) -> None:
        random = np.random.default_rng(0)
        self.rows = [{"case": at, "media": str(folder / f"{at}.jpg")} for at in range(count)]
        for row in self.rows:
            coarse = Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8))
            coarse.resize((640, 480), Image.Resampling.BICUBIC).save(row["media"], quality=90)

    def outputs(self, count: int, size: int, device: str):
        processor = AutoImageProcessor.from_pretrained(self.model, backend="pil")
        model = AutoModel.from_pretrained(self.model).to(device)

        def read(start: int) -> torch.Tensor:
            images = [Image.open(row["media"]) for row in self.rows[start : min(count, start + size)]]
            pixels = processor(images, return_tensors="pt").pixel_values
            return pixels if device == "cpu" else pixels.pin_memory()

        with ThreadPoolExecutor(usable_cpus()) as pool:
            starts = range(0, count, size)
            for start, pixels in zip(starts, map_ahead(pool, read, starts, usable_cpus()), strict=True):
                hidden = model(pixels.to(device, non_blocking=True)).last_hidden_state.bfloat16().cpu()
                yield from enumerate(hidden, start)


class Instant(pf.Teacher):
    columns, batch_size = ("seed",), 256
    stage = pf.Stage("features", per="case", fields={"x": pf.Field("case", {"width": 1024}, "bfloat16")})

    def load(self, device: str) -> None:
        self.values = torch.randn(256, 1024, generator=torch.manual_seed(0)).bfloat16()

    def extract(self, batch, records):
        return {"x": self.values[[row["seed"] for row in batch]]}


class Tiny:
    field, count, model = "x", 50_000, None

    def __init__(self, folder: Path, count: int) -> None:
        self.rows = [{"case": at, "seed": at % 256} for at in range(count)]

    def make_teacher(self, model: None, batch_size: int) -> Instant:
        return Instant()

    def outputs(self, count: int, size: int, device: str):
        (teacher := Instant()).load(device)
        return ((row["case"], teacher.values[row["seed"]]) for row in self.rows[:count])


def compare_with_loop(args, folder: Path, stack: ExitStack) -> None:
    kind = {"texts": Texts, "images": Images, "tiny": Tiny}[args.only]
    count = args.records or kind.count * (1 if args.device == "cpu" else 50)
    work, last = kind(folder, count), {}
    client = stack.enter_context(local_cluster(worker_environments(1, gpus_for(args.device))))

    def loop(size: int, count: int) -> float:
        (files := folder / "files").mkdir()
        start = time.perf_counter()
        with torch.inference_mode():
            save_each(files, work.outputs(count, size, args.device), size if kind is Tiny else 4)
        elapsed = time.perf_counter() - start
        last["loop"] = safetensors.torch.load_file(files / f"{count - 1}.safetensors")["x"].float()
        shutil.rmtree(files)
        return elapsed

    def build(size: int, count: int) -> float:
        start = time.perf_counter()
        teacher = work.make_teacher(work.model, batch_size=size)
        options = {"client": client, "device": args.device, "progress": False}
        report = pf.build(folder / "store", teacher, work.rows[:count], **options)
        elapsed = time.perf_counter() - start
        assert report.ok and report.built == count, report
        stored = report.store[work.field].at(case=count - 1).torch().float()
        assert (stored - last["loop"]).norm() < 0.01 * stored.norm()
        shutil.rmtree(folder / "store")
        return elapsed

    loop(2, 2)
    size = min(args.sizes, key=lambda size: loop(size, count // 4))
    plain, ours = medians([partial(loop, size), partial(build, size)], count, args.repeats)
    print(f"{count:,} records; the loop is best with {size} {'threads' if kind is Tiny else 'in a batch'}")
    print(f"loop {count / plain:,.1f} a second, build {count / ours:,.1f}: {plain / ours:.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["texts", "images", "tiny", "overhead", "scaling"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for texts and images")
    parser.add_argument("--records", type=int, help="for texts, images and tiny")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 16, 64], help="the batch sizes to try")
    parser.add_argument("--seconds", type=float, default=7, help="overhead, scaling: the teacher's own time")
    parser.add_argument("--depth", type=int, default=32, help="overhead, scaling: layers a record")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for args.only in [args.only] if args.only else ["texts", "images", "tiny", "overhead", "scaling"]:  # noqa: B020
        print(args.only)
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            compare = compare_workers if args.only in ("overhead", "scaling") else compare_with_loop
            compare(args, Path(folder), stack)


if __name__ == "__main__":
    main()
