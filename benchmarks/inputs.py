"""Time loading and checking inputs of each kind: python benchmarks/inputs.py --rows 1000000"""

import argparse
import csv
import json
import os
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from prefeat.processing.inputs.rows import load_rows

FOLDERS = 4
LINKS_PER_FILE = 10_000


def make_rows(count, caption_chars):
    words = ('A cat, "Tom", walks along a wall. ' * caption_chars)[:caption_chars]
    for i in range(count):
        video = f"videos/{i % FOLDERS}/{i:08}.mp4"
        yield {
            "video": video,
            "caption": f"{words}{i}",
            "aesthetic score": i / 7,
            "frame": i % 400,
            "fps": 25.0,
        }


def write_sources(folder, rows):
    with (folder / "clips.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    with (folder / "clips.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    with (folder / "prompts.txt").open("w") as file:
        file.writelines(row["caption"] + "\n" for row in rows)
    pq.write_table(pa.Table.from_pylist(rows), folder / "clips.parquet")


def write_files(folder, rows):
    """Hard links, since a disk may not have a million inodes to spare."""
    for index in range(FOLDERS):
        (folder / "videos" / str(index)).mkdir(parents=True)
    for index, row in enumerate(rows):
        if index % LINKS_PER_FILE == 0:
            original = folder / row["video"]
            original.touch()
        else:
            os.link(original, f"{folder}/{row['video']}")


def measure(label, path, last, **options):
    start, cpu = time.perf_counter(), time.process_time()
    rows = load_rows(path, **options)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    if not last.items() <= rows.take([len(rows) - 1])[0].items():
        raise SystemExit(f"{label}: the last row is wrong")
    print(f"{label:24} {len(rows):>10,} rows {seconds:7.2f} s {cpu:7.2f} s of CPU", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--caption-chars", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = list(make_rows(args.rows, args.caption_chars))
        write_sources(folder, rows)
        write_files(folder, rows)
        text = {"text": rows[-1]["caption"]}
        both = {**text, "media": folder / rows[-1]["video"]}
        last_file = {"media": folder / max(row["video"] for row in rows)}
        del rows
        for table in ["clips.csv", "clips.jsonl", "clips.parquet"]:
            measure(table, folder / table, both, columns=("media", "text"), check_files=False)
        measure("clips.csv, files checked", folder / "clips.csv", both, columns=("media", "text"))
        measure("prompts.txt", folder / "prompts.txt", text, columns=("text",))
        measure("folder", folder / "videos", last_file, columns=("media",), suffixes=(".mp4",))


if __name__ == "__main__":
    main()
