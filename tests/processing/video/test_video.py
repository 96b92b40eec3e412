"""Window rules, options, rotation, bad files, and use from threads and forks."""

import json
import os
import re
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from clips import CONTAINERS, LOSSLESS, pictures, write_clip

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.video.window import (
    VIDEO_SUFFIXES,
    decode_window,
    decoder_versions,
    window_indices,
    window_rule,
)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("video") / "clip.mp4", 30, **LOSSLESS)


def source(indices):
    return np.stack(list(pictures(30, (64, 48))))[indices]


def refused(path, message, n=4, **options):
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}: .*{message}"):
        decode_window(path, n, **options)


def run_python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, timeout=120)


@pytest.mark.parametrize(
    ("n", "options", "indices"),
    [
        (4, {}, [13, 14, 15, 16]),
        (3, {}, [13, 14, 15]),
        (30, {}, list(range(30))),
        (3, {"stride": 5}, [9, 14, 19]),
        (2, {"stride": 29}, [0, 29]),
        (4, {"spread": True}, [0, 10, 19, 29]),
        (1, {"spread": True}, [14]),
        (np.int64(2), {"strict": True}, [14, 15]),
    ],
)
def test_the_window_holds_the_pictures_that_were_encoded(clip, n, options, indices):
    window = decode_window(clip, n, **options)
    assert (window.indices, window.count) == (indices, 30)
    np.testing.assert_array_equal(window.frames, source(indices), strict=True)
    assert window.frames.flags.c_contiguous and window.frames.flags.writeable


def test_spread_frames_are_distinct_and_nearest_to_even():
    for count in range(2, 40):
        for n in range(2, count + 1):
            indices = window_indices(count, n, spread=True)
            assert len(set(indices)) == n
            assert np.abs(np.linspace(0, count - 1, n) - indices).max() <= 0.5 + 1e-9


