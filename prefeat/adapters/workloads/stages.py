"""The workloads' schemas. Writers declare them, and imports take their dimensions and axes from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError
from prefeat.store.schema import Field, Ragged, Stage

_LATENT = ("frame", "channel", "row", "column")
_HIDDEN = ("token", "width")
_CONTEXT = ("context_token", "context_width")


def _named(what: str, names: Sequence[str], shape: Sequence[int | Ragged]) -> dict[str, int | Ragged]:
    if not isinstance(shape, Sequence) or len(shape) != len(names):
        raise UsageError(f"{what} takes a shape of {list(names)}, not {shape!r}")
    return dict(zip(names, shape, strict=True))


def numbered(field: str, shape: Sequence[int | Ragged]) -> dict[str, int | Ragged]:
    """The axes of a tensor of which only the shape is known."""
    return {f"{field[:56]}_axis{place}": size for place, size in enumerate(shape)}


def text_stage(*, contract: Mapping[str, Any], shape: Sequence[int] = (16, 2048, 128)) -> Stage:
    """The text K and V of rollouts: one record for each case, in a store that also has the dimension block.

    Args:
        contract: JSON that says what produced the values.
        shape: The heads, the limit on tokens, and a head's width.

    Example:
        store.writer(text_stage(contract={"model": "my-world-model"}, shape=(16, 2048, 128)))
    """
    text = Field(("case", "block"), _named("shape", ("head", "text_token", "head_width"), shape), "bfloat16")
    fields = {
        "k_txt": text,
        "v_txt": text,
        "text_valid_mask": Field("case", {"text_token": shape[1]}, "bool"),
    }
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

    Args:
        contract: JSON that says what produced the values.
        targets: The shape of each of a step's bf16 tensors, by its name.
        timestep: The shape of a step's timestep.
        frame: The tokens and the width of one frame of context.
        max_context_frames: The most frames that a context may have.

    Example:
        store.writer(rollout_stage(contract={"model": "my-world-model"}, targets={"hidden": (6240, 2048)}))
    """
    per = ("case", "action")
    steps, blocks = (*per, "chunk", "step"), (*per, "chunk", "block")
    frame_tokens, width = _named("frame", _CONTEXT, frame).values()
    tokens = Ragged(check_count(frame_tokens, "the tokens of a frame") * max_context_frames)
    ours = {
        "timestep": Field(steps, numbered("timestep", timestep), "float32", round=True),
        "context": Field(blocks, _named("frame", _CONTEXT, (tokens, width)), "bfloat16"),
        "context_valid_mask": Field(blocks, {"context_token": tokens}, "bool"),
        "selected_frame_indices": Field(blocks, {"context_frame": Ragged(max_context_frames)}, "int64"),
        "rope_temporal_size": Field(blocks, {}, "int64"),
        "start_rope_start_idx": Field(blocks, {}, "int64"),
        "metadata": Field((*per, "chunk"), dtype="json"),
        "preview": Field(per, dtype="bytes"),
    }
    masks = [f"{name}_mask" for name, field in ours.items() if field.ragged]
    if taken := sorted(targets.keys() & {*ours, *masks, *text_stage(contract={}).fields}):
        raise UsageError(f"a target cannot be named {taken[0]!r}: samples have that name already")
    theirs = {name: Field(steps, numbered(name, shape), "bfloat16") for name, shape in targets.items()}
    return Stage("rollout", per=per, fields=theirs | ours, contract=contract)


def trajectory_stage(
    *,
    contract: Mapping[str, Any],
    hidden: Sequence[int] = (4680, 1536),
    flow: Sequence[int] = (3, 16, 60, 104),
) -> Stage:
    """One record for each case, in a store with the dimensions case, chunk and step.

    Its field `source` takes the case itself, as `read_cases` gives it, which binds the targets to it.

    Args:
        contract: JSON that says what produced the values.
        hidden: A step's tokens and width.
        flow: A step's frames, channels, rows and columns.

    Example:
        store.writer(trajectory_stage(contract={"model": "my-video-model"}), inputs=cases_by_id)
    """
    steps = ("case", "chunk", "step")
    fields = {
        "hidden": Field(steps, _named("hidden", _HIDDEN, hidden), "bfloat16"),
        "flow": Field(steps, _named("flow", _LATENT, flow), "bfloat16"),
        "timestep": Field(steps, {"frame": flow[0]}, "float32", round=True),
        "source": Field("case", dtype="json"),
    }
    return Stage("trajectory", per="case", fields=fields, contract=contract)


def decision_stage(*, contract: Mapping[str, Any], width: int, max_rows: int = 4096) -> Stage:
    """One record for each example, in a store whose dimension `case` has the examples' ids, in order.

    Args:
        contract: JSON that says what produced the values.
        width: That of the features.
        max_rows: The most rows that an example may have.

    Example:
        store.writer(decision_stage(contract={"model": "my-language-model"}, width=2048))
    """
    feats = Field("case", {"row": Ragged(max_rows), "width": width}, "float16", round=True)
    fields = {"feats": feats, "example": Field("case", dtype="json")}
    return Stage("decisions", per="case", fields=fields, contract=contract)


def predictor_stage(
    *,
    contract: Mapping[str, Any],
    latent: Sequence[int] = (3, 16, 60, 104),
    hidden: Sequence[int] = (4680, 1536),
    prefeature: Sequence[int] | None = None,
    cross: Sequence[int] = (512, 12, 128),
    timestep_dtype: str = "float32",
) -> Stage:
    """One record for each prompt, in a store with the dimensions prompt, chunk, step and block.

    Chunks and steps count from 0.

    Args:
        contract: JSON that says what produced the values.
        latent: The frames, channels, rows and columns of a step's noisy latent and flow.
        hidden: A step's tokens and width.
        prefeature: The shape of one chunk's, by default that of `hidden`.
        cross: The tokens, heads and head width of the text K and V.
        timestep_dtype: "float32" or "int64".

    Example:
        store.writer(predictor_stage(contract={"model": "my-video-model"}))
    """
    if timestep_dtype not in ("float32", "int64"):
        raise UsageError(f"timesteps are 'float32' or 'int64', not {timestep_dtype!r}")
    steps, latents = ("prompt", "chunk", "step"), _named("latent", _LATENT, latent)
    clean = hidden if prefeature is None else prefeature
    clean_axes = _named("prefeature", ("prefeature_token", "prefeature_width"), clean)
    text = Field(
        ("prompt", "block"), _named("cross", ("text_token", "head", "head_width"), cross), "bfloat16"
    )
    fields = {
        "noisy_latent": Field(steps, latents, "bfloat16"),
        "timestep": Field(steps, {"frame": latent[0]}, timestep_dtype, round=True),
        "hidden": Field(steps, _named("hidden", _HIDDEN, hidden), "bfloat16"),
        "flow": Field(steps, latents, "bfloat16"),
        "prefeature": Field(("prompt", "chunk", "block"), clean_axes, "bfloat16"),
        "cross_k": text,
        "cross_v": text,
    }
    return Stage("predictor", per="prompt", fields=fields, contract=contract)
