"""What many labels, commits and shards cost."""

import os

import numpy as np
import pytest
import runs
import zarr
from hypothesis import HealthCheck, given, settings, strategies as st

import prefeat as pf
from prefeat.store import find_labels
from prefeat.store.commits import dimensions, metadata, stage
from prefeat.store.storage.local import LocalStorage

FIELD = {"x": pf.Field("case", {"n": 1024}, "int32")}


@pytest.fixture
def few_are_many(monkeypatch):
    for module, name in [
        (dimensions, "MANY_LABELS"),
        (dimensions, "SEGMENT_LABELS"),
        (metadata, "SEGMENT_LABELS"),
    ]:
        monkeypatch.setattr(module, name, 8)
    monkeypatch.setattr(dimensions, "_HASHED_FROM", 4)


@pytest.fixture
def opened(monkeypatch):
    paths, real = [], LocalStorage._open
    monkeypatch.setattr(LocalStorage, "_open", lambda self, path: paths.append(path) or real(self, path))
    return paths


TEXTS, NUMBERS = st.text("ab\0ü", max_size=3), st.integers(-40, 40)


@settings(
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.one_of(
        *(
            st.lists(st.lists(x, unique=True, min_size=5, max_size=20), min_size=2, max_size=3)
            for x in (TEXTS, NUMBERS)
        )
    ),
    st.booleans(),
)
def test_many_labels_are_found_as_in_a_list(tmp_path_factory, few_are_many, appends, colliding):
    with pytest.MonkeyPatch.context() as patch:
        if colliding:
            patch.setattr(dimensions, "crc32c", len)
        store, expected = pf.create(path := tmp_path_factory.mktemp("store"), {"case": []}), []
        for labels in appends:
            store.append("case", labels)
            expected += [label for label in labels if label not in expected]
        store, asked = pf.open(path), [*expected[::-1], "absent", 99, "1", 1]
        assert (
            list(store.dimensions["case"]) == expected == zarr.open_group(path, mode="r")["case"][:].tolist()
        )
        assert find_labels(store, "case", asked).tolist() == [
            expected.index(x) if x in expected else -1 for x in asked
        ]
        assert [key["case"] for key in store.keys(case=expected[::2])] == expected[::2]
        assert runs.damage(path) == []


def test_an_append_reads_and_writes_no_old_segment_of_labels(tmp_path, few_are_many, opened):
    pf.create(tmp_path, {"case": runs.cases(100)})
    before = {
        name: os.stat(tmp_path / name).st_ino for name in runs.files(tmp_path) if name.startswith("case/c")
    }
    opened.clear()
    pf.open(tmp_path).append("case", ["new"])
    lists = {
        path for path in opened if "_lists" in path and (tmp_path / path).read_bytes().startswith(b'["c')
    }
    assert len(lists) == 1 and len(before) == 13
    assert [name for name, inode in before.items() if os.stat(tmp_path / name).st_ino != inode] == [
        "case/c.12"
    ]


def test_commits_stay_smaller_than_the_data_under_a_flush_for_each_record(scratch):
    store = pf.create(scratch, {"case": range(5000)})
    with store.writer(
        pf.Stage("s", per="case", fields=FIELD, compress=False), inputs=lambda case: case
    ) as writer:
        for case in range(60):
            with writer.record(case=case) as record:
                record.put("x", np.full(1024, case))
            writer.flush()
    sizes = [file.stat().st_size for file in scratch.glob("commits/s/*")]
    assert len(sizes) == 60 and sum(sizes) < 2 * 4096
    assert store["x"].at(case=range(60)).numpy()[:, 0].tolist() == list(range(60))


def one_record_shards(path, count):
    store = pf.create(path, {"case": range(count)})
    with store.writer(pf.Stage("s", per="case", fields=FIELD, records_per_shard=1)) as writer:
        for case in range(count):
            with writer.record(case=case) as record:
                record.put("x", np.full(1024, case))
    return store


def test_a_start_opens_few_of_many_small_commits_and_trusts_the_bundle_over_none(
    scratch, opened, monkeypatch
):
    monkeypatch.setattr(stage, "MIN_COMMITS", 16)
    store = one_record_shards(scratch, 40)
    bundle = (scratch / "commits/s/_bundle").read_bytes()
    store.drop(keys=[{"case": 3}])
    (scratch / "commits/s/_bundle").write_bytes(bundle)
    opened.clear()
    store, expected = pf.open(scratch), [{"case": case} for case in range(40) if case != 3]
    assert store.done() == store.done() == expected
    assert [path for path in opened if "commits/s/" in path] == ["commits/s/_bundle", "commits/s/3.2"]
    runs.flip(scratch / "commits/s/5.1", 30)
    with pytest.raises(pf.DamageError, match=r"commits/s/5\.1"):
        store["x"].at(case=5).numpy()
    assert runs.damage(scratch) == ["commits/s/5.1"]
    runs.flip(scratch / "commits/s/5.1", 30)
    for offset in range(0, len(bundle), 97):
        runs.flip(scratch / "commits/s/_bundle", offset)
        assert pf.open(scratch).done() == expected
