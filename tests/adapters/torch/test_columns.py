"""The short form of a Dataset, and what builds on it: classes, buckets, mixtures and splits."""

import pickle
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from stores import noise, write_cells
from texts import NAMES, hidden, ids, length, pooled, write_texts
from torch.nn.utils.rnn import pad_sequence

import prefeat as pf
from prefeat.common.arrays import to_torch
from prefeat.store import keep_table

CASES = [case for case in range(40) if case != 11]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("columns"), range(40), unbuilt=[11])


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("other"), range(109, 99, -1), compress=False)


def padded(arrays):
    return pad_sequence([to_torch(np.asarray(array)) for array in arrays], batch_first=True)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert type(found[name]) is type(value), name
        assert torch.equal(found[name], value) if torch.is_tensor(value) else found[name] == value, name


def test_views_and_columns_of_the_finished_records(store):
    view = store["hidden"].at(block=7, token=slice(1, None))
    wanted = {"x": view, "y": "score", "name": "label", "marks": "marks", "case": "case", "note": "note"}
    data, cases = pf.Dataset(store, wanted), [39, 3, 0, 12]
    assert [key["case"] for key in data.keys] == CASES
    batch = data[indices := [CASES.index(case) for case in cases]]
    assert torch.equal(batch["x"], padded(hidden(case, 7)[1:] for case in cases))
    assert batch["x_mask"].sum(1).tolist() == [max(0, length(case) - 1) for case in cases]
    assert batch["y"].tolist() == [9.75, 0.75, 0, 3]
    assert (batch["name"], batch["case"].tolist()) == (["pear"] * 4, cases)
    assert batch["note"] == [f"note {case}" for case in cases]
    assert batch["marks"].tolist() == [[1, 2, 3], [1, 2, 3], [0, 0, 0], [0, 0, 0]]
    assert torch.equal(batch["marks_mask"], batch["marks"] > 0)
    assert (data[[0]]["marks"].dtype, data[[0]]["marks_mask"].shape) == (torch.int64, (1, 0))
    assert data[[3, 7]]["marks_mask"].all()
    assert_same(pickle.loads(pickle.dumps(data))[indices], batch)
    collated = data.collate([data[index] for index in indices])
    assert_same({name: collated[name] for name in batch}, batch)


def test_a_dataset_of_a_store_alone_has_every_field(store):
    def sample(store, case):
        return {name: store[name].at(case=case) for name in store}

    batch = pf.Dataset(store)[[1, -1]]
    assert torch.equal(batch["hidden"][:, 0], padded(hidden(case, 3) for case in (1, 39)))
    assert_same(batch, pf.Dataset(store, sample)[[1, -1]])


@pytest.mark.parametrize("convert", [lambda keys: keys, list])
def test_keys_fill_in_any_dimension_that_a_view_leaves_open(store, convert):
    wanted = {"x": store["hidden"], "always": store["pooled"].at(case=2), "y": "score"}
    batch = pf.Dataset(store, wanted, convert(store.keys(block=[7, 3], case=[9, 4])))[[0, 3]]
    assert torch.equal(batch["x"], padded([hidden(9, 7), hidden(4, 3)]))
    assert torch.equal(batch["always"], padded([pooled(2)] * 2))
    assert batch["y"].tolist() == [2.25, 1]


def test_a_batch_takes_no_python_call_for_each_sample(tmp_path):
    store = write_texts(tmp_path, range(8))
    data = pf.Dataset(
        store, {"x": store["hidden"].at(block=3), "y": pf.Classes("label", store), "z": "score"}
    )

    def calls(indices):
        events = Counter()
        data.batch(indices, threads=1)
        sys.setprofile(lambda frame, event, _: events.update([event]))
        try:
            data.batch(indices, threads=1)
        finally:
            sys.setprofile(None)
        return events.total()

    assert calls(list(range(8)) * 100) < calls(list(range(8))) + 400


