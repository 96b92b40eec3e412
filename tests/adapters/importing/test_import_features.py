"""A folder of a teacher's features becomes its cache, with no clip decoded."""

import hashlib
import re
import shutil

import av
import pytest
import torch
from clips import write_clip
from safetensors.torch import save_file
from tiny_models import save_video_model

import prefeat as pf
from prefeat.adapters.workloads import VideoCache


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return pf.VideoTeacher.vjepa2(
        save_video_model(tmp_path_factory.mktemp("model")), frames=4, blocks=[1], tokens=5
    )


def by_hash(row):
    return hashlib.sha256(row["sample_id"].encode()).hexdigest() + ".safetensors"


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Five clips. The first four have features, with a batch axis or without."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    rows = [{"sample_id": f"s{i}", "video_name": f"{i}.mp4", "caption": f"clip {i}"} for i in range(5)]
    for i, row in enumerate(rows):
        write_clip(row["video_name"], 8, seed=i)
        row["key"] = by_hash(row).removesuffix(".safetensors")
    for i in range(4):
        save_file({"features": features(i)[0] if i % 2 else features(i)}, f"old/{by_hash(rows[i])}")
    return rows


def features(seed):
    return torch.randn(1, 5, 16, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", ["{key}.safetensors", by_hash])
def test_the_files_become_hits_that_are_bound_to_their_videos(teacher, rows, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(av, "open")
        report = pf.import_features("old", "cache.zarr", teacher, rows, name=name)
    assert report.ok
    assert report.stages == {"features": {"imported": 4, "kept": 0, "left_out": 0}}
    assert "1 input(s) have no file" in str(report)
    assert pf.import_features("old", "cache.zarr", teacher, rows, name=name).stages["features"]["kept"] == 4

    cache = VideoCache("cache.zarr", teacher, rows)
    batch = cache[list(range(5))]
    assert batch["hit"].tolist() == [True] * 4 + [False]
    assert torch.equal(cache.fill(batch)[:4], torch.stack([features(i) for i in range(4)]))
    assert VideoCache("cache.zarr")[2]["caption"] == "clip 2"
    assert pf.verify("cache.zarr", progress=False).ok
    shutil.copy("4.mp4", "0.mp4")
    with pytest.raises(pf.StaleError, match="s0"):
        cache[0]


def test_a_bad_file_is_left_out_by_name(teacher, rows, tmp_path):
    paths = [tmp_path / "old" / by_hash(row) for row in rows]
    paths[0].write_bytes(paths[0].read_bytes()[:-4])
    save_file({"features": features(1).half()}, paths[1])
    save_file({"features": features(2) * torch.nan}, paths[2])
    save_file({"features": features(4).mT.contiguous()}, paths[4])
    report = pf.import_features("old", "cache.zarr", teacher, rows, name=by_hash)
    causes = ["s0.*truncated", "s1.*float16", "s2.*NaN", r"s4.*\[1, 16, 5\]"]
    assert len(report.problems) == len(causes)
    assert all(map(re.search, causes, report.problems))
    assert pf.open("cache.zarr").done() == [{"case": "s3"}]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "{key}.npy"}, pf.InputError, "none of the 5 inputs has a file"),
        ({"name": "{hash}.safetensors"}, pf.UsageError, "the column 'hash'"),
        ({"name": lambda row: by_hash({"sample_id": "s0"})}, pf.UsageError, "for 5 rows"),
        ({"name": by_hash, "tensor": "hidden"}, pf.InputError, r"no tensor 'hidden', but \['features'\]"),
    ],
)
def test_a_wrong_name_leaves_no_store(teacher, rows, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        pf.import_features("old", "cache.zarr", teacher, rows, **options)
    assert not (tmp_path / "cache.zarr").exists()
