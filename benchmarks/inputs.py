"""Time loading and checking inputs of each kind: python benchmarks/inputs.py --rows 1000000

Each is loaded in a process of its own, whose peak memory is shown. Packed media is then read in order.
"""

import argparse
import csv
import io
import itertools
import json
import os
import random
import re
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from prefeat.processing.inputs import load_rows

FOLDERS = 4
LINKS_PER_FILE = 10_000
RUN_ROWS = 100_000
SHARD_FILES = 1000
HUB_ROW_GROUP = 100


def make_rows(count, caption_chars):
    words = ('A cat, "Tom", walks along a wall. ' * caption_chars)[:caption_chars]
    for i in range(count):
        video = f"videos/{i % FOLDERS}/{i:08}.mp4"
        yield {"video": video, "caption": f"{words}{i}", "score": i / 7, "frame": i % 400, "fps": 25.0}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "caption", "score", "frame", "fps"])
        writer.writerows(map(dict.values, rows))


def write_jsonl(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_txt(path, rows):
    with path.open("w") as file:
        file.writelines(row["caption"] + "\n" for row in rows)


def write_parquet(path, rows):
    runs = iter(lambda: list(itertools.islice(rows, RUN_ROWS)), [])
    pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, runs)), path)


def write_folder(path, rows):
    """Hard links, since a disk may not have a million inodes to spare."""
    for index in range(FOLDERS):
        (path / str(index)).mkdir(parents=True)
    for index, row in enumerate(rows):
        if index % LINKS_PER_FILE == 0:
            original = path.parent / row["video"]
            original.touch()
        else:
            os.link(original, f"{path.parent}/{row['video']}")


def hub_table(contents):
    return pa.table({"image": [{"bytes": x, "path": None} for x in contents], "label": range(len(contents))})


def pack_parquet(path, contents):
    pq.write_table(hub_table(contents), path, row_group_size=HUB_ROW_GROUP)


def pack_arrow(path, contents):
    table = hub_table(contents)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


def pack_tar(path, contents):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for index, content in enumerate(contents):
            for ending, data in [("jpg", content), ("txt", b"A cat")]:
                member = tarfile.TarInfo(f"{path.stem}-{index}.{ending}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


TABLES = {
    "clips.csv": write_csv,
    "clips.jsonl": write_jsonl,
    "clips.parquet": write_parquet,
    "prompts.txt": write_txt,
    "videos": write_folder,
}
PACKERS = {"parquet": pack_parquet, "arrow": pack_arrow, "tar": pack_tar}


def load(path, options, last):
    """`last` is the end of the last row's text or path, or its packed bytes."""
    start = time.perf_counter()
    rows = load_rows(path, **options)
    line = f"{len(rows):>10,} rows {time.perf_counter() - start:7.2f} s"
    found = rows.take([len(rows) - 1])[0][options["columns"][-1]]
    if isinstance(last, bytes):
        start = time.perf_counter()
        size = sum(len(row["media"].read_bytes()) for row in rows.take(range(len(rows))))
        line += (
            f", then {size / 1e9:.1f} GB of media at {size / 1e6 / (time.perf_counter() - start):,.0f} MB/s"
        )
    if not (found.read_bytes() == last if isinstance(last, bytes) else str(found).endswith(last)):
        raise SystemExit(f"{path}: the last row is wrong")
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return f"{int(peak_kib) * 1024 / 1e6:6,.0f} MB {line}"


def measure(label, path, last, **options):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(f"{label:26} {pool.submit(load, path, options, last).result()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--caption-chars", type=int, default=200)
    parser.add_argument("--shards", type=int, default=10, help=f"of {SHARD_FILES} packed files each")
    parser.add_argument("--file-bytes", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", choices=[*TABLES, *PACKERS], default=[*TABLES, *PACKERS])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, last = Path(name), str(args.rows - 1)
        for source in (source for source in TABLES if source in args.only):
            TABLES[source](folder / source, make_rows(args.rows, args.caption_chars))
            if source == "videos":
                measure("folder", folder / source, ".mp4", columns=("media",), suffixes=(".mp4",))
            else:
                columns = ("text",) if source == "prompts.txt" else ("media", "text")
                measure(source, folder / source, last, columns=columns, check_files=False)
        if {"clips.csv", "videos"} <= set(args.only):
            measure("clips.csv, files checked", folder / "clips.csv", last, columns=("media", "text"))
    contents = [random.Random(index).randbytes(args.file_bytes) for index in range(SHARD_FILES)]
    for kind in (kind for kind in PACKERS if kind in args.only):
        with tempfile.TemporaryDirectory() as name:
            for shard in range(args.shards):
                PACKERS[kind](Path(name, f"{shard:04}.{kind}"), contents)
            measure(f"images in {kind}", name, contents[-1], columns=("media",), suffixes=(".jpg",))


if __name__ == "__main__":
    main()
