"""Time opening a video cache on a large manifest: python benchmarks/video_cache.py --rows 1000000"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import prefeat as pf
from prefeat.adapters.workloads import VideoCache
from prefeat.processing.models import VideoTeacher


def write_manifest(folder, count, caption_chars):
    """With an empty file for each clip. Gives the last one's name."""
    with (folder / "clips.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "caption"])
        for number in range(count):
            name = f"{number:08}.mp4"
            (folder / name).touch()
            table.writerow([name, f"Clip {number}, ".ljust(caption_chars, "x")])
    return name


def measure(label, last, *args, **options):
    start = time.perf_counter()
    cache = VideoCache(*args, **options)
    opened = time.perf_counter()
    next(iter(pf.Sampler(cache, batch_size=4)))
    drawn = time.perf_counter()
    if cache.keys[-1] != {"case": last}:
        raise SystemExit(f"{label}: the last clip is wrong")
    print(f"{label:14} {len(cache):>10,} clips {opened - start:7.2f} s, sampler {drawn - opened:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--caption-chars", type=int, default=200)
    args = parser.parse_args()
    teacher = VideoTeacher("facebook/dinov2-small")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        last = write_manifest(folder, args.rows, args.caption_chars)
        for label in ("new store", "again"):
            measure(label, last, folder / "cache.zarr", teacher, folder / "clips.csv")
        measure("serving alone", last, folder / "cache.zarr", check=False)


if __name__ == "__main__":
    main()
