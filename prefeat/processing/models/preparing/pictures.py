"""Read a picture's file as upright, 8-bit RGB."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, TypeVar

import numpy as np

from prefeat.common.errors import InputError
from prefeat.common.packed import AnyFile, PackedFile, as_file
from prefeat.processing.models.preparing.metadata import strip_metadata

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

_PILLOWS = (
    ".apng .avif .avifs .blp .bmp .bw .cur .dcx .dds .dib .fit .fits .flc .fli .ftc .ftu .gbr .gif .icb "
    ".icns .ico .iim .im .j2c .j2k .jfif .jp2 .jpc .jpe .jpeg .jpf .jpg .jpx .mpo .msp .pbm .pcd .pcx .pfm "
    ".pgm .png .pnm .ppm .psd .pxr .qoi .ras .rgb .rgba .sgi .tga .tif .tiff .vda .vst .webp .xbm .xpm"
)
_HEIFS = ".heic .heics .heif .heifs .hif"
# Pillow would take many of these for a TIFF, and read the thumbnail.
_CAMERA_RAWS = ".3fr .arw .cr2 .cr3 .dng .erf .iiq .nef .nrw .orf .pef .raf .rw2 .sr2 .srw"
_UNREADABLE = ".dcm .emf .eps .exr .hdr .jxl .jxr .ps .svg .wmf"
IMAGE_SUFFIXES = tuple(sorted(f"{_PILLOWS} {_HEIFS} {_CAMERA_RAWS} {_UNREADABLE}".split()))
"""Those that cannot be read are among them, so that such a picture fails by name and is not left out."""

DECODER = {"name": "pillow", "orientation": "exif", "background": "white"}
"""For a contract."""

# Tried first, since some formats have no signature and must be parsed to be ruled out.
_USUAL = ("JPEG", "PNG", "WEBP", "TIFF")
# Pillow only recognises these, or runs another program on them.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_UNSIGNED_16_BITS = ("HEIF", "JPEG2000", "PNG", "PPM", "TIFF")
_BITS, _COMPRESSION, _PHOTOMETRIC, _ORIENTATION, _PLANAR, _SAMPLE_FORMAT = 258, 259, 262, 274, 284, 339
_UNCOMPRESSED, _PACKBITS, _WHITE_IS_ZERO = 1, 32773, 0
_SIDEWAYS = (5, 6, 7, 8)
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def read_picture(media: AnyFile) -> Image:
    """The file's first picture as RGB, upright by its EXIF tag, with transparency over white."""
    return _from_picture(media, _decode)


def picture_size(media: AnyFile) -> tuple[int, int]:
    """The upright (height, width), from the header alone. A PNG with EXIF after its pixels seems unturned."""

    def measure(image: Image) -> tuple[int, int]:
        return image.size if _orientation(image) in _SIDEWAYS else image.size[::-1]

    return _from_picture(media, measure)


def is_picture(media: AnyFile) -> bool:
    """Whether it begins as one."""
    with suppress(InputError):
        return bool(picture_size(media))
    return False


def picture_edition(media: AnyFile) -> str:
    """For `Teacher.edition`: what decides this file's pixels, besides its bytes and Pillow's version."""
    if isinstance(media, PackedFile):  # Opening each would read the whole data set at every build.
        return ""
    with suppress(OSError, InputError), open(media, "rb") as file:
        start = file.read(12)
        if start.startswith((b"II", b"MM")) or start[4:8] == b"ftyp":
            return _from_picture(media, _edition)
    return ""


def decoder_versions() -> dict[str, str]:
    from PIL import __version__

    return {"pillow": __version__}


