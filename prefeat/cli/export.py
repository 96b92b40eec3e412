"""prefeat export"""

import argparse

import prefeat
from prefeat.cli.common import Outcome
from prefeat.cli.selection import add_selection, selected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument("output", help="the file to write, ending in .safetensors or .h5")
    add_selection(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def run(args: argparse.Namespace) -> Outcome:
    store = prefeat.open(args.store)
    select = selected(args.select, [store])
    return Outcome.of(
        prefeat.export(store, args.output, fields=args.field, select=select, overwrite=args.overwrite)
    )