@pytest.mark.parametrize(
    ("wanted", "keys", "error", "message"),
    [
        (lambda store, other: {"y": "colour"}, None, pf.LabelError, "no column or field 'colour'.*'video'"),
        (lambda store, other: {"y": "rating"}, None, pf.MissingError, "'rating' at case=5 is empty"),
        (lambda store, other: {"y": pf.Classes("label", ["fig"])}, None, pf.LabelError, "case=0 has 'pear'"),
        (lambda store, other: {"y": pf.Classes("label", [1])}, None, pf.UsageError, "that column's type"),
        (lambda store, other: {"y": pf.Classes("rating", store)}, None, pf.MissingError, "case=5 is empty"),
        (lambda store, other: {"x": other["ids"]}, None, pf.UsageError, "another store"),
        (lambda store, other: {"x": store["ids"].at(case=[1, 2])}, None, pf.UsageError, "keys choose"),
        (lambda store, other: {"x": 3}, None, pf.UsageError, "must be a view"),
        (lambda store, other: {"x": "ids"}, [{"case": 11}], pf.MissingError, "'ids' at case=11"),
        (lambda store, other: {"x": "ids"}, [{"case": "1"}], pf.LabelError, "no case='1'"),
        (lambda store, other: {"x": "ids"}, [{"clip": 1}], pf.LabelError, "the keys have 'clip'"),
    ],
)
def test_what_cannot_be_read_is_named_when_the_dataset_is_made(store, other, wanted, keys, error, message):
    with pytest.raises(error, match=message):
        pf.Dataset(store, wanted(store, other), keys)


def test_class_ids_are_those_of_any_keys_and_outlast_new_classes(tmp_path):
    store = write_texts(tmp_path, range(6))
    some = pf.Dataset(store, {"y": pf.Classes("label", store)}, store.keys(case=[3, 5]))
    assert some.classes == {"y": sorted(NAMES)}
    assert (some[[0, 1]]["y"].tolist(), some[[0]]["y"].dtype) == ([2, 1], torch.int64)
    write_texts(tmp_path, range(6, 9), names=["zest", "aloe", "fig"])
    grown = pf.Dataset(store, {"y": pf.Classes("label", store)})
    assert grown.classes == {"y": [*sorted(NAMES), "aloe", "zest"]}
    assert grown[list(range(9))]["y"].tolist() == [2, 0, 1, 2, 0, 1, 4, 3, 1]


def test_a_store_that_lacks_a_class_takes_the_ids_of_another(store, tmp_path):
    held_out = write_texts(tmp_path, range(3), names=["pear", "fig", "pear"])
    data = pf.Dataset(held_out, {"y": pf.Classes("label", store)})
    assert [sorted(NAMES)[at] for at in data[[0, 1, 2]]["y"]] == ["pear", "fig", "pear"]
    with pytest.raises(pf.LabelError, match="not among the 2 classes"):
        pf.Dataset(store, {"y": pf.Classes("label", held_out)})
    with pytest.raises(pf.LabelError, match="no column 'label' to take the classes from"):
        pf.Dataset(store, {"y": pf.Classes("label", pf.create(tmp_path / "empty", {"case": [0]}))})
    with pytest.raises(TypeError, match="names"):
        pf.Classes("label")


def test_a_dataset_does_not_read_a_stage_that_took_the_place_of_its_own(tmp_path):
    def write(blocks):
        store = pf.create(tmp_path, {"case": range(3), "block": blocks})
        stage = pf.Stage("s", per="case", fields={"x": pf.Field(("case", "block"), {}, "int32")})
        with store.writer(stage) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    for block in blocks:
                        record.put("x", block, block=block)
        return store

    store = write([3, 7])
    data = pf.Dataset(store, {"x": store["x"].at(block=7)})
    store.drop(stage="s")
    write([7, 9])
    for old in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(pf.LabelError, match="'x' was dropped"):
            old[[0, 1]]


