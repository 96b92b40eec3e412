"""Windows against a plain full decode, on every route through the decoder."""

import csv
import re
import zlib

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter
from clips import UNEVEN_MS, write_clip

from prefeat.common.errors import InputError
from prefeat.processing.video import decode as video_decode
from prefeat.processing.video.file import open_video
from prefeat.processing.video.frames import Canvas
from prefeat.processing.video.window import decode_window, window_indices


def x264(params):
    return {"options": {"x264-params": f"scenecut=0:b-adapt=0:{params}"}}


def x265(params):
    common = "log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0"
    return {"codec": "libx265", "size": (64, 64), "options": {"x265-params": f"{common}:{params}"}}


# Clips that must be decoded in part.
PARTIAL = {
    "closed.mp4": x264("bframes=3"),
    "closed.mkv": x264("bframes=3"),
    "closed.ts": x264("bframes=3"),
    "closed.m2ts": x264("bframes=3"),
    "closed.flv": x264("bframes=3"),
    "no_b.avi": x264("bframes=0"),
    "open.mp4": x264("open-gop=1:bframes=3"),
    "open.ts": x264("open-gop=1:bframes=5:b-pyramid=none"),
    "deep.mp4": {**x264("bframes=16:ref=16:slices=3"), "gop": 40},
    "refresh.mp4": x264("intra-refresh=1:bframes=0:ref=1"),
    "refresh_b.mkv": x264("intra-refresh=1:bframes=2:ref=1"),
    "variable.mp4": {**x264("bframes=2"), "times_ms": UNEVEN_MS},
    "variable.mkv": {**x264("bframes=2"), "times_ms": UNEVEN_MS},
    "edit_list.mp4": {**x264("bframes=3"), "times_ms": range(-200, 1800, 40)},
    "edit_list_open.mp4": {**x264("open-gop=1:bframes=3"), "times_ms": range(-560, 1440, 40)},
    "fragments.mp4": {**x264("bframes=3"), "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "live.mkv": {**x264("bframes=3"), "container_options": {"live": "1"}},
    "444.mp4": {**x264("bframes=2"), "pix_fmt": "yuv444p10le", "size": (65, 47)},
    "hevc_closed.mp4": x265("open-gop=0:bframes=3"),
    "hevc_open.mkv": x265("open-gop=1:bframes=4"),
    "hevc_open.ts": x265("open-gop=1:bframes=4"),
    "hevc_radl.mp4": x265("open-gop=0:radl=2:min-keyint=12:bframes=3"),
    "hevc_layers.mp4": x265("temporal-layers=3:bframes=3"),
    "hevc_refresh.mp4": x265("intra-refresh=1:bframes=0:ref=1"),
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "5"}},
    "av1.mkv": {"codec": "libsvtav1", "size": (64, 64), "options": {"svtav1-params": "lp=1:preset=10"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "prores.mov": {"codec": "prores_ks", "pix_fmt": "yuv422p10le"},
}
# Clips that give cause for doubt.
WHOLE = {
    "reordered.avi": x264("bframes=3"),
    "no_times.h264": x264("bframes=3"),
    "interlaced.mp4": x264("interlaced=1"),
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "ffv1.mkv": {"codec": "ffv1"},
    "wmv2.wmv": {"codec": "wmv2"},
    "raw.y4m": {"codec": "rawvideo"},
    "palette.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


def checksum(picture):
    return picture.shape, zlib.crc32(np.ascontiguousarray(picture))


def full_decode(path, stream=0):
    converter = VideoReformatter()
    with av.open(str(path)) as container:
        frames = container.decode(video=stream)
        return [checksum(converter.reformat(f, format="rgb24", threads=1).to_ndarray()) for f in frames]


def check(window, expected, indices):
    assert (window.count, window.indices) == (len(expected), indices)
    assert [checksum(frame) for frame in window.frames] == [expected[i] for i in indices]


def check_at(path, expected, indices, stream=0):
    """Decode any frames, where the public call takes only central ones."""
    with open_video(path, stream) as video:
        window = video_decode.read_window(video, lambda count: indices, rotate=False, strict=False)
    check(window, expected, indices)


def sweep(path, *, step=1):
    expected = full_decode(path)
    for start in range(0, len(expected) - 2, step):
        check_at(path, expected, [start, start + 1, start + 2])
    for options in ({}, {"stride": 4}, {"spread": True}):
        check(decode_window(path, 3, **options), expected, window_indices(len(expected), 3, **options))
    return expected


def remux(sources, path, edit=lambda packets: packets):
    """Join clips of 25 frames a second under the first one's header, with `edit` applied to the packets."""
    with av.open(str(path), "w") as target:
        packets, stream = [], None
        for source in sources:
            with av.open(str(source)) as clip:
                stream = stream or target.add_stream_from_template(clip.streams.video[0], opaque=True)
                shift = int(len(packets) / clip.streams.video[0].time_base / 25)
                for packet in filter(lambda p: p.size, clip.demux(video=0)):
                    packet.pts, packet.stream = packet.pts + shift, stream
                    packet.dts = None if packet.dts is None else packet.dts + shift
                    packets.append(packet)
        target.mux(edit(packets))
    return path


@pytest.fixture
def full_passes(monkeypatch):
    calls, real = [], video_decode._decode_all
    monkeypatch.setattr(video_decode, "_decode_all", lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


@pytest.mark.parametrize("name", PARTIAL)
def test_a_window_at_every_position_is_exact_without_a_full_decode(tmp_path, name, full_passes):
    path = write_clip(tmp_path / name, 50, **PARTIAL[name])
    expected = sweep(path)
    assert len(set(expected)) == len(expected)
    assert (len(expected) < 50) == name.startswith("edit_list")
    assert not full_passes
    check(decode_window(path, len(expected), strict=True), expected, list(range(len(expected))))
    assert len(full_passes) == 1


@pytest.mark.parametrize("name", WHOLE)
def test_doubtful_clips_are_decoded_in_full(tmp_path, name, full_passes):
    path = write_clip(tmp_path / name, 30, **WHOLE[name])
    decode_window(path, 4)
    assert len(full_passes) == 1
    sweep(path, step=5)


def test_only_the_packets_near_the_window_are_decoded(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "a.mp4", 240, **x264("bframes=0"))
    fed, real = [], video_decode._decode

    def record(decoder, packets, needed):
        return real(decoder, (fed.append(round(p.pts * p.time_base * 25)) or p for p in packets), needed)

    monkeypatch.setattr(video_decode, "_decode", record)
    assert decode_window(path, 4).indices == [118, 119, 120, 121]
    assert fed == [0, *range(108, 122)]
    fed.clear()
    assert decode_window(path, 3, spread=True).indices == [0, 120, 239]
    assert fed == [0, 120, *range(228, 240)]


@pytest.mark.parametrize("name", ["open.ts", "hevc_open.ts", "closed.ts", "refresh.ts"])
@pytest.mark.parametrize("where", ["at a key", "between keys"])
def test_a_recording_that_starts_midway(tmp_path, name, where):
    source = write_clip(tmp_path / name, 60, **PARTIAL.get(name, PARTIAL["refresh.mp4"]))

    def cut(packets):
        second_key = [i for i, packet in enumerate(packets) if packet.is_keyframe][1]
        return packets[second_key + 2 * (where == "between keys") :]

    sweep(remux([source], tmp_path / "cut.ts", cut), step=4)


@pytest.mark.parametrize("name", ["closed.mp4", "open.mp4", "hevc_closed.mp4", "mpeg4.mp4"])
@pytest.mark.parametrize("honest", [0, 12])
def test_timestamps_that_only_count_the_packets(tmp_path, name, honest):
    def flatten(packets):
        for i, packet in enumerate(packets[honest:], honest):
            packet.pts = (i + 4) * 512
        return packets

    source = write_clip(tmp_path / name, 30, **PARTIAL[name])
    path = remux([source], tmp_path / "flat.mp4", flatten)
    expected = sweep(path)
    for index in range(30):
        check_at(path, expected, [index])


@pytest.mark.parametrize("shift_ms", [0, 20, -5000])
def test_joined_recordings_whose_clock_goes_back(tmp_path, shift_ms):
    parts = [
        write_clip(tmp_path / f"{i}.ts", 20, seed=i, times_ms=range(start, start + 800, 40)).read_bytes()
        for i, start in enumerate([9000, 9000 + shift_ms])
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert len(sweep(tmp_path / "joined.ts", step=3)) == 40


def test_settings_that_change_once_inside_the_stream(tmp_path):
    first = write_clip(tmp_path / "a.mp4", 24, **x264("bframes=0"))
    second = write_clip(tmp_path / "b.mp4", 36, seed=1, **x264("bframes=0:crf=35:8x8dct=0"))
    with av.open(str(second)) as clip:
        header = clip.streams.video[0].codec_context.extradata
    end = 8 + int.from_bytes(header[6:8])
    units = header[8:end], header[end + 3 : end + 3 + int.from_bytes(header[end + 1 : end + 3])]

    def announce(packets):
        old = packets[24]
        new = packets[24] = av.Packet(b"".join(len(u).to_bytes(4) + u for u in units) + bytes(old))
        new.stream, new.time_base, new.is_keyframe = old.stream, old.time_base, True
        new.pts, new.dts = old.pts, old.dts
        return packets

    joined = remux([first, second], tmp_path / "joined.mp4", announce)
    assert sweep(joined) == full_decode(first) + full_decode(second)


def test_hidden_vp8_frames_are_not_counted(tmp_path):
    def hide(packets):
        memoryview(packets[5])[0] &= ~0x10
        return packets

    source = write_clip(tmp_path / "a.webm", 30, codec="libvpx")
    assert len(sweep(remux([source], tmp_path / "hidden.webm", hide), step=5)) == 29


def public_clips(folder):
    with open(folder / "SOURCES.tsv", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert rows
    return [(folder / row["file"], int(row["frames_sequential"])) for row in rows]


def test_public_clips(shared_videos):
    for path, count in public_clips(shared_videos):
        expected, n = full_decode(path), min(count, 16)
        assert len(expected) == count
        check(decode_window(path, n, stream=0, rotate=False), expected, window_indices(count, n))


def test_a_damaged_frame_in_a_public_clip_matters_only_if_it_is_used(shared_videos):
    path = shared_videos / "sio_weird_aspect.mpg"
    assert decode_window(path, 32).count == 36
    for options in ({"n": 36}, {"n": 4, "strict": True}):
        with pytest.raises(InputError, match=r"weird_aspect.*frames 34 to"):
            decode_window(path, **options)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_public_clips_around_every_key_frame(shared_videos):
    for path, count in public_clips(shared_videos):
        expected = full_decode(path)
        with av.open(str(path)) as container:
            keys = [i for i, frame in enumerate(container.decode(video=0)) if frame.key_frame]
        for start in {key + shift for key in keys for shift in (-2, 0, 1)} & set(range(count - 4)):
            check_at(path, expected, [start, start + 1, start + 2])
        check_at(path, expected, window_indices(count - 2, 5, spread=True))


@pytest.mark.long
@pytest.mark.parametrize("name", PARTIAL | WHOLE)
def test_any_choice_of_frames(tmp_path, name):
    path = write_clip(tmp_path / name, 50, seed=1, **(PARTIAL | WHOLE)[name])
    expected, rng = full_decode(path), np.random.default_rng(0)
    for index in range(len(expected)):
        check_at(path, expected, [index])
        check_at(path, expected, sorted(rng.choice(len(expected), 4, replace=False).tolist()))


@pytest.mark.parametrize(("build", "is_decoded"), [(b"148", True), (b"164", False)])
def test_the_first_picture_is_decoded_if_it_names_an_old_encoder(tmp_path, monkeypatch, build, is_decoded):
    """FFmpeg adapts to the faults of an old x264, once it has decoded the picture that names the build."""
    path = write_clip(tmp_path / "a.mp4", 50, **x264("bframes=2"))
    path.write_bytes(re.sub(rb"(?<=x264 - core )\d{3}", build, path.read_bytes()))
    offered, real = [], Canvas.offer
    monkeypatch.setattr(Canvas, "offer", lambda self, at, frame: offered.append(at) or real(self, at, frame))
    check_at(path, full_decode(path), [40, 41])
    assert (0 in offered) == is_decoded
