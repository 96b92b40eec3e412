"""prefeat export"""

import argparse
import re
from collections.abc import Sequence

import prefeat
from prefeat.adapters.export.fields import export
from prefeat.cli.common import Outcome
from prefeat.common.errors import UsageError
from prefeat.store.schema import Label


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument("output", help="the file to write, ending in .safetensors or .h5")
    parser.add_argument("--field", action="append", help="a field to export; may be repeated (default: all)")
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="DIMENSION=LABEL",
        help="a label to export, or a range of whole numbers like case=0:100; may be repeated (default: all)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def _labels(known: Sequence[Label], text: str) -> Sequence[Label]:
    """A range takes those of the store's labels that lie in it."""
    if not known or isinstance(known[0], str) or not re.fullmatch(r"-?[0-9]{1,19}(:-?[0-9]{1,19})?", text):
        return [text]
    start, _, stop = text.partition(":")
    wanted = range(int(start), int(stop or start))
    return [label for label in known if label in wanted] if stop else [int(start)]


def run(args: argparse.Namespace) -> Outcome:
    store = prefeat.open(args.store)
    known = store.dimensions
    select: dict[str, list[Label]] = {}
    for dimension, equals, text in (choice.partition("=") for choice in args.select):
        if not equals:
            raise UsageError(f"--select takes a dimension and a label, like case=7, not {dimension!r}")
        select.setdefault(dimension, []).extend(_labels(known.get(dimension, []), text))
    distinct = {dimension: list(dict.fromkeys(labels)) for dimension, labels in select.items()}
    return Outcome.of(
        export(store, args.output, fields=args.field, select=distinct, overwrite=args.overwrite)
    )
