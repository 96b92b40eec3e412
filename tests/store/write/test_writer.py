import os
import time
import tracemalloc

import numpy as np
import pytest
from stores import BF16, noise, same_bits

import prefeat as pf
from prefeat.store.schema.status import Status
from prefeat.store.write import device, drafts


def make(path, cases=6, **options):
    store = pf.create(path, {"case": range(cases)})
    field = pf.Field(("case",), {"n": 3}, "float32")
    return store, pf.Stage("s", per=("case",), fields={"x": field}, **{"contract": {"v": 1}, **options})


def put(writer, case, value):
    with writer.record(case=case) as record:
        record.put("x", np.full(3, value, np.float32))


def values(store):
    return {key["case"]: store["x"].at(**key).numpy()[0] for key in store.done("s")}


def test_a_rerun_does_what_is_left_and_the_first_record_wins(tmp_path):
    store, stage = make(tmp_path, records_per_shard=4)
    with pytest.raises(KeyboardInterrupt), store.writer(stage) as first:
        put(first, 1, 10)
        put(first, 1, 11)
        with first.record(case=2) as record:
            record.put("x", np.ones(3))
            raise KeyboardInterrupt
    with pf.open(tmp_path).writer(stage) as second:
        assert second.missing() == [{"case": case} for case in (0, 2, 3, 4, 5)]
        for case in range(6):
            put(second, case, case)
    assert values(store) == {0: 0, 1: 10, 2: 2, 3: 3, 4: 4, 5: 5}
    assert not os.listdir(tmp_path / "commits/_staging/s")


def test_a_full_shard_commits_by_itself_and_flush_commits_the_rest(tmp_path):
    store, stage = make(tmp_path, records_per_shard=2)
    with store.writer(stage) as writer:
        for case in range(3):
            put(writer, case, case)
        deadline = time.monotonic() + 30
        while not store.done() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert values(store) == {0: 0, 1: 1}
        with writer.record(case=3) as record:
            record.put("x", [3, 3, 3])
            writer.flush()
            assert values(store) == {0: 0, 1: 1, 2: 2}
    assert values(store) == {0: 0, 1: 1, 2: 2, 3: 3}


def test_a_slow_shard_is_committed_in_between(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "COMMIT_EVERY_S", 0)
    store, stage = make(tmp_path, records_per_shard=6)
    with store.writer(stage) as slow:
        put(slow, 0, 7)
        deadline = time.monotonic() + 30
        while not store.done() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert values(store) == {0: 7}


def test_discard_and_failures(tmp_path):
    store, stage = make(tmp_path, records_per_shard=4)
    reader = pf.open(tmp_path)
    with store.writer(stage) as writer:
        put(writer, 0, 1)
        put(writer, 1, 2)
        writer.record(case=2).fail("no frames")
        writer.flush()
        assert values(reader) == {0: 1, 1: 2}
        writer.discard([{"case": 0}])
        assert store.status().tolist() == [0, Status.DONE, Status.FAILED, 0, 0, 0]
        assert store.failures() == [({"case": 2}, "no frames")]
        with pytest.raises(pf.MissingError, match="not built"):
            reader["x"].at(case=0).numpy()
        with pytest.raises(pf.MissingError, match="no frames"):
            reader["x"].at(case=2).numpy()
        put(writer, 0, 3)
        put(writer, 2, 4)
    assert values(reader) == {0: 3, 1: 2, 2: 4}
    assert store.failures() == []


