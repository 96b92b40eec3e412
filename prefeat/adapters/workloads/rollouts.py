"""Rollouts of an action-conditioned video world model: text K and V, step targets and context prefeatures."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prefeat.common.arrays import from_torch
from prefeat.common.errors import RefusedError
from prefeat.store import Record, Store
from prefeat.store.schema import Key, Label, describe


def put_text(record: Record, text: Mapping[Label, tuple[Any, Any]]) -> None:
    """Put a case's text, padded with zeros to the limit, and its mask.

    Args:
        record: One of a `text_stage`.
        text: Each block's unpadded (K, V), which are [head, token, head width].

    Example:
        put_text(record, {17: (keys, values)})
    """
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
    """Put one chunk of a rollout.

    Args:
        record: One of a `rollout_stage`.
        chunk: Its label.
        steps: For each step, its targets and `timestep` by name.
        context: For each block, its `context`, `context_valid_mask`, `selected_frame_indices`,
            `rope_temporal_size` and `start_rope_start_idx`.
        metadata: Any JSON.

    Example:
        put_chunk(record, 0, steps={0: {"hidden": hidden, "timestep": timestep}}, context={17: seen})
    """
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
            return f"block {block} has {tokens} tokens for {len(indices)} frames of {frame_tokens} each"
    if len(set(counts.values())) > 1:
        return f"the blocks disagree on the number of frames: {counts}"
    return None


def put_preview(record: Record, mp4: bytes | None) -> None:
    """Put a rollout's preview. Every rollout needs this call once.

    Args:
        record: One of a `rollout_stage`.
        mp4: The file's bytes, or None if there is no preview.

    Example:
        put_preview(record, Path("preview.mp4").read_bytes())
    """
    if mp4 is None:
        record.skip("preview")
    else:
        record.put("preview", mp4)


def rollout_keys(store: Store, *, steps: bool = False) -> list[Key]:
    """The case, action and chunk of every chunk that is stored, also where rollouts differ in their chunks.

    Args:
        store: One with a `rollout_stage`.
        steps: Give a key for each step of each chunk.

    Example:
        pf.Dataset(store, rollout_sample, rollout_keys(store, steps=True))
    """
    chunks = store.keys(case=..., action=..., chunk=...)
    present = np.flatnonzero(store["metadata"].at(**chunks.labels).present())
    within: Sequence[Key] = list(store.keys(step=...)) if steps else [{}]
    return [chunks[at] | step for at in present.tolist() for step in within]


def rollout_sample(
    store: Store, /, *, block: Any = ..., fields: Sequence[str] | None = None, **key: Any
) -> dict[str, Any]:
    """A Dataset's sample function for keys of case, action and chunk, and of step if one step is wanted.

    Args:
        store: One with a `text_stage` and a `rollout_stage`.
        block: The one to read. By default all are read, along an axis of their own.
        fields: Their names. By default it is all that the two stages have, but the preview.
        key: The sample's labels, which it gives back with the fields.

    Example:
        pf.Dataset(store, partial(rollout_sample, block=17), rollout_keys(store))
    """
    if fields is None:
        stages = store["text_valid_mask"].stage, store["metadata"].stage
        fields = [name for stage in stages for name in stage.fields if name != "preview"]
    labels, chosen = key | {"block": block}, [store[name] for name in fields]
    return {x.name: x.at(**{dim: labels.get(dim, ...) for dim in x.dims}) for x in chosen} | key
