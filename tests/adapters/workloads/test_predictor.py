import itertools
import pickle

import pytest
import torch
from layouts import (
    CROSS,
    HIDDEN,
    LATENT,
    assert_same,
    load_prompt,
    predictor_batch,
    predictor_sample,
    write_predictor,
)

import prefeat as pf
from prefeat.adapters.workloads import PredictorSamples, predictor_stage
from prefeat.store.read import plan as reader

TRIPLES = list(itertools.product(range(3), (1, 2), (1, 2, 3)))
GROUP = ("chunk", "target_step")


def write_prompt(record, root, prompt):
    def put(field, tensor, **at):
        return record.skip(field, **at) if tensor is None else record.put(field, tensor, **at)

    trajectory = load_prompt(root, prompt, "trajectory.safetensors")
    for chunk, step, field in itertools.product(
        range(3), range(4), ["noisy_latent", "timestep", "hidden", "flow"]
    ):
        name = f"chunk_{chunk:02}_step_{step:02}_{field.replace('hidden', 'final_hidden')}"
        put(field, trajectory.get(name), chunk=chunk, step=step)
    cross = load_prompt(root, prompt, "cross_attention.safetensors")
    for block in (3, 17):
        clean = load_prompt(root, prompt, f"clean_prefeatures/block_{block:02}.safetensors")
        for chunk in range(3):
            put("prefeature", clean.get(f"chunk_{chunk:02}"), chunk=chunk, block=block)
        for part in "kv":
            put(f"cross_{part}", cross[f"block_{block:02}_{part}"], block=block)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_predictor(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def store(root, tmp_path_factory):
    dimensions = {"prompt": range(4), "chunk": range(3), "step": range(4), "block": [3, 17]}
    store = pf.create(tmp_path_factory.mktemp("store"), dimensions)
    stage = predictor_stage(contract={}, latent=LATENT, hidden=HIDDEN, cross=CROSS, timestep_dtype="int64")
    with store.writer(stage) as writer:
        for prompt in range(3):
            with writer.record(prompt=prompt) as record:
                write_prompt(record, root, prompt)
    return store


@pytest.fixture
def data(store):
    return PredictorSamples(store, prompts=range(3))


@pytest.fixture
def planned(monkeypatch):
    """The name of the field of each cell that is read."""
    names, plan = [], reader.Stack.plan

    def spy(stack, *args, **options):
        names.extend([stack.layout.name] * stack.present().size)
        return plan(stack, *args, **options)

    monkeypatch.setattr(reader.Stack, "plan", spy)
    return names


def test_samples_equal_the_files_by_position_and_by_triple(root, data):
    assert len(data) == len(TRIPLES)
    for position, triple in enumerate(TRIPLES):
        assert_same(data[position], predictor_sample(root, *triple))
        assert_same(data[triple], predictor_sample(root, *triple))


def test_another_block_in_a_pickled_dataset(root, store):
    data = pickle.loads(pickle.dumps(PredictorSamples(store, block=3, prompts=[2, 1])))
    assert_same(data[0], predictor_sample(root, 2, 1, 1, block=3))


@pytest.mark.parametrize("locality", [None, 2])
def test_the_sampler_gives_every_sample_once(root, data, locality):
    seen = []
    for batch in pf.Loader(data, pf.Sampler(data, batch_size=2, group_by=GROUP, locality=locality)):
        triples = [(prompt, batch["chunk"], batch["target_step"]) for prompt in batch["prompt_ids"]]
        assert_same(batch, predictor_batch(root, triples))
        seen += triples
    assert sorted(seen) == TRIPLES


def test_own_batches_of_triples_under_both_loaders(root, data):
    batches = [[(2, 2, 3), (0, 2, 3)], [[1, 1, 1]], [[0, 1, 2], [2, 1, 2], [1, 1, 2]]]
    expected = [predictor_batch(root, triples) for triples in batches]
    assert_same(list(pf.Loader(data, batches)), expected)
    plain = torch.utils.data.DataLoader(data, batch_sampler=batches, collate_fn=data.collate)
    assert_same(list(plain), expected)


def test_without_previous_it_is_zeros_and_is_not_read(root, store, planned):
    data = PredictorSamples(store, previous=False, prompts=range(3))
    zeros = {"previous_hidden": torch.zeros(HIDDEN, dtype=torch.bfloat16)}
    assert_same(data[1, 2, 3], predictor_sample(root, 1, 2, 3) | zeros)
    assert (planned.count("hidden"), planned.count("prefeature"), len(planned)) == (2, 2, 10)


@pytest.mark.parametrize("key", [(3, 1, 1), (0, 0, 1), (0, 3, 1), (0, 1, 0), (0, 1, 4), (0, 1), (0, 1.0, 1)])
def test_a_key_out_of_range_is_refused(data, key):
    with pytest.raises(pf.LabelError, match="a chunk from 1 to 2 and a target step from 1 to 3"):
        data[key]


@pytest.mark.parametrize("batch", [[], [(0, 1, 1), (0, 2, 1)], [0, 1]])
def test_an_empty_or_mixed_batch_is_refused_before_any_read(data, batch, planned):
    for read in (data.batch, data.__getitems__):
        with pytest.raises(pf.UsageError, match="share one"):
            read(batch)
    assert not planned


def test_what_the_store_lacks_is_noticed_at_the_start(store):
    with pytest.raises(pf.MissingError, match="prompt=3"):
        PredictorSamples(store)
    with pytest.raises(pf.LabelError, match="block=5; the labels are 3, 17"):
        PredictorSamples(store, block=5)
