"""The read-through cache, against a full decode and a direct call of the model."""

import csv
import errno
import json
import pickle
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from clips import all_frames, write_clip
from tiny_models import save_video_model
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import AutoModel

import prefeat as pf
from prefeat.adapters.workloads import VideoCache
from prefeat.cli import main
from prefeat.common.errors import (
    ContractError,
    InputError,
    LabelError,
    MissingError,
    RefusedError,
    StaleError,
    UsageError,
)
from prefeat.processing.models import VideoTeacher
from prefeat.processing.video import Window
from prefeat.processing.video.window import window_indices
from prefeat.store.store import stored_stage

CLIPS = 7
OPTIONS = {"frames": 4, "blocks": [0, 1], "tokens": 5}
TOKENS = [0, 8, 16, 23, 31]
CAPTIONS = [f'Clip {i}, "ein Kätzchen"\n猫' for i in range(CLIPS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_video_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def teacher(model):
    return VideoTeacher.vjepa2(model, **OPTIONS)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for i in range(CLIPS):
        write_clip(folder / f"{i}.mp4", frames=6 + 3 * i, size=[(64, 48), (48, 80)][i % 2], seed=i)
    return folder


@pytest.fixture
def videos(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "videos")


@pytest.fixture
def manifest(videos, tmp_path):
    with (tmp_path / "clips.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(f"00{i}", f"{i}.mp4", CAPTIONS[i]) for i in range(CLIPS)]
        csv.writer(file).writerows([("sample_id", "video_name", "caption"), *rows])
    return pf.Inputs(tmp_path / "clips.csv", root=videos)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.zarr"


@pytest.fixture
def cache(path, teacher, manifest):
    return VideoCache(path, teacher, manifest)


@torch.no_grad()
def reference(model, video):
    """Short side to 36, the central 32 by 32, ImageNet normalisation, two blocks and five tokens."""
    frames = torch.from_numpy(all_frames(video)).permute(0, 3, 1, 2)
    start, (height, width) = (len(frames) - 4) // 2, frames.shape[2:]
    size = [36 * side // min(height, width) for side in (height, width)]
    small = torch.nn.functional.interpolate(frames[start : start + 4], size, mode="bilinear", antialias=True)
    top, left = ((side - 32) // 2 for side in size)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = (small[..., top : top + 32, left : left + 32] / 255 - mean) / std
    states = AutoModel.from_pretrained(model)(pixels[None], output_hidden_states=True).hidden_states
    return torch.cat(states[1:3])[:, TOKENS]


def everything(cache):
    batch = cache[list(range(len(cache)))]
    return batch, cache.fill(batch)


def test_a_miss_has_the_central_frames_and_a_hit_the_features(cache, model, videos):
    item, frames = cache[3], all_frames(videos / "3.mp4")
    miss, about = item.pop("miss"), {"index": 3, "sample_id": "003", "video_name": "3.mp4"}
    about |= {"caption": CAPTIONS[3], "cache_key": item["cache_key"], "hit": False, "stand_in": False}
    assert item == about
    assert (miss.frame_indices, miss.frame_count) == ([5, 6, 7, 8], 15)
    assert miss.decode_s > 0
    assert_close(miss.frames, torch.from_numpy(frames[5:9]))
    assert_close(miss.float_frames(), miss.frames.permute(0, 3, 1, 2) / 255, rtol=0, atol=0)

    features = cache.fill(cache[[3]])
    assert_close(features[0], reference(model, videos / "3.mp4"), rtol=1e-4, atol=1e-4)
    hit = cache[3 - CLIPS]
    assert torch.equal(hit.pop("features"), features[0])
    assert hit == item | {"hit": True, "miss": None}
    assert hit["hit"] is True
    assert stored_stage(cache.store).layout.records_per_shard == 1
    with pytest.raises(IndexError):
        cache[CLIPS]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hits_misses_and_sizes_share_a_batch(path, model, manifest, videos, dtype):
    cache = VideoCache(path, VideoTeacher(model, dtype=dtype, **OPTIONS), manifest)
    cache.fill(cache[[1, 4]])
    order = [0, 4, 5, 1, 2, 0]
    batch = cache[order]
    assert batch["hit"].tolist() == [False, True, False, True, False, False]
    assert (batch["index"].tolist(), batch["caption"]) == (order, [CAPTIONS[i] for i in order])
    features = cache.fill(batch)
    expected = torch.stack([reference(model, videos / f"{i}.mp4") for i in order])
    assert features.dtype == getattr(torch, dtype)
    assert_close(features.float(), expected, rtol=2**-8, atol=1e-4)
    again = cache[order]
    assert again["hit"].all()
    assert torch.equal(cache.fill(again), features)


@pytest.mark.parametrize("kind", ["prefeat", "torch", "torch workers"])
def test_loaders_give_the_same_bits_on_the_miss_and_on_the_hit(cache, videos, kind):
    (videos / "2.mp4").write_bytes(b"no video")
    sampler = pf.Sampler(cache, batch_size=3)
    options = {"num_workers": 1, "persistent_workers": True} if "workers" in kind else {}
    loader = (
        pf.Loader(cache, sampler, device="cpu")
        if kind == "prefeat"
        else DataLoader(cache, batch_sampler=sampler, collate_fn=cache.collate, **options)
    )
    seen = {}
    for epoch in range(2):
        hits = []
        for batch in loader:
            hits += batch["hit"].tolist()
            for name, features in zip(batch["video_name"], cache.fill(batch, "cpu"), strict=True):
                assert torch.equal(seen.setdefault(name, features), features)
        assert len(hits) == CLIPS
        assert all(hits) if epoch else sum(hits) <= 1
    assert len(seen) == CLIPS - 1
    assert [key for key, _ in cache.store.failures()] == [{"case": "002"}]


def test_the_trainers_state_and_the_teacher_leave_each_other_alone(cache, path, teacher, manifest):
    expected = everything(VideoCache(path.with_name("plain"), teacher, manifest))[1]
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(everything(cache)[1], expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert teacher.stage.records_per_shard is None


def test_a_pickled_cache_loads_its_own_teacher(cache):
    first = cache.fill(cache[[0]])
    copied = pickle.loads(pickle.dumps(cache))
    assert torch.equal(copied.fill(copied[[0, 1]])[:1], first)
    assert cache[1]["hit"]


def test_the_first_rank_to_publish_decides_the_bits_for_all(cache, path, teacher, manifest):
    other, batch, ones = VideoCache(path, teacher, manifest), cache[[0, 1]], torch.ones(2, 5, 16)
    other.publish("001", batch["cache_key"][1], ones)
    other.publish("001", batch["cache_key"][1], 2 * ones)
    assert torch.equal(cache.fill(batch)[1], ones)
    assert other[[0, 1]]["hit"].all()


def test_publishing_refuses_what_does_not_belong(cache, path, model, manifest, videos):
    key, ones = cache[0]["cache_key"], torch.ones(2, 5, 16)
    foreign = VideoCache(path.with_name("other"), VideoTeacher(model, frames=2), manifest)[0]["cache_key"]
    for unknown in ("", None, key[:-1], foreign):
        with pytest.raises(LabelError, match="is unknown"):
            cache.publish("000", unknown, ones)
    with pytest.raises(LabelError, match="no sample '0'"):
        cache.publish("0", key, ones)
    with pytest.raises(RefusedError, match="another sample"):
        cache.publish("001", key, ones)
    for wrong in (ones[0], ones[:, :4], ones * torch.nan):
        with pytest.raises(RefusedError, match=r"shape|NaN"):
            cache.publish("000", key, wrong)
    batch = cache[[0]]
    shutil.copy(videos / "1.mp4", videos / "0.mp4")
    with pytest.raises(StaleError, match=r"0\.mp4 has changed"):
        cache.publish("000", key, ones)
    with pytest.raises(StaleError, match=r"0\.mp4 has changed"):
        cache.fill(batch)
    with pytest.raises(UsageError, match="fill takes a batch"):
        cache.fill(cache[1])
    assert not cache.store.status().any()


def test_a_changed_video_is_noticed_on_a_hit(cache, path, teacher, manifest, videos):
    before = everything(cache)[1]
    (videos / "1.mp4").touch()
    assert cache[1]["hit"]
    shutil.copy(videos / "5.mp4", videos / "1.mp4")
    for reader in (cache, VideoCache(path, inputs=manifest)):
        with pytest.raises(StaleError, match="case='001'"):
            reader[1]
    batch, after = everything(VideoCache(path, teacher, manifest, refresh=True))
    assert batch["hit"].tolist() == [i != 1 for i in range(CLIPS)]
    assert_close(after, before[[0, 5, 2, 3, 4, 5, 6]], rtol=1e-4, atol=1e-4)
    assert torch.equal(cache[1]["features"], after[1])


def test_unusable_clips_are_recorded_once_and_others_stand_in(cache, videos, caplog):
    write_clip(videos / "0.mp4", frames=3)
    whole = (videos / "4.mp4").read_bytes()
    (videos / "4.mp4").write_bytes(whole[:-200])
    batch, features = everything(cache)
    indices = batch["index"].tolist()
    assert batch["stand_in"].tolist() == [i in (0, 4) for i in range(CLIPS)]
    assert set(indices) == {1, 2, 3, 5, 6}
    assert batch["caption"] == [CAPTIONS[i] for i in indices]
    assert torch.equal(features, features[indices])
    (_, short), (_, cut) = cache.store.failures()
    assert "0.mp4: expected at least 4 frames, found 3" in short
    assert "4.mp4: is truncated" in cut
    assert short in caplog.text

    caplog.clear()
    again = cache[list(range(CLIPS))]
    assert (again["hit"].all(), again["index"].tolist(), caplog.text) == (True, indices, "")
    (videos / "4.mp4").write_bytes(whole)
    assert cache.fill(cache[[4]]).any()
    assert (cache[4]["index"], cache[4]["hit"], len(cache.store.failures())) == (4, True, 1)


def test_a_manifest_of_only_unusable_clips_is_an_error(path, model, manifest):
    with pytest.raises(InputError, match=r"any of the 6 .*1\.mp4: expected at least 64 frames"):
        VideoCache(path, VideoTeacher(model, frames=64), manifest)[1]


def test_a_failure_of_the_disk_is_not_held_against_the_clip(cache, videos, monkeypatch):
    def broken(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("prefeat.processing.video.file.declared_size", broken)
        with pytest.raises(InputError, match="cannot be read"):
            cache[0]
    (videos / "0.mp4").rename(videos / "away")
    assert cache[0]["stand_in"]
    (videos / "away").rename(videos / "0.mp4")
    assert not cache[0]["stand_in"]
    assert not cache.store.failures()


def test_an_io_error_from_ffmpeg_is_recorded_only_if_it_comes_again(cache, monkeypatch):
    real, errors = av.open, []

    def flaky(*args, **options):
        if errors:
            raise errors.pop()
        return real(*args, **options)

    monkeypatch.setattr(av, "open", flaky)
    for times in (1, 2):
        errors += [av.error.OSError(errno.EIO, "Input/output error")] * times
        assert cache[times]["stand_in"] == (times == 2)
    ((key, reason),) = cache.store.failures()
    assert key == {"case": "002"}
    assert "Input/output error" in reason


def test_a_users_decoder_is_checked(path, model, manifest):
    def decoder(video, n):
        if video.name == "1.mp4":
            raise TimeoutError("the server is slow")
        frames = np.full((n, 40, 40, 3), 2 if video.name == "2.mp4" else 0.5, np.float32)
        return Window(frames, window_indices(10, n), 10)

    cache = VideoCache(path, VideoTeacher(model, decoder=decoder, decoder_name="grey"), manifest)
    batch, _ = everything(cache)
    assert batch["stand_in"].tolist() == [i in (1, 2) for i in range(CLIPS)]
    assert torch.equal(batch["miss"][0].float_frames(), torch.full((4, 3, 40, 40), 0.5))
    ((key, reason),) = cache.store.failures()
    assert key == {"case": "002"}
    assert "in [0, 1]" in reason


def test_it_serves_alone_without_videos_or_teacher(cache, path, videos, tmp_path):
    (videos / "6.mp4").write_bytes(b"no video")
    cache.fill(cache[[0, 1, 2, 6]])
    with pytest.raises(MissingError, match=r"of the 7 clips are not in the cache"):
        VideoCache(path)
    assert everything(VideoCache(path, check=False))[0]["hit"].all()
    batch, features = everything(cache)
    shutil.rmtree(videos)
    for alone in (VideoCache(path), VideoCache(pf.open(path), inputs=tmp_path / "clips.csv")):
        served = everything(alone)
        assert torch.equal(served[1], features)
        for name in ("sample_id", "video_name", "caption", "cache_key"):
            assert served[0][name] == batch[name]
    some = VideoCache(path, inputs=[{"id": "003", "video": "3.mp4", "caption": "new"}])
    assert (len(some), some[0]["caption"]) == (1, "new")
    assert torch.equal(some[0]["features"], features[3])
    with pytest.raises(LabelError, match="lacks 1 of the clips, such as '3'"):
        VideoCache(path, inputs=[{"id": "3", "video": "3.mp4"}])
    with pytest.raises(UsageError, match="only serves"):
        some.publish("003", some[0]["cache_key"], features[3])


def test_it_serves_from_a_url(cache, path):
    features, url = everything(cache)[1], f"memory://{path.parent.name}"
    assert main(["copy", str(path), url]) == 0
    assert torch.equal(everything(VideoCache(url))[1], features)


def test_manifests_share_a_cache(path, teacher, videos, tmp_path):
    rows = [{"id": i, "video": str(videos / f"{i}.mp4"), "caption": f"old {i}"} for i in range(4)]
    features = everything(VideoCache(path, teacher, rows[:3]))[1]
    (tmp_path / "later.csv").write_text("id,video,caption\n3,videos/3.mp4,d\n1,videos/1.mp4,b\n")
    batch, later = everything(VideoCache(path, teacher, tmp_path / "later.csv"))
    assert (batch["sample_id"], batch["hit"].tolist()) == ([3, 1], [False, True])
    assert torch.equal(later[1], features[1])
    assert everything(VideoCache(path))[0]["caption"] == ["old 0", "b", "old 2", "d"]
    assert everything(VideoCache(path, inputs=tmp_path / "later.csv"))[0]["sample_id"] == [3, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("video,caption\n", "at least one row"),
        ("sample_id,video\na,0.mp4\na,1.mp4\n", "is repeated"),
        ("video,caption\nabsent.mp4,a\n", "missing file"),
        ("video,caption,prompt\n0.mp4,a,b\n", "could be the captions"),
    ],
)
def test_a_bad_manifest_is_refused_before_a_store_is_made(path, teacher, videos, text, cause):
    (videos / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        VideoCache(path, teacher, videos / "bad.csv")
    assert not path.exists()


def test_hashes_can_be_pinned(path, teacher, model, manifest):
    pins = {
        "weights_sha256": teacher.stage.contract["weights_sha256"],
        "contract_hash": teacher.stage.contract_hash,
    }
    for name in pins:
        with pytest.raises(ContractError, match=f"{name} is pinned"):
            VideoCache(path, teacher, manifest, **pins | {name: "0" * 64})
    assert not path.exists()
    VideoCache(path, teacher, manifest, **pins)
    assert VideoCache(path, check=False, **pins).contract_hash == pins["contract_hash"]
    with pytest.raises(ContractError, match="weights_sha256 is pinned"):
        VideoCache(path, weights_sha256="0" * 64)
    with pytest.raises(ContractError, match="tokens"):
        VideoCache(path, VideoTeacher.vjepa2(model, **OPTIONS | {"tokens": 6}), manifest)


def test_the_decoders_version_is_checked_on_misses_only(cache, path, model, manifest, monkeypatch):
    cache.fill(cache[[0]])
    monkeypatch.setattr(av, "__version__", "99.0")
    upgraded = VideoCache(path, VideoTeacher.vjepa2(model, **OPTIONS), manifest)
    assert upgraded[0]["hit"]
    with pytest.raises(ContractError, match=r"99\.0"):
        upgraded[1]
    assert not cache.store.failures()


@pytest.mark.parametrize("first", ["build", "cache"])
def test_a_build_and_the_cache_finish_each_others_store(path, teacher, model, manifest, videos, first):
    command = ["build", str(manifest.source), str(path), "--root", str(videos), "--workers", "0"]
    command += ["--teacher", "prefeat.processing.models:VideoTeacher.vjepa2", "--set", f"model={model}"]
    command += ["--frames", "4", "--blocks", "0,1", "--tokens", "5"]
    if first == "build":
        assert main([*command, "--part", "0/2"]) == 0
        assert stored_stage(pf.open(path)).layout.records_per_shard > 1
    cache = VideoCache(path, teacher, manifest)
    batch = cache[[0, 1, 3]]
    assert batch["hit"].tolist() == [first == "build", False, False]
    features = cache.fill(batch)
    assert main(command) == 0
    batch, finished = everything(cache)
    assert batch["hit"].all()
    assert torch.equal(finished[[0, 1, 3]], features)
    assert_close(finished[5], reference(model, videos / "5.mp4"), rtol=1e-4, atol=1e-4)
    assert cache.store.table()["caption"] == CAPTIONS


TRAIN = """
import hashlib, json, multiprocessing, sys
import torch
import transformers.models.vjepa2.modeling_vjepa2  # once for both ranks
import prefeat as pf
from prefeat.adapters.workloads import VideoCache
from prefeat.processing.models import VideoTeacher

def train(folder, model, videos, rank):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    head = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(head.parameters(), lr=0.001)
    for epoch in range(2):
        cache = VideoCache(f"{folder}/cache.zarr", VideoTeacher(model, frames=12, tokens=5), videos)
        loader = pf.Loader(cache, pf.Sampler(cache, batch_size=4))
        loader.set_epoch(epoch)
        steps = []
        for batch in loader:
            features = cache.fill(batch).float()
            optimizer.zero_grad()
            head(features).square().mean().backward()
            optimizer.step()
            hashes = [hashlib.sha256(row.numpy().tobytes()).hexdigest() for row in features]
            steps.append(list(zip(batch["video_name"], batch["hit"].tolist(), hashes)))
        yield steps
        # From here on, importing PyAV raises.
        sys.modules.update({name: None for name in ["av", *sys.modules] if name.partition(".")[0] == "av"})
    yield head.module.weight.tolist()
    # The group is left to the exit: torch can deadlock when a DDP model drops its last reference to it.

def run(rank):
    return list(train(*sys.argv[1:], rank))

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(json.dumps(list(pool.imap_unordered(run, range(2)))))
"""

SERVE = """
import sys
from prefeat.adapters.workloads import VideoCache
from prefeat.processing.models import VideoTeacher

folder, model, videos = sys.argv[1:]
cache = VideoCache(f"{folder}/cache.zarr", VideoTeacher(model, frames=12, tokens=5), videos)
cache.fill(cache[list(range(len(cache)))])
assert not {"av", "transformers"} & sys.modules.keys()
"""


def train_two_ranks(folder, model, videos):
    """Gives the names of the clips that were trained on, and the reasons for the others."""
    output = subprocess.check_output([sys.executable, "-c", TRAIN, folder, model, videos])
    first, second, weights = zip(*json.loads(output.splitlines()[-1]), strict=True)
    assert weights[0] == weights[1]
    assert {max(map(len, rank)) for rank in first + second} == {4}
    assert len({len(rank) for rank in first + second}) == 1
    first, second = ([row for rank in epoch for step in rank for row in step] for epoch in (first, second))
    assert all(hit for _, hit, _ in second)
    names = {name for name, _, _ in first}
    assert {name for name, hit, _ in first if not hit} == names
    assert len({(name, bits) for name, _, bits in first + second}) == len(names)
    return names, {key["case"]: reason for key, reason in pf.open(folder / "cache.zarr").failures()}


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_two_ranks_train_on_encoded_clips(tmp_path, model, videos, loopback):
    for seed, suffix in enumerate(["mkv", "mov", "ts"], CLIPS):
        write_clip(videos / f"{seed}.{suffix}", seed=seed)
    names, failures = train_two_ranks(tmp_path, model, videos)
    assert (len(names), list(failures)) == (8, ["0.mp4", "1.mp4"])
    subprocess.run([sys.executable, "-c", SERVE, tmp_path, model, videos], check=True)


def test_two_ranks_train_on_the_public_clips(tmp_path, model, shared_videos, loopback):
    names, failures = train_two_ranks(tmp_path, model, shared_videos)
    assert (len(names), len(failures)) == (16, 2)
    assert "expected at least 12 frames, found 10" in failures["tc_h265_video.mp4"]
    assert "expected one video stream" in failures["tc_nasa_13013.mp4"]
