"""The options that choose a teacher and its inputs, for `build` and for `verify --recompute`."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import pkgutil
import re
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
        raise argparse.ArgumentTypeError(f"expected numbers such as 3,7 or -1, not {text!r}") from None


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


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
_NAMES = {"type": _names, "metavar": "A,B"}
# Each is passed to the teacher's class under its own name.
_GROUPS: dict[str, dict[str, dict[str, Any]]] = {
    "what --model stores (default: last_hidden_state, or a sentence model's sentence_embedding)": {
        "outputs": {
            **_NAMES,
            "help": "the model's own outputs, such as pooler_output, logits or image_embeds",
        },
        "modules": {**_NAMES, "help": "the outputs of submodules, such as h.2.mlp"},
        "blocks": {"type": _blocks, "metavar": "3,7", "help": "blocks' outputs, from 0, or -1 for the last"},
        "pool": {"choices": ["mean", "cls", "last"], "help": "one vector in place of a record's tokens"},
        "dtype": {**_FLOATS, "help": "the type that is stored (default: bfloat16)"},
        "keep_bits": {**_NUMBER, "help": "round to N mantissa bits, for a smaller store (default: all)"},
        "stage": {"metavar": "NAME", "help": "the stage to write (default: features)"},
    },
    "loading --model": {
        "precision": {**_FLOATS, "help": "the type that it computes in (default: the checkpoint's own)"},
        "revision": {"help": "a branch, tag or commit on the hub"},
    },
    "--model on texts, chats and token ids": {
        "top_k": {**_NUMBER, "help": "store the N likeliest next tokens and their log-probabilities"},
        "kv": {**_FLAG, "help": "store the keys and values of --blocks"},
        "max_tokens": {**_NUMBER, "help": "the longest text (default: the model's, at most 8192)"},
        "truncate": {**_FLAG, "help": "cut longer texts instead of refusing them"},
    },
    "--model on images and videos": {
        "tokens": {**_NUMBER, "help": "keep N evenly spaced tokens"},
        "resolution": {**_NUMBER, "help": "crop to aspect-ratio buckets of about N x N; a VAE needs it"},
        "bucket_step": {**_NUMBER, "help": "a bucket's sides are multiples of N (default: 64)"},
        "max_aspect": {"type": float, "metavar": "X", "help": "of a bucket; 1 gives squares (default: 4)"},
        "flip": {**_FLAG, "help": "with --resolution: store the mirrored crop too"},
    },
    "--model on videos": {
        "frames": {**_NUMBER, "help": "the frames in a window (default: the model's own number, or 8)"},
        "start": {"metavar": "SECONDS", "help": "where it begins (default: the `start` column, or centre)"},
        "clips": {**_NUMBER, "help": "store N windows of each video, from its start to its end"},
        "fps": {"type": float, "help": "take the frames that are on screen at this rate"},
        "stride": {**_NUMBER, "help": "take every Nth frame"},
        "spread": {**_FLAG, "help": "space the frames over the whole clip"},
        "stream": {**_NUMBER, "help": "which video stream, from zero"},
        "strict": {**_FLAG, "help": "decode every frame, to find damage anywhere"},
    },
}
_MODEL_OPTIONS = [name for options in _GROUPS.values() for name in options]
# Each is passed to `Inputs` under its own name.
_INPUT_OPTIONS: dict[str, dict[str, Any]] = {
    **{
        f"{role}_column": {"metavar": "NAME", "help": f"the {role} column, if its name is unusual"}
        for role in ("id", "media", "text", "messages")
    },
    "root": {"help": "where relative file names start (default: the table's folder)"},
    "skip_invalid": {
        "action": "store_true",
        "help": "go on past blank, repeated and missing rows, and list them",
    },
    "quotes": {
        "action": argparse.BooleanOptionalAction,
        "help": "CSV, TSV: whether quotes enclose cells, or are text (default: told from the file)",
    },
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_teacher_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("teacher")
    choice = group.add_mutually_exclusive_group(required=required)
    choice.add_argument(
        "--model", help="a transformers or timm model, a LoRA or a diffusers VAE, by name or folder"
    )
    choice.add_argument("--teacher", metavar="MODULE:CLASS", help="a teacher of your own")
    group.add_argument(
        "--set", type=_setting, action="append", default=[], metavar="NAME=VALUE",
        help="an argument for the teacher's class, as JSON or plain text; may be repeated",
    )  # fmt: skip
    group.add_argument("--batch-size", type=int, metavar="N", help="the most records in one pass")
    group.add_argument("--device", help="such as cpu or cuda:1 (default: the visible GPUs, or the CPU)")
    group.add_argument(
        "--kind", choices=["video", "image", "text"], help="default: told from model and inputs"
    )
    for title, options in (_GROUPS | {"input tables": _INPUT_OPTIONS}).items():
        group = parser.add_argument_group(title)
        for name, settings in options.items():
            group.add_argument(_flag(name), **settings)
    # argparse takes only a lone negative number for a value, and --blocks -2,-1 for another option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # noqa: SLF001


def chosen_inputs(args: argparse.Namespace) -> Inputs | None:
    from prefeat.processing.inputs.rows import Inputs

    options = {name: getattr(args, name) for name in _INPUT_OPTIONS}
    return None if args.inputs is None else Inputs(args.inputs, **options)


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
