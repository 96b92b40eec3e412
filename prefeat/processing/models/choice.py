"""Which teacher suits a model and its inputs."""

from __future__ import annotations

from typing import Any

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.inputs import peek
from prefeat.processing.models.base import NamedTeacher
from prefeat.processing.models.image import ImageTeacher
from prefeat.processing.models.latents import LatentTeacher, VideoLatentTeacher, is_autoencoder
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.preparing.pictures import is_picture
from prefeat.processing.models.text import TextTeacher
from prefeat.processing.models.video import VideoTeacher

_MEDIA: dict[str, type[NamedTeacher]] = {"video": VideoTeacher, "image": ImageTeacher}
_LATENTS: dict[str, type[NamedTeacher]] = {"video": VideoLatentTeacher, "image": LatentTeacher}
_SUFFIXES = [suffix for teacher in _MEDIA.values() for suffix in teacher.suffixes]


def teacher_class(
    model: str, inputs: Any, *, kind: str | None = None, revision: str | None = None
) -> type[NamedTeacher]:
    """`kind` is "video", "image" or "text". Without it, the model and the files' endings tell."""
    if kind != "text" and is_autoencoder(model, revision):
        return _LATENTS[kind or _media_kind(inputs)]
    if kind is None:
        checkpoint = Checkpoint(model, revision=revision)
        # CLIP and Gemma 3 take either, and get the texts of inputs that have no media.
        reads_both = "text_config" in checkpoint.config
        if not _sees_pixels(checkpoint) or (reads_both and "media" not in peek(inputs, _SUFFIXES).roles):
            return TextTeacher
    return (_MEDIA | {"text": TextTeacher})[kind or _media_kind(inputs)]


def _sees_pixels(checkpoint: Checkpoint) -> bool:
    names = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
    return any(map(checkpoint.settings, names)) or "vocab_size" not in checkpoint.config


def _media_kind(inputs: Any) -> str:
    first = peek(inputs, _SUFFIXES)
    found = first.endings
    if not found and first.first_media:  # The Hub often keeps media as bytes with no name.
        return "image" if is_picture(first.first_media) else "video"
    kinds = [kind for kind, teacher in _MEDIA.items() if (found - {".gif"}) & set(teacher.suffixes)]
    if not kinds:
        raise InputError(f"the endings {sorted(found)} do not tell videos from images: give --kind")
    if len(kinds) > 1:
        raise UsageError("the inputs hold both videos and images: choose with --kind video or --kind image")
    return kinds[0]