@pytest.mark.parametrize("parts", [1, 3, 7, 40])
def test_parts_cover_everything_once_whenever_they_start(tmp_path, parts):
    store = pf.create(tmp_path, {"case": range(13), "action": ["a", "b", "c"]})
    field = pf.Field(("case", "action"), {}, "int8")
    stage = pf.Stage("s", per=("case", "action"), fields={"x": field}, records_per_shard=5)
    shares = []
    with store.writer(stage) as writer:
        for part in range(parts):
            shares.append(writer.missing(part=(part, parts)))
            for key in shares[-1]:
                with writer.record(**key) as record:
                    record.put("x", 1)
    assert sum(map(len, shares)) == len(store.done()) == 39
    assert max(map(len, shares)) <= -(-39 // parts) + 1


def test_a_stage_with_one_record(tmp_path):
    store = pf.create(tmp_path, {"block": [3, 7]})
    stage = pf.Stage("stats", per=(), fields={"mean": pf.Field(("block",), {"w": pf.Ragged(4)}, "float64")})
    with store.writer(stage) as writer:
        assert writer.missing() == [{}]
        with writer.record() as record:
            record.put("mean", [1, 2], block=3)
            record.put("mean", [3], block=7)
    assert store.done() == [{}]
    assert store["mean"].at().pad().numpy().tolist() == [[1, 2], [3, 0]]


def test_put_is_done_with_the_tensor_and_a_large_record_streams(tmp_path):
    store = pf.create(tmp_path, {"case": [0], "step": range(100)})
    field = pf.Field(("case", "step"), {"n": 1 << 21}, "bfloat16")
    cell = noise(1 << 21)
    tracemalloc.start()
    with (
        store.writer(pf.Stage("s", per="case", fields={"x": field})) as writer,
        writer.record(case=0) as record,
    ):
        for step in range(100):
            cell[[0, -1]] = step
            record.put("x", cell, step=step)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * cell.nbytes / 3
    assert store["x"].at(case=0, n=slice(0, None, (1 << 21) - 1)).numpy().tolist() == [
        [n, n] for n in range(100)
    ]


REFUSALS = [
    ("bfloat16", {}, [1, np.nan], "NaN or Inf"),
    ("float32", {}, np.array([1, -np.inf], np.float32), "NaN or Inf"),
    ("float16", {"round": True}, [1, 70000], "70000 overflows float16"),
    ("float16", {"round": True, "finite": False}, [np.inf, -70000.0], "-70000.0 overflows"),
    ("bfloat16", {}, [1, 833.33], "833.33 is not exact in bfloat16"),
    ("float32", {}, [1, 2**24 + 1], "16777217 is not exact"),
    ("float64", {}, [1, 2**63 - 1], "is not exact"),
    ("uint64", {}, [1, -1], "-1 is outside the range"),
    ("int8", {"round": True}, [1, 128], "128 is outside the range"),
    ("int32", {"round": True}, [1, 0.5], "0.5 is not exact"),
    ("int32", {"finite": False}, [1, np.nan], "nan is outside"),
    ("bool", {}, [1, 2], "2 is outside"),
    ("float32", {}, [1], r"shape is \(1,\)"),
    ("float32", {}, [[1, 2]], r"shape is \(1, 2\)"),
    ("float32", {}, 1.0, r"shape is \(\)"),
    ("float32", {}, [1j, 2], "complex128 cannot be stored"),
    ("float32", {}, None, "cannot be stored"),
    ("float32", {}, np.ma.array([1, 2], mask=[0, 1]), "MaskedArray"),
]


@pytest.mark.parametrize(("dtype", "options", "value", "message"), REFUSALS)
def test_refused_values_are_named_and_leave_no_record(tmp_path, dtype, options, value, message):
    store = pf.create(tmp_path, {"case": ["cat"]})
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {"n": 2}, dtype, **options)})
    refused = pytest.raises(pf.RefusedError, match=f"field 'x' at case='cat': .*{message}")
    with store.writer(stage) as writer, refused, writer.record(case="cat") as record:
        record.put("x", value)
    assert store.done() == []


@pytest.mark.parametrize(
    ("puts", "message"),
    [
        ([("k", 2, {"block": 0}), ("mask", 2, {})], "'k' at case='cat', block=1: that cell is missing"),
        ([("mask", 2, {}), ("mask", 2, {})], "'mask' at case='cat': that cell was already put"),
        ([("k", 2, {"block": 2})], "'k' at case='cat': the store has no block=2"),
        ([("k", 2, {})], r"'k' at case='cat': a cell takes one label each of \['block'\]"),
        ([("v", 2, {})], "case='cat' has no field 'v'"),
        ([("mask", 5, {})], "'mask' at case='cat': its 'n' has length 5, over the maximum of 4"),
        (
            [("mask", 2, {}), ("k", 3, {"block": 1})],
            "block=1: its 'n' has length 3, but 2 in a cell of 'mask'",
        ),
        ([("k", 2, {"block": 0}), ("k", 3, {"block": 1})], "has length 3, but 2 in a cell of 'k'"),
    ],
)
def test_refused_records_are_named_and_leave_nothing(tmp_path, puts, message):
    store = pf.create(tmp_path, {"case": ["cat"], "block": [0, 1]})
    axes = {"n": pf.Ragged(4)}
    fields = {"k": pf.Field(("case", "block"), axes, "float32"), "mask": pf.Field("case", axes, "bool")}
    writer = store.writer(pf.Stage("s", per="case", fields=fields))
    with writer, pytest.raises(pf.PrefeatError, match=message), writer.record(case="cat") as record:
        for field, length, labels in puts:
            record.put(field, np.ones(length), **labels)
    assert store.done() == []


