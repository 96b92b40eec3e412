"""prefeat repack"""

import argparse

import prefeat
from prefeat.cli.common import Outcome, add_scheduler
from prefeat.cli.selection import add_selection, selected
from prefeat.common.errors import UsageError


def _bits(text: str) -> tuple[str, int]:
    field, _, bits = text.rpartition("=")
    if not bits.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number, or a field and one like hidden=3, not {text!r}")
    return field, int(bits)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", help="a folder or URL with a store")
    parser.add_argument("destination", help="a new or empty folder, or an unfinished repack to resume")
    add_selection(parser)
    parser.add_argument(
        "--keep-bits",
        action="append",
        default=[],
        type=_bits,
        metavar="[FIELD=]N",
        help="round the activations, or each field so named, to N mantissa bits",
    )
    parser.add_argument("--records-per-shard", type=int, metavar="N", help="default: from the records' size")
    add_scheduler(parser)


def run(args: argparse.Namespace) -> Outcome:
    bits = dict(args.keep_bits)
    if "" in bits and len(bits) > 1:
        raise UsageError("give --keep-bits either one number, or a field's name each time")
    stores = list(map(prefeat.open, args.source))
    result = prefeat.repack(
        stores,
        args.destination,
        fields=args.field,
        select=selected(args.select, stores),
        keep_bits=bits.get("", bits),
        records_per_shard=args.records_per_shard,
        client=args.scheduler,
    )
    return Outcome.of(result)
