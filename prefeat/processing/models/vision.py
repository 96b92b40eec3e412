"""What the image and video teachers share: from frames to pixels to block outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, InputError, UsageError
from prefeat.processing.models.base import ModelTeacher
from prefeat.processing.models.preparing.preprocessing import Preprocessing
from prefeat.processing.models.survey import output_shapes
from prefeat.store.schema import Stage

if TYPE_CHECKING:
    from torch import Tensor

    from prefeat.processing.models.outputs.network import Network
    from prefeat.store import Record

# Bounds the activations when an image model gets every frame of several long clips.
_FRAMES_PER_PASS = 32


class VisionTeacher(ModelTeacher):
    """Stores `hidden`: [token, width] for an image or a clip, [frame, token, width] for a clip's frames."""

    columns = ("media",)
    _modality = "vision"

    def load(self, device: str) -> None:
        import torch

        network = self._load_network(device)
        network.check_missing(lambda: self._run(network, torch.zeros(1, *self._pass_shape)))
        self._loaded = network

    def features(self, batch: Sequence[Tensor]) -> Tensor:
        """From pixels to [batch, block, *axes of `hidden`], in the model's device and precision."""
        import torch

        for pixels in batch:
            if tuple(pixels.shape) != self._input_shape:
                raise UsageError(
                    f"Expected pixels of shape {self._input_shape}, found {tuple(pixels.shape)}."
                )
        passes = torch.stack(list(batch)).view(-1, *self._pass_shape).split(_FRAMES_PER_PASS)
        outputs = torch.cat([torch.stack(self._run(self._network, pixels), dim=1) for pixels in passes])
        return outputs.unflatten(0, (len(batch), -1)).transpose(1, 2) if "frame" in self._axes else outputs

    def put(self, record: Record, features: Tensor) -> None:
        """Put one item of the result of `features` into its record."""
        self._put_blocks(record, "hidden", features)

    def extract(self, batch: Sequence[Tensor], records: Sequence[Record]) -> None:
        for record, features in zip(records, self.features(batch), strict=True):
            self.put(record, features)

    def _plan(self, *, frames: int | None, tokens: int | None) -> None:
        """Work out the shapes and the contract, for clips of `frames` frames or for single images."""
        whole_clips = self._outline.kind == "video"
        self._preprocessing = Preprocessing(self._checkpoint, video=whole_clips)
        picture = (3, *self._preprocessing.crop)
        self._input_shape = picture if frames is None else (frames, *picture)
        self._pass_shape = self._input_shape if whole_clips else picture
        count, width = self._output_shape()
        self._kept = None if tokens is None else self._spaced(check_count(tokens, "tokens"), count)
        self._axes = {} if frames is None or whole_clips else {"frame": frames}
        self._axes |= {"token": count if self._kept is None else len(self._kept), "width": width}
        self._contract = self._describe_model() | {
            "preprocessing": self._preprocessing.description,
            "tokens": "all" if self._kept is None else {"evenly_spaced": len(self._kept)},
        }

    def _stage_with(self, decoder: dict[str, Any]) -> Stage:
        return self._make_stage(
            {"hidden": self._block_field(self._axes)}, self._contract | {"decoder": decoder}
        )

    def _pixels(self, frames: NDArray[Any], path: object) -> Tensor:
        try:
            return self._preprocessing(frames)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def _output_shape(self) -> list[int]:
        shapes = output_shapes(self._checkpoint, self._pass_shape)
        chosen = {block: shapes[block] for block in self.blocks}
        if len(set(map(tuple, chosen.values()))) > 1:
            raise UsageError(
                f"These blocks of {self._checkpoint.name} differ in [token, width]: {chosen}. "
                "A field has one shape, so build each in a stage of its own."
            )
        return shapes[self.blocks[0]]

    def _spaced(self, tokens: int, count: int) -> list[int] | None:
        if tokens > count:
            raise UsageError(
                f"tokens is {tokens}, but {self._checkpoint.name} gives only {count} for this input."
            )
        return None if tokens == count else [round(place) for place in np.linspace(0, count - 1, tokens)]

    def _run(self, network: Network, pixels: Tensor) -> list[Tensor]:
        outputs = network(pixels.to(network.device, network.dtype))
        return outputs if self._kept is None else [output[:, self._kept] for output in outputs]


def check_versions(stage: Stage, found: Mapping[str, str]) -> None:
    """Refuse to decode for `stage` with other libraries than its contract names, as a remote worker might."""
    expected = stage.contract["decoder"]["versions"]
    if dict(expected) != dict(found):
        raise ContractError(
            f"The stage {stage.name!r} is decoded with {dict(expected)}, but this machine has {dict(found)}. "
            "Install the same versions everywhere."
        )
