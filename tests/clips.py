"""Small synthetic video files, encoded with PyAV."""

import os
import struct
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
from av.bitstream import BitStreamFilterContext

LOSSLESS = {"codec": "libx264rgb", "pix_fmt": "rgb24", "options": {"qp": "0"}}
UNEVEN_MS = np.cumsum(np.random.default_rng(0).integers(5, 200, 50)).tolist()

# The options of `write_clip` for each container whose framing shows a cut.
CONTAINERS = {
    "index_last.mp4": {},
    "index_first.mp4": {"container_options": {"movflags": "faststart"}},
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": {},
    "live.mkv": {"container_options": {"live": "1"}},
    "a.webm": {"codec": "libvpx"},
    "a.avi": {"codec": "mpeg4"},
    "a.flv": {},
    "a.ts": {},
    "a.m2ts": {},
    "a.wmv": {"codec": "wmv2"},
    "a.ivf": {"codec": "libvpx"},
    "a.ogv": {"codec": "libvpx"},
    "a.mpg": {"codec": "mpeg1video"},
    "a.vob": {"codec": "mpeg2video"},
    "a.mxf": {"codec": "mpeg2video"},
    "a.y4m": {"codec": "rawvideo"},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


def pictures(frames, size, seed=0):
    """Yield uint8 `[H, W, 3]` pictures of a drifting texture. No two are alike, nor those of two seeds."""
    width, height = size
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    texture = coarse.repeat(8, 0).repeat(8, 1)[:height, :width]
    for i in range(frames):
        picture = np.roll(texture, (i, 2 * i), (0, 1))
        picture[:8, :16] = np.repeat((i >> np.arange(8) & 1) * 255, 2)[:width, None]
        yield picture


@contextmanager
def _same_priority():
    """Under root, SVT-AV1 leaves its caller at real-time priority, where a busy test starves all others."""
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, parameters)


@_same_priority()
def write_clip(
    path,
    frames=30,
    size=(64, 48),
    seed=0,
    *,
    codec="libx264",
    gop=12,
    rate=25,
    pix_fmt="yuv420p",
    options=None,
    times_ms=None,
    format=None,
    container_options=None,
    prepare=None,
):
    """Encode a clip and return `path`, whose suffix picks the container unless `format` does.

    `frames` is a count, or uint8 `[H, W, 3]` pictures. `size` is (width, height). `times_ms` gives each
    frame's time. `prepare(container, stream)` runs before the first frame.
    """
    source = pictures(frames, size, seed) if isinstance(frames, int) else frames
    # An own converter with one thread, because PyAV's shared one hangs a child that is forked later.
    converter = av.video.reformatter.VideoReformatter()
    with av.open(f"file:{path}", "w", format=format, container_options=container_options) as container:
        stream = container.add_stream(codec, rate, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height = size
        encoder.pix_fmt, encoder.gop_size, encoder.thread_count = pix_fmt, gop, 1
        tick = Fraction(1, rate if times_ms is None else 1000)
        encoder.time_base = tick
        if prepare:
            prepare(container, stream)
        for i, picture in enumerate(source):
            frame = converter.reformat(av.VideoFrame.from_ndarray(picture), format=pix_fmt, threads=1)
            frame.pts, frame.time_base = i if times_ms is None else times_ms[i], tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def all_frames(video):
    """uint8 `[count, H, W, 3]` from a plain full decode."""
    converter = av.video.reformatter.VideoReformatter()
    with av.open(str(video)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = container.decode(video=0)
        return np.stack([converter.reformat(f, format="rgb24", threads=1).to_ndarray() for f in frames])


def remux(source, path, bitstream_filter="null"):
    with av.open(str(source)) as clip, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(clip.streams.video[0])
        edit = BitStreamFilterContext(bitstream_filter, clip.streams.video[0], stream)
        for packet in (out for p in clip.demux(video=0) if p.size for out in edit.filter(p)):
            packet.stream = stream
            target.mux(packet)
    return path


def write_tagged(folder, matrix):
    """An H.264 clip that is tagged with this colour matrix."""
    source = write_clip(folder / "untagged.mp4")
    return remux(source, folder / f"matrix{matrix}.mp4", f"h264_metadata=matrix_coefficients={matrix}")


def write_cropped(folder, kind, *, left, right, top, bottom, size=(64, 48), **options):
    """A clip whose crop is stated in its "stream", in a "clap" box, or by "matroska"."""
    path = write_clip(folder / f"{kind}.mp4", size=size, **options)
    if kind == "stream":
        sides = f"crop_left={left}:crop_right={right}:crop_top={top}:crop_bottom={bottom}"
        return remux(path.rename(folder / "whole.mp4"), path, f"h264_metadata={sides}")
    clean = (size[0] - left - right, 1, size[1] - top - bottom, 1, left - right, 2, top - bottom, 2)
    box, data = struct.pack(">I4s8i", 40, b"clap", *clean), bytearray(path.read_bytes())
    end = data.rindex(b"avcC") - 4
    for name in (b"avc1", b"stsd", b"stbl", b"minf", b"mdia", b"trak", b"moov"):
        at = data.rindex(name, 0, end) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + len(box)).to_bytes(4)
    path.write_bytes(data[:end] + box + data[end:])
    # FFmpeg carries the crop over.
    return path if kind == "clap" else remux(path, path.with_suffix(".mkv"))
