"""Reading pictures: formats, deep TIFFs and bad metadata. Other libraries write the files."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from prefeat.common.errors import InputError
from prefeat.common.packed import HeldFile
from prefeat.processing.models.preparing.pictures import (
    IMAGE_SUFFIXES,
    picture_edition,
    picture_size,
    read_picture,
)

XMP_TURNED = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def read(path):
    picture = np.asarray(read_picture(path))
    assert picture_size(path) == picture.shape[:2]
    return picture


def encoded(picture, format, **options):
    Image.fromarray(picture).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def exif_block(*entries):
    """Little-endian, with entries of (tag, type, count, four bytes)."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


TURNED = (274, 3, 1, b"\6")


def test_images_are_upright(tmp_path):
    picture, exif = noise(4, 6), Image.Exif()
    exif[0x0112] = 6
    for name in ("a.png", "a.tiff", "a.webp"):
        Image.fromarray(picture).save(tmp_path / name, exif=exif, lossless=True)
        assert np.array_equal(read(tmp_path / name), np.rot90(picture, -1)), name


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected"),
    [
        ("1", 1, "a.png", {}, (255, 255, 255)),
        ("L", 100, "a.png", {}, (100, 100, 100)),
        ("LA", (0, 0), "a.png", {}, (255, 255, 255)),
        ("P", (10, 20, 30), "a.gif", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "a.png", {"transparency": b"\0"}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "a.png", {}, (255, 204, 204)),
        ("CMYK", (255, 0, 0, 0), "a.jpg", {}, (0, 255, 255)),
        ("I;16", 25700, "a.png", {}, (100, 100, 100)),
        ("I;16", 25700, "a.png", {"transparency": 25700}, (255, 255, 255)),
        ("I;16B", 25700, "a.tiff", {}, (100, 100, 100)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, name, options, expected):
    Image.new(mode, (8, 4), colour).save(tmp_path / name, **options)
    picture = read(tmp_path / name)
    assert picture.dtype == np.uint8
    assert np.array_equal(picture, np.full((4, 8, 3), expected))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(noise(4, 6)).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.array_equal(read(tmp_path / "a.jpg"), ImageOps.exif_transpose(image))


def test_every_ending_that_pillow_decodes_is_taken():
    no_pictures = {"BUFR", "GRIB", "HDF5", "MPEG"}
    endings = Image.registered_extensions().items()
    assert {end for end, name in endings if name in Image.OPEN.keys() - no_pictures} <= set(IMAGE_SUFFIXES)


@pytest.mark.parametrize("ending", ["ppm", "tga", "qoi", "jp2", "pcx", "sgi", "dds", "apng"])
def test_lossless_formats_give_their_pixels(tmp_path, ending):
    Image.fromarray(noise(6, 8)).save(tmp_path / f"a.{ending}")
    assert np.array_equal(read(tmp_path / f"a.{ending}"), noise(6, 8))


def test_heic_is_read_upright_and_pillow_is_left_as_it_was(tmp_path):
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[:, :32] = (200, 100, 50)
    heif = pillow_heif.from_pillow(Image.fromarray(picture))
    heif.save(tmp_path / "a.HEIC", quality=-1, chroma=444, exif=b"Exif\0\0" + exif_block(TURNED))
    assert np.abs(read(tmp_path / "a.HEIC") - np.rot90(picture, -1).astype(int)).max() <= 2
    assert pillow_heif.libheif_version() in picture_edition(tmp_path / "a.HEIC")
    assert "HEIF" not in Image.OPEN


def test_a_deep_pgm_is_scaled(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 1023 " + struct.pack(">3H", 0, 341, 1023))
    assert read(tmp_path / "a.pgm")[0, :, 0].tolist() == [0, 85, 255]


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 7}, {"tile": (16, 16)}])
def test_16_bit_planes_give_their_colours(tmp_path, compression, byteorder, layout):
    picture, path = noise(20, 40), tmp_path / "a.tif"
    planes = picture.transpose(2, 0, 1).astype(np.uint16) << 8 | 128
    options = {"compression": compression, "byteorder": byteorder, **layout}
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", **options)
    assert np.array_equal(read(path), picture)
    assert bool(picture_edition(path)) == (compression is None)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_white_is_zero_gives_the_same_in_16_bits_as_in_8(tmp_path, compression):
    grey = noise(5, 7)[..., 0]
    for name, samples in [("8.tif", grey), ("16.tif", grey * np.uint16(257))]:
        tifffile.imwrite(tmp_path / name, samples, photometric="miniswhite", compression=compression)
        assert np.array_equal(read(tmp_path / name)[..., 0], 255 - grey)
    assert picture_edition(tmp_path / "16.tif")
    assert not picture_edition(tmp_path / "8.tif")


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_is_turned_and_not_scrambled(tmp_path, mode):
    picture = Image.fromarray(noise(4, 6)).convert(mode)
    picture.save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert np.array_equal(read(tmp_path / "a.tif"), np.rot90(picture.convert("RGB"), -1))
    assert bool(picture_edition(tmp_path / "a.tif")) == (mode != "RGB")


