"""Rollouts of an action-conditioned video world model: text K and V, step targets and context prefeatures."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prefeat.adapters.workloads.axes import CONTEXT, TEXT, named, numbered
from prefeat.common.arguments import check_count
from prefeat.common.arrays import from_torch
from prefeat.common.errors import RefusedError, UsageError
from prefeat.store import Record, Store, stored_stage
from prefeat.store.schema import Field, Label, Ragged, Stage, describe

ROLLOUT = ("case", "action")
TEXT_FIELDS = ("k_txt", "v_txt", "text_valid_mask")
CONTEXT_EXTRAS = (
    "context_valid_mask",
    "selected_frame_indices",
    "rope_temporal_size",
    "start_rope_start_idx",
)


def text_stage(*, contract: Mapping[str, Any], shape: Sequence[int] = (16, 2048, 128)) -> Stage:
    """Text K and V for each case and block. `shape` is heads, the limit on tokens, and a head's width."""
    text = Field(("case", "block"), named("shape", TEXT, shape), "bfloat16")
    mask = Field("case", {"text_token": shape[1]}, "bool")
    fields = dict(zip(TEXT_FIELDS, (text, text, mask), strict=True))
    return Stage("text", per="case", fields=fields, contract=contract)


def rollout_stage(
    *,
    contract: Mapping[str, Any],
    targets: Mapping[str, Sequence[int]],
    timestep: Sequence[int] = (4,),
    frame: Sequence[int] = (1560, 2048),
    max_context_frames: int = 20,
) -> Stage:
    """One record for each case and action, in a store that also has the dimensions chunk, step and block.

    `targets` maps the names of each step's bf16 tensors to their shapes. `frame` is the tokens and the width
    of one frame of context.
    """
    steps, blocks = (*ROLLOUT, "chunk", "step"), (*ROLLOUT, "chunk", "block")
    frame_tokens, width = named("frame", CONTEXT, frame).values()
    tokens = Ragged(check_count(frame_tokens, "the tokens of a frame") * max_context_frames)
    ours = {
        "timestep": Field(steps, _any_axes("timestep", timestep), "float32", round=True),
        "context": Field(blocks, named("frame", CONTEXT, (tokens, width)), "bfloat16"),
        "context_valid_mask": Field(blocks, {"context_token": tokens}, "bool"),
        "selected_frame_indices": Field(blocks, {"context_frame": Ragged(max_context_frames)}, "int64"),
        "rope_temporal_size": Field(blocks, {}, "int64"),
        "start_rope_start_idx": Field(blocks, {}, "int64"),
        "metadata": Field((*ROLLOUT, "chunk"), dtype="json"),
        "preview": Field(ROLLOUT, dtype="bytes"),
    }
    masks = [f"{name}_mask" for name, field in ours.items() if field.ragged]
    if taken := sorted(targets.keys() & {*ours, *masks, *TEXT_FIELDS}):
        raise UsageError(f"a target cannot be named {taken[0]!r}: samples have that name already")
    theirs = {name: Field(steps, _any_axes(name, shape), "bfloat16") for name, shape in targets.items()}
    return Stage("rollout", per=ROLLOUT, fields=theirs | ours, contract=contract)


def _any_axes(name: str, shape: Sequence[int]) -> dict[str, int | Ragged]:
    return named(name, numbered(name, len(shape)), shape)


def put_text(record: Record, text: Mapping[Label, tuple[Any, Any]]) -> None:
    """Put each block's unpadded (K, V), which are [head, token, head width], and their mask."""
    limit = record.stage.fields["text_valid_mask"].sizes[0]
    shapes = {tuple(tensor.shape) for pair in text.values() for tensor in pair}
    if len(shapes) != 1 or len(shape := next(iter(shapes))) != 3 or shape[1] > limit:
        raise RefusedError(
            f"refused the text of {describe(record.key)}: expected one shape [head, token, head width] with "
            f"at most the limit of {limit} tokens, found {sorted(shapes)}"
        )
    for block, pair in text.items():
        for name, tensor in zip(("k_txt", "v_txt"), pair, strict=True):
            array = from_torch(tensor) if hasattr(tensor, "detach") else tensor
            record.put(name, np.pad(array, [(0, 0), (0, limit - shape[1]), (0, 0)]), block=block)
    record.put("text_valid_mask", np.arange(limit) < shape[1])


def put_chunk(
    record: Record,
    chunk: Label,
    *,
    steps: Mapping[Label, Mapping[str, Any]],
    context: Mapping[Label, Mapping[str, Any]],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Put a chunk: each step's targets and timestep, and each block's `context` with its four companions."""
    fields = record.stage.fields
    frame_tokens = fields["context"].sizes[0] // max(1, fields["selected_frame_indices"].sizes[0])
    try:
        found = {at: (len(x["context"]), x["selected_frame_indices"]) for at, x in context.items()}
        problem = context_problem(found, frame_tokens)
    except KeyError as error:
        problem = f"a block lacks {error}"
    except TypeError as error:
        problem = f"expected a matrix and a list of frame indices for each block ({error})"
    if problem:
        raise RefusedError(f"refused the context of {describe(record.key | {'chunk': chunk})}: {problem}")
    for dimension, cells in (("step", steps), ("block", context)):
        for label, tensors in cells.items():
            for name, tensor in tensors.items():
                record.put(name, tensor, chunk=chunk, **{dimension: label})
    record.put("metadata", {} if metadata is None else metadata, chunk=chunk)


def context_problem(blocks: Mapping[Label, tuple[int, Any]], frame_tokens: int) -> str | None:
    """What is wrong with one chunk's context, given each block's tokens and its frame indices."""
    counts = {}
    for block, (tokens, given) in blocks.items():
        indices = given.tolist() if hasattr(given, "tolist") else list(given)
        counts[block] = len(indices)
        if any(first > second for first, second in itertools.pairwise(indices)):
            return f"the frame indices of block {block} are not sorted: {indices}"
        if tokens != frame_tokens * len(indices):
            return (
                f"block {block} has {tokens} tokens for {len(indices)} frames of {frame_tokens} tokens each"
            )
    if len(set(counts.values())) > 1:
        return f"the blocks disagree on the number of frames: {counts}"
    return None


def put_preview(record: Record, mp4: bytes | None) -> None:
    """Every rollout needs this call once. None says that it has no preview."""
    if mp4 is None:
        record.skip("preview")
    else:
        record.put("preview", mp4)


def rollout_sample(
    store: Store, /, *, block: Any = ..., fields: Sequence[str] | None = None, **key: Any
) -> dict[str, Any]:
    """A Dataset's sample function for keys of case, action and chunk, and of step if one step is wanted.

    It gives the key, and the `fields`: by default the text and all of the rollout but its preview. Without
    `block`, all blocks are read.
    """
    if fields is None:
        fields = [*TEXT_FIELDS, *(x for x in stored_stage(store, "rollout").stage.fields if x != "preview")]
    labels, chosen = key | {"block": block}, [store[name] for name in fields]
    return {x.name: x.at(**{dim: labels.get(dim, ...) for dim in x.dims}) for x in chosen} | key