@pytest.mark.parametrize(
    "options",
    [{"n": 0}, {"n": 2.0}, {"n": True}, {"stride": 0}, {"stream": -1}, {"stride": 2, "spread": True}],
)
def test_bad_options_are_refused_before_the_file_is_opened(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        decode_window("absent.mp4", **{"n": 4} | options)


def test_every_option_changes_the_rule():
    changes = [{}, {"n": np.int64(5)}, {"stride": 2}, {"spread": True}, {"stream": 1}, {"rotate": False}]
    assert len({json.dumps(window_rule(**{"n": 4} | change)) for change in changes}) == len(changes)


def test_versions():
    assert decoder_versions() == {"pyav": av.__version__, "ffmpeg": av.ffmpeg_version_info}


def test_suffixes_cover_the_public_clips(shared_videos):
    assert {path.suffix for path in shared_videos.iterdir()} - VIDEO_SUFFIXES == {".tsv"}


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_and_mirrored_for_display(tmp_path, degrees, mirror):
    def turn(container, stream):
        stream.set_display_rotation(degrees, hflip=mirror)

    path = write_clip(tmp_path / "phone.mp4", prepare=turn, **LOSSLESS)
    upright = np.rot90(source([14, 15]), degrees // 90, (1, 2))[:, :, :: -1 if mirror else 1]
    for strict in (False, True):
        np.testing.assert_array_equal(decode_window(path, 2, strict=strict).frames, upright)
    np.testing.assert_array_equal(decode_window(path, 2, rotate=False).frames, source([14, 15]))


def test_a_slanted_video_needs_rotation_switched_off(tmp_path):
    path = write_clip(tmp_path / "slant.mp4", prepare=lambda _, stream: stream.set_display_rotation(30))
    refused(path, "found 30 degrees")
    assert decode_window(path, 4, rotate=False).frames.shape == (4, 48, 64, 3)


@pytest.mark.parametrize(
    ("params", "rgb"),
    [
        ("colormatrix=bt709", (227, 65, 39)),
        ("colormatrix=smpte170m", (213, 50, 41)),
        ("colormatrix=bt709:fullrange=on", (213, 72, 48)),
    ],
)
def test_colour_follows_the_tags(tmp_path, params, rgb):
    planes = np.repeat(np.uint8([100, 100, 100, 100, 100, 200]), 64 * 16).reshape(
        96, 64
    )  # Y, then U, then V.
    with av.open(str(tmp_path / "a.h264"), "w") as container:
        stream = container.add_stream(
            "libx264", 25, options={"x264-params": f"qp=0:{params}"}, width=64, height=64
        )
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    np.testing.assert_allclose(decode_window(tmp_path / "a.h264", 1).frames[0, 9, 9], rgb, atol=3)


def write_streams(path, *kinds):
    """A file with these streams in this order: "audio", "cover", "still", or a video's width."""
    with av.open(str(path), "w") as container:
        work = [add_stream(container, kind) for kind in kinds]
        for stream, frames in work:
            for frame in [*frames, None]:
                container.mux(stream.encode(frame))
    return path


def add_stream(container, kind):
    if kind == "audio":
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        return container.add_stream("aac", 8000, layout="mono"), [sound]
    codec, width, count = ("mjpeg", 16, 1) if kind in ("cover", "still") else ("mjpeg", kind, 10)
    stream = container.add_stream(codec, 25, width=width, height=16, pix_fmt="yuvj420p")
    if kind == "cover":
        stream.disposition = av.stream.Disposition.attached_pic
    planes = np.full((24, width), 128, np.uint8)
    return stream, [av.VideoFrame.from_ndarray(planes, "yuvj420p") for _ in range(count)]


@pytest.mark.parametrize("kind", ["cover", "still"])
def test_cover_art_is_no_video_stream(tmp_path, kind):
    path = write_streams(tmp_path / "a.mp4", kind, "audio", 32)
    with av.open(str(path)) as container:
        assert len(container.streams.video) == 2
    assert decode_window(path, 4).frames.shape == (4, 16, 32, 3)
    refused(path, "expected video stream 1", stream=1)


def test_two_streams_need_a_choice(tmp_path):
    path = write_streams(tmp_path / "a.mkv", "audio", 32, 48)
    refused(path, r"found 0 \(mjpeg 32x16\), 1 \(mjpeg 48x16\)")
    assert [decode_window(path, 4, stream=i).frames.shape[2] for i in (0, 1)] == [32, 48]


def test_audio_alone_is_refused(tmp_path):
    refused(write_streams(tmp_path / "a.mp4", "audio"), "expected a video stream, found audio")
    refused(write_streams(tmp_path / "b.mp4", "audio", "cover"), "found audio, cover art")


def test_a_short_clip_is_refused(clip):
    refused(clip, "at least 31 frames, found 30", n=31)
    refused(clip, "at least 31 frames for 4 at stride 10, found 30", stride=10)
    refused(clip, "found 30", n=10**12, spread=True)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_truncated_file_is_refused(tmp_path, name):
    path = write_clip(tmp_path / name, 60, **CONTAINERS[name])
    assert decode_window(path, 4).count == 60
    data = path.read_bytes()
    for share in (0, 0.01, 0.3, 0.5, 0.7, 0.9):
        path.write_bytes(data[: int(len(data) * share) | bool(share)])
        refused(path, "(truncated|found 0)")


@pytest.mark.parametrize("name", ["index_first.mp4", "a.mkv", "a.avi"])
def test_a_cut_between_two_frames_is_refused(tmp_path, name):
    path = write_clip(tmp_path / name, 60, **CONTAINERS[name])
    os.truncate(path, packet_spans(path)[48][0])
    refused(path, "truncated")


@pytest.mark.parametrize("name", ["index_last.mp4", "a.mkv", "a.avi"])
def test_a_trailer_is_no_truncation(tmp_path, name):
    path = write_clip(tmp_path / name, **CONTAINERS[name])
    path.write_bytes(path.read_bytes() + b"notes that a camera appended")
    assert decode_window(path, 4).count == 30


def test_a_bare_stream_cut_inside_a_frame_is_refused(tmp_path):
    path = write_clip(tmp_path / "a.h264", 60, options={"x264-params": "cabac=0"})
    at, size = packet_spans(path)[48]
    os.truncate(path, at + size * 3 // 4)
    refused(path, "truncated")


def test_a_truncated_dv_file_is_refused(tmp_path):
    path = write_clip(tmp_path / "a.dv", 5, (720, 576), codec="dvvideo")
    assert decode_window(path, 4).count == 5
    os.truncate(path, path.stat().st_size - 5000)
    refused(path, "truncated")


def packet_spans(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def damaged_clip(path, packet):
    write_clip(path, 60, options={"x264-params": "bframes=0:scenecut=0:cabac=0"})
    (at, size), data = packet_spans(path)[packet], bytearray(path.read_bytes())
    data[at + size // 2 : at + size] = bytes(size - size // 2)
    path.write_bytes(data)
    return path


def test_damage_that_the_window_builds_on_is_refused(tmp_path):
    refused(damaged_clip(tmp_path / "a.mp4", 24), "frames 24 to 35 do not decode cleanly")


def test_only_strict_mode_sees_damage_elsewhere(tmp_path):
    path = damaged_clip(tmp_path / "a.mp4", 48)
    assert decode_window(path, 4).count == 60
    refused(path, "frames 48 to 59", strict=True)


def test_an_absurd_packet_size_is_refused(tmp_path):
    path = write_clip(tmp_path / "a.mp4")
    data = bytearray(path.read_bytes())
    data[data.rindex(b"stsz") + 16 + 4 * 20] = 0x3F
    path.write_bytes(data)
    refused(path, "(damaged|truncated)")


def test_streams_that_appear_in_mid_file_are_ignored(tmp_path):
    path = write_clip(tmp_path / "a.ts", 300)
    expected = decode_window(path, 4)
    starts = (bytes([0x47, 0x42, pid, 0x10, 0, 0, 1, 0xC0, 0, 178, 0x80, 0, 0]) for pid in range(40))
    path.write_bytes(path.read_bytes() + b"".join(start.ljust(188, b"\xff") for start in starts))
    np.testing.assert_array_equal(decode_window(path, 4).frames, expected.frames)


def test_random_damage_gives_a_window_or_an_input_error(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for name, options in CONTAINERS.items():
        data = np.fromfile(write_clip(tmp_path / name, **options), np.uint8)
        for _ in range(15):
            broken = data.copy()
            broken[rng.integers(0, len(data), 5)] = rng.integers(0, 256, 5)
            broken.tofile(tmp_path / name)
            try:
                outcomes.add(len(decode_window(tmp_path / name, 4).frames))
            except InputError as error:
                outcomes.add(name in str(error))
    assert outcomes == {4, True}


def test_the_size_may_change_only_outside_the_window(tmp_path):
    parts = [write_clip(tmp_path / "part.h264", n, (w, 48)).read_bytes() for n, w in [(20, 64), (10, 32)]]
    path = tmp_path / "joined.h264"
    path.write_bytes(b"".join(parts))
    assert decode_window(path, 10).frames.shape == (10, 48, 64, 3)
    refused(path, "expected 64x48, found 32x48 at frame 20", n=12)


def test_what_is_no_video_file_is_refused(tmp_path):
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    os.mkfifo(tmp_path / "pipe.mp4")
    refused(tmp_path / "page.mp4", "expected a video")
    refused(tmp_path / "absent.mp4", "No such file")
    for path in (tmp_path, tmp_path / "pipe.mp4", "nul\0.mp4"):
        refused(path, "not a regular file")


@pytest.mark.parametrize("name", ["concat:a|b.mp4", "12:30.mp4", "%03d.png", "猫 ?#.mp4", "\udcff.mp4", "-"])
def test_a_name_is_only_a_name(clip, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(clip.read_bytes())
    np.testing.assert_array_equal(decode_window(name, 2).frames, source([14, 15]))


def test_urls_and_playlists_open_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "part.ts")
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/part.ts"
        refused(url, "No such file")
        for text in (
            playlist.format(url),
            playlist.format("part.ts"),
            "ffconcat version 1.0\nfile part.ts\n",
        ):
            for path in (tmp_path / "list.m3u8", tmp_path / "list.mp4"):
                path.write_text(text)
                refused(path, "playlist")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_file_stays_open(clip, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    before = len(os.listdir("/dev/fd"))
    decode_window(clip, 4)
    refused(clip, "found 30", n=31)
    refused(tmp_path / "bad.mp4", "expected a video")
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("strict", [False, True])
def test_a_longer_clip_costs_a_few_bytes_a_frame(tmp_path, strict):
    def peak_bytes(frames):
        path = write_clip(tmp_path / "a.mp4", frames, (32, 32), options={"preset": "ultrafast"})
        decode_window(path, 4)
        tracemalloc.start()
        try:
            decode_window(path, 4, strict=strict)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(3100) - peak_bytes(100) < 3000 * 48


def test_threads(clip):
    with ThreadPoolExecutor(4) as pool:
        for window in pool.map(lambda n: decode_window(clip, n), range(1, 25)):
            np.testing.assert_array_equal(window.frames, source(window.indices))


def test_a_child_decodes_after_its_parent_used_pyav(tmp_path):
    code = """
import os, signal, sys, av
from prefeat.processing.video import decode_window
with av.open(sys.argv[1]) as container:
    next(container.decode(video=0)).to_ndarray(format="rgb24")
before = decode_window(sys.argv[1], 4).frames
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((decode_window(sys.argv[1], 4).frames != before).any()))
sys.exit(os.wait()[1] != 0)
"""
    run_python(code, write_clip(tmp_path / "a.mp4", 8, (320, 240)))


def test_rules_need_no_pyav_and_decoding_says_how_to_get_it():
    run_python("""
import sys
import prefeat
from prefeat.processing import video
video.window_rule(4), video.window_indices(9, 4)
assert "av" not in sys.modules
sys.modules["av"] = None
try:
    video.decode_window("a.mp4", 4)
except prefeat.UsageError as error:
    sys.exit("[video] extra" not in str(error))
sys.exit(1)
""")
