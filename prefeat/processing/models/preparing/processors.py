"""Read a model's image or video processor settings into a `Preprocessing`.

transformers' own video processors need torchvision, and its image processors give other pixels when that is
installed. A contract must not depend on either, so the processors' rules are restated here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.preparing.preprocessing import Preprocessing

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_SQUARE = {"height": 224, "width": 224}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_SHORT_SIDE = {"size": {"shortest_edge": 224}, "default_to_square": False}
_CLIP = _SHORT_SIDE | {
    "resample": 3,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_COMMON: dict[str, Any] = {
    "do_resize": True,
    "size": _SQUARE,
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": _SQUARE,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
# What each processor does where its file is silent, and the settings that only it has.
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "Beit": {"resample": 3},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": _SHORT_SIDE | {"resample": 3, "size": {"shortest_edge": 384}, "crop_pct": 224 / 256},
    "DeiT": {"resample": 3, "size": {"height": 256, "width": 256}, "do_center_crop": True},
    "DINOv3ViT": _IMAGENET,
    "Siglip": {"resample": 3, "default_to_square": False},
    "VideoMAE": _SHORT_SIDE | {"do_center_crop": True},
    "ViT": {},
    "VJEPA2": _IMAGENET | {"do_center_crop": True, "crop_size": 256},
}
_TYPE_KEYS = ("video_processor_type", "image_processor_type", "feature_extractor_type")
# These change no pixel of an RGB picture.
_INERT = frozenset(
    {
        *_TYPE_KEYS,
        "data_format",
        "device",
        "disable_grouping",
        "do_convert_rgb",
        "do_reduce_labels",
        "input_data_format",
        "model_valid_processing_keys",
        "processor_class",
        "reduce_labels",
        "return_metadata",
        "return_tensors",
    }
)


def read_preprocessing(checkpoint: Checkpoint, *, video: bool) -> Preprocessing:
    """The preprocessing that the model's files ask for. A setting that is not implemented is refused."""
    found = _read_settings(checkpoint, video=video)
    try:
        family, kind = _processor(found, checkpoint.config["model_type"])
        return _interpret(family, kind, _with_defaults(family, found))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(
            f"prefeat cannot reproduce the preprocessing of {checkpoint.name}: {error}. "
            "Write a teacher of your own that calls the model's processor."
        ) from error


def _read_settings(checkpoint: Checkpoint, *, video: bool) -> dict[str, Any]:
    places = [("video_processor", "video_preprocessor_config.json")] if video else []
    for key, name in [*places, ("image_processor", "preprocessor_config.json")]:
        if found := checkpoint.settings("processor_config.json").get(key) or checkpoint.settings(name):
            return found
    raise UsageError(
        f"The model {checkpoint.name} has no preprocessor_config.json, so the pixels that it expects are "
        "unknown. Save its processor beside it with save_pretrained."
    )


def _processor(found: Mapping[str, Any], model_type: str) -> tuple[str, str]:
    """The processor's family and kind, such as ("Bit", "ImageProcessor"). Old files name none."""
    implied = next(
        (f"{family}ImageProcessor" for family in _DEFAULTS if family.lower() == model_type), model_type
    )
    name = next((found[key] for key in _TYPE_KEYS if found.get(key)), implied)
    match = re.fullmatch(r"(\w+?)(ImageProcessor|VideoProcessor|FeatureExtractor)(?:Fast|Pil)?", name)
    if match is None or match[1] not in _DEFAULTS:
        raise ValueError(f"its processor is {name}, and the known ones are those of {', '.join(_DEFAULTS)}")
    return match[1], match[2]


def _with_defaults(family: str, found: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {**_COMMON, **_DEFAULTS[family]}
    for key, value in found.items():
        switched_off = value is None or value is False
        if not (key in defaults or key in _INERT or key.startswith("_") or switched_off):
            raise ValueError(f"the setting {key}={value!r} is not implemented")
    return defaults | {key: value for key, value in found.items() if value is not None}


def _interpret(family: str, kind: str, settings: Mapping[str, Any]) -> Preprocessing:
    resize, crop = _geometry(family, settings)
    # The video processors and DINOv3's exist only on torchvision; the others have a Pillow form.
    resizer = "torch-float" if family == "DINOv3ViT" else "torch" if kind == "VideoProcessor" else "pillow"
    resample = _FILTERS.get(settings["resample"])
    if resample is None or (resizer != "pillow" and resample not in ("bilinear", "bicubic")):
        raise ValueError(f"the setting resample={settings['resample']!r} is not implemented")
    normalize = settings["do_normalize"]
    return Preprocessing(
        resize=resize,
        resample=resample,
        resizer=resizer,
        crop=crop,
        scale=float(settings["rescale_factor"]) if settings["do_rescale"] else 1.0,
        mean=_per_channel(settings["image_mean"] if normalize else 0),
        std=_per_channel(settings["image_std"] if normalize else 1),
    )


def _geometry(family: str, settings: Mapping[str, Any]) -> tuple[int | tuple[int, int], tuple[int, int]]:
    """The short side or the (height, width) to resize to, and the (height, width) to crop."""
    if not settings["do_resize"]:
        raise ValueError("the setting do_resize=False is not implemented")
    resize = _size(settings["size"], square=settings["default_to_square"])
    crop = resize
    if family == "VJEPA2":  # It derives the size from the crop, whatever its file says.
        resize = int(_pair(_size(settings["crop_size"]))[0] * 256 / 224)
    if family == "ConvNext" and isinstance(resize, int):
        crop = (resize, resize)
        resize = int(resize / settings["crop_pct"]) if resize < 384 else crop
    if settings["do_center_crop"]:
        bound, crop = crop, _size(settings["crop_size"])
        if family == "ConvNext":
            _check_fits(crop, bound)
    if isinstance(crop, int):
        raise ValueError("it keeps each picture's proportions, so the number of tokens would vary")
    _check_fits(crop, resize)
    return resize, crop


def _check_fits(crop: int | tuple[int, int], size: int | tuple[int, int]) -> None:
    if any(side > limit for side, limit in zip(_pair(crop), _pair(size), strict=True)):
        raise ValueError(f"a crop of {crop} from a size of {size} needs padding, which is not implemented")


def _size(size: Any, *, square: bool = True) -> int | tuple[int, int]:
    match (
        {key: value for key, value in size.items() if value is not None} if isinstance(size, dict) else size
    ):
        case int(side):
            return (side, side) if square else side
        case [int(height), int(width)]:
            return height, width
        case {"height": int(height), "width": int(width), **rest} if not rest:
            return height, width
        case {"shortest_edge": int(side), **rest} if not rest:
            return side
    raise ValueError(f"the size {size!r} is not implemented")


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _per_channel(value: Any) -> tuple[float, float, float]:
    red, green, blue = map(float, value if isinstance(value, list) else [value] * 3)
    return red, green, blue
