"""`prefeat build` and `prefeat verify --recompute`, from the command line."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from teachers import Scripted, assert_holds, rows, running, wait_until, write_table

import prefeat as pf
from prefeat.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back after --teacher


@pytest.fixture
def prefeat(capsys):
    """Returns the exit code, and the JSON result or all of the output."""

    def call(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in arguments else output.out + output.err

    return call


SCRIPTED = ("--teacher", "teachers:Scripted", "--set", "diary=diary")
BUILD = ("build", "in.jsonl", "store", *SCRIPTED)
HERE = ("--workers", "0")


def test_failures_staleness_and_reruns(prefeat, tmp_path):
    write_table(tmp_path / "in.jsonl", rows(5, c3="raise"))
    code, text = prefeat(*BUILD, *HERE, "--batch-size", 2)
    assert code == 1 and "failed: case='c3': ZeroDivisionError: by design" in text and "5/5" in text
    assert Scripted("diary").logged("batch")[0] == ["c0", "c1"]
    assert "by design" in prefeat("info", "store", "--failures")[1]

    write_table(tmp_path / "in.jsonl", rows(5, c0="edited"))
    code, result = prefeat(*BUILD, *HERE, "--json")
    assert (code, result["error"]) == (1, "StaleError")
    code, result = prefeat(*BUILD, *HERE, "--refresh", "--json")
    assert (code, result["built"], result["already_done"]) == (0, 2, 3)
    assert_holds("store", rows(5, c0="edited"))
    assert prefeat(*BUILD) == (0, "nothing to do: all 5 records of stage 's' are built\n")


def test_a_dry_run(prefeat, tmp_path):
    write_table(tmp_path / "in.jsonl", rows(50))
    code, result = prefeat(*BUILD, "--dry-run", "--json")
    assert (code, result["records"], result["raw_bytes"]) == (0, 50, 800)
    assert "free: enough room" in prefeat(*BUILD, "--dry-run")[1]
    assert not (tmp_path / "store").exists()


def test_recompute(prefeat, tmp_path):
    write_table(tmp_path / "in.jsonl", rows(4))
    leaky = ("--teacher", "teachers:Leaky", "--set", "diary=diary", "--set", "leak=0.5")
    assert prefeat("build", "in.jsonl", "store", *leaky, *HERE, "--batch-size", 2)[0] == 0
    assert prefeat("verify", "store")[0] == 0
    verify = ("verify", "store", "--recompute", 3, "--inputs", "in.jsonl", *leaky)
    code, result = prefeat(*verify, "--json")
    assert (code, result["ok"], len(result["recomputed"]["differences"])) == (1, False, 3)
    code, text = prefeat(*verify, "--tolerance", 2)
    assert code == 0 and "recomputed 3 records singly: 0 differ" in text

    next(tmp_path.glob("store/x/c.*")).unlink()
    code, text = prefeat(*verify)
    assert code == 1 and "is damaged" in text and "nothing was recomputed" in text


CHATTY = ("--teacher", "teachers:Chatty", "--set", "diary=diary")


@pytest.mark.parametrize(
    "arguments",
    [
        ("build", "in.jsonl", "store"),
        ("build", "in.jsonl", "store", *HERE),
        ("build", "in.jsonl", "store", "--dry-run"),
        ("verify", "store", "--recompute", 1, "--inputs", "in.jsonl"),
    ],
    ids=["workers", "here", "dry run", "recompute"],
)
def test_what_a_teacher_prints_goes_to_stderr(tmp_path, arguments):
    write_table(tmp_path / "in.jsonl", rows(2))
    pf.build("store", Scripted("diary"), rows(1), workers=0)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": {"PYTHONUNBUFFERED": ""}}
    with running("-m", "prefeat", *arguments, *CHATTY, "--json", **pipes) as process:
        output, errors = process.communicate()
    assert json.loads(output)["ok"]
    ways = ("when made", "in Python", "in C", "by a child", "at exit")
    assert [way for way in ways if f"said {way}" not in errors] == []


def test_a_teacher_that_prints_leaves_an_error_as_json(prefeat):
    code, result = prefeat("build", "absent.csv", "store", *CHATTY, "--json")
    assert (code, result["error"]) == (1, "InputError")


def test_a_hub_model_without_the_extra_names_it(prefeat, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    code, text = prefeat("build", "in.jsonl", "store", "--model", "some/model")
    assert code == 1 and "[models] extra" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("build", "in.jsonl", "store", "--teacher", "absent:Teacher"), "cannot import"),
        (("build", "in.jsonl", "store", "--teacher", "teachers:Scripted"), "--set NAME=VALUE"),
        (("build", "in.jsonl", "store", "--teacher", "prefeat:Teacher"), "lacks the method extract"),
        (("build", "in.jsonl", "store", "--teacher", "os:getcwd"), "not a prefeat.Teacher"),
        ((*BUILD, "--blocks", "1"), "does not take --blocks"),
        ((*BUILD, "--batch-size", "0", "--dry-run"), "batch_size"),
        (("build", "absent.csv", "store", *SCRIPTED), "absent.csv"),
        (("verify", "store", "--recompute", "2"), "--model or --teacher"),
        (("verify", "store", "--recompute", "0", *SCRIPTED), "--recompute"),
        (("verify", "store", *SCRIPTED), "without --recompute"),
    ],
)
def test_wrong_options_are_named(prefeat, tmp_path, arguments, message):
    write_table(tmp_path / "in.jsonl", rows(1))
    code, text = prefeat(*arguments)
    assert code == 1 and message in text
    assert not (tmp_path / "store").exists()


def test_plain_verify_loads_nothing_of_a_build(prefeat, tmp_path):
    pf.build("store", Scripted("diary"), rows(1), workers=0)
    heavy = {"torch", "transformers", "av", "distributed", "prefeat.processing.inputs"}
    code = f"import sys, prefeat.cli as c; print(c.main(['verify', 'store']), {heavy} & set(sys.modules))"
    with running("-c", code, stdout=subprocess.PIPE) as process:
        assert process.communicate()[0].splitlines()[-1] == "0 set()"


def test_parts_run_side_by_side_with_a_teacher_from_the_current_folder(tmp_path):
    write_table(tmp_path / "in.jsonl", rows(30, c0="wait"))
    (tmp_path / "mine.py").write_text("from teachers import Scripted\nclass Mine(Scripted): pass\n")
    command = ("-P", "-m", "prefeat", "build", "in.jsonl", "store", "--teacher", "mine:Mine", *SCRIPTED[2:])
    teacher = Scripted("diary")
    with running(*command, *HERE, "--part", "0/2") as first:
        wait_until(lambda: teacher.logged("waiting"))
        with running(*command, "--part", "1/2") as second:
            assert second.wait() == 0
        (teacher.diary / "go").touch()
        assert first.wait() == 0
    assert len(teacher.seen()) == 30
    assert_holds("store", rows(30, c0="wait"))


@pytest.mark.parametrize(
    ("workers", "number", "send"),
    [
        (0, signal.SIGINT, os.killpg),
        (0, signal.SIGTERM, os.kill),
        (1, signal.SIGINT, os.killpg),
        (1, signal.SIGTERM, os.killpg),
    ],
)
def test_a_signal_commits_finished_records_and_waits_for_no_batch(tmp_path, workers, number, send):
    write_table(tmp_path / "in.jsonl", rows(40, c5="wait"))
    command = ("-m", "prefeat", *BUILD, "--set", "per_shard=40", "--workers", workers)
    with running(*command, stderr=subprocess.PIPE) as process:
        (pid,) = wait_until(lambda: Scripted("diary").logged("waiting"))
        teacher = psutil.Process(pid)
        assert not pf.open("store").status()[:6].any()
        send(process.pid, number)
        errors = process.communicate(timeout=60)[1]  # the teacher itself would wait for minutes
        assert process.returncode == 128 + number and "Traceback" not in errors, errors
        assert not teacher.is_running() or teacher.status() == psutil.STATUS_ZOMBIE
    done = [key["case"] for key in pf.open("store").done()]
    assert done[:5] == ["c0", "c1", "c2", "c3", "c4"] and "c5" not in done
    report = pf.verify("store", partial=True)
    assert report.ok and not report.failed and not report.staging


@pytest.mark.parametrize(("workers", "text"), [(0, "hang in prepare"), (1, "hang with the GIL")])
def test_ctrl_c_ends_a_build_that_hangs(tmp_path, workers, text):
    write_table(tmp_path / "in.jsonl", rows(4, c3=text))
    with running("-m", "prefeat", *BUILD, "--workers", workers, stderr=subprocess.PIPE) as process:
        wait_until(lambda: Scripted("diary").logged("hanging"))
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and "Traceback" not in errors, errors


def block_output(model, inputs, block):
    import torch
    from transformers import AutoModel

    with torch.no_grad():
        return AutoModel.from_pretrained(model)(inputs, output_hidden_states=True).hidden_states[block + 1]


def pixels(model, pictures):
    from transformers import BitImageProcessorPil

    return BitImageProcessorPil.from_pretrained(model)(list(pictures), return_tensors="pt").pixel_values


def assert_stored(case, block, expected, rtol=2**-8):
    stored = pf.open("store")["hidden"].at(case=case, block=block).torch().float()
    np.testing.assert_allclose(stored, expected, rtol=rtol, atol=1e-4)


def test_videos_match_a_direct_call(prefeat, tmp_path):
    import av
    from clips import write_clip
    from tiny_models import save_image_model

    model = save_image_model(tmp_path / "model")
    (tmp_path / "videos/inner").mkdir(parents=True)
    write_clip(tmp_path / "videos/inner/a.mp4", frames=10)
    write_clip(tmp_path / "videos/short.mp4", frames=2)
    options = ("--model", model, "--blocks", "0,1", "--frames", 4)
    code, result = prefeat("build", "videos", "store", *options, *HERE, "--json")
    assert (code, [failure["key"] for failure in result["failures"]]) == (1, [{"case": "short.mp4"}])
    with av.open("videos/inner/a.mp4") as file:
        frames = [frame.to_ndarray(format="rgb24", threads=1) for frame in file.decode(video=0)]
    assert_stored("inner/a.mp4", 1, block_output(model, pixels(model, frames[3:7]), 1))
    assert prefeat("verify", "store", "--partial", "--recompute", 1, "--inputs", "videos", *options)[0] == 0


def test_images_match_a_direct_call(prefeat, tmp_path):
    from clips import write_clip
    from PIL import Image
    from tiny_models import save_image_model

    model = save_image_model(tmp_path / "model")
    (tmp_path / "images").mkdir()
    pictures = np.random.default_rng(0).integers(0, 256, (3, 40, 50, 3), np.uint8)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(f"images/{number}.png")
    command = ("build", "images", "store", "--model", model, "--blocks", 1, "--dtype", "float32", *HERE)
    assert prefeat(*command)[0] == 0
    assert_stored(["0.png", "1.png", "2.png"], 1, block_output(model, pixels(model, pictures), 1), 1e-4)

    write_clip(tmp_path / "images/a.mp4", frames=2)
    assert "both videos and images" in prefeat(*command)[1]
    assert "nothing to do" in prefeat(*command, "--kind", "image")[1]


def test_texts_match_a_direct_call(prefeat, tmp_path):
    from tiny_models import save_language_model
    from transformers import AutoTokenizer

    model = save_language_model(tmp_path / "model")
    (tmp_path / "in.csv").write_text('id,Caption\n007,"a cat, asleep"\n008,ねこ\n')
    assert prefeat("build", "in.csv", "store", "--model", model, "--blocks", 1, *HERE)[0] == 0
    for case, text in [("007", "a cat, asleep"), ("008", "ねこ")]:
        ids = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
        assert_stored(case, 1, block_output(model, ids, 1)[0])