def _from_picture(media: AnyFile, take: Callable[[Image], T]) -> T:
    try:
        if as_file(media).suffix.lower() in _CAMERA_RAWS.split():
            raise ValueError("it is a camera's raw file. Develop it into a TIFF, PNG or JPEG.")
        with as_file(media).open("rb") as file:
            with suppress(Exception):  # If the metadata is not the cause, this fails again below.
                return take(_open(file))
            file.seek(0)
            stripped = strip_metadata(file.read())
        image = _open(io.BytesIO(stripped.data))
        image.info.update(stripped.info.items())
        return take(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's many formats raise errors of many kinds.
        raise InputError(f"{media} cannot be read as an image: {error}") from error


def _open(file: IO[bytes]) -> Image:
    """Registers nothing with Pillow, which the user's own code shares."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=[*_USUAL, *(name for name in Image.ID if name not in _NOT_DECODED)])
    import pillow_heif

    file.seek(0)
    if not pillow_heif.is_supported(file):
        raise ValueError(
            "its format or its kind of pixels is not one that Pillow reads, or its header is damaged."
        )
    return pillow_heif.HeifImageFile(file)  # type: ignore[no-untyped-call]


def _decode(image: Any) -> Image:
    from PIL.Image import Transpose

    if flaw := _flaw(image):
        raise ValueError(flaw)
    if _misreads_planes(image):  # Pillow gives what it takes to be compressed to libtiff, which reads them.
        image.tag_v2[_COMPRESSION] = _PACKBITS
        image._setup()  # noqa: SLF001
    image.load()
    turn, picture = _TURNS.get(_orientation(image)), _over_white(_eight_bit(image))
    return picture.transpose(Transpose[turn]) if turn else picture


def _orientation(image: Image) -> Any:
    """By EXIF, or by XMP where that is silent or broken. Pillow turns a TIFF by itself."""
    from PIL.Image import Image

    if image.format == "TIFF":
        return 1
    only_xmp = Image()
    only_xmp.info = {key: value for key, value in image.info.items() if "xmp" in str(key)}
    for source in (image, only_xmp):
        with suppress(Exception):
            return Image.getexif(source).get(_ORIENTATION, 1)  # A PNG's own method decodes the pixels.
    return 1


def _tag(image: Any, number: int, default: Any = None) -> Any:
    """The first value of a TIFF's tag."""
    value = image.tag_v2.get(number, default) if image.format == "TIFF" else default
    return value[0] if isinstance(value, tuple) else value


def _misreads_planes(image: Image) -> bool:
    """Pillow's own reader takes each plane of a TIFF for plain bytes or bits."""
    is_plain = _tag(image, _BITS, 1) in (1, 8) and _tag(image, _PHOTOMETRIC) != _WHITE_IS_ZERO
    return _tag(image, _PLANAR) == 2 and _tag(image, _COMPRESSION, 1) == _UNCOMPRESSED and not is_plain


def _edition(image: Any) -> str:
    """A TIFF has one where Pillow, left to itself, gives other pixels than `_decode`."""
    if image.format == "HEIF":
        from pillow_heif import libheif_version

        return f"libheif {libheif_version()}"
    if image.format != "TIFF":
        return ""
    bits = _tag(image, _BITS)
    is_unusual_grey = bits == 12 or (bits == 16 and _tag(image, _PHOTOMETRIC) == _WHITE_IS_ZERO)
    # Opened by its name, such a file is mapped into memory with its sides swapped.
    strips = [tile.args[0] for tile in image.tile if tile.codec_name == "raw"]
    is_mapped = strips == [image.mode] and image.mode not in ("1", "LA", "RGB")
    is_turned = _tag(image, _ORIENTATION) in _SIDEWAYS and image.height != image.width
    differs = is_unusual_grey or (is_mapped and is_turned) or _misreads_planes(image) or _flaw(image)
    return "tiff 2" if differs else ""


def _flaw(image: Image) -> str | None:
    """Why Pillow's pixels would be wrong, if they would."""
    has_range = not image.mode.startswith(("I", "F")) or _is_deep_grey(image)
    if not has_range or _tag(image, _SAMPLE_FORMAT, 1) != 1:
        return "its signed, 32-bit or float samples have no set range. Save it with 8 or 16 bits."
    if image.mode in ("LA", "PA") and _tag(image, _PLANAR) == 2:
        return "Pillow loses the transparency of a grey TIFF in planes. Save it interleaved."
    return None


def _is_deep_grey(image: Image) -> bool:
    is_deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    return is_deep and image.format in _UNSIGNED_16_BITS


def _eight_bit(image: Image) -> Image:
    """Pillow narrows 16-bit colour by itself, but would clip deep grey to white, and not invert it."""
    from PIL.Image import fromarray

    if not _is_deep_grey(image):
        return image
    samples = np.asarray(image)
    grey = np.rint(samples / np.float32((2 ** _tag(image, _BITS, 16) - 1) / 255)).astype(np.uint8)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return fromarray(~grey if _tag(image, _PHOTOMETRIC) == _WHITE_IS_ZERO else grey)


def _over_white(image: Image) -> Image:
    from PIL.Image import alpha_composite, new

    if image.has_transparency_data:
        image = alpha_composite(new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
