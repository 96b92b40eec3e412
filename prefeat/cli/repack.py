"""prefeat repack"""

import argparse

import prefeat
from prefeat.cli.common import Outcome, add_scheduler
from prefeat.cli.selection import add_selection, selected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", help="a folder or URL with a store")
    parser.add_argument("destination", help="a new or empty folder, or an unfinished repack to resume")
    add_selection(parser)
    parser.add_argument("--records-per-shard", type=int, metavar="N", help="default: from the records' size")
    add_scheduler(parser)


def run(args: argparse.Namespace) -> Outcome:
    stores = list(map(prefeat.open, args.source))
    result = prefeat.repack(
        stores,
        args.destination,
        fields=args.field,
        select=selected(args.select, stores),
        records_per_shard=args.records_per_shard,
        client=args.scheduler,
    )
    return Outcome.of(result)
