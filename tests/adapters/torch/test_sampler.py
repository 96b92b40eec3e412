import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from stores import write_cells

import prefeat as pf

LENGTHS = np.random.default_rng(0).integers(0, 100, 211)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    cells = [np.zeros(length, np.uint8) for length in LENGTHS]
    return write_cells(tmp_path_factory.mktemp("sampler"), cells, {"n": pf.Ragged(100)})


def sample(store, case, **_):
    return {"x": store["x"].at(case=case), "case": case}


@pytest.fixture(scope="module")
def data(store):
    return pf.Dataset(store, sample, store.keys(case=...))


def uneven(key):
    return key["case"].bit_length() // 3


def ranks(data, world, **options):
    return [pf.Sampler(data, rank=rank, world_size=world, **options) for rank in range(world)]


def flat(passes):
    return [index for batches in passes for batch in batches for index in batch]


OPTIONS = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 9), "seed": st.integers(0, 9), "shuffle": st.booleans()},
    optional={
        "by_length": st.just(LENGTHS),
        "max_tokens": st.integers(100, 600),
        "locality": st.integers(1, 50),
    },
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(world=st.integers(1, 4), options=OPTIONS)
def test_ranks_are_disjoint_and_in_step(data, world, options):
    samplers = ranks(data, world, group_by=uneven, **options)
    count = len(samplers[0])
    passes = [list(sampler) for sampler in samplers]
    for step in zip(*passes, strict=True):
        assert len({uneven({"case": index}) for batch in step for index in batch}) == 1
        for batch in step:
            assert 1 <= len(batch) <= options["batch_size"]
            assert len(batch) * LENGTHS[batch].max() <= options.get("max_tokens", 10**9)
    seen = flat(passes)
    assert (len(passes[0]), len(set(seen))) == (count, len(seen))
    may_drop = options["batch_size"] == 1 or "max_tokens" in options
    assert len(data) - len(seen) <= 3 * (world - 1) * may_drop


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    runs=st.lists(st.tuples(st.integers(1, 3), st.integers(0, 5)), min_size=1, max_size=3), options=OPTIONS
)
def test_resuming_with_other_world_sizes_repeats_nothing(data, runs, options):
    state, seen = None, []
    for world, steps in [*runs, (1, None)]:
        samplers = ranks(data, world, group_by=uneven, **options)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        seen += flat(itertools.islice(sampler, steps) for sampler in samplers)
        state = json.loads(json.dumps(samplers[-1].state_dict()))
    assert sorted(seen) == list(range(len(data)))
    assert (state["epoch"], state["progress"]) == (1, [])