def test_a_record_at_an_unknown_label_is_refused(tmp_path):
    store, stage = make(tmp_path)
    with store.writer(stage) as writer, pytest.raises(pf.LabelError, match="has no case=6"):
        put(writer, 6, 1)
    assert store.done() == []


def test_allowed_casts(tmp_path):
    store = pf.create(tmp_path, {"case": [0]})
    fields = {
        "rounded": pf.Field("case", {"n": 2}, "bfloat16", round=True),
        "exact": pf.Field("case", {"n": 2}, "float16", finite=False),
    }
    with store.writer(pf.Stage("s", per="case", fields=fields)) as writer, writer.record(case=0) as record:
        record.put("rounded", np.array([833.33, 1], ">f4"))
        record.put("exact", np.array([-np.inf, 0.5], BF16))
    assert store["rounded"].at(case=0).numpy().tolist() == [832, 1]
    assert store["exact"].at(case=0).numpy().tolist() == [-np.inf, 0.5]


def test_a_put_that_is_refused_part_way_can_be_repeated(tmp_path):
    store, good = pf.create(tmp_path, {"case": [0]}), noise(3 << 20)
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {"n": len(good)}, BF16)})
    with store.writer(stage) as writer, writer.record(case=0) as record:
        with pytest.raises(pf.RefusedError):
            record.put("x", np.append(-good[1:], np.array(np.nan, BF16)))
        record.put("x", good)
    assert same_bits(store["x"].at(case=0).numpy(), good)
    assert store.info()["stages"]["s"]["stored_bytes"] < 0.7 * good.nbytes


class Elsewhere(np.ndarray):
    is_cuda = True


def test_values_that_arrive_later_are_checked_when_the_record_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "start_copy", lambda x: lambda: (np.array(x), bool(np.isfinite(x).all())))
    store, stage = make(tmp_path)
    with store.writer(stage) as writer:
        with writer.record(case=0) as record:
            record.put("x", np.ones(3).view(Elsewhere))
        with pytest.raises(pf.RefusedError, match="case=1: it holds NaN"), writer.record(case=1) as record:
            record.put("x", np.full(3, np.nan).view(Elsewhere))
    assert values(store) == {0: 1}


def test_inputs_bind_records(tmp_path):
    store, stage = make(tmp_path / "store", cases=3)
    clip = tmp_path / "clip"
    clip.write_text("one")
    inputs = {0: {"prompt": "a", "video": clip}, 1: {"prompt": "b"}}
    with store.writer(stage, inputs=inputs) as writer:
        assert writer.missing() == [{"case": 0}, {"case": 1}]
        put(writer, 0, 1)
        put(writer, 1, 1)
    inputs[0]["video"] = clip = clip.rename(tmp_path / "moved")
    store.writer(stage, inputs=inputs).close()
    clip.write_text("two")
    with pytest.raises(pf.StaleError, match=r"1 record.*\n  case=0\n"):
        store.writer(stage, inputs=inputs)
    with store.writer(stage, inputs=inputs, refresh=True) as writer:
        assert writer.missing() == [{"case": 0}]
        put(writer, 0, 2)
        put(writer, 1, 2)
        assert writer.missing() == []
    assert values(store) == {0: 2, 1: 1}


def test_losing_to_a_record_of_another_input_is_reported(tmp_path):
    store, stage = make(tmp_path)
    loser = store.writer(stage, inputs=lambda case: "old")
    put(loser, 0, 1)
    put(loser, 1, 1)
    with pf.open(tmp_path).writer(stage, inputs=lambda case: "new") as winner:
        put(winner, 0, 2)
    with pytest.raises(pf.StaleError, match="case=0"):
        loser.close()
    assert values(store) == {0: 2, 1: 1}
