import itertools
import json

import pytest
import torch
from layouts import HIDDEN, LATENT, assert_same, rand, save, write_lines
from safetensors.torch import load_file

import prefeat as pf
from prefeat.adapters.workloads import TrajectoryCases, put_target, read_cases, trajectory_stage

STAGE = trajectory_stage(contract={}, hidden=HIDDEN, flow=LATENT)
CASES = [{"case_id": case, "prompt": f" a café, take {case}", "seed": 7 * case} for case in range(5)]
TIMESTEPS = [1000, 937.5, 833.33, 625]
PAIRS = list(itertools.product(range(2), range(4)))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    torch.manual_seed(2)
    write_lines(root / "cases.jsonl", CASES)
    for case, chunk in itertools.product(range(5), range(2)):
        tensors = {}
        for step, timestep in enumerate(TIMESTEPS):
            tensors[f"step_{step}_final_hidden"] = rand(1, *HIDDEN)
            tensors[f"step_{step}_flow"] = rand(1, *LATENT)
            tensors[f"step_{step}_timestep"] = torch.full((1, 3), timestep, dtype=torch.float32)
        save(root / f"steps/case_{case:06}/chunk_{chunk:02}.safetensors", tensors)
    return root


def load_target(root, case, chunk, step):
    file = load_file(root / f"steps/case_{case['case_id']:06}/chunk_{chunk:02}.safetensors")
    names = {"hidden": "final_hidden", "flow": "flow", "timestep": "timestep"}
    return {x: file[f"step_{step}_{name}"][0] for x, name in names.items()} | {"chunk": chunk, "step": step}


def write(path, root, cases, **options):
    store = pf.create(path, {"case": range(5), "chunk": range(2), "step": range(4)})
    inputs = {case["case_id"]: case for case in cases}
    with store.writer(STAGE, inputs=inputs, **options) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                record.put("source", case := inputs[key["case"]])
                for chunk, step in PAIRS:
                    plain = {"timestep": [TIMESTEPS[step]] * 3}
                    put_target(record, **load_target(root, case, chunk, step) | plain)
    return store


@pytest.fixture(scope="module")
def store(root, tmp_path_factory):
    return write(tmp_path_factory.mktemp("store"), root, CASES)


def test_targets_equal_the_files(root, store):
    data = TrajectoryCases(store, root / "cases.jsonl")
    assert list(data) == CASES
    for case in CASES:
        assert_same(list(data.targets(case)), [load_target(root, case, *pair) for pair in PAIRS])
    order = [(1, 3), (0, 2), (1, 3)]
    assert_same(list(data.targets(case, order=order)), [load_target(root, case, *pair) for pair in order])
    assert_same(data.target(case, chunk=1, step=2, device="cpu"), load_target(root, case, 1, 2))
    moved = data.target(case, chunk=0, step=0, device="meta")
    assert all(moved[name].is_meta for name in ("hidden", "flow", "timestep"))
    with pytest.raises(pf.LabelError, match="step=4"):
        data.target(case, chunk=0, step=4)


def test_each_rank_gets_one_unbatched_case_of_the_first_ones(store):
    data = TrajectoryCases(store, CASES, max_cases=4)
    ranks = [list(data.loader(rank=rank, world_size=2)) for rank in range(2)]
    assert list(map(len, ranks)) == [2, 2]
    assert sorted(itertools.chain(*ranks), key=lambda case: case["case_id"]) == CASES[:4]
    assert list(torch.utils.data.DataLoader(data, batch_size=None)) == CASES[:4]


@pytest.mark.parametrize("edit", [{"prompt": "a dog"}, {"seed": 1}])
def test_an_edited_list_is_noticed_and_can_be_refreshed(tmp_path, root, edit):
    store, edited = write(tmp_path, root, CASES), [*CASES[:4], CASES[4] | edit]
    with pytest.raises(pf.StaleError, match=r"1 case\(s\).*\n.*case=4"):
        TrajectoryCases(store, edited)
    write(tmp_path, root, edited, refresh=True)
    data = TrajectoryCases(pf.open(tmp_path), edited)
    with pytest.raises(pf.StaleError, match="case=4"):
        data.target(CASES[4], chunk=0, step=0)


def test_a_missing_target_is_noticed_at_the_start(tmp_path, root):
    store = write(tmp_path, root, CASES[:3])
    assert len(TrajectoryCases(store, CASES, max_cases=3)) == 3
    with pytest.raises(pf.MissingError, match="case=3"):
        TrajectoryCases(store, CASES)
    with pytest.raises(pf.LabelError, match="case=9"):
        TrajectoryCases(store, [CASES[0] | {"case_id": 9}])


@pytest.mark.parametrize("name", ["hidden", "flow"])
def test_targets_must_be_bf16_even_where_a_cast_is_exact(root, store, name):
    target = load_target(root, CASES[0], 1, 2)
    with (
        pytest.raises(pf.RefusedError, match=f"'{name}' at case=0, chunk=1, step=2: expected bfloat16"),
        store.writer(STAGE) as writer,
        writer.record(case=0) as record,
    ):
        put_target(record, **target | {name: target[name].float()})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": " \t"}, "prompt with some text"),
        ({"prompt": None}, "prompt with some text"),
        ({"prompt": 7}, "prompt with some text"),
        ({"case_id": 0}, "repeated from line 1"),
        ({"case_id": None}, "integer case_id, found null, or no such key"),
        *(({"seed": seed}, "integer seed") for seed in (1.5, 1.0, "1", True, None)),
    ],
)
def test_a_bad_case_is_refused_with_its_line(tmp_path, change, cause):
    (tmp_path / "cases.jsonl").write_text(f"{json.dumps(CASES[0])}\n\n{json.dumps(CASES[1] | change)}\n")
    with pytest.raises(pf.InputError, match=f"cases.jsonl, line 3: .*{cause}"):
        read_cases(tmp_path / "cases.jsonl")


@pytest.mark.parametrize("text", ["", "\n \n", "{}\n"])
def test_an_empty_list_is_refused(tmp_path, text):
    (tmp_path / "cases.jsonl").write_text(text)
    with pytest.raises(pf.InputError, match="at least one case"):
        read_cases(tmp_path / "cases.jsonl")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases.jsonl", '\ufeff{"prompt": "a"}\r\n\r\n{"prompt": "b", "note": 1}'),
        ("cases.csv", "Case ID;Prompt;Seed\n0;a;0\n1;b;0\n"),
        ("cases.txt", "a\n\nb\n"),
    ],
)
def test_ids_count_from_0_and_seeds_are_0(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_cases(tmp_path / name) == [{"case_id": i, "prompt": x, "seed": 0} for i, x in enumerate("ab")]


def test_a_list_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_lines(tmp_path / "cases.jsonl", CASES)
    assert read_cases("~/cases.jsonl") == CASES
