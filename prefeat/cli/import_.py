"""prefeat import"""

import argparse

from prefeat.adapters.importing import LAYOUTS, import_files
from prefeat.cli.common import Outcome, add_scheduler

_PASSED_ON = (
    "layout pattern tensors per stage cases labels drop_batch_axis allow_missing allow_nonfinite refresh"
)


def _count(text: str) -> tuple[str, int]:
    dimension, _, count = text.partition("=")
    if not count.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a dimension and a count, like chunk=8, not {text!r}")
    return dimension, int(count)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def repeated(name: str, metavar: str, purpose: str) -> None:
        parser.add_argument(
            name, action="append", default=[], metavar=metavar, help=f"{purpose}; may be repeated"
        )

    parser.add_argument("source", help="a folder, an HDF5 file, or a file that `prefeat export` wrote")
    parser.add_argument("store", help="a new folder, or the store of an earlier import to resume")
    parser.add_argument("--layout", choices=list(LAYOUTS), help="a known layout of the folder")
    repeated("--pattern", "PATH", "the files' paths, like 'case_{case}/chunk_{chunk}.safetensors'")
    repeated("--tensors", "NAME", "the tensors' names, like 'step_{step}_{field}'")
    repeated("--per", "DIMENSION", "what a record is made for (default: the pattern's first)")
    parser.add_argument(
        "--count",
        action="append",
        default=[],
        type=_count,
        metavar="DIMENSION=N",
        help="a whole record has the labels 0 to N-1 (default: those found)",
    )
    parser.add_argument("--stage", help="the stage's name (default: imported)")
    parser.add_argument("--cases", metavar="FILE", help="the case list of trajectories, if it lies elsewhere")
    parser.add_argument("--labels", metavar="DATASET", help="the HDF5 dataset that names the cases")
    for flag, purpose in {
        "--drop-batch-axis": "drop the tensors' leading axis of size 1",
        "--allow-missing": "import records that lack cells, or rollouts that end early",
        "--allow-nonfinite": "allow NaN and Inf",
        "--refresh": "replace records whose source has changed since an earlier import",
    }.items():
        parser.add_argument(flag, action="store_true", help=purpose)
    add_scheduler(parser)


def run(args: argparse.Namespace) -> Outcome:
    options = {name: getattr(args, name) for name in _PASSED_ON.split()}
    report = import_files(args.source, args.store, counts=dict(args.count), client=args.scheduler, **options)
    return Outcome.of(report)
