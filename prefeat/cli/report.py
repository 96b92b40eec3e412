"""prefeat report"""

import argparse
import re

import prefeat
from prefeat.adapters.report import write_report
from prefeat.cli.common import Outcome, add_scheduler


def _grid(text: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+)=(\d+(?:x\d+){1,2})", text)):
        raise argparse.ArgumentTypeError(f"expected the like of hidden=16x16 or hidden=3x30x52, not {text!r}")
    return match[1], [int(side) for side in match[2].split("x")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument("-o", "--output", default="report.html", help="the page to write (%(default)s)")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument(
        "--records",
        type=int,
        metavar="N",
        help="sample N records of each stage (256, or fewer if those hold over 1 GiB)",
    )
    amount.add_argument("--all", dest="records", action="store_const", const="all", help="read every record")
    parser.add_argument("--seed", type=int, default=0, help="of the sample (%(default)s)")
    parser.add_argument(
        "--grid",
        type=_grid,
        action="append",
        default=[],
        metavar="FIELD=[Fx]HxW",
        help="how a field's tokens lie in frames, rows and columns, if the report cannot tell",
    )
    add_scheduler(parser)


def run(args: argparse.Namespace) -> Outcome:
    options = {"records": args.records, "seed": args.seed, "grids": dict(args.grid), "client": args.scheduler}
    return Outcome.of(write_report(prefeat.open(args.store), args.output, **options))
