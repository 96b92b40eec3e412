"""The teachers that store a diffusers autoencoder's latents of images and of video clips."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.errors import UsageError
from prefeat.processing.models.base import FLOATS, NamedTeacher, check_choice, split_by
from prefeat.processing.models.loading.files import Files
from prefeat.processing.models.preparing import pictures
from prefeat.processing.models.preparing.crops import Cropped, pop_crops
from prefeat.processing.models.survey import remembered
from prefeat.processing.models.vision import check_versions
from prefeat.processing.teacher import Row
from prefeat.processing.video import Clips
from prefeat.store import put_batch
from prefeat.store.schema import Ragged

if TYPE_CHECKING:
    from prefeat.store import Record

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_CLIP_OPTIONS = ("start", "clips", "fps", "stride", "spread", "stream", "rotate", "strict")


def is_autoencoder(model: str | os.PathLike[str], revision: str | None = None) -> bool:
    """Whether this is a model of diffusers, or a pipeline that has an autoencoder."""
    files = Files(model, revision=revision)
    return "vae" in files.settings("model_index.json") or "_class_name" in files.settings("config.json")


class _Latents(NamedTeacher):
    """An image is a clip of one frame, whose fields lack the axis `frame`."""

    columns = ("media",)

    def __init__(
        self,
        model: str | os.PathLike[str],
        frames: int | None,
        decoder: dict[str, Any],
        *,
        precision: str = "float32",
        revision: str | None = None,
        **options: Any,
    ) -> None:
        if (crops := pop_crops(options)) is None:
            raise UsageError(
                "Latents need the size of their crops, such as --resolution 512 (resolution=512)."
            )
        super().__init__(**options)
        self.precision = check_choice(precision, "precision", FLOATS)
        self._crops, self._has_frames, self._encoder = crops, frames is not None, None
        self.dimensions = {**self.dimensions, **crops.dimensions}
        self._per = ("case", *self.dimensions)
        self._files = files = Files(model, revision=revision)
        self._folder = "vae/" if files.has("model_index.json") else ""
        self._config = self._read_config()
        question = {"config": self._config, "frames": frames or 1, "side": crops.resolution}
        found = remembered(_survey, files, question | {"diffusers": version("diffusers")})
        fields = {
            word: self._case_field(self._axes(*shape), self.dtype, round=True)
            for word, shape in found["shapes"].items()
        }
        fields["crop"] = self._case_field({"box": 4}, "int32")
        fields["original_size"] = self._case_field({"side": 2}, "int32")
        names = files.weight_files(self._folder + _WEIGHTS)
        weights = {"weights_sha256": files.pin(names)}
        contract = weights | {
            "config": self._config,
            "precision": self.precision,
            "scaling": found["scaling"] | remembered(_read_scaling, files, weights | {"files": names}),
            "crops": crops.describe(),
            "decoder": decoder | {"versions": self._versions()},
        }
        self.stage = self._make_stage(fields, contract)

    def __getstate__(self) -> dict[str, Any]:
        """A copy sent to another process carries no weights."""
        return self.__dict__ | {"_encoder": None}

    def load(self, device: str) -> None:
        from prefeat.processing.models.loading.autoencoder import load_encoder

        check_versions(self.stage, self._versions())
        self._encoder = load_encoder(
            self._files, self._folder, self._config, precision=self.precision, device=device
        )

    def group(self, row: Row) -> Hashable:
        """The row's bucket."""
        return self._crops.group(lambda: self._size(row))

    def extract(self, batch: Sequence[Cropped], records: Sequence[Record]) -> None:
        import torch

        from prefeat.processing.models.loading.autoencoder import encode
        from prefeat.processing.models.outputs.network import upload

        if (encoder := self._encoder) is None:
            raise UsageError("The teacher's model is not loaded. Call load(device) first.")
        for places in split_by(item.pixels.shape for item in batch):
            pixels = upload(torch.from_numpy(np.stack([batch[at].pixels for at in places])), encoder.device)
            signed = (pixels.permute(0, 4, 1, 2, 3) / 255 * 2 - 1).to(getattr(torch, self.precision))
            for word, values in encode(encoder, signed).items():
                cells = values if self._has_frames else values[:, :, 0]
                put_batch([records[at] for at in places], self.name(word), cells)
        for word in ("crop", "original_size"):
            put_batch(records, self.name(word), np.array([getattr(item, word) for item in batch], np.int32))

    @abstractmethod
    def prepare(self, row: Row) -> Cropped:
        """The row's crop, as uint8: a quarter of the bytes to send to the device."""

    @abstractmethod
    def _size(self, row: Row) -> tuple[int, int]: ...

    def _versions(self) -> dict[str, str]:
        return pictures.decoder_versions()

    def _read_config(self) -> dict[str, Any]:
        name = f"{self._folder}config.json"
        self._files.fetch([name])
        config = self._files.settings(name)
        if "_class_name" not in config:
            raise UsageError(
                f"{self._files.name} is no diffusers model: expected a {name} with a _class_name."
            )
        if config.get("quantization_config"):
            raise UsageError(f"The model {self._files.name} is quantised. Use its plain weights.")
        return {key: value for key, value in config.items() if key == "_class_name" or key[:1] != "_"}

    def _axes(self, channels: int, frames: int, height: int, width: int) -> dict[str, int | Ragged]:
        """From a square's latent shape to the axes that hold every bucket's."""
        factor = round(self._crops.resolution / height)
        self._crops.require_multiples(factor, f"{self._files.name} gives a latent for each {factor} pixels")
        longest = max(map(max, self._crops.buckets)) // factor
        side = longest if len(self._crops.buckets) == 1 else Ragged(longest)
        return {
            "channel": channels,
            **({"frame": frames} if self._has_frames else {}),
            "height": side,
            "width": side,
        }


