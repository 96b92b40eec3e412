"""The check of a teacher before a build, and the precision that it runs in."""

import numpy as np
import pytest
import torch
from teachers import Leaky, OfFiles, Scripted, assert_holds, build_here as build, rows, value_of

import prefeat as pf
from prefeat.processing.build.recompute import recompute


class Checked(Scripted):
    repeatable, scale = True, 1

    def act(self, text, record):
        if self.scale == 1:
            return super().act(text, record)
        return record.put("x", value_of(text) * np.float32(self.scale))


def scaled(teacher, scale):
    teacher.scale = scale
    return teacher


class Net(pf.Teacher):
    """A text's bytes through some layers, and their mean, which padding spoils unless it is masked."""

    columns, batch_size = ("text",), 4

    def __init__(self, *, dropout=0.0, masked=True, precision="float32", noise=0.0):
        self.dropout, self.masked, self.noise = dropout, masked, noise
        self.dtype = getattr(torch, precision)
        self.stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {"n": 64}, "float32")})

    def load(self, device):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = [torch.nn.Embedding(256, 64), torch.nn.Linear(64, 64), torch.nn.Dropout(self.dropout)]
        self.model = torch.nn.Sequential(*layers).to(self.dtype)

    def length(self, row):
        return len(row["text"])

    def extract(self, batch, records):
        texts = [torch.tensor(list(row["text"].encode())) for row in batch]
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        mask = (ids > 0 if self.masked else ids >= 0)[..., None]
        mean = (self.model(ids).float() * mask).sum(1) / mask.sum(1)
        return {"x": mean * (1 + self.noise * torch.linspace(-1, 1, 64).sign())}


TEXTS = rows(9, c7="a text that is much longer than all of the others are")


def test_a_changed_argument_stops_the_build_and_says_by_how_much(path, new):
    build(path, new(Checked), rows(4))
    with pytest.raises(pf.ContractError, match=r"stored record does not come out again.*'x' is off by 0.2,"):
        build(path, scaled(new(Checked), 1.25), rows(8))
    assert pf.open(path).dimensions["case"] == ["c0", "c1", "c2", "c3"]
    assert build(path, scaled(new(Checked), 1.25), rows(4)).already_done == 4  # no work, so no model
    assert build(path, teacher := scaled(new(Checked), 1.001), rows(8)).built == 4
    assert len(teacher.logged("load")) == 1


def test_it_is_noticed_when_all_inputs_are_new(path, new, tmp_path):
    build(path, new(Checked), rows(4))
    with pytest.raises(pf.ContractError, match="come out again"):
        build(path, scaled(new(Checked), 2), rows(8)[4:])

    class Files(Checked, OfFiles):
        pass

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_text(name)
    build(tmp_path / "files", new(Files), tmp_path / "a")
    with pytest.raises(pf.ContractError, match=r"come out again.*a\.txt"):
        build(tmp_path / "files", scaled(new(Files), 2), tmp_path / "b")


def test_a_teacher_that_now_fails_on_a_stored_record_is_refused(path, new):
    build(path, new(Checked), rows(2))
    teacher = new(Checked)
    teacher.fault = "no such layer"
    with pytest.raises(pf.ContractError, match=r"come out again.*no such layer"):
        build(path, teacher, rows(3))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "message"), [({"dropout": 0.05}, "the same twice"), ({"masked": False}, "alone and in a batch")]
)
def test_a_faulty_teacher_leaves_nothing_in_the_way_of_its_correction(path, fault, message, precision):
    with pytest.raises(pf.ContractError, match=rf"{message}.*'x' is off by \d"):
        build(path, Net(**fault, precision=precision), TEXTS)
    assert not path.exists()
    assert build(path, Net(precision=precision), TEXTS).built == 9


def test_batches_of_one_need_no_mask(path):
    teacher = Net(masked=False)
    teacher.batch_size = 1
    assert build(path, teacher, TEXTS).ok


@pytest.mark.parametrize(
    ("precision", "noise", "tolerance", "ok"),
    [
        ("float32", 0.005, None, True),
        ("float32", 0.05, None, False),
        ("bfloat16", 0.05, None, True),
        ("bfloat16", 0.2, None, False),
        ("float32", 0.2, 0.3, True),
    ],
)
def test_other_hardware_may_differ_as_much_as_its_precision_explains(path, precision, noise, tolerance, ok):
    build(path, Net(precision=precision), TEXTS[:4])
    elsewhere = Net(precision=precision, noise=noise)
    elsewhere.tolerance = tolerance
    assert recompute(path, elsewhere, TEXTS, count=2).ok == ok
    if ok:
        assert build(path, elsewhere, TEXTS).built == 5
    else:
        with pytest.raises(pf.ContractError, match="come out again"):
            build(path, elsewhere, TEXTS)


