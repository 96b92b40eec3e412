import json
import math
import pickle
import random

import numpy as np
import pytest
import torch
from decision_loops import TYPE_IDS, loop_collate, make_example
from layouts import assert_same, save, write_lines
from safetensors.torch import load_file

import prefeat as pf
from prefeat.adapters.workloads import DecisionExamples, decision_stage, put_example

STAGE = decision_stage(contract={}, width=6, max_rows=40)
QUESTION = {
    "qid": "why",
    "type": "flag",
    "slot": 4,
    "spans": [[0, 1], [1, 4]],
    "alias": [5, 6],
    "prior": [-0.5, -math.inf],
    "gold": [1, 0],
}
EXAMPLE = {"id": "one", "source": "s", "n_prompt": 4, "n_canvas": 2, "decisions": [QUESTION]}


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    """(example, feats) pairs, read back from a manifest and its files."""
    root, draw = tmp_path_factory.mktemp("files"), random.Random(3)
    torch.manual_seed(3)
    examples = [make_example(draw, f"x{number}", 40) for number in draw.sample(range(100), 41)]
    for x in examples:
        save(root / x["id"], {"feats": torch.randn(x["n_prompt"] + x["n_canvas"], 6).half()})
    write_lines(root / "manifest.jsonl", examples)
    lines = map(json.loads, (root / "manifest.jsonl").read_text().splitlines())
    return [(line, load_file(root / line["id"])["feats"]) for line in lines]


def write(path, items):
    store = pf.create(path, {"case": [example["id"] for example, _ in items]})
    with store.writer(STAGE) as writer:
        for example, feats in items:
            with writer.record(case=example["id"]) as record:
                put_example(record, example, feats)
    return DecisionExamples(store, type_ids=TYPE_IDS)


@pytest.fixture(scope="module")
def data(items, tmp_path_factory):
    return write(tmp_path_factory.mktemp("store"), items)


def test_items_are_the_files_in_order(items, data):
    copy = pickle.loads(pickle.dumps(data))
    assert_same([list(copy[at]) for at in range(len(copy))], [list(item) for item in items])


@pytest.mark.parametrize("size", [{"batch_size": 1}, {"batch_size": 7}, {"max_tokens": 120}])
def test_batches_equal_the_loops_under_both_loaders(items, data, size):
    batches = list(pf.Sampler(data, **size))
    expected = [loop_collate([items[at] for at in batch]) for batch in batches]
    assert_same(list(map(vars, pf.Loader(data, batches, device="cpu"))), expected)
    plain = torch.utils.data.DataLoader(data, batch_sampler=batches, collate_fn=data.collate)
    assert_same(list(map(vars, plain)), expected)


def test_padding_is_zeros_in_memory_that_is_used_again(items, data):
    def wide(rows):
        return [(example, torch.ones(n, 4096).half()) for (example, _), n in zip(items, rows, strict=False)]

    address = data.collate(wide([40, 40])).feats.data_ptr()
    feats = data.collate(wide([3, 40])).feats
    assert feats.data_ptr() == address
    assert feats.sum(dim=1)[:, 0].tolist() == [3, 40]


def test_a_batch_without_decisions(items, data):
    empty = [at for at, (example, _) in enumerate(items) if not example["decisions"]]
    assert len(empty) > 1
    assert_same(vars(data[empty].to("cpu")), loop_collate([items[at] for at in empty]))


