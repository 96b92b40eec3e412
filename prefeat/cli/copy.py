"""prefeat copy"""

import argparse
from dataclasses import asdict

from prefeat.cli.common import Outcome
from prefeat.processing.copy import copy
from prefeat.store.summary import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder or URL with a store that nothing is writing to")
    parser.add_argument("destination", help="a new or empty folder or URL, or an unfinished copy to resume")


def run(args: argparse.Namespace) -> Outcome:
    done = copy(args.source, args.destination, progress=True)
    wrote = f"wrote {done.written_files:,} of its {done.files:,} files, {format_bytes(done.written_bytes)}"
    return Outcome(asdict(done), f"{done.destination} is a checked copy of {done.source}: {wrote}")
