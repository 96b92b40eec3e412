"""Make a model's own Pillow image processor, and describe it for a contract.

transformers' other processors need torchvision and give other pixels. A contract must not depend on what is
installed, so they are never used.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from transformers.image_processing_backends import PilBackend
from transformers.image_transforms import get_resize_output_image_size
from transformers.image_utils import SizeDict

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint

_TYPE_KEYS = ("video_processor_type", "image_processor_type", "feature_extractor_type")
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
# These exist only on torchvision. Each is a Pillow processor with torch's resize and other defaults.
_STAND_INS: dict[str, tuple[str, dict[str, Any]]] = {
    "DINOv3ViT": ("ViT", _IMAGENET | {"resizer": "torch-float"}),
    "VideoMAEVideoProcessor": ("VideoMAE", {"resizer": "torch"}),
    "VJEPA2VideoProcessor": ("VideoMAE", _IMAGENET | {"resizer": "torch", "crop_size": 256}),
}
# These only resize, crop and normalise, so the numbers in `describe` say all that they do.
_PLAIN = ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "Siglip", "VideoMAE", "ViT")
_PLAIN_SIZES = (["shortest_edge"], ["height", "width"])
_TRIALS = ((90, 30), (40, 60))


class _Backend(PilBackend):
    """The steps under a processor's own rules: without float64 copies, and with a resize for float frames."""

    resizer = "pillow"
    """Whose antialiased resize to use: "pillow", "torch", or "torch-float" for no rounding."""

    def resize(self, image: NDArray[Any], size: Any, resample: Any = 2, *args: Any, **kwargs: Any) -> Any:
        if self.resizer == "pillow" and image.dtype == np.uint8:
            return super().resize(image, size, resample, *args, **kwargs)
        wanted = size.shortest_edge or (size.height, size.width)
        shape = get_resize_output_image_size(image, wanted, False, size.longest_edge, "channels_first")
        if self.resizer == "pillow":  # It has floats only in one channel. Overshoot is clipped, as for uint8.
            planes = [Image.fromarray(plane).resize(shape[::-1], resample) for plane in image]
            return np.array(planes).clip(0, 255)
        frame = np.require(image.transpose(1, 2, 0), None if self.resizer == "torch" else "f4", ["C", "W"])
        batch, mode = (
            torch.from_numpy(frame[None]).permute(0, 3, 1, 2),
            Image.Resampling(resample).name.lower(),
        )
        return torch.nn.functional.interpolate(batch, shape, mode=mode, antialias=True)[0].numpy()

    def rescale(self, image: NDArray[Any], scale: float, *args: Any, **kwargs: Any) -> Any:
        return np.multiply(image, scale, dtype=np.float32, order="C")

    def normalize(self, image: NDArray[Any], mean: Any, std: Any, *args: Any, **kwargs: Any) -> Any:
        centred = image - np.array(mean, np.float32).reshape(-1, 1, 1)
        return np.divide(centred, np.array(std, np.float32).reshape(-1, 1, 1), out=centred)


def make_processor(settings: dict[str, Any], model_type: str) -> Any:
    """The processor that `settings` name. Old files name none, and the model's type tells."""
    if not (name := next(filter(None, map(settings.get, _TYPE_KEYS)), None)):
        classes: Any = transformers.IMAGE_PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[model_type]]
        name = classes["pil"].__name__
    name = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
    family, defaults = _STAND_INS.get(name, (name, {}))
    if (own := getattr(transformers, f"{family}ImageProcessorPil", None)) is None:
        raise ValueError(f"transformers has no Pillow form of the processor {name}")
    processor = type(family, (own, _Backend), {})(**defaults | settings)
    if name == "VJEPA2VideoProcessor":  # It derives the size from the crop, whatever its file says.
        processor.size = SizeDict(shortest_edge=int(processor.crop_size.height * 256 / 224))
    return processor


def describe(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """What the processor does, as JSON values. One that gives pictures different sizes is refused."""
    try:
        processor = make_processor(settings, checkpoint.config["model_type"])
        wide, tall = (processor([Image.new("RGB", size)], return_tensors="np") for size in _TRIALS)
        shape = wide.pixel_values.shape
        if shape != tall.pixel_values.shape or np.prod(shape[:-2]) != 3:
            raise ValueError("it does not give every picture one size, so the number of tokens would vary")
        if others := set(wide) & set(processor.model_input_names) - {"pixel_values"}:
            raise ValueError(f"the model needs {', '.join(sorted(others))} beside the pixels")
    except (ImportError, KeyError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(
            f"prefeat cannot use the preprocessing of {checkpoint.name}: {error}. "
            "Write a teacher of your own that calls the model's processor."
        ) from error
    crop, size = list(shape[-2:]), dict(processor.size or {})
    family = type(processor).__name__
    if family not in _PLAIN or not processor.do_resize or processor.do_pad or list(size) not in _PLAIN_SIZES:
        return {"resize": size.get("shortest_edge"), "crop": crop, "processor": settings}
    resize: Any = size.get("shortest_edge") or [size["height"], size["width"]]
    if family == "ConvNext":
        resize = int(resize / processor.crop_pct) if resize < 384 else [resize, resize]
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {
        "resize": resize,
        "resample": Image.Resampling(processor.resample).name.lower(),
        "resizer": processor.resizer,
        "crop": crop,
        "scale": float(processor.rescale_factor if processor.do_rescale else 1),
        "mean": np.full(3, mean, float).tolist(),
        "std": np.full(3, std, float).tolist(),
    }
