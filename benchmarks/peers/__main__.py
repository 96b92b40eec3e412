"""prefeat beside its peers, in one run. It takes about 20 minutes, 35 GB of disk and 8 GB of memory."""

import argparse
import json
import pkgutil
import tempfile
import warnings
from pathlib import Path

PARTS = {
    "large": "large:run",
    "ragged": "small:run_ragged",
    "pooled": "small:run_pooled",
    "tokens": "tokens:run",
    "busy": "busy:run",
    "beyond": "beyond:run",
    "writes": "writes:run",
    "opening": "opening:run",
    "training": "training:run",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("bench-data"), help="on the disk to measure")
    parser.add_argument("--chart", type=Path, help="draw the results into this file")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {sorted(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "The given (buffer|NumPy array) is not writable")
    results = {}
    for part in args.parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            results[part] = pkgutil.resolve_name(PARTS[part])(Path(scratch).resolve(), args.rounds)
    (args.folder / "results.json").write_text(json.dumps(results, indent=2))
    if args.chart:
        pkgutil.resolve_name("chart:draw")(results, args.chart)


if __name__ == "__main__":
    main()
