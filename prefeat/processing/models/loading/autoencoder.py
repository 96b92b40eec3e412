"""Make a diffusers autoencoder, with or without its weights, and run its encoder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import diffusers
import torch
from diffusers.utils import logging
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.files import Files

_SCALING_SETTINGS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
_SCALING_WEIGHTS = ("latents_mean", "latents_std", "bn.running_mean", "bn.running_var")
# One pass of an image autoencoder over all of a clip would take tens of gigabytes.
_FRAMES_OF_A_CLIP_PER_PASS = 8


def encode(model: Any, pixels: Tensor) -> dict[str, Tensor]:
    """From [batch, 3, frame, height, width] in [-1, 1] to fields with the same axes."""
    if any(isinstance(module, nn.Conv3d) for module in model.encoder.modules()):
        return _posterior(model, pixels.contiguous())
    # Frames keep their channels last in memory, where convolutions are faster.
    parts = pixels.split(_FRAMES_OF_A_CLIP_PER_PASS, dim=2)
    found = [_posterior(model, part.transpose(1, 2).flatten(0, 1)) for part in parts]
    return {
        word: torch.cat([part[word].unflatten(0, (len(pixels), -1)) for part in found], 1).transpose(1, 2)
        for word in found[0]
    }


def _posterior(model: Any, pixels: Tensor) -> dict[str, Tensor]:
    """Some autoencoders give a point and no distribution."""
    found = model.encode(pixels)[0]
    return {"latent": found} if isinstance(found, Tensor) else {"latent": found.mean, "latent_std": found.std}


def survey(files: Files, question: dict[str, Any]) -> dict[str, Any]:
    """Each field's [channel, frame, height, width] for a square clip, and the settings that scale latents."""
    config, frames, side = question["config"], question["frames"], question["side"]
    with _using(files, f"encode {frames} frame(s) of {side}x{side}"), torch.device("meta"), torch.no_grad():
        model = _model_class(files, config).from_config(config).eval()

        def trace(count: int) -> dict[str, list[int]]:
            fields = encode(model, torch.empty(1, 3, count, side, side))
            return {word: list(values.shape[1:]) for word, values in fields.items()}

        shapes, shorter = trace(frames), None
        with suppress(RuntimeError):
            shorter = trace(frames - 1) if frames > 1 else None
    if shorter == shapes:
        raise UsageError(
            f"{files.name} gives no more latents for {frames} frames than for {frames - 1}. frames must be "
            "one more than a multiple of its compression in time, such as 17, 49 or 81."
        )
    scaling = {key: model.config[key] for key in _SCALING_SETTINGS if model.config.get(key) is not None}
    return {"shapes": shapes, "scaling": scaling}


def read_scaling(files: Files, question: dict[str, Any]) -> dict[str, list[float]]:
    """The statistics that some autoencoders keep among their weights."""
    found = {}
    for name in question["files"]:
        with _using(files, "load it"), safe_open(files.folder / name, "pt") as weights:
            for key in set(weights.keys()).intersection(_SCALING_WEIGHTS):
                found[key] = weights.get_tensor(key).flatten().tolist()
    return found


def load_encoder(files: Files, folder: str, config: dict[str, Any], *, precision: str, device: str) -> Any:
    """The autoencoder without its decoder, with weights that go straight to the device."""
    files.verify()
    with _using(files, "load it"):
        try:
            model = _model_class(files, config).from_pretrained(
                files.folder / folder,
                torch_dtype=getattr(torch, precision),
                use_safetensors=True,
                device_map={"": "cuda" if device == "auto" else device},
            )
        except NotImplementedError as error:  # diffusers leaves such weights on the meta device.
            raise UsageError(
                f"The checkpoint of {files.name} lacks weights that its config names."
            ) from error
    files.verify()
    for name, weight in model.named_parameters():
        if name.startswith("decoder."):  # The modules stay, since some autoencoders count them at each call.
            weight.data = weight.new_empty(0)
    return model.eval().requires_grad_(False)


def _model_class(files: Files, config: dict[str, Any]) -> Any:
    found = getattr(diffusers, config["_class_name"], None)
    if not (isinstance(found, type) and issubclass(found, nn.Module) and hasattr(found, "encode")):
        raise UsageError(
            f"{files.name} is a {config['_class_name']}, which is no autoencoder of diffusers "
            f"{diffusers.__version__}."
        )
    return found


@contextmanager
def _using(files: Files, aim: str) -> Iterator[None]:
    """Silence diffusers' advice, and name its failures."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (UsageError, torch.OutOfMemoryError):
        raise
    except (
        AttributeError,
        ImportError,
        OSError,
        RuntimeError,
        SafetensorError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(f"The autoencoder {files.name}: diffusers cannot {aim}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