def test_a_functions_uneven_values_are_padded_with_a_mask_in_every_batch(store):
    def sample(store, case):
        rows = torch.ones(case % 3, 2, dtype=torch.bfloat16)
        return {"rows": rows, "list": [0.5] * (case % 3), "even": np.ones(2), "kept": (1,) * case, "tags": []}

    data = pf.Dataset(store, sample)
    for batch in (data[[1, 2, 3]], data.collate([data[1], data[2], data[3]])):
        assert batch["rows"].sum(-1).tolist() == [[2, 0], [2, 2], [0, 0]]
        assert batch["list"].tolist() == [[0.5, 0], [0.5, 0.5], [0, 0]]
        assert batch["rows_mask"].tolist() == batch["list_mask"].tolist() == [[1, 0], [1, 1], [0, 0]]
        assert (batch["kept"], batch["tags"]) == ([(1,), (1, 1), (1, 1, 1)], [[], [], []])
        assert "even_mask" not in batch
    assert data[[2, 5]]["rows_mask"].all()


@pytest.mark.parametrize("wanted", [{"case": "case"}, {"case": "case", "label": "label"}])
def test_groups_by_a_column_have_their_own_batch_sizes(store, wanted):
    data, sizes = pf.Dataset(store, wanted), {"pear": 2, "apple": 13, "fig": 4}
    sampler = pf.Sampler(data, group_by="label", batch_size=sizes, drop_last=True)
    batches = [batch["case"].tolist() for batch in pf.Loader(data, sampler)]
    found = Counter((*{NAMES[case % 3] for case in batch}, len(batch)) for batch in batches)
    assert found == {("pear", 2): 7, ("apple", 13): 1, ("fig", 4): 3}
    with pytest.raises(pf.UsageError, match="no entry for the group 'apple'"):
        pf.Sampler(data, group_by="label", batch_size={"pear": 1})


