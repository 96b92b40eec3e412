"""The workloads at their real tensor sizes. Name the parts to run; by default all do.

rollouts, decisions, predictor  write a store, read and check it once, with peak memory (Linux)
collate                         batches of decisions, beside plain loops
locality                        that option's saving in a simulated LRU page cache, and its cost
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
import zlib
from collections import OrderedDict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from math import prod
from pathlib import Path

import numpy as np
import torch

import prefeat as pf
from prefeat.adapters import workloads as wl
from prefeat.adapters.torch.collate import pad_tensors
from prefeat.adapters.workloads.decision_batches import decision_batch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from decision_loops import TYPE_IDS, loop_collate, loop_tables, make_example
from layouts import assert_same

torch.set_num_threads(1)  # as under torchrun and in a DataLoader's workers

BLOCKS, CONTEXT_FRAMES = [3, 17], [0, 4, 8, 12, 16, 20, 20, 20]
TARGETS = {"latent": (32, 4, 30, 52), "velocity": (32, 4, 30, 52), "hidden": (6240, 2048)}
LATENT, HIDDEN, CROSS = (3, 16, 60, 104), (4680, 1536), (512, 12, 128)
GROUP, OFFSETS = ("chunk", "target_step"), 1 << 20


@cache
def noise() -> torch.Tensor:
    size = 20 * 1560 * 2048 + OFFSETS
    return torch.empty(size, dtype=torch.bfloat16).normal_(generator=torch.Generator().manual_seed(0))


def teacher(shape, *key) -> torch.Tensor:
    """A window of the noise that depends on the key. It takes no memory of its own."""
    return noise()[zlib.crc32(repr(key).encode()) % OFFSETS :][: prod(shape)].view(shape)


def check(found: torch.Tensor, expected: torch.Tensor) -> None:
    if found.dtype != expected.dtype or not torch.equal(found.view(torch.int16), expected.view(torch.int16)):
        raise SystemExit("a tensor was read back differently")


def write_rollouts(path: Path, args) -> None:
    counts = {"case": args.rollouts, "action": 1, "chunk": 8, "step": 4}
    store = pf.create(path, {name: range(count) for name, count in counts.items()} | {"block": BLOCKS})
    with store.writer(wl.text_stage(contract={})) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                wl.put_text(record, {b: [teacher((16, 1985, 128), b, x) for x in "kv"] for b in BLOCKS})
    with store.writer(wl.rollout_stage(contract={}, targets=TARGETS)) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                for chunk in range(8):
                    steps = {step: step_targets(key["case"], chunk, step) for step in range(4)}
                    context = {block: block_context(key["case"], chunk, block) for block in BLOCKS}
                    wl.put_chunk(record, chunk, steps=steps, context=context)
                wl.put_preview(record, None)


def step_targets(*key) -> dict:
    return {name: teacher(shape, name, *key) for name, shape in TARGETS.items()} | {"timestep": [625] * 4}


def block_context(case: int, chunk: int, block: int) -> dict:
    frames = CONTEXT_FRAMES[chunk]
    return {
        "context": teacher((1560 * frames, 2048), case, chunk, block),
        "context_valid_mask": np.ones(1560 * frames, bool),
        "selected_frame_indices": np.arange(frames),
        "rope_temporal_size": frames + 4,
        "start_rope_start_idx": frames,
    }


def read_rollouts(store: pf.Store) -> str:
    data = pf.Dataset(store, wl.rollout_sample, store.keys(case=..., action=..., chunk=..., step=...))
    for batch in pf.Loader(data, pf.Sampler(data)):
        case, chunk, step = (batch[name].item() for name in ("case", "chunk", "step"))
        for name in TARGETS:
            check(batch[name][0], step_targets(case, chunk, step)[name])
        for place, block in enumerate(BLOCKS):
            check(batch["context"][0, place], block_context(case, chunk, block)["context"])
            check(batch["k_txt"][0, place, :, :1985], teacher((16, 1985, 128), block, "k"))
    return f"{len(data)} samples of one step and both blocks, one a batch"


def make_examples(count: int, args) -> list[dict]:
    draw = random.Random(0)
    return [make_example(draw, number, args.rows) for number in range(count)]


def features(example: dict, width: int) -> torch.Tensor:
    return teacher((example["n_prompt"] + example["n_canvas"], width), example["id"]).half()


def write_decisions(path: Path, args) -> None:
    store = pf.create(path, {"case": range(args.examples)})
    with store.writer(wl.decision_stage(contract={}, width=args.width, max_rows=args.rows)) as writer:
        for example in make_examples(args.examples, args):
            with writer.record(case=example["id"]) as record:
                wl.put_example(record, example, features(example, args.width))


def read_decisions(store: pf.Store) -> str:
    data = wl.DecisionExamples(store, type_ids=TYPE_IDS)
    batches = list(pf.Sampler(data, batch_size=32))
    for cases, batch in zip(batches, pf.Loader(data, batches), strict=True):
        for case, feats, rows in zip(cases, batch.feats, batch.mask.sum(dim=1).tolist(), strict=True):
            check(feats[:rows], teacher((rows, feats.shape[1]), case).half())
    return f"{len(data):,} examples, 32 a batch"


def predictor_store(path: Path, prompts: int) -> pf.Store:
    return pf.create(path, {"prompt": range(prompts), "chunk": range(7), "step": range(4), "block": [17]})


def write_predictor(path: Path, args) -> None:
    with predictor_store(path, args.prompts).writer(wl.predictor_stage(contract={})) as writer:
        for prompt in range(args.prompts):
            with writer.record(prompt=prompt) as record:
                for name in ("cross_k", "cross_v"):
                    record.put(name, teacher(CROSS, name, prompt), block=17)
                for chunk in range(7):
                    record.put("prefeature", teacher(HIDDEN, prompt, chunk), chunk=chunk, block=17)
                for chunk, step in itertools.product(range(7), range(4)):
                    record.put("timestep", [1000 - 125 * step] * 3, chunk=chunk, step=step)
                    for name, shape in {"noisy_latent": LATENT, "flow": LATENT, "hidden": HIDDEN}.items():
                        record.put(name, teacher(shape, name, prompt, chunk, step), chunk=chunk, step=step)


def read_predictor(store: pf.Store) -> str:
    data = wl.PredictorSamples(store)
    for batch in pf.Loader(data, pf.Sampler(data, batch_size=2, group_by=GROUP)):
        chunk, step = batch["chunk"], batch["target_step"]
        for row, prompt in enumerate(batch["prompt_ids"]):
            check(batch["target_flow"][row], teacher(LATENT, "flow", prompt, chunk, step))
            check(batch["target_hidden"][row], teacher(HIDDEN, "hidden", prompt, chunk, step))
            check(batch["previous_hidden"][row], teacher(HIDDEN, "hidden", prompt, chunk - 1, step))
            for earlier, part in enumerate(batch["history_prefeature"][row].split(HIDDEN[0])):
                check(part, teacher(HIDDEN, prompt, earlier))
    return f"{len(data)} samples, two a batch"


def status_mb(name: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) * 1024 / 1e6


def measure(work) -> str:
    noise()
    before, start = status_mb("VmRSS"), time.perf_counter()
    what = work() or "everything"
    elapsed, peak = time.perf_counter() - start, status_mb("VmHWM")
    return f"{what} in {elapsed:.1f} s; memory rose from {before:,.0f} MB by {peak - before:,.0f} MB at most"


def in_new_process(work) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, work).result()


def round_trip(write, read, path: Path, args) -> None:
    print("  wrote", in_new_process(partial(write, path, args)))
    raw = sum(stage["raw_bytes"] for stage in pf.open(path).info()["stages"].values())
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    print(f"  {raw / 1e9:.2f} GB raw, {stored / 1e9:.2f} GB on disk (Gaussian noise)")
    print("  read and checked", in_new_process(partial(read, pf.open(path))))


def race(title: str, ours, loops, batches: list[tuple], repeats: int) -> None:
    def seconds(way) -> float:
        start = time.perf_counter()
        for batch in batches:
            way(*batch)
        return (time.perf_counter() - start) / len(batches)

    for batch in batches:
        assert_same(vars(ours(*batch)), loops(*batch))
    rounds = [(seconds(ours), seconds(loops)) for _ in range(repeats)]
    own, plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"  {title}: {own * 1e3:.2f} ms, loops {plain * 1e3:.2f} ms, {plain / own:.1f} times as fast")


def collate(path: Path, args) -> None:
    args = argparse.Namespace(**vars(args) | {"examples": 4 * args.batch_size})
    write_decisions(path, args)
    data = wl.DecisionExamples(pf.open(path), type_ids=TYPE_IDS)
    batches = [[data[at] for at in batch] for batch in pf.Sampler(data, batch_size=args.batch_size)]
    print(f"  batches of {args.batch_size} examples, of up to {args.rows} rows of {args.width}")
    race("with padding (DataLoader)", data.collate, loop_collate, [(x,) for x in batches], args.repeats)
    padded = [([x for x, _ in items], pad_tensors([feats for _, feats in items])) for items in batches]
    tables = partial(decision_batch, type_ids=TYPE_IDS)
    race("features padded already (Loader)", tables, loop_tables, padded, args.repeats)


def cells_of(sample: dict) -> list[tuple[tuple, int]]:
    """Each cell that a sample reads, with its raw bytes."""
    return [
        ((view.field.name, *at), prod(view.empty_shape()) * view.dtype.itemsize)
        for view in sample.values()
        for at in itertools.product(*([x] if isinstance(x, int) else x for x in view.index))
    ]


def missed_bytes(reads, capacity: float) -> int:
    """What an LRU cache of whole cells, which starts empty, fetches from disk."""
    held, used, missed = OrderedDict(), 0, 0
    for cell, size in reads:
        if cell not in held:
            held[cell], used, missed = size, used + size, missed + size
        held.move_to_end(cell)
        while used > capacity:
            used -= held.popitem(last=False)[1]
    return missed


def locality(path: Path, args) -> None:
    """The real sampler and views on a store that is declared and never written. Ranks share one cache."""
    store = predictor_store(path, args.simulated_prompts)
    store.writer(wl.predictor_stage(contract={})).close()
    data = wl.PredictorSamples(store, check=False)
    cells = [cells_of(data.views(at)) for at in range(len(data))]
    prompts = np.array([key["prompt"] for key in data.keys])
    asked, distinct = sum(size for x in cells for _, size in x), sum(dict(itertools.chain(*cells)).values())
    print(f"  an epoch asks for {asked / 1e9:,.0f} GB raw, of which {distinct / 1e9:,.0f} GB are distinct")
    print(f"  {args.ranks} ranks with batches of 2, and a simulated LRU cache of {args.cache_gb:g} GB raw")
    print("  locality  GB from disk  prompts in 50 steps  share of the epoch that a prompt's samples span")
    for records in (None, 512, 256, 128, 64, 32, 16):
        options = {"batch_size": 2, "group_by": GROUP, "locality": records, "world_size": args.ranks}
        ranks = [pf.Sampler(data, rank=rank, **options) for rank in range(args.ranks)]
        steps = [list(itertools.chain(*step)) for step in zip(*ranks, strict=True)]
        order = list(itertools.chain(*steps))
        missed = missed_bytes((cell for at in order for cell in cells[at]), args.cache_gb * 1e9)
        runs = (np.concatenate(steps[at : at + 50]) for at in range(0, max(1, len(steps) - 49), 10))
        variety = statistics.mean(len(set(prompts[run])) for run in runs)
        seen = prompts[order]
        span = statistics.fmean(np.ptp(np.flatnonzero(seen == prompt)) for prompt in set(seen)) / len(seen)
        print(f"  {records or 'off':>8}  {missed / 1e9:12,.0f}  {variety:19.0f}  {span:.0%}")


PARTS = {
    "rollouts": partial(round_trip, write_rollouts, read_rollouts),
    "decisions": partial(round_trip, write_decisions, read_decisions),
    "predictor": partial(round_trip, write_predictor, read_predictor),
    "collate": collate,
    "locality": locality,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--folder", help="where to put the stores")
    for name, default, meaning in [
        ("rollouts", 1, "rollouts to write, of 2.1 GB each"),
        ("prompts", 4, "predictor prompts to write, of 0.54 GB each"),
        ("examples", 1000, "decision examples to write"),
        ("rows", 512, "the most rows of an example"),
        ("width", 2048, "the width of an example"),
        ("batch-size", 32, "examples to collate"),
        ("repeats", 9, "rounds of collating"),
        ("simulated-prompts", 1000, "prompts in the simulation"),
        ("ranks", 8, "ranks in the simulation"),
        ("cache-gb", 64.0, "the simulated cache"),
    ]:
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{meaning} ({default})")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    for name in args.parts:
        print(name)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            PARTS[name](Path(folder, "store"), args)


if __name__ == "__main__":
    main()
