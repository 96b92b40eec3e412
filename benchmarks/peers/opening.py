"""Opening a million records and reading a first shuffled batch, against parsing a manifest of as many."""

import json

import orjson
from harness import medians, print_table, seconds
from small import write_prefeat

import prefeat as pf

RECORDS = 1_000_000


def run(scratch, rounds):
    labels = [f"clips/{number:07d}.mp4" for number in range(RECORDS)]
    write_prefeat(scratch / "store", {"width": 64}, [(64,)] * RECORDS, labels=labels)
    rows = (
        {"id": label, "path": f"features/{number:07d}.safetensors"} for number, label in enumerate(labels)
    )
    (scratch / "manifest.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    del labels

    def first_batch():
        store = pf.open(scratch / "store")
        data = pf.Dataset(store)
        return store, next(iter(pf.Loader(data, pf.Sampler(data, batch_size=256))))

    def parse(loads, mode):
        with open(scratch / "manifest.jsonl", mode) as file:
            return [loads(line) for line in file]

    def kept(work, *arguments):
        held = []  # freeing the result is not part of starting up
        return seconds(lambda: held.append(work(*arguments)))

    runs = {
        "prefeat": lambda: kept(first_batch),
        "manifest, json": lambda: kept(parse, json.loads, "r"),
        "manifest, orjson": lambda: kept(parse, orjson.loads, "rb"),
    }
    taken = medians(runs, rounds)
    ratios = {name: s / taken["prefeat"] for name, s in taken.items()}
    print_table("a million records, warm", {"seconds": taken, "times as long": ratios})
    return taken