class Ranking(pf.Teacher):
    columns = ("text",)
    stage = pf.Stage(
        "s",
        per="case",
        fields={
            "scores": pf.Field("case", {"token": 1, "top": 4}, "float32"),
            "ids": pf.Field("case", {"token": 1, "top": 4}, "int32"),
            "about": pf.Field("case", dtype="json"),
        },
    )

    def __init__(self, logits, about):
        self.logits, self.about = torch.tensor([logits]), about

    def extract(self, batch, records):
        top = self.logits.topk(4)
        return {"scores": top.values[None], "ids": top.indices[None], "about": [self.about]}


@pytest.mark.parametrize(
    ("logits", "about", "field"),
    [
        ([9, 5.0, 5.001, 1.0, 1.001], {"box": [0.50001, 2]}, None),
        ([5.001, 9, 5.0, 1.001, 1.0], {"box": [0.5, 2]}, "ids"),
        ([9, 5.001, 5.0, 1.001, 1.0], {"box": [0.6, 2]}, "about"),
        ([9, 5.001, 5.0, 1.001, 1.0], {"box": [0.5, 3]}, "about"),
    ],
)
def test_ids_may_swap_at_near_ties_and_json_floats_may_round(path, logits, about, field):
    build(path, Ranking([9, 5.001, 5.0, 1.001, 1.0], {"box": [0.5, 2]}), rows(1))
    found = recompute(path, Ranking(logits, about), rows(1), count=1)
    assert [difference.field for difference in found.differences] == [field] * bool(field)


def test_a_rounded_field_may_move_by_one_step(path):
    def constant(value):
        class Constant(pf.Teacher):
            stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {}, "float32", keep_bits=3)})

            def extract(self, batch, records):
                return {"x": np.full(len(batch), value, np.float32)}

        return Constant()

    build(path, constant(1.0624), rows(1))  # halfway between 1 and 1.125 is 1.0625
    assert [recompute(path, constant(x), rows(1), count=1).ok for x in (1.0626, 1.25)] == [True, False]


def test_a_random_teacher_says_so_and_needs_a_contract(path):
    teacher = Net(dropout=0.5)
    teacher.repeatable = False
    with pytest.raises(pf.UsageError, match="needs a contract"):
        build(path, teacher, TEXTS)
    teacher.stage = teacher.stage.replace(contract={"dropout": 0.5})
    assert build(path, teacher, TEXTS).ok


def test_bad_records_neither_fail_the_check_nor_let_a_teacher_past_it(path, new):
    class Wrong(Leaky):
        repeatable, prepare = True, Scripted.prepare

    inputs = rows(6, c0="unreadable", c1="unreadable", c5="unreadable")
    with pytest.raises(pf.ContractError, match="alone and in a batch"):
        build(path, new(Wrong, batch_size=2, leak=0.5), inputs)
    assert len(build(path, new(Checked, batch_size=2), inputs).failures) == 3
    assert_holds(path, inputs[2:5])


def test_a_damaged_record_is_not_blamed_on_the_teacher(path, new):
    build(path, new(Checked), rows(4))
    (path / "x" / "c.0.0").write_bytes(b"")
    assert build(path, new(Checked), rows(8)).built == 4


@pytest.mark.parametrize("newer_switches", [False, True])
def test_the_callers_autocast_tf32_and_gradients_do_not_reach_the_teacher(path, newer_switches):
    if newer_switches and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has one set of switches")
    seen = set()

    class Watching(Net):
        def extract(self, batch, records):
            precision = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
            with torch.enable_grad():
                can_enable = self.model(torch.tensor([1])).requires_grad
            seen.add((*precision, torch.is_grad_enabled(), can_enable))
            return super().extract(batch, records)

    try:
        if newer_switches:
            torch.backends.cuda.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"), torch.inference_mode():
            build(path, teacher := Watching(), TEXTS)
            assert torch.is_autocast_enabled("cpu")
        if newer_switches:
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        else:
            assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cudnn.allow_tf32
    finally:
        if newer_switches:
            torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
    assert seen == {("highest", False, False, True)}
    direct = teacher.model(torch.tensor(list(b"text 0"))).mean(0).detach()
    torch.testing.assert_close(pf.open(path)["x"].at(case="c0").torch(), direct)
