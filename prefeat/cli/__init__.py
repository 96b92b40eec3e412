"""The `prefeat` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import version
from typing import TextIO

from prefeat.cli.common import Outcome
from prefeat.common.errors import PrefeatError
from prefeat.common.signals import exit_on_sigterm

COMMANDS = {
    "build": "run a teacher over inputs, and store what it produces",
    "info": "show what a store holds",
    "verify": "check every record, and repair or clean on request",
    "report": "write an HTML page about a store's values",
    "import": "take in safetensors, .npy or HDF5 files",
    "export": "write fields to safetensors or HDF5",
    "drop": "remove a stage, some cases, or the failed records",
    "repack": "write a new store from one or several, or from a part of them",
    "copy": "copy an idle store to or from a URL",
}

_EXTRAS = {
    **dict.fromkeys(
        ["torch", "transformers", "huggingface_hub", "PIL", "pillow_heif", "diffusers", "accelerate"],
        "models",
    ),
    **dict.fromkeys(["xarray", "jinja2", "matplotlib"], "report"),
    "av": "video",
    "peft": "lora",
    "timm": "timm",
    "h5py": "hdf5",
    "s3fs": "s3",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="prefeat", description="Run a teacher once, and train from its outputs."
    )
    parser.add_argument("--version", action="version", version=f"prefeat {version('prefeat')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name in arguments[:1]:  # only the chosen command's libraries are loaded
            module = importlib.import_module(f"prefeat.cli.{name.replace('import', 'import_')}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(run=module.run)
    return parser.parse_args(arguments)


def _printable(text: str) -> str:
    """Labels and reasons come from files, and must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _take_stdout() -> TextIO:
    """The process's standard output. What workers and C libraries write there goes to stderr from now on.

    It is never given back, since a teacher may still print as the process exits.
    """
    taken = os.dup(1)
    os.dup2(2, 1)
    return open(taken, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 on any failure and 130 after Ctrl-C. A wrong command line exits with 2.

    Without `arguments`, the process is the command's own, and its standard output holds the result alone.
    """
    own_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    with ExitStack() as stack:
        out = sys.stdout
        try:
            args = _parse(arguments)
            if own_process and (getattr(args, "teacher", None) or getattr(args, "model", None)):
                out = stack.enter_context(_take_stdout())
            with exit_on_sigterm(), redirect_stdout(sys.stderr):
                outcome: Outcome = args.run(args)
            print(json.dumps(outcome.json, indent=2) if args.json else _printable(outcome.text), file=out)
            return 0 if outcome.ok else 1
        except KeyboardInterrupt:
            print("prefeat: interrupted", file=sys.stderr)
            return 130
        except (PrefeatError, OSError) as error:
            problem, kind = str(error), type(error).__name__
        except ModuleNotFoundError as error:
            if error.name not in _EXTRAS:
                raise
            kind = "UsageError"
            problem = f"this needs {error.name}: install prefeat's [{_EXTRAS[error.name]}] extra"
        print(f"prefeat: {_printable(problem)}", file=sys.stderr)
        if "--json" in arguments:
            print(json.dumps({"error": kind, "message": problem}), file=out)
        return 1