class LatentTeacher(_Latents):
    """Stores an autoencoder's posterior for each image, cropped to an aspect-ratio bucket.

    The fields are `latent` (the mean, unscaled) and `latent_std`, both [channel, height, width], `crop` and
    `original_size`. The contract's `scaling` has the factors that a trainer applies.

    Args:
        model: A diffusers autoencoder, or a pipeline that has one: a hub name or a folder.
        resolution: A bucket holds about as many pixels as a square with this side.
        bucket_step: A bucket's sides are multiples of it. By default it is 64, or the largest factor
            of 64 that divides `resolution`.
        max_aspect: The longest bucket is at most this many times as long as wide. 1 gives only squares.
        flip: Store the mirrored crop too, as a second record along the dimension `flip`.
        options: `dtype`, `keep_bits`, `precision`, `stage`, `batch_size` and `revision`, as for other models.

    Example:
        pf.LatentTeacher("stabilityai/sd-vae-ft-mse", resolution=512, flip=True)
    """

    suffixes = pictures.IMAGE_SUFFIXES
    batch_size = 8

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, None, pictures.DECODER, **options)

    def edition(self, row: Row) -> str:
        return pictures.picture_edition(row["media"])

    def prepare(self, row: Row) -> Cropped:
        return self._crops.take(pictures.read_picture(row["media"]), row)

    def _size(self, row: Row) -> tuple[int, int]:
        return pictures.picture_size(row["media"])


class VideoLatentTeacher(_Latents):
    """Stores the fields of `LatentTeacher` for clips of videos, as [channel, frame, height, width].

    A video autoencoder takes the whole clip, and an image autoencoder each frame.

    Args:
        model: As for `LatentTeacher`.
        frames: How many in a clip.
        options: Those of `LatentTeacher`, and `start`, `clips`, `fps`, `stride`, `spread`, `stream`,
            `rotate` and `strict` as for `VideoTeacher`.

    Example:
        pf.VideoLatentTeacher("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", resolution=512, frames=49, fps=16, clips=4)
    """

    suffixes = Clips.suffixes

    def __init__(self, model: str | os.PathLike[str], *, frames: int = 49, **options: Any) -> None:
        self._clips = Clips(frames, **{name: options.pop(name) for name in _CLIP_OPTIONS if name in options})
        self.optional_columns, self.dimensions = self._clips.optional_columns, self._clips.dimensions
        super().__init__(model, self._clips.frames, self._clips.contract, **options)

    def prepare(self, row: Row) -> Cropped:
        """Each frame is cropped as it is decoded, so the clip is never held at its full size."""
        taken: list[Cropped] = []

        def crop(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
            taken[:] = [self._crops.take(frame, row)]
            return taken[0].pixels

        pixels = self._clips.read(row, crop).frames
        return taken[0]._replace(pixels=pixels)

    def _size(self, row: Row) -> tuple[int, int]:
        return self._clips.size(row)

    def _versions(self) -> dict[str, str]:
        return super()._versions() | self._clips.versions()


def _survey(files: Files, question: dict[str, Any]) -> Any:
    from prefeat.processing.models.loading.autoencoder import survey

    return survey(files, question)


def _read_scaling(files: Files, question: dict[str, Any]) -> Any:
    from prefeat.processing.models.loading.autoencoder import read_scaling

    return read_scaling(files, question)
