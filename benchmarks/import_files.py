"""Time imports of tiny files: python benchmarks/import_files.py --files 50000 --baseline OTHER_CHECKOUT

Each import runs in a process of its own, on files that are in the page cache. `--baseline` is a folder that
holds another version of the package, which takes turns with this one. Every stored value is checked.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import prefeat as pf

TIMED = """
import json, sys, time
import dask.threaded
from prefeat.adapters.importing import import_files
start = time.perf_counter()
report = import_files(sys.argv[1], sys.argv[2],  **json.loads(sys.argv[3]))
print(time.perf_counter() - start)
sys.exit(not report.ok)
"""


def write_safetensors(folder, values):
    for case, cell in enumerate(values):
        save_file({"feats": cell}, folder / f"{case}.safetensors")
    return {"pattern": "{case}.safetensors"}


def write_npy(folder, values):
    for case, cell in enumerate(values):
        np.save(folder / f"{case}-feats.npy", cell)
    return {"pattern": "{case}-{field}.npy"}


def write_decisions(folder, values):
    write_safetensors(folder, values)
    question = {"qid": "q", "type": "pick", "slot": 1, "spans": [[0, 1]], "alias": [4], "prior": [0.0]}
    with (folder / "manifest.jsonl").open("w") as file:
        for case, cell in enumerate(values):
            example = {"id": case, "source": "s", "n_prompt": len(cell) - 1, "n_canvas": 1}
            row = example | {"decisions": [question | {"slot": len(cell) - 1}], "path": f"{case}.safetensors"}
            file.write(json.dumps(row) + "\n")
    return {"layout": "decisions"}


def seconds(package, source, store, options, values):
    command = [sys.executable, "-c", TIMED, source, store, json.dumps(options)]
    env = os.environ | {"PYTHONPATH": str(package)}
    output = subprocess.run(command, env=env, cwd=source, check=True, stdout=subprocess.PIPE).stdout
    stored = pf.open(store)["feats"].at(case=range(len(values))).pad().numpy()
    if any(row[: len(cell)].tobytes() != cell.tobytes() for row, cell in zip(stored, values, strict=True)):
        sys.exit(f"{package} stored other values")
    shutil.rmtree(store)
    return float(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3, help="the best counts")
    parser.add_argument("--only", default="", help="text in the titles of the kinds to run")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--folder", help="where to put the files and stores")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    short, long = (rng.standard_normal((args.files, width)).astype(np.float16) for width in (96, 768))
    matrices = [
        rng.standard_normal((rows, 64)).astype(np.float16) for rows in rng.integers(4, 20, args.files)
    ]
    packages = [Path(pf.__file__).parents[1], *([args.baseline.absolute()] if args.baseline else [])]
    for title, write, values in [
        ("safetensors of 96 values", write_safetensors, short),
        ("safetensors of 768 values", write_safetensors, long),
        (".npy of 768 values", write_npy, long),
        ("safetensors of 4 to 19 rows of 64", write_safetensors, matrices),
        ("the same as decisions, with a manifest", write_decisions, matrices),
    ]:
        if args.only not in title:
            continue
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            source, store = Path(scratch, "files"), Path(scratch, "store")
            source.mkdir()
            options = write(source, values)
            runs = [
                [seconds(x, source, store, options, values) for x in packages] for _ in range(args.repeats)
            ]
        ours, *theirs = np.min(runs, axis=0)
        against = [f", baseline {args.files / x:,.0f}: {x / ours:.1f} times as fast" for x in theirs]
        print(f"{title}: {args.files / ours:,.0f} files/s", *against, sep="")


if __name__ == "__main__":
    main()
