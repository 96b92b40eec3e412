"""Which records share a batch, and what becomes of batches that fail or take long."""

import threading

import numpy as np
import pytest
from teachers import Scripted, assert_holds, build_here as build, rows, value_of, wait_until

import prefeat as pf
from prefeat.processing.build import backlog
from prefeat.processing.build.extraction import watch


def sizes(teacher):
    return list(map(len, teacher.logged("batch")))


def test_a_batch_holds_one_group_and_rows_are_measured_after_loading(path, new):
    class Buckets(Scripted):
        def group(self, row):
            assert self.logged("load") and threading.current_thread() is not threading.main_thread()
            return 1 // 0 if row["case"] == "c9" else (int(row["case"][1:]) % 3, "wide")

    assert build(path, teacher := new(Buckets, batch_size=2, per_shard=10), rows(10)).ok
    expected = [["c0", "c3"], ["c6"], ["c1", "c4"], ["c7"], ["c2", "c5"], ["c8"], ["c9"]]
    assert teacher.logged("batch") == expected
    assert_holds(path, rows(10))


def test_a_batch_ends_before_much_of_it_is_padding(path, new):
    assert build(path, teacher := new(Tokens, batch_size=4), rows(4, c1="a" * 200, c3="b" * 190)).ok
    assert teacher.logged("batch") == [["c0", "c2"], ["c3", "c1"]]


def test_a_group_must_be_hashable(path, new):
    teacher = new(batch_size=2)
    teacher.group = lambda row: [1, 2]
    with pytest.raises(pf.UsageError, match="hashable"):
        build(path, teacher, rows(4))


class Tokens(Scripted):
    """Its memory holds 1,000 padded characters."""

    def length(self, row):
        return len(row["text"])

    def extract(self, batch, records):
        padded = len(batch) * max(map(self.length, batch))
        self.log("padded", padded)
        if padded > 1000:
            raise MemoryError
        super().extract(batch, records)


def test_the_largest_batch_that_fits_is_found(path, new):
    report = build(path, teacher := new(batch_size=64, fits=21, per_shard=1000), rows(1000))
    assert report.ok and sum(size > 21 for size in sizes(teacher)) <= 8
    assert set(sizes(teacher)[-20:-1]) <= {20, 21}
    assert "ran out of memory" in str(report)
    assert_holds(path, rows(1000))


def test_batches_are_budgeted_by_their_padded_length(path, new):
    inputs = [{"case": f"c{n}", "text": f"{n:0{200 if n % 10 == 0 else 10}}"} for n in range(1280)]
    teacher = new(Tokens, batch_size=32, per_shard=20)
    assert build(path, teacher, inputs).ok
    short = [len(batch) for batch in teacher.logged("batch") if int(batch[-1][1:]) % 10]
    long = [len(batch) for batch in teacher.logged("batch") if not int(batch[0][1:]) % 10]
    assert np.median(short) == 32 and np.median(long) in (4, 5)
    assert sum(padded > 1000 for padded in teacher.logged("padded")) <= 12


@pytest.mark.parametrize("text", ["too large", "large"])
def test_one_large_record_does_not_shrink_the_other_batches(path, new, text):
    report = build(path, teacher := new(batch_size=64, per_shard=3000), rows(3000, c70=text))
    assert [key["case"] for key, _ in report.failures] == ["c70"] * (text == "too large")
    assert sizes(teacher)[-10:-1] == [64] * 9 and len(sizes(teacher)) < 3000 / 64 + 80


def test_batches_that_always_raise_are_reported(path, new):
    class Unbatchable(Scripted):
        def extract(self, batch, records):
            (_,) = batch
            super().extract(batch, records)

    report = build(path, new(Unbatchable, batch_size=4), rows(20))
    (note,) = report.to_json()["notes"]
    assert report.ok and note.startswith("5 batch(es) raised") and "ValueError: too many values" in note
    assert not build(path, new(batch_size=4), rows(24, c21="raise")).notes


@pytest.mark.parametrize("fault", ["leak", "gpu fault"])
def test_a_process_that_can_make_no_more_records_stops_and_fails_none(path, new, fault):
    with pytest.raises(pf.PrefeatError, match="fails on a record that it has made before"):
        build(path, new(batch_size=4), rows(200, c50=fault))
    assert not pf.open(path).failures() and 48 <= len(pf.open(path).done()) <= 52


def test_a_slow_record_is_named_and_finished_ones_are_committed_meanwhile(path, new, monkeypatch, capsys):
    monkeypatch.setattr(watch, "_SLOW_S", 0)
    monkeypatch.setattr(watch, "_CALM_COMMIT_S", 0)
    said = []

    class Stuck(Scripted):
        def act(self, text, record):
            if text == "stuck":
                wait_until(lambda: len(pf.open(path).done()) == 5)
                wait_until(lambda: said.append(capsys.readouterr().err) or "case='c5'" in "".join(said))
            super().act(text, record)

    report = build(path, new(Stuck, per_shard=40), rows(8, c5="stuck"))
    assert report.ok and any("extract has taken" in note and "case='c5'" in note for note in report.notes)


def test_extract_may_return_its_fields(path):
    class Returning(pf.Teacher):
        columns, batch_size, dimensions = ("text",), 4, {"block": [7, 3]}
        fields = {  # noqa: RUF012
            "x": pf.Field(("case", "block"), {"n": 4}, "float32"),
            "bytes": pf.Field("case", {"token": pf.Ragged(20)}, "int16"),
            "case_name": pf.Field("case", dtype="text"),
        }
        stage = pf.Stage("s", per="case", fields=fields)

        def extract(self, batch, records):
            for row, record in zip(batch, records, strict=True):
                record.put("case_name", row["case"])
            values = [value_of(row["text"]) * (np.nan if row["text"] == "nan" else 1) for row in batch]
            values = np.array([values, np.negative(values)]).swapaxes(0, 1)
            return {"x": values, "bytes": [np.array(list(row["text"].encode())) for row in batch]}

    report = build(path, Returning(), rows(12, c2="nan"))
    assert [key for key, _ in report.failures] == [{"case": "c2"}] and report.built == 11
    store = pf.open(path)
    np.testing.assert_array_equal(store["x"].at(case="c10", block=3).numpy(), -value_of("text 10"))
    assert bytes(store["bytes"].at(case="c10").numpy().tolist()) == b"text 10"


def test_a_build_does_not_wait_for_ever_for_one_that_hangs(path, new, monkeypatch):
    monkeypatch.setattr(backlog, "_RIVAL_IDLE_S", 0)
    monkeypatch.setattr(backlog.Claims, "take", lambda *_: False)
    report = build(path, new(), rows(40))
    assert report.built == 40 and "another build" in str(report)
