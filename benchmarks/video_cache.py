"""Time opening a video cache on a large manifest: python benchmarks/video_cache.py --rows 1000000"""

import argparse
import tempfile
import time
from pathlib import Path

from inputs import make_rows, write_files, write_sources

import prefeat as pf
from prefeat.adapters.workloads import VideoCache
from prefeat.processing.models import VideoTeacher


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
        folder, rows = Path(name), list(make_rows(args.rows, args.caption_chars))
        write_sources(folder, rows)
        write_files(folder, rows)
        last = rows[-1]["video"]
        del rows
        for label in ("new store", "again"):
            measure(label, last, folder / "cache.zarr", teacher, folder / "clips.csv")
        measure("serving alone", last, folder / "cache.zarr", check=False)


if __name__ == "__main__":
    main()
