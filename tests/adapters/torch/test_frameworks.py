"""Lightning, Accelerate and Hugging Face's Trainer, for real, in one launch of two ranks."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from texts import ids, write_texts

CASES, STEPS = range(38), 5
frameworks = pytest.mark.parametrize("name", ["lightning", "accelerate", "trainer"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    write_texts(folder / "store", CASES)
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), folder]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-5000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@frameworks
def test_each_epoch_has_every_sample_once_in_a_new_order(ranks, name):
    assert [len(rank[name]) for rank in ranks] == [3 * STEPS] * 2
    epochs = [
        tuple(case for rank in ranks for batch in rank[name][start : start + STEPS] for case in batch)
        for start in range(0, 3 * STEPS, STEPS)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(CASES)] * 3
    assert len(set(epochs)) == 3


@frameworks
@pytest.mark.parametrize("step", [7, 10], ids=["within an epoch", "at its last batch"])
def test_a_resumed_run_goes_on_as_the_unbroken_one(ranks, name, step):
    for rank in ranks:
        assert rank[f"{name} from {step}"] == rank[name][step:]


def test_sharding_twice_is_refused(ranks):
    assert all(rank["prepared"].startswith("UsageError: Accelerate would shard") for rank in ranks)


def test_ranks_whose_keys_differ_find_out_and_one_may_make_a_pass_alone(ranks):
    assert any(str(rank["other keys"]).startswith("ContractError: the ranks differ") for rank in ranks)
    assert ranks[0]["alone"] == len(CASES) // 2


def test_a_token_loader_finds_its_rank(ranks):
    assert len(ranks[0]["tokens"]) == len(ranks[1]["tokens"])
    found = itertools.chain(*ranks[0]["tokens"], *ranks[1]["tokens"])
    assert sorted(found) == [number for case in CASES for number in ids(case)]
