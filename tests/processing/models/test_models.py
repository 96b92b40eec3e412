"""What all the model teachers share: finding a model, its contract, its blocks and its weights."""

import hashlib
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import run_teacher, save_image_model, save_language_model, save_model, save_video_model
from transformers import AutoModel

from prefeat.common.errors import ContractError, UsageError
from prefeat.processing.models import ImageTeacher, TextTeacher, VideoTeacher


@pytest.fixture
def model(tmp_path):
    return save_image_model(tmp_path / "model")


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop(prefix):
    def change(weights):
        weights.pop(next(name for name in weights if name.startswith(prefix)))

    return change


def test_the_contract_has_the_weights_hash_and_not_the_place(model, tmp_path):
    contract = ImageTeacher(model).stage.contract
    assert (
        contract["weights_sha256"] == hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
    )
    moved = shutil.move(model, tmp_path / "elsewhere")
    edit_config(moved, _name_or_path="other/name", transformers_version="4.0.0")
    assert ImageTeacher(moved, batch_size=3).stage.contract == contract


def test_all_that_changes_the_features_changes_the_contract(model, tmp_path):
    options = [{}, {"blocks": [0]}, {"precision": "bfloat16"}, {"tokens": 4}, {"frames": 2}, {"stride": 2}]
    options += [{"spread": True}, {"rotate": False}, {"stream": 1}]
    teachers = [VideoTeacher(model, **option) for option in options]
    teachers.append(VideoTeacher(save_image_model(tmp_path / "other", seed=1)))
    edit_config(model, layer_norm_eps=0.1)
    teachers.append(VideoTeacher(model))
    assert len({repr(teacher.stage.contract) for teacher in teachers}) == len(teachers)


def test_a_second_construction_imports_nothing_heavy(model, tmp_path):
    video, text = save_video_model(tmp_path / "video"), save_language_model(tmp_path / "text")
    ImageTeacher(model), VideoTeacher(video), TextTeacher(text)
    script = """
import sys
from prefeat.processing.models import ImageTeacher, TextTeacher, VideoTeacher
ImageTeacher(sys.argv[1]), VideoTeacher(sys.argv[2]).stage_for({"pyav": "1"}), TextTeacher(sys.argv[3])
print(sorted({"av", "torch", "transformers"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, model, video, text], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_changed_after_hashing_is_not_loaded(model, tmp_path, name):
    teacher = ImageTeacher(model)
    shutil.copy(save_image_model(tmp_path / "other", seed=1, layer_norm_eps=0.1) / name, model / name)
    with pytest.raises(ContractError, match=name):
        teacher.load("cpu")


def test_sharded_weights_are_all_hashed(model):
    network = AutoModel.from_pretrained(model)
    (model / "model.safetensors").rename(model / "old")
    network.save_pretrained(model, max_shard_size="20KB")
    teacher = ImageTeacher(model)
    teacher.load("cpu")
    last = max(model.glob("model-*.safetensors"))
    save_file({name: tensor + 1 for name, tensor in load_file(last).items()}, model / "new")
    (model / "new").replace(last)
    assert ImageTeacher(model).stage.contract != teacher.stage.contract


@pytest.mark.parametrize(
    "prefix", ["embeddings.cls_token", "embeddings.patch_embeddings", "encoder.layer.1."]
)
def test_a_missing_weight_that_is_used_is_refused(model, prefix):
    edit_weights(model, drop(prefix))
    with pytest.raises(UsageError, match=f"would be random.*{prefix}"):
        ImageTeacher(model, blocks=[1]).load("cpu")


def test_a_weight_of_another_shape_is_refused(model):
    edit_weights(model, lambda weights: weights.update({"embeddings.cls_token": torch.ones(1, 1, 5)}))
    with pytest.raises(UsageError, match="cls_token"):
        ImageTeacher(model).load("cpu")


def test_weights_past_the_deepest_block_are_not_needed(model):
    def features():
        teacher = ImageTeacher(model, blocks=[1])
        teacher.load("cpu")
        return teacher.features([torch.ones(3, 32, 32)])

    whole = features()
    for prefix in ("embeddings.mask_token", "encoder.layer.2.", "layernorm."):
        edit_weights(model, drop(prefix))
    assert torch.equal(features(), whole)


def test_the_pass_stops_after_the_deepest_block(model):
    teacher = ImageTeacher(model, blocks=[1, 0])
    teacher.load("cpu")
    ran = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: ran.append(type(module))):
        teacher.features([torch.ones(3, 32, 32)])
    assert [kind.__name__ for kind in ran].count("Dinov2Layer") == 2
    assert ran[-1].__name__ == "Dinov2Layer"


def test_a_loaded_teacher_pickles_without_its_weights(model):
    teacher = ImageTeacher(model)
    teacher.load("cpu")
    copy = pickle.loads(pickle.dumps(teacher))
    assert copy.stage.contract == teacher.stage.contract
    with pytest.raises(UsageError, match="not loaded"):
        copy.features([torch.ones(3, 32, 32)])


def test_two_models_share_a_store(model, tmp_path):
    Image.new("RGB", (40, 40), "red").save(tmp_path / "a.png")
    wider = save_image_model(tmp_path / "wider", hidden_size=32, patch_size=16)
    run_teacher(ImageTeacher(model, blocks=[-1]), tmp_path / "store", {"a": tmp_path / "a.png"})
    second = ImageTeacher(wider, stage="wide", blocks=[0, 1])
    store = run_teacher(second, tmp_path / "store", {"a": tmp_path / "a.png"})
    assert store["hidden"].at(case="a", block=2).torch().shape == (17, 16)
    assert store["wide_hidden"].at(case="a", wide_block=1).torch().shape == (5, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": [3]}, "from 0 to 2"),
        ({"blocks": [-4]}, "from 0 to 2"),
        ({"blocks": []}, "from 0 to 2"),
        ({"blocks": "1"}, "from 0 to 2"),
        ({"blocks": 1}, "a list"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"precision": "half"}, "precision must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"tokens": 18}, "only 17"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_wrong_options_are_refused(model, options, message):
    with pytest.raises(UsageError, match=message):
        ImageTeacher(model, **options)


def test_the_wrong_kind_of_model_is_refused(model, tmp_path):
    with pytest.raises(UsageError, match=r"an image model.*inputs are texts"):
        TextTeacher(model)
    with pytest.raises(UsageError, match=r"a language model.*inputs are videos"):
        VideoTeacher(save_language_model(tmp_path / "text"))
    with pytest.raises(UsageError, match=r"a video model.*inputs are images"):
        ImageTeacher(save_video_model(tmp_path / "video"))


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is no folder"):
        ImageTeacher(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"config\.json"):
        ImageTeacher(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UsageError, match="not valid JSON"):
        ImageTeacher(tmp_path)


def test_code_and_pickles_that_come_with_a_model_are_not_run(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(UsageError, match="Pickled weights"):
        ImageTeacher(model)
    (model / "own.py").write_text("raise SystemExit('the code ran')")
    edit_config(model, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    with pytest.raises(UsageError, match="never run"):
        ImageTeacher(model)


def test_a_truncated_checkpoint_is_named(model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UsageError, match="cannot load the model"):
        ImageTeacher(model).load("cpu")


@pytest.mark.parametrize("model_type", ["albert", "xlm"])
def test_a_model_without_separate_blocks_is_refused(tmp_path, model_type):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 8}
    with pytest.raises(UsageError, match="separate blocks"):
        TextTeacher(save_model(tmp_path, model_type, **sizes), blocks=[0])
