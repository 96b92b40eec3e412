"""Several windows of a video through a build and the cache, and stores from before crops were applied."""

import sys
from unittest.mock import patch

import pytest
import torch
from clips import UNEVEN_MS, all_frames, write_clip, write_cropped
from tiny_models import save_video_model
from torch.testing import assert_close

import prefeat as pf
from prefeat.adapters.workloads import VideoCache
from prefeat.cli import main
from prefeat.processing.video import decode, decode_window, survey, window_rule

OPTIONS = {"frames": 4, "blocks": [1], "dtype": "float32"}
FLAGS = ["--frames", "4", "--blocks", "1", "--dtype", "float32", "--workers", "0"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_video_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def direct(model):
    teacher = pf.VideoTeacher(model, **OPTIONS)
    teacher.load("cpu")
    return lambda frames: teacher.features([teacher.preprocess(frames)])[0, 0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scans(monkeypatch):
    survey.KEPT.clear()
    calls, real = [], decode.scan
    monkeypatch.setattr(decode, "scan", lambda reading: calls.append(1) or real(reading))
    return calls


def stored(**key):
    return pf.open("out.zarr")["hidden"].at(block=1, **key).torch()


def test_clips_are_records_of_their_own(model, direct, scans, tmp_path):
    (tmp_path / "videos").mkdir()
    paths = [write_clip(tmp_path / f"videos/{i}.mp4", 24, seed=i) for i in range(2)]
    assert (
        main(["build", "videos", "out.zarr", "--model", str(model), "--clips", "3", "--fps", "12.5", *FLAGS])
        == 0
    )
    assert (len(pf.open("out.zarr").done()), len(scans)) == (6, 2)
    for path in paths:
        for clip, first in enumerate([0, 8, 16]):
            assert_close(stored(case=path.name, clip=clip), direct(all_frames(path)[first : first + 8 : 2]))


def test_a_start_column_gives_a_case_for_each_row(model, direct, scans, tmp_path):
    frames = all_frames(write_clip(tmp_path / "a.mkv", 50, times_ms=UNEVEN_MS))
    firsts = {f"{(UNEVEN_MS[first] - UNEVEN_MS[0]) / 1000}": first for first in (30, 3, 17)}
    (tmp_path / "clips.csv").write_text("video,start\n" + "".join(f"a.mkv,{start}\n" for start in firsts))
    assert main(["build", "clips.csv", "out.zarr", "--model", str(model), *FLAGS]) == 0
    assert len(scans) == 1
    cache = VideoCache("cache.zarr", pf.VideoTeacher(model, **OPTIONS), "clips.csv")
    filled = cache.fill(cache[[0, 1, 2]])
    for row, (start, first) in enumerate(firsts.items()):
        assert_close(stored(case=f"a.mkv@{start}"), direct(frames[first : first + 4]))
        assert_close(filled[row, 0], direct(frames[first : first + 4]))
    for inputs in (None, "clips.csv", pf.Inputs("clips.csv", root=".")):
        assert torch.equal(VideoCache("cache.zarr", inputs=inputs)[1]["features"], filled[1])


def test_a_changed_start_is_stale_and_centre_passes_over_it(model, direct, tmp_path):
    frames, rows = all_frames(write_clip(tmp_path / "a.mp4", 24)), [{"id": "a", "video": "a.mp4"}]
    pf.build("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows, workers=0)
    rows[0]["start"] = 0.2
    assert pf.build("out.zarr", pf.VideoTeacher(model, start="centre", **OPTIONS), rows, workers=0).ok
    with pytest.raises(pf.StaleError, match="case='a'"):
        pf.build("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows, workers=0)
    pf.build("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows, workers=0, refresh=True)
    assert_close(stored(case="a"), direct(frames[5:9]))


class Uncropping(pf.VideoTeacher):
    """Makes stores as they were before crops were applied."""

    def stage_for(self, versions):
        stage = super().stage_for(versions)
        decoder = {key: value for key, value in stage.contract["decoder"].items() if key != "crop"}
        return stage.replace(contract=stage.contract | {"decoder": decoder})

    def prepare(self, row):
        return self.preprocess(all_frames(row["media"])[13:17])


def build_as_before(teacher, rows):
    with (
        patch("prefeat.processing.video.window.has_pyav", return_value=False),
        patch("prefeat.processing.video.window.require_pyav"),
    ):
        assert pf.build("out.zarr", teacher, rows, workers=0).ok


@pytest.fixture
def mixed(tmp_path):
    """A plain clip, one with a clean aperture, and one whose stream is cropped on the left."""
    sides = {"left": 10, "right": 6, "top": 0, "bottom": 8}
    return [
        write_clip(tmp_path / "plain.mp4"),
        *(write_cropped(tmp_path, kind, **sides) for kind in ("clap", "stream")),
    ]


def test_only_the_cropped_records_of_an_older_store_are_stale(model, direct, mixed):
    rows = [{"id": path.stem, "video": path} for path in mixed]
    build_as_before(Uncropping(model, **OPTIONS), rows)
    with pytest.raises(pf.StaleError, match=r"(?s)^2 record.*clap.*stream"):
        pf.build("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows, workers=0)
    cache = VideoCache("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows)
    assert cache[0]["hit"]
    with pytest.raises(pf.StaleError, match="clap"):
        cache[1]
    assert pf.build("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows, workers=0, refresh=True).built == 2
    assert_close(stored(case="clap"), direct(all_frames(mixed[1])[13:17, :-8, 10:-6]))
    assert VideoCache("out.zarr", inputs=pf.Inputs(rows, root="."))[[0, 1, 2]]["hit"].all()


def test_an_older_store_without_crops_resumes_and_takes_cropped_videos(model, direct, mixed, monkeypatch):
    rows = [{"id": path.stem, "video": path} for path in mixed]
    build_as_before(Uncropping(model, **OPTIONS), rows[:1])
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "av", None)
        assert VideoCache("out.zarr", pf.VideoTeacher(model, **OPTIONS), rows[:1])[0]["hit"]
    teacher = pf.VideoTeacher(model, **OPTIONS)
    assert [pf.build("out.zarr", teacher, rows, workers=0).built for _ in range(2)] == [2, 0]
    assert_close(stored(case="clap"), direct(all_frames(mixed[1])[13:17, :-8, 10:-6]))


class Widths(pf.Teacher):
    columns = ("media",)
    stage = pf.Stage(
        "own",
        per="case",
        contract={"window": window_rule(1)},
        fields={"width": pf.Field("case", {}, "int32")},
    )

    def extract(self, batch, records):
        for row, record in zip(batch, records, strict=True):
            record.put("width", decode_window(row["media"], 1).frames.shape[2])


def test_a_users_own_teacher_has_its_older_cropped_records_named_too(mixed):
    rows = [{"id": path.stem, "video": path} for path in mixed]
    build_as_before(Widths(), rows)
    with pytest.raises(pf.StaleError, match=r"(?s)^2 record.*clap.*stream"):
        pf.build("out.zarr", Widths(), rows, workers=0)
    assert [pf.build("out.zarr", Widths(), rows, workers=0, refresh=True).built for _ in range(2)] == [2, 0]
