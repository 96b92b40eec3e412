"""A repacked store holds its sources' bits, rows and fingerprints, and builds go on in it."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from clips import write_clip
from distributed import LocalCluster
from faults import die, hooked, stopped_at
from imports import command, snapshot
from numcodecs import BitRound
from stores import noise, same_bits
from teachers import Scripted, assert_holds, rows
from tiny_models import save_language_model, save_video_model

import prefeat as pf
from prefeat.adapters.workloads import VideoCache
from prefeat.store.read import native

BLOCKS = [3, 7, 11]
FIELDS = {
    "hidden": pf.Field(("case", "block"), {"token": pf.Ragged(40), "width": 8}, "bfloat16"),
    "score": pf.Field(("block", "case"), {}, "float32"),
    "note": pf.Field("case", dtype="json"),
}
STAGE = pf.Stage("main", per="case", fields=FIELDS, contract={"model": "m"}, records_per_shard=1)
PAIRS = pf.Stage("pairs", per=("view", "case"), fields={"pair": pf.Field(("case", "view"), {}, "int64")})
WHOLE = pf.Stage("whole", per=(), fields={"mean": pf.Field((), {"width": 8}, "float64")})


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new.zarr"


def hidden(case, block, seed=0):
    return noise(((case + block) % 5 * 9, 8), seed=seed + 100 * case + block)


def write(path, cases, *, stage=STAGE, blocks=BLOCKS, seed=0, bound=True):
    store = pf.create(path, {"case": cases, "block": blocks})
    with store.writer(stage, inputs=(lambda case: [case, seed]) if bound else None) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                record.put("note", {"of": (case := key["case"])})
                for block in blocks:
                    record.put("hidden", hidden(case, block, seed), block=block)
                    if case % 4 == 1:
                        record.skip("score", block=block)
                    else:
                        record.put("score", case + block, block=block)
    return store


def assert_written(path, cases, blocks=BLOCKS):
    store = pf.open(path)
    assert [key["case"] for key in store.done("main")] == list(cases) and pf.verify(path).ok
    assert list(store.dimensions["block"]) == blocks
    assert store["note"].at().value() == [{"of": case} for case in cases]
    for case, block in itertools.product(cases, blocks):
        assert same_bits(store["hidden"].at(case=case, block=block).numpy(), hidden(case, block))
        score = store["score"].at(case=case, block=block)
        assert not score.present() if case % 4 == 1 else score.numpy() == case + block


def build(path, inputs, per_shard=None, **options):
    teacher = Scripted(path.with_suffix(".diary"), per_shard=per_shard)
    return pf.build(path, teacher, inputs, workers=0, progress=False, **options), teacher


def test_many_shards_become_few_without_encoding_again(tmp_path, target, monkeypatch, capsys):
    store = write(tmp_path / "old.zarr", range(30))
    before = snapshot(tmp_path / "old.zarr")
    with monkeypatch.context() as patch:
        patch.setattr(native, "run", None)
        patch.delattr("prefeat.store.write.encoder.Encoder.store")
        code, result = command(capsys, "repack", store.location, target)
    counts = {"copied": 30, "kept": 0, "failed": 0, "missing": 0, "shards": 1, "source_shards": 30}
    assert (code, result["stages"]) == (0, {"main": counts})
    assert_written(target, range(30))
    assert snapshot(tmp_path / "old.zarr") == before
    with pf.open(target).writer(
        STAGE.replace(records_per_shard=None), inputs=lambda case: [case, 0]
    ) as writer:
        assert writer.missing() == []


def test_tiny_records_of_fixed_shape_are_copied_together(tmp_path, target, monkeypatch):
    stage = pf.Stage("s", per="case", fields={"score": FIELDS["score"]}, records_per_shard=4)
    for name, cases in {"a": range(0, 12, 2), "b": range(1, 12, 2)}.items():
        store = pf.create(tmp_path / name, {"case": cases, "block": BLOCKS[:: 1 if name == "a" else -1]})
        with store.writer(stage, inputs=lambda case: case) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    for block in BLOCKS:
                        record.put("score", 100 * key["case"] + block, block=block)
    monkeypatch.delattr("prefeat.processing.repack.copying.copy_record")
    pf.repack([tmp_path / "a", tmp_path / "b"], target, select={"block": [3, 11]}, records_per_shard=4)
    found = pf.open(target)["score"].at(case=range(12), block=[3, 11]).numpy()
    assert found.tolist() == [[100 * case + block for case in range(12)] for block in (3, 11)]
    with pf.open(target).writer(stage, inputs=lambda case: case) as writer:
        assert writer.missing() == []


def test_stores_are_merged_with_all_their_stages(tmp_path, target):
    first, second = write(tmp_path / "a", [5, 1, 2]), write(tmp_path / "b", [2, 9], blocks=BLOCKS[::-1])
    for store, views in [(first, ["x", "y"]), (second, ["y", "x"])]:
        pf.create(store.location, {"view": views})
        with store.writer(PAIRS) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    record.put("pair", key["case"] * ord(key["view"]))
    with second.writer(WHOLE) as writer, writer.record() as record:
        record.put("mean", np.arange(8))
    pf.repack([first, second.location], target, records_per_shard=3)
    assert_written(target, [5, 1, 2, 9])
    store = pf.open(target)
    assert store["pair"].at().numpy().tolist() == [[case * 120, case * 121] for case in (5, 1, 2, 9)]
    assert store["mean"].at().numpy().tolist() == list(range(8))
    assert store.stages["main"].records_per_shard == 3


def test_cases_fields_and_blocks_are_selected(tmp_path, target, capsys):
    first, second = write(tmp_path / "a", range(4)), write(tmp_path / "b", range(4, 8), blocks=[7, 11, 15])
    with pytest.raises(pf.ContractError, match=r"spans 'block'.*/a lacks its labels \[15\]"):
        pf.repack([first, second], target)
    options = ["--select", "case=2:6", "--select", "block=11", "--select", "block=7"]
    assert command(capsys, "repack", first.location, second.location, target, *options)[0] == 0
    assert_written(target, range(2, 6), [7, 11])
    pf.repack(first, tmp_path / "notes", fields="note", select={"case": 3})
    store = pf.open(tmp_path / "notes")
    assert (list(store), store.dimensions, store["note"].at().value()) == (
        ["note"],
        {"case": range(3, 4)},
        [{"of": 3}],
    )


def test_activations_are_rounded_on_request(tmp_path, target, capsys):
    source = write(tmp_path / "a", [2, 3], bound=False).location
    for kept in (0, 2):
        code, result = command(capsys, "repack", source, target, "--keep-bits", 3)
        assert (code, result["keep_bits"], result["stages"]["main"]["kept"]) == (0, {"hidden": 3}, kept)
    store = pf.open(target)
    expected = BitRound(3).encode(hidden(3, 3).astype("float32")).view("float32")
    assert same_bits(store["hidden"].at(case=3, block=3).numpy().astype("float32"), expected)
    assert store["score"].at(case=2).numpy().tolist() == [5, 9, 13]
    assert command(capsys, "repack", source, tmp_path / "named", "--keep-bits", "score=1")[0] == 0
    assert pf.open(tmp_path / "named")["score"].at(case=2).numpy().tolist() == [4, 8, 12]
    with pytest.raises(pf.UsageError, match="has only 3 mantissa bits left"):
        pf.repack(target, tmp_path / "more", keep_bits=5)


def test_a_ragged_axis_gets_room_for_all_sources(tmp_path, target):
    arrays = [noise((rows, 4), "float32", rows) for rows in (2, 3, 700)]
    for folder, cases in {"fixed": [0], "ragged": [1, 2]}.items():
        (tmp_path / folder).mkdir()
        for case in cases:
            np.save(tmp_path / folder / f"{case}.npy", arrays[case])
        pf.import_files(tmp_path / folder, tmp_path / f"{folder}.zarr", pattern="{case}.npy")
    pf.repack([tmp_path / "fixed.zarr", tmp_path / "ragged.zarr"], target)
    for case, array in enumerate(arrays):
        assert same_bits(pf.open(target)["features"].at(case=case).numpy(), array)


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (
            {"stage": STAGE.replace(contract={"model": "n"})},
            pf.ContractError,
            r'/a .*/b .*\n.*model: .*"m".*"n"',
        ),
        ({"seed": 1}, pf.StaleError, r"2 record.* other inputs in .*/a than in .*/b:\n  case=2\n  case=3"),
        ({"bound": False}, pf.StaleError, "other inputs"),
    ],
)
def test_sources_that_contradict_each_other_are_refused_by_name(tmp_path, target, other, error, message):
    sources = [write(tmp_path / "a", range(4)), write(tmp_path / "b", range(2, 6), **other)]
    with pytest.raises(error, match=message):
        pf.repack(sources, target)
    assert not target.exists()


def test_records_that_name_no_input_must_hold_the_same_values(tmp_path, target):
    first = write(tmp_path / "a", range(3), bound=False)
    with pytest.raises(pf.StaleError, match=r"1 record.* other values.*\n  case=2"):
        pf.repack([first, write(tmp_path / "b", [2, 3], bound=False, seed=1)], target)
    assert not target.exists()
    pf.repack([first, write(tmp_path / "c", [2, 3], bound=False)], target)
    assert_written(target, range(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["hiden"]}, "the sources have"),
        ({"select": {"case": [1, 9]}}, "no source has case=9"),
        ({"select": {"case": []}}, "no label"),
        ({"fields": "note", "select": {"block": 3}}, "cannot select by 'block'"),
        ({"fields": "score", "keep_bits": 3}, "name those to round"),
        ({"keep_bits": {"note": 3}}, "rounds floats"),
        ({"records_per_shard": 0}, "records_per_shard"),
    ],
)
def test_wrong_options_make_no_store(tmp_path, target, options, message):
    with pytest.raises(pf.UsageError, match=message):
        pf.repack(write(tmp_path / "a", range(2)), target, **options)
    assert not target.exists()


def test_a_forgotten_destination_changes_no_source(tmp_path):
    inputs, paths = rows(16), [tmp_path / "a", tmp_path / "b"]
    for part, path in enumerate(paths):
        build(path, inputs, part=(part, 2))
    other = write(tmp_path / "c", range(2)).location
    before = snapshot(tmp_path)
    for destination in (paths[1], other, paths[0], paths[0] / "inside"):
        with pytest.raises(pf.UsageError, match="Give a new folder last"):
            pf.repack(paths[0], destination)
    assert snapshot(tmp_path) == before


def test_parts_join_and_the_build_goes_on(tmp_path, target):
    inputs, paths = rows(24, c5="unreadable"), [tmp_path / f"part{part}" for part in range(3)]
    for part, path in enumerate(paths):
        build(path, inputs, part=(part, 3))
    for path in paths:
        pf.open(path).drop(keys=[{"case": "c7"}])
    assert (
        pf.repack(paths[:2], tmp_path / "two").stages["s"]["missing"]
        == pf.open(paths[2]).status().astype(bool).sum()
        > 0
    )
    counts = pf.repack(paths, target).stages["s"]
    assert (counts["copied"], counts["failed"], counts["missing"]) == (22, 1, 0)
    store, check = pf.open(target), pf.verify(target)
    assert (check.missing, check.failed) == (0, 1) and "cannot read it" in store.failures()[0][1]
    assert dict(store.table()) == {name: [x[name] for x in inputs if x["case"] != "c7"] for name in inputs[0]}
    with pytest.raises(pf.StaleError, match="c3"):
        build(target, rows(24, c3="edited"))
    build(target, rows(26))
    assert_holds(target, rows(26))


def test_each_record_keeps_the_row_of_its_own_source(tmp_path, target):
    mine = [row | {"tags": [row["case"]], "owner": "me"} for row in rows(3, c2="unreadable")]
    yours = [row | {"tags": [], "rank": 1.5} for row in rows(5)[2:]]
    build(tmp_path / "a", mine)
    build(tmp_path / "b", yours)
    for _ in range(2):
        pf.repack([tmp_path / "a", tmp_path / "b"], target)
        table, blank = pf.open(target).table(), {"owner": None, "rank": None}
        assert [table.row(case=f"c{n}") for n in range(5)] == [blank | row for row in mine[:2] + yours]
    assert_holds(target, rows(5))


def test_a_build_with_the_selected_blocks_goes_on(tmp_path, target):
    model, texts = save_language_model(tmp_path / "model"), ["one", "two words", "three"]
    inputs, options = (
        [{"case": n, "text": text} for n, text in enumerate(texts)],
        {"workers": 0, "progress": False},
    )
    wide = pf.TextTeacher(model, blocks=[0, 1], outputs=["last_hidden_state"])
    pf.build(tmp_path / "old", wide, inputs[:2], **options)
    fields = [name for name in pf.open(tmp_path / "old") if name != "last_hidden_state"]
    pf.repack(tmp_path / "old", target, fields=fields, select={"block": 1})
    with pytest.raises(pf.ContractError, match="blocks"):
        pf.build(target, wide, inputs, **options)
    pf.build(target, pf.TextTeacher(model, blocks=[1]), inputs, **options)
    assert len(pf.open(target).done()) == 3
    found, expected = (pf.open(x)["hidden"].at(case=1, block=1).numpy() for x in (target, tmp_path / "old"))
    assert same_bits(found, expected)


def test_a_build_with_the_same_rounding_goes_on(tmp_path, target):
    model, options = save_language_model(tmp_path / "model"), {"workers": 0, "progress": False}
    asked = {"blocks": [1], "kv": True, "top_k": 3}
    pf.build(tmp_path / "old", pf.TextTeacher(model, **asked), ["one", "two words"], **options)
    assert pf.repack(tmp_path / "old", target, keep_bits=2).keep_bits.keys() == {"hidden", "keys", "values"}
    pf.build(target, pf.TextTeacher(model, keep_bits=2, **asked), ["one", "two words", "three"], **options)
    assert len(pf.open(target).done()) == 3


def test_a_video_cache_serves_and_fills_on(tmp_path, target):
    (videos := tmp_path / "videos").mkdir()
    for clip in range(4):
        write_clip(videos / f"{clip}.mp4", frames=6, seed=clip)
    teacher = pf.VideoTeacher.vjepa2(save_video_model(tmp_path / "model"), frames=4, blocks=[0], tokens=5)
    cache = VideoCache(tmp_path / "cache", teacher, videos)
    expected = cache.fill(cache.collate([cache[at] for at in range(3)]))
    counts = pf.repack(tmp_path / "cache", target).stages.popitem()[1]
    assert (counts["source_shards"], counts["shards"], counts["missing"]) == (3, 1, 1)
    cache = VideoCache(target, teacher, videos)
    assert [cache[at]["hit"] for at in range(4)] == [True, True, True, False]
    assert torch.equal(cache.fill(cache.collate([cache[at] for at in range(4)]))[:3], expected)
    assert pf.verify(target).ok


def test_a_repack_that_is_killed_at_any_commit_resumes(tmp_path):
    build(tmp_path / "old", inputs := rows(5))
    pf.open(tmp_path / "old").drop(keys=[{"case": inputs.pop(1)["case"]}])

    def run(path):
        return pf.repack(tmp_path / "old", path, records_per_shard=2, progress=False)

    kept = set()
    for step in itertools.count():
        if stopped_at(step, die, run, path := tmp_path / f"new{step}", names=["link"]).result() != "killed":
            break
        kept.add(run(path).stages["s"]["kept"])
        assert_holds(path, inputs)
        assert pf.verify(path).ok and pf.open(path).table()["text"] == [row["text"] for row in inputs]
    assert len(kept) > 1


def test_a_source_that_changes_is_noticed(tmp_path, target):
    build(source := tmp_path / "old", rows(2))
    edits = iter([lambda: build(source, rows(2, c1="edited"), refresh=True)])
    with (
        hooked(lambda *_: next(edits, list)(), ["link"]),
        pytest.raises(pf.StorageError, match=r"'c1'.*changed"),
    ):
        pf.repack(source, target)
    pf.repack(source, target)
    assert_holds(target, rows(2, c1="edited"))
    assert pf.open(target).table()["text"] == ["text 0", "edited"]
    build(source, rows(2), refresh=True)
    with pytest.raises(pf.StaleError, match="c1"):
        pf.repack(source, target)


def test_a_damaged_tile_is_not_copied(tmp_path, target):
    write(tmp_path / "old", range(3))
    file = next((tmp_path / "old/hidden").glob("c.2.*"))
    content = bytearray(file.read_bytes())
    content[20] ^= 1
    file.write_bytes(content)
    with pytest.raises(pf.DamageError, match="case=2"):
        pf.repack(tmp_path / "old", target)
    assert pf.verify(target).state == "incomplete"


def test_a_store_of_format_1_is_repacked(tmp_path, target, request):
    old = pf.open(shutil.copytree(request.config.rootpath / "tests/store/format1/store", tmp_path / "old"))
    pf.repack(old, target)
    new = pf.open(target)
    for stage in old.stages:
        assert (new.done(stage), new.failures(stage)) == (old.done(stage), old.failures(stage))
        assert dict(new.table(stage)) == dict(old.table(stage))
    for name in old:
        assert same_bits(new[name].at().numpy(fill=0), old[name].at().numpy(fill=0))


def test_a_cluster_repacks(tmp_path, target, capsys):
    sources = [
        write(tmp_path / name, range(at, at + 4), bound=False).location for name, at in [("a", 0), ("b", 3)]
    ]
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with LocalCluster(n_workers=2, processes=False, protocol="tcp", **loopback) as cluster:
        options = ["--records-per-shard", 2, "--scheduler", cluster.scheduler_address]
        assert command(capsys, "repack", *sources, target, *options)[0] == 0
        assert cluster.scheduler.n_tasks >= 5
    assert_written(target, range(7))
