import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from stores import noise, write_cells
from texts import NAMES, hidden, ids, pooled, write_texts

import prefeat as pf
from prefeat.adapters.torch import buffers
from prefeat.common.arrays import to_torch

CASES = range(24)
ALL = sorted(np.concatenate([ids(case) for case in CASES]).tolist())


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("tokens"), CASES)


@pytest.fixture(scope="module")
def data(store):
    return pf.Dataset(store, {"ids": "ids"})


def rows(loader):
    return [batch["ids"].tolist() for batch in loader]


def test_views_stay_aligned_and_other_values_are_repeated(store):
    wanted = {
        "x": store["hidden"].at(token=slice(1, None)),
        "ids": store["ids"],
        "pooled": store["pooled"],
        "y": pf.Classes("label", store),
        "note": "note",
    }
    data, states = pf.Dataset(store, wanted), {case: [hidden(case, 3), hidden(case, 7)] for case in CASES}
    batches = list(pf.TokenLoader(data, batch_size=100, buffer_bytes=60_000))
    for batch in batches:
        places = [divmod(number, 1000) for number in batch["ids"].tolist()]
        assert list(batch) == list(wanted)
        assert torch.equal(
            batch["x"], to_torch(np.array([[x[at] for x in states[case]] for case, at in places]))
        )
        assert torch.equal(batch["pooled"], to_torch(np.array([pooled(case) for case, _ in places])))
        assert [data.classes["y"][at] for at in batch["y"]] == [NAMES[case % 3] for case, _ in places]
        assert batch["note"] == [f"note {case}" for case, _ in places]
    assert sorted(itertools.chain(*rows(batches))) == [number for number in ALL if number % 1000]


def test_shifted_slices_pair_a_token_with_the_next(store):
    def sample(store, case):
        return {
            "ids": store["ids"].at(case=case, token=slice(-1)),
            "next": store["ids"].at(case=case, token=slice(1, None)),
        }

    batches = list(pf.TokenLoader(pf.Dataset(store, sample), batch_size=512))
    assert sum(len(batch["ids"]) for batch in batches) == sum(number % 1000 > 0 for number in ALL)
    assert all(torch.equal(batch["next"], batch["ids"] + 1) for batch in batches)


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("part", [slice(None), slice(5, -3), slice(1, None, 3)])
def test_records_of_many_tiles_whose_tokens_are_not_their_first_axis(tmp_path, compress, part):
    cells = [noise((2, 700, 1024), "float32", seed) for seed in range(3)]
    store = write_cells(tmp_path, cells, {"head": 2, "place": 700, "width": 1024}, compress=compress)
    assert store["x"].tile_shape[1] < 700
    data = pf.Dataset(store, {"x": store["x"].at(place=part)})
    loader = pf.TokenLoader(data, batch_size=64, axis="place", buffer_bytes=5 << 20)
    found = torch.cat([batch["x"] for batch in loader]).numpy()
    expected = np.concatenate([cell[:, part].swapaxes(0, 1) for cell in cells])
    assert np.array_equal(*(x[np.lexsort(x[:, 0, :2].T)] for x in (found, expected)))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(world=st.integers(1, 5), size=st.sampled_from([107, 256, 5000, 0]), steps=st.integers(2, 12))
def test_ranks_share_every_token_in_equally_many_steps(data, world, size, steps):
    size = size or len(ALL) // world  # then only some ranks have a token left for a second step
    options = {"batch_size": size, "buffer_bytes": 20 * size * steps, "world_size": world}
    loaders = [pf.TokenLoader(data, rank=rank, **options) for rank in range(world)]
    passes = list(map(rows, loaders))
    assert {len(batches) for batches in passes} == set(map(len, loaders)) and len(set(map(len, loaders))) == 1
    assert all(1 <= len(batch) <= size for batches in passes for batch in batches)
    assert sorted(number for batches in passes for batch in batches for number in batch) == ALL


def test_it_resumes_from_every_step_and_each_epoch_has_another_order(data):
    def make(world_size=2):
        return pf.TokenLoader(data, batch_size=150, buffer_bytes=24_000, rank=1, world_size=world_size)

    def passes(loader):
        while loader.epoch < 2:
            yield from ((batch["ids"].tolist(), json.dumps(loader.state_dict())) for batch in loader)

    batches, states = zip(*passes(loader := make()), strict=True)
    assert len(batches) == 2 * len(loader) and batches[0] != batches[len(loader)]
    for step, state in enumerate(states, 1):
        (resumed := make()).load_state_dict(json.loads(state))
        assert [batch for batch, _ in passes(resumed)] == list(batches[step:])
    (wider := make(3)).load_state_dict(json.loads(states[0]))
    with pytest.raises(pf.ContractError, match=r"epoch of 2 rank"):
        rows(wider)
    wider.set_epoch(1)
    assert len(rows(wider)) == len(wider)


def test_a_batch_has_rows_of_most_records_in_the_buffer(data):
    records = [
        len({number // 1000 for number in batch}) for batch in rows(pf.TokenLoader(data, batch_size=256))
    ]
    assert min(records[:-1]) >= 20
    assert {len(batch) for batch in rows(pf.TokenLoader(data, batch_size=256, drop_last=True))} == {256}


def test_the_buffer_bounds_the_memory(tmp_path, monkeypatch):
    store = write_cells(
        tmp_path, [np.zeros((256, 1024), np.uint8)] * 160, {"token": pf.Ragged(256), "width": 1024}
    )
    loader = pf.TokenLoader(pf.Dataset(store), batch_size=64, buffer_bytes=8 << 20, threads=1)
    monkeypatch.setattr(buffers, "_POOLED_BYTES", 1 << 40)  # mapped memory is not traced
    tracemalloc.start()
    try:
        assert sum(len(batch["x"]) for batch in loader) == 160 * 256
        assert 4 << 20 < tracemalloc.get_traced_memory()[1] < 11 << 20
    finally:
        tracemalloc.stop()


def test_a_mixture_of_stores(data, tmp_path):
    extra = pf.Dataset(write_texts(tmp_path, [50, 51]), {"ids": "ids"})
    found = itertools.chain(*rows(pf.TokenLoader(pf.Mixture([data, extra]), batch_size=500)))
    assert sorted(found) == [*ALL, *ids(50), *ids(51)]


@pytest.mark.parametrize(
    ("wanted", "options", "message"),
    [
        (lambda store: {"x": "pooled"}, {}, r"no view has the axis 'token'.*\['channel'\]"),
        (lambda store: {"x": "hidden"}, {"axis": "width"}, "ragged axis beside"),
        (lambda store: {n: store["ids"].at(token=slice(n, None)) for n in (1, 2)}, {}, "equally many"),
        (lambda store: {"x": "ids"}, {"buffer_bytes": 300}, "must hold two batches"),
    ],
)
def test_what_cannot_be_dealt_as_rows_is_refused(store, wanted, options, message):
    with pytest.raises(pf.UsageError, match=message):
        pf.TokenLoader(pf.Dataset(store, wanted(store)), batch_size=8, **options)


def test_a_record_that_changes_its_length_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("prefeat.adapters.torch.dataset.COMMIT_MAX_AGE_S", 0)
    store = write_cells(tmp_path, [noise(5), noise(6)], {"token": pf.Ragged(8)})
    loader = pf.TokenLoader(pf.Dataset(store), batch_size=4)
    with (
        store.writer(store.stages["s"], inputs={1: "new"}, refresh=True) as writer,
        writer.record(case=1) as record,
    ):
        record.put("x", noise(3))
    with pytest.raises(pf.StaleError, match="'case': 1"):
        list(loader)
