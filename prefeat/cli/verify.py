"""prefeat verify"""

import argparse

from prefeat.cli.common import add_scheduler, show
from prefeat.processing.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument(
        "--partial", action="store_true", help="succeed even if records are missing or failed"
    )
    parser.add_argument(
        "--repair", action="store_true", help="drop the damaged records, so that the next build redoes them"
    )
    parser.add_argument(
        "--clean",
        action="store_true",
        help="delete what is staged but not committed; this stops live writers",
    )
    add_scheduler(parser)


def run(args: argparse.Namespace) -> int:
    options = {"repair": args.repair, "clean": args.clean, "partial": args.partial}
    report = verify(args.store, client=args.scheduler, **options)
    show(args, report.to_json(), str(report))
    return 0 if report.ok else 1
