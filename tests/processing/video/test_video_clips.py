"""Windows by time, several windows of one file, crops and colour spaces, against a plain full decode."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from clips import (
    CONTAINERS,
    LOSSLESS,
    UNEVEN_MS,
    all_frames,
    pictures,
    remux,
    write_clip,
    write_cropped,
    write_tagged,
)

from prefeat.common.errors import InputError, UsageError
from prefeat.common.packed import HeldFile
from prefeat.processing.video import Clips, decode, decode_window, survey, window_rule
from prefeat.processing.video.window import crop_edition

B_FRAMES = {"options": {"x264-params": "scenecut=0:b-adapt=0:bframes=3:open-gop=1"}}
VARIABLE = {
    "a.mp4": B_FRAMES,
    "a.mkv": B_FRAMES,
    "a.ts": B_FRAMES,
    "a.flv": B_FRAMES,
    "a.webm": {"codec": "libvpx"},
    "full_decode.mkv": {"codec": "ffv1"},
}


def counted(monkeypatch, name):
    calls, real = [], getattr(decode, name)
    monkeypatch.setattr(decode, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture(autouse=True)
def no_kept_surveys():
    survey.KEPT.clear()


@pytest.mark.parametrize("name", VARIABLE)
def test_start_and_fps_give_the_frames_on_screen_in_a_variable_rate_file(tmp_path, name):
    path = write_clip(tmp_path / name, 50, times_ms=UNEVEN_MS, **VARIABLE[name])
    frames, shown_ms = all_frames(path), np.subtract(UNEVEN_MS, UNEVEN_MS[0])
    # On a frame's own time, a millisecond before it, and anywhere.
    starts_ms = [0, *shown_ms[[1, 12, 25]], *shown_ms[[1, 12, 25]] - 1, 333, 1777, 2900]
    for start_ms in starts_ms:
        for fps in (4, 10, 50):
            expected = [int((shown_ms <= start_ms + i * 1000 / fps).sum()) - 1 for i in range(6)]
            window = decode_window(path, 6, start=start_ms / 1000, fps=fps)
            assert (window.indices, window.count) == (expected, 50)
            np.testing.assert_array_equal(window.frames, frames[expected])
            np.testing.assert_allclose(window.times_s, shown_ms[expected] / 1000)
        first = int((shown_ms <= start_ms).sum()) - 1
        window = decode_window(path, 3, start=start_ms / 1000, stride=2)
        np.testing.assert_array_equal(window.frames, frames[first : first + 5 : 2])


@pytest.mark.parametrize("rate", [30, Fraction(30000, 1001)])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.avi", "a.h264", "a.nut"])
def test_a_files_own_rate_skips_and_repeats_no_frame(tmp_path, name, rate):
    """Matroska and FLV round their times, and AVI and bare streams have none for B-frames."""
    path = write_clip(tmp_path / name, 40, rate=rate, **B_FRAMES)
    assert decode_window(path, 40, fps=float(rate)).indices == list(range(40))
    assert decode_window(path, 7, fps=float(rate)).indices == decode_window(path, 7).indices
    assert decode_window(path, 4, fps=float(rate / 2)).indices == [16, 18, 20, 22]
    for first in (1, 2, 10, 37):
        window = decode_window(path, 3, start=float(first / rate), fps=float(rate))
        assert window.indices == [first, first + 1, first + 2]


def test_time_starts_at_the_first_frame_that_an_edit_list_shows(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 50, times_ms=range(-200, 1800, 40), **B_FRAMES)
    np.testing.assert_array_equal(decode_window(path, 2, start=0.12).frames, all_frames(path)[3:5])


def test_a_window_past_the_end_is_refused(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 50)
    assert decode_window(path, 1, start=1.99).indices == [49]
    for options, message in [
        ({"n": 1, "start": 2}, "a frame at 2 s, found the end at 2.00 s"),
        ({"n": 1, "start": 1e300}, "found the end"),
        ({"n": 4, "start": 1.9}, r"at least 4 frames from 1\.9 s on, found 3"),
        ({"n": 9, "fps": 4}, "at least 9 frames at 4 a second, found 8"),
    ]:
        with pytest.raises(InputError, match=rf"a\.mp4: .*{message}"):
            decode_window(path, **options)


def test_a_stream_without_times_refuses_them(shared_videos):
    path = shared_videos / "oh_MR1_BT_A.h264"
    assert decode_window(path, 4).times_s is None
    with pytest.raises(InputError, match="does not say when"):
        decode_window(path, 4, fps=5)


@pytest.mark.parametrize(
    "options",
    [
        {"start": -1},
        {"start": "soon"},
        {"start": np.nan},
        {"fps": 0},
        {"fps": np.inf},
        {"fps": 8, "stride": 2},
        {"fps": 8, "spread": True},
        {"start": 1, "spread": True},
    ],
)
def test_bad_times_are_refused_before_the_file_is_opened(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        decode_window("absent.mp4", 4, **options)


def test_each_option_changes_the_contract():
    changes = [{}, {"start": 0}, {"start": 1}, {"fps": 8}, {"fps": 9}, {"clips": 2}, {"clips": 3}]
    assert len({str(Clips(4, **change).contract) for change in changes}) == len(changes)
    assert len({str(window_rule(4, **change)) for change in changes[:5]}) == 5


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "live.mkv", "fragments.mp4"])
def test_a_late_window_is_reached_by_a_seek(tmp_path, monkeypatch, name):
    path = write_clip(tmp_path / name, 900, (32, 32), **CONTAINERS.get(name, {}) | B_FRAMES)
    frames, seeks = all_frames(path), counted(monkeypatch, "_packets_from")
    for first in (300, 611, 612, 897):
        np.testing.assert_array_equal(
            decode_window(path, 3, start=first / 25).frames, frames[first : first + 3]
        )
    assert len([first for _, _, first in seeks if 0 < first < 880]) == 3

    def land_late(reading, index, first):
        reading.container.seek(index.times.item(first + 40), stream=reading.stream)
        return reading.packets()

    monkeypatch.setattr(decode, "_packets_from", land_late if name != "a.ts" else lambda *_: iter(()))
    np.testing.assert_array_equal(decode_window(path, 3, start=16).frames, frames[400:403])


@pytest.mark.parametrize(("name", "full_passes"), [("a.mp4", 0), ("full_decode.mkv", 1)])
def test_the_windows_of_a_file_share_one_index(tmp_path, monkeypatch, name, full_passes):
    path = write_clip(tmp_path / name, 60, **VARIABLE[name])
    frames, scans, passes = (
        all_frames(path),
        counted(monkeypatch, "scan"),
        counted(monkeypatch, "_decode_all"),
    )
    clips = pickle.loads(pickle.dumps(Clips(4)))
    starts = {0: 0, "0.4": 10, "0:01": 25, "00:00:01.2": 30, np.float32(2): 50}
    with ThreadPoolExecutor(4) as pool:
        windows = pool.map(lambda start: clips.read({"media": path, "start": start}), starts)
    for window, first in zip(windows, starts.values(), strict=True):
        np.testing.assert_array_equal(window.frames, frames[first : first + 4])
    assert (len(scans), len(passes)) == (1, full_passes)

    write_clip(path, 30, seed=1, **VARIABLE[name])
    assert clips.read({"media": path, "start": 0}).count == 30


def test_only_the_indexes_used_last_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_KEPT_FRAMES", 200)
    paths = [write_clip(tmp_path / f"{seed}.mp4", 40, seed=seed) for seed in range(3)]
    scans = counted(monkeypatch, "scan")
    for number, expected in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
        Clips(2).read({"media": paths[number], "start": 0})
        assert len(scans) == expected


def test_clips_go_evenly_from_the_start_to_the_end(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 40)

    def firsts(frames, count, **options):
        clips = Clips(frames, clips=count, **options)
        return [clips.read({"media": path, "clip": clip}).indices[0] for clip in clips.dimensions["clip"]]

    assert firsts(10, 4) == [0, 10, 20, 30]
    assert firsts(10, 1) == [15]
    assert firsts(4, 2, fps=5) == [0, 20]
    with pytest.raises(InputError, match="has a start, but clips"):
        Clips(4, clips=2).read({"media": path, "clip": 0, "start": 1})
    assert Clips(4, start="centre").read({"media": path, "start": 1}).indices[0] == 18
    for start in ("soon", -1, "1:2:3:4", "nan"):
        with pytest.raises(InputError, match=r"a\.mp4: expected a start in seconds"):
            Clips(4).read({"media": path, "start": start})


def test_a_video_from_a_column_of_bytes(tmp_path):
    path = write_clip(tmp_path / "a.mkv", 30)
    held = HeldFile("shard.parquet#3", path.read_bytes())
    np.testing.assert_array_equal(decode_window(held, 4).frames, all_frames(path)[13:17])
    with pytest.raises(InputError, match=r"^shard\.parquet#3: is truncated"):
        decode_window(HeldFile(held.name, held.content[:-500]), 4)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["stream", "clap", "matroska"])
def test_a_crop_is_applied_whole(tmp_path, kind, strict):
    path = write_cropped(tmp_path, kind, left=10, right=22, top=4, bottom=12, size=(160, 96), **LOSSLESS)
    expected = np.stack(list(pictures(30, (160, 96))))[14:16, 4:-12, 10:-22]
    np.testing.assert_array_equal(decode_window(path, 2, strict=strict).frames, expected)
    assert Clips(2).size({"media": path}) == (80, 128)
    assert crop_edition({"window": window_rule(2)}, {"video": path})
    assert not crop_edition({"window": Clips(2).contract}, {"video": path})


def test_a_turn_that_the_first_packet_states_holds_for_a_late_window(tmp_path):
    source = write_clip(tmp_path / "a.mp4", 30, **LOSSLESS)
    path = remux(source, tmp_path / "b.mp4", "h264_metadata=display_orientation=insert:rotate=90")
    assert decode_window(path, 2, start=1).frames.shape == (2, 64, 48, 3)


def test_a_crop_comes_before_the_turn(tmp_path):
    def turn(container, stream):
        stream.set_display_rotation(90)

    path = write_cropped(tmp_path, "clap", left=10, right=0, top=0, bottom=4, prepare=turn, **LOSSLESS)
    expected = np.rot90(np.stack(list(pictures(30, (64, 48))))[14:16, :-4, 10:], 1, (1, 2))
    np.testing.assert_array_equal(decode_window(path, 2).frames, expected)


@pytest.mark.parametrize(("kind", "right"), [("stream", 6), ("clap", 0), ("clap", 70), ("clap", -8)])
def test_crops_that_change_nothing_or_do_not_fit(tmp_path, kind, right):
    path = write_cropped(tmp_path, kind, left=0, right=right, top=0, bottom=0)
    np.testing.assert_array_equal(decode_window(path, 2).frames, all_frames(path)[14:16])
    assert not crop_edition({"window": window_rule(2)}, {"video": path})


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (10, "BT.2020 with constant"), (14, "ICtCp")])
def test_a_rare_colour_space_is_named(tmp_path, matrix, name):
    with pytest.raises(InputError, match=f"its colour space is {name}") as caught:
        decode_window(write_tagged(tmp_path, matrix), 2)
    assert "damaged" not in str(caught.value)


def test_a_reserved_colour_tag_counts_as_none(tmp_path):
    reserved, untagged = (decode_window(write_tagged(tmp_path, matrix), 2) for matrix in (3, 2))
    np.testing.assert_array_equal(reserved.frames, untagged.frames)


def test_tags_that_are_not_utf8(tmp_path):
    path = write_clip(
        tmp_path / "a.mkv", prepare=lambda container, _: container.metadata.update(title="abcd")
    )
    path.write_bytes(path.read_bytes().replace(b"abcd", b"\xe9\xff\xe9\xff"))
    assert decode_window(path, 2).count == 30


@pytest.mark.parametrize("name", ["a.flv", "a.mxf"])
def test_a_cut_between_two_frames_shows_in_the_stated_length(tmp_path, name):
    path = write_clip(tmp_path / name, 60, (160, 96), **CONTAINERS[name])
    with av.open(str(path)) as container:
        at = [packet.pos for packet in container.demux(video=0)][40]
    path.write_bytes(path.read_bytes()[:at])
    with pytest.raises(InputError, match="is truncated"):
        decode_window(path, 4)


def test_a_transport_stream_cut_between_its_packets_needs_no_strict_mode(tmp_path):
    path = write_clip(
        tmp_path / "a.ts", 60, (320, 240), options={"x264-params": "bframes=0:cabac=0:scenecut=0"}
    )
    with av.open(str(path)) as container:
        at = [packet.pos for packet in container.demux(video=0)][48]
    path.write_bytes(path.read_bytes()[: at + 10 * 188])
    with pytest.raises(InputError, match="is truncated: its last frames are incomplete"):
        decode_window(path, 4)
