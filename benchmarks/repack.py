"""Time repacks of tiny and of large records: python benchmarks/repack.py --records 20000

The sources are in the page cache. Writing the same records anew, from memory, is the comparison.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import prefeat as pf


def write(path, count, cell, records_per_shard=None):
    field = pf.Field("case", {"token": len(cell), "width": cell.shape[1]}, "bfloat16")
    stage = pf.Stage("s", per="case", fields={"x": field}, records_per_shard=records_per_shard)
    with pf.create(path, {"case": range(count)}).writer(stage) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                record.put("x", cell)


def timed(call, *arguments, **options):
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=20_000, help="of the tiny kind")
    parser.add_argument("--folder", help="where to put the stores")
    args = parser.parse_args()
    for title, count, tokens, per_shard in [
        ("2 kB records, 5 a shard", args.records, 1, 5),
        ("2 kB records, 1 a shard", args.records // 10, 1, 1),
        ("2 MB records, 1 a shard", args.records // 100, 1024, 1),
    ]:
        cell = np.random.default_rng(0).standard_normal((tokens, 1024)).astype(ml_dtypes.bfloat16)
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            old, new, again = (Path(scratch, name) for name in ("old", "new", "again"))
            write(old, count, cell, per_shard)
            pf.verify(old, progress=False)
            result, seconds = timed(pf.repack, old, new, progress=False)
            _, anew = timed(write, again, count, cell)
            if any(row.tobytes() != cell.tobytes() for row in pf.open(new)["x"].at().numpy()):
                sys.exit("the repacked store holds other values")
        shards = "{source_shards:,} shards became {shards:,}".format(**result.stages["s"])
        rate = f"{count / seconds:,.0f} records/s, {count * cell.nbytes / seconds / 1e6:,.0f} MB/s"
        print(f"{count:,} {title}: {seconds:.2f} s ({rate}), {shards}; writing anew {anew:.2f} s")


if __name__ == "__main__":
    main()