def test_shapes_of_one_area_are_not_taken_for_each_other(tmp_path):
    cells = [noise([(8, 16), (16, 8), (4, 4)][case % 3], "float32") for case in range(60)]
    data = pf.Dataset(write_cells(tmp_path, cells, {"height": pf.Ragged(16), "width": pf.Ragged(16)}))

    def make():
        return pf.Loader(data, pf.Sampler(data, group_by="x", batch_size=lambda shape: 320 // np.prod(shape)))

    batches = list(loader := make())
    assert Counter(batch["x"].shape for batch in batches) == {(2, 8, 16): 10, (2, 16, 8): 10, (20, 4, 4): 1}
    assert all(batch["x_mask"].all() for batch in batches)
    passing = iter(loader.sampler)
    next(passing)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed.sampler) == list(passing)
    sizes = [batch["x"].numel() for batch in pf.Loader(data, pf.Sampler(data, max_tokens=512))]
    assert max(sizes) <= 512 and sum(sizes) < 1.15 * sum(cell.size for cell in cells)
    shares = [list(pf.Sampler(data, max_tokens=128, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(60))
    assert all(data[batch]["x"].numel() <= 128 for share in shares for batch in share)


def test_a_token_budget_needs_no_name_where_views_share_their_axis(store):
    data = pf.Dataset(store)
    assert data.lengths().tolist() == list(map(length, CASES))
    assert (
        600 < max(batch["ids"].numel() for batch in pf.Loader(data, pf.Sampler(data, max_tokens=700))) <= 700
    )


def sources(*stores):
    return [pf.Dataset(x, {"x": "ids", "y": pf.Classes("label", x), "case": "case"}) for x in stores]


def test_joined_stores_share_batches(store, other):
    data = pf.Mixture(sources(store, other))
    batches = list(pf.Loader(data, pf.Sampler(data, max_tokens=2000)))
    for batch in [*batches, pickle.loads(pickle.dumps(data))[[-1, 0, 40]]]:
        assert torch.equal(batch["x"], padded(map(ids, cases := batch["case"].tolist())))
        assert [data.classes["y"][at] for at in batch["y"]] == [NAMES[case % 3] for case in cases]
    assert sorted(torch.cat([batch["case"] for batch in batches]).tolist()) == [*CASES, *range(100, 110)]
    assert any(batch["case"].min() < 100 <= batch["case"].max() for batch in batches)
    for by, kind in [("source", lambda case: case >= 100), ("label", lambda case: case % 3)]:
        for batch in pf.Loader(data, pf.Sampler(data, batch_size=50, group_by=by)):
            assert len(kind(batch["case"]).unique()) == 1 and len(batch["case"]) >= 10


def test_weights_are_met_in_each_epoch_and_all_samples_take_turns(store, other):
    def make(rank, weights=(1, 3)):
        data = pf.Mixture(sources(store, other), weights, epoch_size=52)
        return pf.Loader(data, pf.Sampler(data, batch_size=5, rank=rank, world_size=2))

    loaders, seen = [make(0), make(1)], Counter()
    for _ in range(3):
        epoch = Counter(case for loader in loaders for batch in loader for case in batch["case"].tolist())
        assert (epoch.total(), sum(count for case, count in epoch.items() if case < 100)) == (52, 13)
        assert {epoch[case] for case in range(100, 110)} == {3, 4}
        seen += epoch
    assert [seen[case] for case in CASES] == [1] * 39
    passing = iter(loaders[1])
    next(passing), next(passing)
    (resumed := make(1)).load_state_dict(state := loaders[1].state_dict())
    assert [batch["case"].tolist() for batch in resumed] == [batch["case"].tolist() for batch in passing]
    with pytest.raises(pf.ContractError, match="other data"):
        make(1, (1, 1)).load_state_dict(state)


def test_datasets_that_do_not_fit_together_are_refused(store, tmp_path):
    with pytest.raises(pf.UsageError, match="number their classes differently"):
        pf.Mixture(sources(store, write_texts(tmp_path, range(2))))
    with pytest.raises(pf.UsageError, match="other names"):
        pf.Mixture([pf.Dataset(store), *sources(store)])
    for weights in ([1], [0, 0], [1, -1], [1, float("nan")], ["a", "b"]):
        with pytest.raises(pf.UsageError, match="weights are"):
            pf.Mixture(sources(store, store), weights)


def test_a_split_by_a_column_keeps_its_values_together(store, other):
    sides = pf.split(store, by="video", validation=0.4)
    videos = [
        set(pf.Dataset(store, {"video": "video"}, keys)[list(range(len(keys)))]["video"]) for keys in sides
    ]
    assert videos == list(map(set, pf.split([f"v{number}" for number in range(10)], validation=0.4)))
    assert all(videos) and sorted(key["case"] for keys in sides for key in keys) == CASES
    assert [key["case"] for key in pf.split(store, validation=0.4)[1]] == pf.split(CASES, validation=0.4)[1]
    with pytest.raises(pf.LabelError, match="no case=0"):
        pf.Dataset(other, keys=pf.split(store, validation=0)[0])
    with pytest.raises(pf.MissingError, match="case=5 is empty"):
        pf.split(store, by="rating")


def test_a_running_dataset_follows_a_record_and_its_row_and_notices_stages_that_part(tmp_path, monkeypatch):
    def write(stage, inputs, **options):
        fields = {stage: pf.Field("case", {}, "int64")}
        with store.writer(pf.Stage(stage, per="case", fields=fields), inputs=inputs, **options) as writer:
            for key in writer.missing():
                with writer.record(**key) as record:
                    record.put(stage, inputs[key["case"]])

    monkeypatch.setattr("prefeat.adapters.torch.dataset.COMMIT_MAX_AGE_S", 0)
    store = pf.create(tmp_path, {"case": range(3)})
    for stage in "ab":
        write(stage, {0: 10, 1: 11, 2: 12})
    keep_table(store, "a", {"case": [0, 1, 2], "y": [0, 1, 2]})
    alone, joined = pf.Dataset(store, {"a": "a", "y": "y"}), pf.Dataset(store)
    assert alone[[2, 1]]["y"].tolist() == [2, 1] and joined[[1]]["b"] == 11
    keep_table(store, "a", {"case": [0, 1, 2], "y": [0, 7, 2]})
    assert alone[[2, 1]]["y"].tolist() == [2, 7]
    write("b", {0: 10, 1: 99, 2: 12}, refresh=True)
    for read in (lambda: joined[[1]], lambda: pf.Dataset(store)):
        with pytest.raises(pf.StaleError, match="case=1"):
            read()
    assert pf.Dataset(store, keys=store.keys(case=[0, 2]))[[0, 1]]["b"].tolist() == [10, 12]