def test_packed_bytes_are_read_as_a_file_is():
    sound = encoded(noise(4, 6), "PNG")
    for data in (sound, sound[:33] + chunk(b"iCCP", b"p\0\7") + sound[33:]):
        assert np.array_equal(read(HeldFile("", data)), noise(4, 6))


def test_12_bit_grey_fills_the_range(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.frombuffer(b"\xff\xf5\x55\0", np.uint16).reshape(1, 2))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    assert read(tmp_path / "a.tif")[0, :, 0].tolist() == [255, 85]
    assert picture_edition(tmp_path / "a.tif")


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def chunk(kind, body, damage=0):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body) ^ damage)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF|Truncated File|Possibly corrupt")
@pytest.mark.parametrize(
    "segments",
    [
        segment(0xE1, b"Exif\0\0" + exif_block(TURNED, (282, 2, 3, b"72"), (296, 3, 1, b"\2"))),
        segment(0xE1, b"Exif\0\0" + exif_block(TURNED, (282, 2, 2, b"7"), (296, 3, 1, b"\2"))),
        segment(0xE1, b"Exif\0\0" + exif_block(TURNED, (34665, 4, 1, b"\xff\xff"))),
        segment(0xE1, b"Exif\0\0" + exif_block(TURNED)) + segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE1, b"Exif\0\0" + exif_block(TURNED)) + segment(0xED, b"Photoshop 3.0\08BIM\4\4"),
        segment(0xE1, b"Exif\0\0nonsense")
        + segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP_TURNED)
        + segment(0xE2, b"ICC_PROFILE\0"),
    ],
    ids=["text resolution", "short text", "wild pointer", "cut ICC", "cut Photoshop", "only XMP is sound"],
)
def test_a_jpeg_with_broken_metadata_is_read_upright(tmp_path, segments):
    sound = encoded(noise(16, 24), "JPEG")
    (tmp_path / "a.jpg").write_bytes(sound[:2] + segments + sound[2:])
    assert np.array_equal(read(tmp_path / "a.jpg"), np.rot90(decoded(sound), -1))


LARGE = b" " * (2 * PngImagePlugin.MAX_TEXT_CHUNK)
RAW_EXIF = b"\nexif\n0\n" + (exif_block(TURNED) + LARGE).hex().encode()


@pytest.mark.parametrize(
    "chunks",
    [
        chunk(b"iCCP", b"p\0\0" + zlib.compress(LARGE)) + chunk(b"eXIf", exif_block(TURNED)),
        chunk(b"iCCP", b"p\0\7", damage=1) + chunk(b"eXIf", exif_block(TURNED)),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(LARGE + XMP_TURNED)),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(RAW_EXIF)),
        chunk(b"eXIf", b"nonsense") + chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP_TURNED),
    ],
    ids=["large ICC", "broken ICC", "large XMP", "large EXIF", "only XMP is sound"],
)
def test_a_png_with_broken_or_large_metadata_is_read_upright(tmp_path, chunks):
    picture = noise(4, 6)
    sound = encoded(picture, "PNG", transparency=tuple(picture[0, 0].tolist()))
    picture[0, 0] = 255
    (tmp_path / "a.png").write_bytes(sound[:33] + chunks + sound[33:])
    assert np.array_equal(read(tmp_path / "a.png"), np.rot90(picture, -1))
    (tmp_path / "late.png").write_bytes(sound[:-12] + chunks + sound[-12:])
    assert np.array_equal(read_picture(tmp_path / "late.png"), np.rot90(picture, -1))


@pytest.mark.parametrize("format", ["WEBP", "AVIF"])
def test_other_formats_with_broken_exif_are_read(tmp_path, format):
    sound = encoded(noise(16, 24), format, exif=b"Exif\0\0" + exif_block((271, 2, 2, b"a")))
    (tmp_path / "a").write_bytes(sound.replace(b"II*\0", b"????"))
    assert np.array_equal(read(tmp_path / "a"), decoded(sound))


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": "<"}, {"compression": "zlib"}])
def test_a_tiff_with_broken_metadata_is_read_upright(tmp_path, options):
    tags = [(274, "H", 1, 6), (700, "H", 2, (1, 2))]
    tifffile.imwrite(tmp_path / "a.tif", noise(4, 6), extratags=tags, **options)
    assert np.array_equal(read(tmp_path / "a.tif"), np.rot90(noise(4, 6), -1))


def test_what_cannot_be_read_rightly_is_refused_by_name(tmp_path):
    whole = encoded(noise(64, 64), "PNG")
    (tmp_path / "cut.png").write_bytes(whole[:33] + chunk(b"iCCP", b"p\0\7") + whole[33:6000])
    (tmp_path / "a.jxl").write_bytes(b"\xff\x0a" + bytes(50))
    (tmp_path / "thumbnail.nef").write_bytes(encoded(noise(4, 4), "TIFF"))
    (tmp_path / "script.jpg").write_bytes(encoded(noise(4, 4), "EPS"))
    tifffile.imwrite(tmp_path / "signed.tif", np.full((4, 5), -1, np.int8))
    planes = {"photometric": "minisblack", "planarconfig": "separate", "extrasamples": [2]}
    tifffile.imwrite(tmp_path / "planes.tif", noise(2, 5), compression="zlib", **planes)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=path.name):
            read_picture(path)
