"""prefeat copy"""

import argparse

from prefeat.cli.common import Outcome
from prefeat.processing.copy import copy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder or URL with a store that nothing is writing to")
    parser.add_argument("destination", help="a new or empty folder or URL, or an unfinished copy to resume")


def run(args: argparse.Namespace) -> Outcome:
    return Outcome.of(copy(args.source, args.destination))