@pytest.mark.parametrize("own_batches", [False, True])
def test_a_loader_resumes_from_every_step(data, own_batches):
    def make():
        return pf.Loader(data, [[3, 1], [0], [2, 9]] if own_batches else pf.Sampler(data, batch_size=50))

    def passes(loader):
        while loader.epoch < 2:
            yield from ((batch["case"].tolist(), loader.state_dict()) for batch in loader)

    batches, states = zip(*passes(make()), strict=True)
    assert (batches[: len(batches) // 2] == batches[len(batches) // 2 :]) == own_batches
    for step, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        resumed.set_epoch(state["epoch"])
        assert [batch for batch, _ in passes(resumed)] == list(batches[step:])


def test_a_peek_costs_no_batch_and_set_epoch_chooses(data):
    sampler = pf.Sampler(data, batch_size=8)
    first = next(iter(sampler))
    epochs = [list(sampler), list(sampler)]
    assert first == epochs[0][0] != epochs[1][0]
    sampler.set_epoch(0)
    assert list(sampler) == epochs[0]


def test_a_position_refuses_other_data(data, store):
    state = pf.Sampler(data).state_dict()
    fewer = pf.Dataset(store, sample, store.keys(case=range(210)))
    for other in (pf.Sampler(fewer), pf.Sampler(data, seed=1), pf.Sampler(data, group_by=uneven)):
        with pytest.raises(pf.ContractError, match="other data"):
            other.load_state_dict(state)


def test_lengths_come_from_the_store_and_cut_padding(data):
    def padded(**options):
        return sum(len(batch) * LENGTHS[batch].max() for batch in pf.Sampler(data, **options))

    assert data.lengths().tolist() == LENGTHS.tolist()
    assert padded(batch_size=8) > 1.5 * LENGTHS.sum()
    assert padded(batch_size=8, by_length=True) < 1.1 * LENGTHS.sum()
    assert len(pf.Sampler(data, max_tokens=1000)) <= 1.3 * LENGTHS.sum() / 1000
    with pytest.raises(pf.UsageError, match="over max_tokens=50"):
        pf.Sampler(data, max_tokens=50)


def test_groups_by_dimension_and_locality(store):
    keys = [{"case": case, "chunk": chunk} for case in range(96) for chunk in range(6)]
    sampler = pf.Sampler(pf.Dataset(store, sample, keys), batch_size=4, group_by="chunk", locality=8)
    batches = [[keys[index] for index in batch] for batch in sampler]
    assert all(len({key["chunk"] for key in batch}) == 1 for batch in batches)
    cases = np.array([key["case"] for batch in batches for key in batch]).reshape(12, -1)
    assert [len(set(window)) for window in cases] == [8] * 12
    assert sorted(set(cases[0])) != list(range(8))


def test_samples_that_no_step_can_take_are_reported(data, caplog):
    pf.Sampler(data, group_by=uneven, rank=0, world_size=5)
    assert "4 sample(s) are in groups too small" in caplog.text
    with pytest.raises(pf.UsageError, match="all 211"):
        pf.Sampler(data, batch_size=300, drop_last=True)
    assert {len(batch) for batch in pf.Sampler(data, batch_size=8, drop_last=True)} == {8}


def test_a_split_keeps_its_sides_as_cases_are_appended():
    cases = [f"clip{number}" for number in range(4000)]
    train, held = pf.split(cases, validation=0.25)
    assert sorted(train + held) == sorted(cases)
    assert 900 < len(held) < 1100
    assert pf.split(cases[:1000], validation=0.25)[1] == [case for case in held if int(case[4:]) < 1000]
    assert pf.split(cases, validation=0.25, seed=1)[1] != held
    with pytest.raises(pf.UsageError, match="seed must be a whole number"):
        pf.split(cases, seed=1.0)


@pytest.mark.parametrize("wrap", [lambda bucket: bucket, lambda bucket: ("wide", bucket)])
def test_groups_that_are_tensors_count_by_value(data, wrap):
    buckets = torch.arange(len(data)) % 4
    found = pf.Sampler(data, batch_size=8, group_by=lambda key: wrap(buckets[key["case"]]))
    assert list(found) == list(pf.Sampler(data, batch_size=8, group_by=lambda key: key["case"] % 4))


def test_own_batches_are_drawn_anew_each_epoch_unless_they_come_only_once(data):
    class WithoutLength:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield [getattr(self, "epoch", 0)]

    for batches, expected in [(WithoutLength(), [0, 1, 2]), (iter([[5]]), [5, 5, 5])]:
        loader = pf.Loader(data, batches)
        assert [batch["case"].item() for _ in range(3) for batch in loader] == expected


def test_a_loader_refuses_the_sampler_of_other_data(data, store):
    fewer = pf.Dataset(store, sample, store.keys(case=range(10)))
    with pytest.raises(pf.UsageError, match=r"has 211 samples.* another, of 10"):
        pf.Loader(data, pf.Sampler(fewer))


def test_a_token_budget_counts_a_views_own_padding(store):
    data = pf.Dataset(store, lambda store, case: {"x": store["x"].at(case=case).pad(n=100)}, store.keys())
    assert max(batch["x"].numel() for batch in pf.Loader(data, pf.Sampler(data, max_tokens=400))) == 400


def test_an_epoch_set_on_torchs_sampler_is_followed(data):
    def torchs():
        own = torch.utils.data.DistributedSampler(data, num_replicas=2, rank=0)
        return torch.utils.data.BatchSampler(own, 16, drop_last=False)

    given, reference = torchs(), torchs()
    loader = pf.Loader(data, given)
    for epoch, told in [(5, True), (6, False), (7, True), (2, True)]:
        if told:
            given.sampler.set_epoch(epoch)
        reference.sampler.set_epoch(epoch)
        assert len(loader) == len(reference)
        assert [batch["case"].tolist() for batch in loader] == list(reference)


def test_arrays_of_strings_stay_a_list(store):
    data = pf.Dataset(store, lambda store, case: {"tags": np.array(["a", str(case)])}, store.keys())
    assert [tags.tolist() for tags in data[[0, 1]]["tags"]] == [["a", "0"], ["a", "1"]]


def test_labels_for_keys_and_a_number_for_a_sampler_are_refused(store, data):
    with pytest.raises(pf.UsageError, match="a key is a dict"):
        pf.Dataset(store, sample, store.dimensions["case"])
    with pytest.raises(pf.UsageError, match="batch_size=2"):
        pf.Loader(data, 2)


def shuffled_by_torch(data):
    return torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(data), 8, drop_last=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: pf.Sampler(data, batch_size=8),
        shuffled_by_torch,
        lambda data: torch.utils.data.BatchSampler(torch.utils.data.DistributedSampler(data, 1, 0), 8, False),
    ],
)
@pytest.mark.parametrize(("cap", "passes"), [(3, 9), (1, 28)])
def test_shuffled_passes_that_are_broken_off_move_on(data, make, cap, passes):
    loader = pf.Loader(data, make(data))
    seen = {case for _ in range(passes) for x in itertools.islice(loader, cap) for case in x["case"].tolist()}
    assert (len(seen), loader.epoch) == (len(data), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: pf.Sampler(data, shuffle=False),
        lambda data: [[index] for index in range(9)],
        lambda data: torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(data), 1, False),
    ],
)
def test_unshuffled_passes_start_again(data, make):
    loader = pf.Loader(data, make(data))
    assert [x["case"].item() for _ in range(2) for x in itertools.islice(loader, 3)] == [0, 1, 2] * 2


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_look_leaves_the_position_of_a_pass(data, shuffle):
    loader = pf.Loader(data, pf.Sampler(data, batch_size=8, shuffle=shuffle))
    passing = iter(loader)
    for _ in range(5):
        next(passing)
    saved = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == saved
    del passing
    next(iter(loader))
    assert loader.state_dict()["progress"] >= saved["progress"]


def test_a_resumed_run_loses_nothing_to_a_look(data):
    sampler = pf.Sampler(data, batch_size=8)
    first = list(itertools.islice(sampler, 5))
    (resumed := pf.Sampler(data, batch_size=8)).load_state_dict(sampler.state_dict())
    next(iter(resumed))
    assert first + list(resumed) == list(pf.Sampler(data, batch_size=8))


def test_the_rank_is_found_when_a_pass_begins(data, monkeypatch):
    sampler = pf.Sampler(data, batch_size=8)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "2")
    assert list(sampler) == list(pf.Sampler(data, batch_size=8, rank=2, world_size=3))


@pytest.mark.parametrize(
    "variables",
    [{"WORLD_SIZE": "2", "LOCAL_RANK": "0"}, {"SLURM_STEP_NUM_TASKS": "4"}, {"OMPI_COMM_WORLD_RANK": "1"}],
)
def test_several_ranks_of_which_none_can_be_told_are_refused(data, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sampler = pf.Sampler(data)
    with pytest.raises(pf.UsageError, match=f"one of several .{next(iter(variables))}"):
        next(iter(sampler))
    assert len(list(pf.Sampler(data, world_size=1))) == len(data)
