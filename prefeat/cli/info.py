"""prefeat info"""

import argparse

import prefeat
from prefeat.cli.common import Outcome
from prefeat.store import as_text
from prefeat.store.schema import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument("--failures", action="store_true", help="list the failed records, with their reasons")


def run(args: argparse.Namespace) -> Outcome:
    store = prefeat.open(args.store)
    summary = store.info()
    lines = [as_text(summary)]
    for name, stage in summary["stages"].items() if args.failures else ():
        failures = store.failures(name)
        stage["failures"] = [{"key": key, "reason": reason} for key, reason in failures]
        lines += [f"failed in {name}: {describe(key)}: {reason}" for key, reason in failures]
    return Outcome(summary, "\n".join(lines))
