"""A row belongs to the record beside it, and a table costs what is added to it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import runs
from hypothesis import given, settings, strategies as st

import prefeat as pf
from prefeat.common.fingerprints import fingerprint
from prefeat.store import begin_record, consistently, keep_table, stage_writer
from prefeat.store.schema import Binding

STAGE = pf.Stage("s", per="case", fields={"read": pf.Field("case", dtype="text")}, records_per_shard=2)


def new_store(path, count=4, stage=STAGE, **more):
    store = pf.create(path, {"case": runs.cases(count), **more})
    store.writer(stage).close()
    return store


def build(store, rows, *, only=None):
    """As a build does: keep the table, then make the records whose text has changed, or `only` some."""
    cases = list(rows)

    def made_from(at):
        view = store["read"].at(case=cases[at])
        return view.value() if view.present() else None

    texts, notes = zip(*rows.values(), strict=True)
    editions = keep_table(
        store,
        "s",
        {"case": cases, "text": texts, "note": notes},
        is_current=lambda chosen, _: np.array([made_from(at) == texts[at] for at in chosen]),
    )
    with stage_writer(store, "s") as writer:
        for at, case in enumerate(cases):
            if made_from(at) != texts[at] and (only is None or case in only):
                binding = Binding(fingerprint(texts[at]), int(editions[at]))
                with begin_record(writer, [int(case[1:])], binding, replace=True) as record:
                    record.put("read", texts[at])


CASES = st.sampled_from(runs.cases(4))
BUILDS = st.tuples(
    st.dictionaries(
        CASES, st.tuples(st.sampled_from("abc"), st.sampled_from([1, 2, "x", None, [1]])), min_size=1
    ),
    st.sets(CASES),
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(BUILDS, min_size=2, max_size=5))
def test_rows_follow_their_records_through_any_broken_off_builds(tmp_path_factory, builds):
    store = new_store(path := tmp_path_factory.mktemp("store"))
    expected, built = {}, set()
    for rows, finished in builds:
        build(store, rows, only=finished)
        for case, row in rows.items():
            if case in finished or case not in built or expected[case][0] == row[0]:
                expected[case] = row
        built |= finished & rows.keys()
        for table in (store.table(), pf.open(path).table()):
            assert list(
                zip(table["case"], zip(table["text"], table["note"], strict=True), strict=True)
            ) == sorted(expected.items())
            assert {case: tuple(table.row(case=case).values())[1:] for case in expected} == expected
        assert all(store["read"].at(case=case).value() == expected[case][0] for case in built)


def test_a_sample_gets_the_row_of_the_record_that_it_reads(tmp_path):
    build(new_store(tmp_path), {"c0": ("old", 0)})
    reader = pf.open(tmp_path)
    table = reader.table()

    def sample():
        return reader["read"].at(case="c0").value(), table.row(case="c0")["text"]

    assert consistently(sample) == ("old", "old")
    build(pf.open(tmp_path), {"c0": ("new", 0)})
    assert consistently(sample, max_age_s=60) == ("old", "old")
    assert consistently(sample) == ("new", "new")


def test_records_that_share_a_row_and_disagree_on_it_are_told_apart(tmp_path):
    stage = pf.Stage("s", per=("case", "seed"), fields={"x": pf.Field(("case", "seed"), {}, "int8")})
    store = new_store(tmp_path, 1, stage, seed=range(2))
    for text, seeds in [("old", [0, 1]), ("new", [1])]:
        columns = {"case": ["c0"], "text": [text], "kind": ["same"]}
        (edition,) = keep_table(store, "s", columns, is_current=lambda rows, _: rows < 0)
        with stage_writer(store, "s") as writer:
            for seed in seeds:
                with begin_record(
                    writer, [0, seed], Binding(fingerprint(text), int(edition)), replace=True
                ) as record:
                    record.put("x", 1)
    table = store.table()
    assert [table.row(case="c0", seed=seed)["text"] for seed in range(2)] == ["old", "new"]
    assert table["kind"] == ["same"]
    for ambiguous in (lambda: table["text"], lambda: table.row(case="c0")):
        with pytest.raises(pf.StaleError, match="case='c0' were made from different values of 'text'"):
            ambiguous()


def test_a_stale_record_holds_back_the_row_that_it_shares(tmp_path):
    stage = pf.Stage("s", per=("case", "seed"), fields={"x": pf.Field(("case", "seed"), {}, "int8")})
    store = new_store(tmp_path, 1, stage, seed=range(2))
    (edition,) = keep_table(store, "s", {"case": ["c0"], "caption": ["old"]})
    with stage_writer(store, "s") as writer:
        for seed in range(2):
            with begin_record(writer, [0, seed], Binding(row=int(edition))) as record:
                record.put("x", 1)
    keep_table(store, "s", {"case": ["c0"], "caption": ["new"]}, is_current=lambda _, at: at[:, 1] == 0)
    assert store.table().row(case="c0", seed=1)["caption"] == "old"


def table_bytes(path):
    return sum(file.stat().st_size for file in path.glob("commits/_tables/s/*"))


def test_only_new_and_changed_rows_are_written(tmp_path):
    store, texts = new_store(tmp_path, 1001), [os.urandom(100).hex() for _ in range(1001)]
    keep_table(store, "s", {"case": runs.cases(1000), "text": texts[:1000]})
    before, files = table_bytes(tmp_path), runs.files(tmp_path)
    keep_table(
        store, "s", {"case": pa.array(runs.cases(1000)[::-1]), "text": pa.chunked_array([texts[999::-1]])}
    )
    assert runs.files(tmp_path) == files
    keep_table(store, "s", {"case": runs.cases(1001), "text": texts})
    assert table_bytes(tmp_path) < 1.02 * before and store.table()["text"] == texts


def test_values_come_back_as_they_were_and_other_tools_read_the_files(tmp_path):
    columns = {
        "case": runs.cases(3),
        "a.b": ["", None, "ü\0"],
        "a": [1, None, -(2**63)],
        "big": [2**64 - 1, 0, 1],
        "mixed": [1, 1.0, True],
        "nested": [[{"role": "user"}], {}, None],
        "nothing": [None] * 3,
    }
    keep_table(store := new_store(tmp_path), "s", columns)
    assert repr(dict(store.table())) == repr(columns)
    (file,) = tmp_path.glob("commits/_tables/s/*.parquet")
    for table in (pq.read_table(file), store.table().to_arrow()):
        assert table["a.b"].to_pylist() == columns["a.b"] and table["mixed"].to_pylist() == [
            "1",
            "1.0",
            "true",
        ]


def test_a_column_is_read_alone_and_checked(tmp_path):
    keep_table(new_store(tmp_path), "s", {"case": ["c0"], "small": ["abc"], "large": [os.urandom(500).hex()]})
    first, second = sorted(tmp_path.glob("commits/_tables/s/*"))
    runs.flip(first, 400)
    assert len(pf.open(tmp_path).table()["large"][0]) == 1000
    assert runs.damage(tmp_path) == [str(first.relative_to(tmp_path))]
    runs.flip(second, 400)
    assert pf.open(tmp_path).table()["small"] == ["abc"]
    with pytest.raises(pf.DamageError, match="both copies"):
        pf.open(tmp_path).table()["large"]
    runs.mend(tmp_path)
    assert (dict(pf.open(tmp_path).table()), runs.damage(tmp_path)) == ({}, [])


def test_a_warm_sample_makes_no_stat(tmp_path, monkeypatch):
    build(store := new_store(tmp_path), {"c0": ("a", 1), "c1": ("b", 2)})

    def sample():
        return store.table().row(case="c1"), store.table()["note"], store["read"].at().kept

    first = consistently(sample, max_age_s=60)
    for name in ("stat", "lstat", "listdir"):
        monkeypatch.setattr(os, name, None)
    again = consistently(sample, max_age_s=60)
    monkeypatch.undo()
    assert first == again == ({"case": "c1", "text": "b", "note": 2}, [1, 2], (4,))


def test_a_table_of_format_1_grows_and_keeps_its_rows_with_their_records(tmp_path):
    store = pf.open(shutil.copytree(Path(__file__).parents[1] / "format1/store", tmp_path / "store"))
    columns = {"case": ["cat", "dog", "fox"], "prompt": ["a lion", "a hound", "a vixen"]}
    keep_table(store, "teacher", columns, is_current=lambda rows, _: rows == 1)
    assert store.table()["prompt"] == ["a cat", "a hound", "an owl", "a vixen"]
    assert store.info()["format"] == 2 and runs.damage(tmp_path / "store") == []


def test_keys_without_a_row_are_not_missing(tmp_path):
    build(store := new_store(tmp_path), {"c0": ("a", 1), "c2": ("b", 2)}, only={"c0"})
    assert store.info()["stages"]["s"]["records"] == {"total": 2, "done": 1, "failed": 0, "missing": 1}
