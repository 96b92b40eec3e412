"""The options that choose a teacher and its inputs, for `build` and for `verify --recompute`."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

from prefeat.common.errors import UsageError
from prefeat.processing.teacher import Teacher

if TYPE_CHECKING:
    from prefeat.processing.inputs.rows import Inputs


def _blocks(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 3,7, not {text!r}") from None


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


_FLAG = {"action": "store_true", "default": None}
_NUMBER = {"type": int, "metavar": "N"}
_FLOATS = {"choices": ["bfloat16", "float16", "float32"]}
_MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "blocks": {"type": _blocks, "metavar": "3,7", "help": "blocks to keep, from zero (default: the last)"},
    "dtype": {**_FLOATS, "help": "the type that is stored (default: bfloat16)"},
    "precision": {**_FLOATS, "help": "the type that the model computes in (default: float32)"},
    "stage": {"metavar": "NAME", "help": "the stage to write (default: features)"},
    "revision": {"help": "a branch, tag or commit on the hub"},
    "tokens": {**_NUMBER, "help": "videos, images: keep N evenly spaced tokens"},
    "frames": {**_NUMBER, "help": "videos: the central N frames (default: the model's own number, or 8)"},
    "stride": {**_NUMBER, "help": "videos: take every Nth frame"},
    "spread": {**_FLAG, "help": "videos: space the frames over the whole clip"},
    "stream": {**_NUMBER, "help": "videos: which video stream, from zero"},
    "strict": {**_FLAG, "help": "videos: decode every frame, to find damage anywhere"},
    "max_tokens": {**_NUMBER, "help": "texts: the longest text (default: the model's, at most 8192)"},
    "truncate": {**_FLAG, "help": "texts: cut longer texts instead of refusing them"},
    "kv": {**_FLAG, "help": "texts: also keep the blocks' keys and values"},
    "top_k": {**_NUMBER, "help": "texts: also keep the N largest log-probabilities"},
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_teacher_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("teacher")
    choice = group.add_mutually_exclusive_group(required=required)
    choice.add_argument("--model", help="a Hugging Face model: a hub name or a folder")
    choice.add_argument("--teacher", metavar="MODULE:CLASS", help="a teacher of your own")
    group.add_argument(
        "--set", type=_setting, action="append", default=[], metavar="NAME=VALUE",
        help="an argument for the teacher's class, as JSON or plain text; may be repeated",
    )  # fmt: skip
    group.add_argument("--batch-size", type=int, metavar="N", help="the most records in one pass")
    group.add_argument("--device", help="such as cpu or cuda:1 (default: the visible GPUs, or the CPU)")
    model = parser.add_argument_group("options of --model")
    model.add_argument(
        "--kind", choices=["video", "image", "text"], help="default: told from model and inputs"
    )
    for name, settings in _MODEL_OPTIONS.items():
        model.add_argument(_flag(name), **settings)
    table = parser.add_argument_group("input tables")
    for role in ("id", "media", "text"):
        table.add_argument(
            f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual"
        )
    table.add_argument("--root", help="where relative file names start (default: the table's folder)")


def chosen_inputs(args: argparse.Namespace) -> Inputs | None:
    from prefeat.processing.inputs.rows import Inputs

    columns = {name: getattr(args, name) for name in ("id_column", "media_column", "text_column", "root")}
    return None if args.inputs is None else Inputs(args.inputs, **columns)


def chosen_teacher(args: argparse.Namespace) -> Teacher:
    options = {name: value for name in _MODEL_OPTIONS if (value := getattr(args, name)) is not None}
    if args.teacher:
        if args.kind:
            raise UsageError("--kind is an option of --model")
        factory, positional = _import(args.teacher), []
    else:
        from prefeat.processing.models.choice import teacher_class

        kind = args.kind or ("video" if "frames" in options else None)
        factory, positional = (
            teacher_class(args.model, chosen_inputs(args), kind=kind, revision=args.revision),
            [args.model],
        )
    options |= args.set
    try:
        teacher = factory(*positional, **options)
    except TypeError as error:  # A signature cannot tell, since shared options are passed on to a base class.
        if unknown := [name for name in options if f"unexpected keyword argument {name!r}" in str(error)]:
            name = _flag(unknown[0]) if unknown[0] in _MODEL_OPTIONS else unknown[0]
            raise UsageError(f"{factory.__name__} does not take {name}") from None
        if "required" not in str(error):
            raise
        raise UsageError(f"{factory.__name__}: {error}. Give its arguments with --set NAME=VALUE") from None
    if not isinstance(teacher, Teacher):
        raise UsageError(f"{args.teacher} gave a {type(teacher).__name__}, and not a prefeat.Teacher")
    if args.batch_size is not None:
        teacher.batch_size = args.batch_size
    return teacher


def _import(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise UsageError(f"cannot import the teacher {name!r} ({error}); expected module:Class") from error
    if inspect.isabstract(found):
        raise UsageError(f"{name} lacks the method {', '.join(sorted(found.__abstractmethods__))}")
    if not callable(found):
        raise UsageError(f"{name!r} is not a class or function; expected module:Class")
    return found
