"""Teachers made from a Hugging Face model. Importing them loads neither torch, transformers nor PyAV."""

from prefeat.processing.models.image import ImageTeacher
from prefeat.processing.models.latents import LatentTeacher, VideoLatentTeacher
from prefeat.processing.models.module import ModuleTeacher
from prefeat.processing.models.text import TextTeacher
from prefeat.processing.models.video import VideoTeacher

__all__ = [
    "ImageTeacher",
    "LatentTeacher",
    "ModuleTeacher",
    "TextTeacher",
    "VideoLatentTeacher",
    "VideoTeacher",
]
