"""What the image and video teachers share: from frames to pixels to block outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, UsageError
from prefeat.processing.models.base import ModelTeacher, split_by
from prefeat.processing.models.preparing.crops import Crops
from prefeat.processing.models.preparing.preprocessing import Preprocessing
from prefeat.processing.models.taps import BLOCK_FIELD
from prefeat.processing.teacher import Row
from prefeat.store.schema import Ragged, Stage

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from prefeat.store import Record

# The pixels that one token of a diffusion transformer covers: 8 for the autoencoder, times a patch of 2.
_CELL = 16


class VisionTeacher(ModelTeacher):
    """A field holds an image's or a clip's values, or those of a clip's frames along the axis `frame`."""

    columns = ("media",)
    _modality = "vision"

    def load(self, device: str) -> None:
        import torch

        trial = torch.zeros(1, *self._input_shapes[0][-self._pass_axes :])
        self._loaded = self._load_network(device, lambda network: network(trial, **self._forward))

    def features(self, batch: Sequence[Tensor]) -> Tensor:
        """From pixels to the teacher's only field, on the model's device and before rounding to `dtype`.

        That is [batch, block, ...] for `hidden`, and [batch, ...] for any other.
        """
        return self._run(batch)[self._only_word()]

    def put(self, record: Record, features: Tensor) -> None:
        """Put one item of the result of `features` into its record."""
        self._put([record], {self._only_word(): features[None]})

    def extract(self, batch: Sequence[Tensor], records: Sequence[Record]) -> None:
        for places in split_by(pixels.shape for pixels in batch):
            self._put([records[at] for at in places], self._run([batch[at] for at in places]))

    def _plan(self, *, frames: int | None, tokens: int | None, crops: Crops | None = None) -> None:
        """Work out the shapes and the contract, for clips of `frames` frames or for single images."""
        whole_clips = self._outline.kind == "video"
        self._preprocessing, self._crops = Preprocessing(self._checkpoint, video=whole_clips), crops
        self._forward: dict[str, bool] = {}
        sizes = [self._preprocessing.crop] if crops is None else self._plan_crops(crops)
        self._input_shapes = [(3, *size) if frames is None else (frames, 3, *size) for size in sizes]
        self._pass_axes = 4 if whole_clips else 3
        found = [
            self._survey(pixels=shape[-self._pass_axes :], **self._forward) for shape in self._input_shapes
        ]
        shapes = found[0] if len(found) == 1 else self._ragged(found, tokens)
        self._kept = {} if tokens is None else self._spaced(check_count(tokens, "tokens"), shapes)
        self._shapes = shapes | {word: [len(kept), shapes[word][-1]] for word, kept in self._kept.items()}
        self._leading = {} if frames is None or whole_clips else {"frame": frames}
        self._contract = self._describe_model() | {
            "preprocessing": self._preprocessing.description,
            "tokens": {"evenly_spaced": tokens} if self._kept else "all",
        }
        if crops is not None:
            resizing = {"resize": sizes, "crop": sizes[0] if len(sizes) == 1 else None, "resample": "bicubic"}
            self._contract["preprocessing"] = self._preprocessing.description | resizing
            self._contract["crops"] = crops.describe()

    def _plan_crops(self, crops: Crops) -> list[Sequence[int]]:
        """The model's input size for each bucket. As in REPA, a patch of 14 stands for 16 pixels."""
        config = self._checkpoint.config
        patch = config.get("vision_config", config).get("patch_size")
        scale = Fraction(1)
        if isinstance(patch, int):
            self._forward = {"interpolate_pos_encoding": True}
            scale = Fraction(patch, _CELL) if _CELL % patch and patch % _CELL else scale
            crops.require_multiples(int(patch / scale), f"{self._checkpoint.name} takes whole patches")
        self.dimensions = {**self.dimensions, **crops.dimensions}
        self._per = (*self._per, *crops.dimensions)
        self._sizes = {bucket: [int(side * scale) for side in bucket] for bucket in crops.buckets}
        return list(self._sizes.values())

    def _ragged(self, found: Sequence[Mapping[str, list[int]]], tokens: int | None) -> dict[str, Any]:
        """One shape for each field that holds those of all buckets."""
        if tokens is not None:
            raise UsageError("tokens needs one shape for all pictures. Give max_aspect=1, or leave it out.")
        shapes = {}
        for word, (*tokens_axis, width) in found[0].items():
            if any(other[word][-1] != width for other in found):
                raise UsageError(f"The width of {word} would vary with a picture's shape. Give max_aspect=1.")
            shapes[word] = [*(Ragged(max(other[word][0] for other in found)) for _ in tokens_axis), width]
        return shapes

    def _stage_with(self, decoder: dict[str, Any]) -> Stage:
        fields = self._tap_fields(self._shapes, self._leading)
        return self._make_stage(fields, self._contract | {"decoder": decoder})

    def _pixels(self, frames: NDArray[Any] | Image, row: Row) -> Tensor:
        if self._crops is None:
            return self._preprocessing(frames, row["media"])
        cropped = self._crops.take(frames, row)
        return self._preprocessing(cropped.pixels, size=self._sizes[cropped.crop[2:]])

    def _only_word(self) -> str:
        if len(self._shapes) > 1:
            raise UsageError(f"This takes a teacher with one field, and this one has {list(self._shapes)}.")
        return next(iter(self._shapes))

    def _spaced(self, tokens: int, shapes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
        """The places of the tokens that are kept, for each field that has more."""
        counts = {word: shape[0] for word, shape in shapes.items() if len(shape) > 1}
        if self._taps.pool or not counts:
            raise UsageError("tokens chooses among a record's tokens, but only single vectors are stored.")
        if tokens > (fewest := min(counts.values())):
            raise UsageError(
                f"tokens is {tokens}, but {self._checkpoint.name} gives only {fewest} for this input."
            )
        return {
            word: [round(place) for place in np.linspace(0, count - 1, tokens)]
            for word, count in counts.items()
            if count > tokens
        }

    def _run(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        import torch

        from prefeat.processing.models.outputs.network import upload

        shapes = {tuple(pixels.shape) for pixels in batch}
        if len(shapes) != 1 or not shapes.issubset(self._input_shapes):
            expected, found = (" or ".join(map(str, each)) for each in (self._input_shapes, shapes))
            raise UsageError(f"Expected pixels of shape {expected}, all alike; found {found}.")
        pixels = torch.stack(list(batch)).flatten(0, -self._pass_axes - 1)
        results = self._network(pixels, **self._forward)
        for word, kept in self._kept.items():
            results[word] = results[word].index_select(-2, upload(torch.tensor(kept), results[word].device))
        for word in results if self._leading else ():
            by_frame = results[word].unflatten(0, (len(batch), -1))
            results[word] = by_frame.transpose(1, 2) if self.blocks and word == BLOCK_FIELD else by_frame
        return results


def check_versions(stage: Stage, found: Mapping[str, str]) -> None:
    """Refuse to decode for `stage` with other libraries than its contract names, as a remote worker might."""
    expected = stage.contract["decoder"]["versions"]
    if dict(expected) != dict(found):
        raise ContractError(
            f"The stage {stage.name!r} is decoded with {dict(expected)}, but this machine has {dict(found)}. "
            "Install the same versions everywhere."
        )