def test_all_but_the_listed_spans_move(data):
    batch = data[list(range(9))]
    moved = batch.to("meta")
    assert {x.device.type for x in vars(moved).values() if isinstance(x, torch.Tensor)} == {"meta"}
    for old, new in zip(batch.decisions, moved.decisions, strict=True):
        assert (new["spans"].device.type, new["prior"].device.type) == ("cpu", "meta")
        assert new["gold"] is None if old["gold"] is None else new["gold"].is_meta
        assert (old["prior"].device.type, old["prior"].shape) == ("cpu", new["prior"].shape)
    assert (moved.counts, moved.n_gold) == (batch.counts, batch.n_gold)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_features_are_rounded_and_arrays_become_lists(tmp_path, dtype):
    feats = torch.linspace(-6e4, 1e-6, 36).view(6, 6).to(dtype)
    question = QUESTION | {"spans": np.array(QUESTION["spans"]), "prior": torch.tensor(QUESTION["prior"])}
    data = write(tmp_path, [(EXAMPLE | {"n_prompt": np.int64(4), "decisions": [question]}, feats)])
    assert_same(list(data[0]), [EXAMPLE, feats.half()])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"slot": 3}, "slot 3 is not in the canvas"),
        ({"slot": 6}, "slot 6 is not in the canvas"),
        ({"slot": 4.0}, "integer as its slot, found 4.0"),
        ({"spans": [[0, 1], [2, 2]]}, "empty or not inside"),
        ({"spans": [[0, 1], [2, 5]]}, "empty or not inside"),
        ({"spans": [[-1, 1], [2, 3]]}, "empty or not inside"),
        ({"spans": [0, 1]}, "two integers as a span, found 0"),
        ({"spans": [[0, 1], [1.0, 4]]}, "two integers as a span"),
        ({"prior": [0.0]}, "log-prior for each of 2"),
        ({"prior": [0.0, math.nan]}, "log-prior"),
        ({"prior": [0.0, math.inf]}, "log-prior"),
        ({"prior": [0.0, -1e300]}, "log-prior"),
        ({"gold": [1.0]}, "probability for each of 2"),
        ({"gold": [1.5, -0.5]}, "probability"),
        ({"alias": ["a"]}, "alias"),
    ],
)
def test_a_bad_question_is_refused_by_name(tmp_path, change, cause):
    example = EXAMPLE | {"decisions": [QUESTION | {"qid": "fine"}, QUESTION | change]}
    with pytest.raises(pf.RefusedError, match=f"'one'.*question 'why'.*{cause}"):
        write(tmp_path, [(example, torch.zeros(6, 6))])
    assert not pf.open(tmp_path).done()


@pytest.mark.parametrize(
    ("example", "feats", "cause"),
    [
        (EXAMPLE, torch.zeros(7, 6), "7 rows"),
        (EXAMPLE, torch.zeros(1, 6, 6), "1 rows"),
        (EXAMPLE, torch.full((6, 6), 7e4), "overflows float16"),
        (EXAMPLE, torch.full((6, 6), math.inf), "Inf"),
        (EXAMPLE, None, "matrix"),
        (EXAMPLE | {"n_prompt": 4.0}, torch.zeros(6, 6), "expected integers .* found 4.0 and 2"),
        (EXAMPLE | {"n_prompt": 7, "n_canvas": -1}, torch.zeros(6, 6), "at least 0 .* found 7 and -1"),
        (EXAMPLE | {"n_prompt": 39, "decisions": []}, torch.zeros(41, 6), "maximum of 40"),
        (EXAMPLE | {"decisions": None}, torch.zeros(6, 6), "not a list"),
        (EXAMPLE | {"decisions": [{"qid": "why"}]}, torch.zeros(6, 6), "decision 0: it lacks"),
        ({"id": "one"}, torch.zeros(6, 6), "lacks"),
    ],
)
def test_a_bad_example_is_refused_by_name(tmp_path, example, feats, cause):
    with pytest.raises(pf.RefusedError, match=f"'one'.*{cause}"):
        write(tmp_path, [(example, feats)])


def test_failed_examples_are_left_out_and_missing_ones_reported(tmp_path):
    write(tmp_path, [(EXAMPLE, torch.zeros(6, 6))])
    store = pf.create(tmp_path, {"case": ["one", "two"]})
    with pytest.raises(pf.MissingError, match="'two'"):
        DecisionExamples(store, type_ids=TYPE_IDS)
    with store.writer(STAGE) as writer, writer.record(case="two") as record:
        with pytest.raises(pf.RefusedError, match="its id is 'one'"):
            put_example(record, EXAMPLE, torch.zeros(6, 6))
        record.fail("another example's id")
    data = DecisionExamples(store, type_ids={"choice": 0})
    assert len(data) == 1
    with pytest.raises(pf.UsageError, match="question 'why' of example 'one' has the type 'flag'"):
        data[[0]]
