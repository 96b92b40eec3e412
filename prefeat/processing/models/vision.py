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
from prefeat.processing.models.taps import BLOCK_FIELD
from prefeat.store.schema import Stage

if TYPE_CHECKING:
    from torch import Tensor

    from prefeat.store import Record


class VisionTeacher(ModelTeacher):
    """A field holds an image's or a clip's values, or those of a clip's frames along the axis `frame`."""

    columns = ("media",)
    _modality = "vision"

    def load(self, device: str) -> None:
        import torch

        trial = torch.zeros(1, *self._pass_shape)
        self._loaded = self._load_network(device, lambda network: network(trial))

    def features(self, batch: Sequence[Tensor]) -> Tensor:
        """From pixels to the teacher's only field, on the model's device and before rounding to `dtype`.

        That is [batch, block, ...] for `hidden`, and [batch, ...] for any other.
        """
        return self._run(batch)[self._only_word()]

    def put(self, record: Record, features: Tensor) -> None:
        """Put one item of the result of `features` into its record."""
        self._put([record], {self._only_word(): features[None]})

    def extract(self, batch: Sequence[Tensor], records: Sequence[Record]) -> None:
        self._put(records, self._run(batch))

    def _plan(self, *, frames: int | None, tokens: int | None) -> None:
        """Work out the shapes and the contract, for clips of `frames` frames or for single images."""
        whole_clips = self._outline.kind == "video"
        self._preprocessing = Preprocessing(self._checkpoint, video=whole_clips)
        picture = (3, *self._preprocessing.crop)
        self._input_shape = picture if frames is None else (frames, *picture)
        self._pass_shape = self._input_shape if whole_clips else picture
        shapes = self._survey(pixels=self._pass_shape)
        self._kept = {} if tokens is None else self._spaced(check_count(tokens, "tokens"), shapes)
        self._shapes = shapes | {word: [len(kept), shapes[word][-1]] for word, kept in self._kept.items()}
        self._leading = {} if frames is None or whole_clips else {"frame": frames}
        self._contract = self._describe_model() | {
            "preprocessing": self._preprocessing.description,
            "tokens": {"evenly_spaced": tokens} if self._kept else "all",
        }

    def _stage_with(self, decoder: dict[str, Any]) -> Stage:
        fields = self._tap_fields(self._shapes, self._leading)
        return self._make_stage(fields, self._contract | {"decoder": decoder})

    def _pixels(self, frames: NDArray[Any], path: object) -> Tensor:
        try:
            return self._preprocessing(frames)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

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

        for pixels in batch:
            if tuple(pixels.shape) != self._input_shape:
                raise UsageError(
                    f"Expected pixels of shape {self._input_shape}, found {tuple(pixels.shape)}."
                )
        results = self._network(torch.stack(list(batch)).view(-1, *self._pass_shape))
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
