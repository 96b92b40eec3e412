"""Outputs, modules and pooling, against direct calls of the libraries on one input at a time."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import (
    run_teacher,
    save_image_model,
    save_language_model,
    save_model,
    save_processor,
    save_tokenizer,
    save_video_model,
)
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import prefeat as pf
from prefeat.common.errors import ContractError, InputError, UsageError
from prefeat.processing.models import ImageTeacher, ModuleTeacher, TextTeacher, VideoTeacher
from prefeat.processing.models.outputs.network import upload

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = {"short": "Hi", "long": "A Cat sleeps on the warm mat.", "empty": ""}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = LAYERS | {"vocab_size": 258, "max_position_embeddings": 64}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(0, 256, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.png")
    return {path.name: path for path in sorted(folder.iterdir())}


def check(store, field, case, expected, **labels):
    stored = store[field].at(case=case, **labels).torch().float()
    torch.testing.assert_close(stored, expected.float(), rtol=1e-4, atol=1e-4)


def built(teacher_class, model, tmp_path, inputs, **options):
    teacher = teacher_class(model, **{"dtype": "float32"} | options)
    return run_teacher(teacher, tmp_path / "store", inputs)


def ids_of(model, text):
    return torch.tensor([AutoTokenizer.from_pretrained(model).encode(text)])


def output_of(module, call):
    seen = []
    with module.register_forward_hook(lambda _, __, output: seen.append(output)):
        call()
    return seen[0]


def test_with_nothing_asked_the_store_has_the_last_hidden_state(tmp_path):
    t5 = save_tokenizer(save_model(tmp_path / "t5", "t5", **TEXT))
    store = built(TextTeacher, t5, tmp_path, TEXTS)
    assert set(store.stages["features"].fields) == {"last_hidden_state", "token_ids"}
    encoder = transformers.T5EncoderModel.from_pretrained(t5)
    for case, text in TEXTS.items():
        check(store, "last_hidden_state", case, encoder(ids_of(t5, text)).last_hidden_state[0])


def test_blocks_modules_and_outputs_come_from_one_pass(llama, tmp_path):
    modules = ["layers.1.mlp", "model.layers.0.mlp.up_proj"]
    options = {"blocks": [0, -2], "modules": modules, "outputs": ["logits", "last_hidden_state"]}
    store, model = (
        built(TextTeacher, llama, tmp_path, TEXTS, **options),
        AutoModelForCausalLM.from_pretrained(llama),
    )
    for case, text in TEXTS.items():
        ids = ids_of(llama, text)
        direct = model(ids, output_hidden_states=True)
        check(store, "logits", case, direct.logits[0])
        check(store, "last_hidden_state", case, direct.hidden_states[-1][0])
        check(store, "hidden", case, direct.hidden_states[2][0], block=1)
        for name in modules:
            module = model.model.get_submodule(name.removeprefix("model."))
            check(store, name, case, output_of(module, lambda ids=ids: model(ids))[0])
    sizes = {}
    for field in store.stages["features"].fields.values():
        assert all(sizes.setdefault(axis, size) == size for axis, size in field.axes.items())


def test_a_module_that_folds_tokens_into_the_batch(tmp_path):
    opt = save_language_model(tmp_path / "opt", model_type="opt", ffn_dim=24, word_embed_proj_dim=16)
    store, model = (
        built(
            TextTeacher,
            opt,
            tmp_path,
            TEXTS,
            modules="decoder.layers.1.fc1",
            outputs="last_hidden_state",
            top_k=2,
        ),
        AutoModel.from_pretrained(opt),
    )
    direct = output_of(model.decoder.layers[1].fc1, lambda: model(ids_of(opt, "Hi")))
    check(store, "decoder.layers.1.fc1", "short", direct.reshape(3, 24))
    check(store, "last_hidden_state", "short", model(ids_of(opt, "Hi")).last_hidden_state[0])


@pytest.mark.parametrize(
    ("pool", "direct"), [("mean", lambda x: x.mean(0)), ("cls", lambda x: x[0]), ("last", lambda x: x[-1])]
)
def test_pooling_leaves_out_the_padding(llama, dino, pictures, tmp_path, pool, direct):
    store = built(TextTeacher, llama, tmp_path / "texts", TEXTS, pool=pool)
    assert list(store.stages["features"].fields) == ["last_hidden_state"]
    for case, text in TEXTS.items():
        tokens = AutoModel.from_pretrained(llama)(ids_of(llama, text)).last_hidden_state[0]
        check(store, "last_hidden_state", case, direct(tokens))
    store = built(
        ImageTeacher, dino, tmp_path / "images", pictures, pool=pool, blocks=[1], outputs="pooler_output"
    )
    pixels = ImageTeacher(dino).prepare({"media": pictures["1.png"]})[None]
    output = AutoModel.from_pretrained(dino)(pixels, output_hidden_states=True)
    check(store, "hidden", "1.png", direct(output.hidden_states[2][0]), block=1)
    check(store, "pooler_output", "1.png", output.pooler_output[0])


def test_top_k_and_kv_store_only_themselves(llama):
    fields = TextTeacher(llama, top_k=4).stage.fields
    assert {name: field.dtype for name, field in fields.items()} == {
        "top_logprobs": "float16",
        "top_ids": "int32",
        "token_ids": "int64",
    }
    assert set(TextTeacher(llama, kv=True).stage.fields) == {"keys", "values", "token_ids"}


def test_top_k_runs_the_layers_once_however_many_slices(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("prefeat.processing.models.outputs.language._LOGITS_PER_PASS", 258 * 2)
    teacher, ran = TextTeacher(llama, top_k=4), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: ran.append(type(module).__name__)):
        run_teacher(teacher, tmp_path / "store", TEXTS)
    assert ran.count("LlamaDecoderLayer") == 3


def test_clip_gives_the_embeddings_of_a_direct_call(pictures, tmp_path):
    config = {
        "vision_config": PATCHES,
        "text_config": TEXT | {"eos_token_id": 2, "pad_token_id": 0, "bos_token_id": 1},
    }
    clip = save_tokenizer(save_processor(save_model(tmp_path / "clip", "clip", projection_dim=8, **config)))
    images = built(
        ImageTeacher, clip, tmp_path / "images", pictures, outputs=["image_embeds", "pooler_output"]
    )
    texts = built(TextTeacher, clip, tmp_path / "texts", TEXTS, outputs="text_embeds")
    pixels = ImageTeacher(clip).prepare({"media": pictures["1.png"]})[None]
    direct = AutoModel.from_pretrained(clip)(input_ids=ids_of(clip, "Hi"), pixel_values=pixels)
    check(images, "image_embeds", "1.png", direct.image_embeds[0])
    check(texts, "text_embeds", "short", direct.text_embeds[0])
    check(
        images,
        "pooler_output",
        "1.png",
        AutoModel.from_pretrained(clip).vision_model(pixels).pooler_output[0],
    )


def test_a_classifiers_logits_and_a_feature_map(pictures, tmp_path):
    config = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5}
    folder = save_processor(
        save_model(tmp_path / "resnet", "resnet", auto="AutoModelForImageClassification", **config)
    )
    store = built(
        ImageTeacher, folder, tmp_path, pictures, outputs=["logits", "pooler_output", "last_hidden_state"]
    )
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    pixels = ImageTeacher(folder).prepare({"media": pictures["0.png"]})[None]
    check(store, "logits", "0.png", model(pixels).logits[0])
    check(store, "pooler_output", "0.png", model.resnet(pixels).pooler_output.flatten())
    check(store, "last_hidden_state", "0.png", model.resnet(pixels).last_hidden_state[0].flatten(1).T)


def test_a_video_models_last_hidden_state(tmp_path):
    folder, pixels = save_video_model(tmp_path), torch.randn(2, 4, 3, 32, 32)
    teacher = VideoTeacher(folder)
    teacher.load("cpu")
    torch.testing.assert_close(
        teacher.features(pixels), AutoModel.from_pretrained(folder)(pixels).last_hidden_state
    )


def test_a_batch_of_clips_is_one_pass(dino):
    teacher, sizes = VideoTeacher(dino, frames=20, tokens=1), []
    teacher.load("cpu")
    with nn.modules.module.register_module_forward_pre_hook(lambda _, args: sizes.extend(map(len, args[:1]))):
        assert teacher.features(torch.zeros(3, 20, 3, 32, 32)).shape == (3, 20, 1, 16)
    assert set(sizes) == {60}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "logit"}, "no output 'logit'. Did you mean logits. It has: last_hidden_state, logits"),
        ({"modules": "layers.1.mpl"}, r"Did you mean layers.1.mlp\?.*layers.0.mlp to layers.2.mlp"),
        ({"modules": "rotary_emb"}, r"gives \[1, 7, 8\] for 2 inputs"),
        ({"modules": "layers"}, "does not run"),
        ({"modules": []}, "a list of names"),
        ({"pool": "max"}, "pool must be one of"),
        ({"pool": "mean", "top_k": 2}, "pool needs"),
        ({"outputs": "logits", "top_k": 2}, "one of the two"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(llama, options, message):
    with pytest.raises(UsageError, match=message):
        TextTeacher(llama, **options)


def test_a_module_that_runs_twice_is_refused(tmp_path):
    albert = save_tokenizer(save_model(tmp_path, "albert", embedding_size=8, **TEXT))
    assert "last_hidden_state" in TextTeacher(albert).stage.fields
    with pytest.raises(UsageError, match="runs 3 times"):
        TextTeacher(albert, modules="encoder.albert_layer_groups.0")


def test_minilm_equals_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = TEXTS | {"over": "many words " * 200}
    strict = TextTeacher(MINILM)
    strict.load("cpu")
    with pytest.raises(InputError, match="the limit is 256"):
        strict.prepare({"text": texts["over"]})
    store = built(TextTeacher, MINILM, tmp_path, texts, truncate=True)
    assert list(store.stages["features"].fields) == ["sentence_embedding"]
    for case, vector in zip(texts, SentenceTransformer(MINILM).encode(list(texts.values())), strict=True):
        check(store, "sentence_embedding", case, torch.from_numpy(vector))


def test_every_step_of_a_sentence_model(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    bert = save_tokenizer(save_model(tmp_path / "bert", "bert", **TEXT))
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    steps = [
        Transformer(str(bert)),
        Pooling(16, modes),
        Dense(96, 12),
        Normalize(),
        Dense(12, 9, False, None),
    ]
    steps[0].tokenizer.pad_token = "<pad>"
    folder = tmp_path / "sentences"
    options = {"prompts": {"q": "Ask: "}, "default_prompt_name": "q", "truncate_dim": 7}
    SentenceTransformer(modules=steps, **options).save(str(folder), create_model_card=False)
    settings = folder / "sentence_bert_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": True}))
    store = built(TextTeacher, folder, tmp_path, TEXTS)
    for case, vector in zip(
        TEXTS, SentenceTransformer(str(folder)).encode(list(TEXTS.values())), strict=True
    ):
        check(store, "sentence_embedding", case, torch.from_numpy(vector))

    listed = folder / "modules.json"
    listed.write_text(listed.read_text().replace(".Normalize", ".LayerNorm"))
    with pytest.raises(UsageError, match="LayerNorm"):
        TextTeacher(folder)


def save_adapter(folder, base, auto, **config):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, init_lora_weights=False, **config)
    model = get_peft_model(auto.from_pretrained(base), config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_a_lora_adapter_equals_peft(llama, tmp_path, task):
    folder = tmp_path / "adapter"
    model = save_adapter(
        folder, llama, AutoModelForCausalLM, task_type=task, target_modules=["q_proj", "up_proj"]
    )
    store = built(TextTeacher, folder, tmp_path, TEXTS, blocks=[0], outputs="last_hidden_state")
    direct = model(ids_of(llama, "Hi"), output_hidden_states=True).hidden_states
    check(store, "hidden", "short", direct[1][0], block=0)
    check(store, "last_hidden_state", "short", direct[-1][0])

    before, path = TextTeacher(folder).stage.contract, folder / "adapter_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file({name: weight for name, weight in weights.items() if "2.mlp" not in name}, path)
    assert TextTeacher(folder).stage.contract["adapter"] != before["adapter"]
    with pytest.raises(UsageError, match=r"does not fit.*layers\.2\.mlp"):
        TextTeacher(folder).load("cpu")


def test_a_lora_adapter_for_images(dino, pictures, tmp_path):
    model = save_adapter(tmp_path / "adapter", dino, AutoModel, target_modules=["fc1"])
    store = built(ImageTeacher, tmp_path / "adapter", tmp_path, pictures)
    pixels = ImageTeacher(dino).prepare({"media": pictures["0.png"]})[None]
    check(store, "last_hidden_state", "0.png", model(pixels).last_hidden_state[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("timm/resnet18.a1_in1k", {"modules": "layer3"}),
        ("test_vit", {"blocks": [1]}),
        ("test_convnext", {"blocks": [1]}),
        ("swin_tiny_patch4_window7_224", {"blocks": [1]}),
    ],
)
def test_a_timm_model_equals_timm(pictures, tmp_path, name, options):
    timm = pytest.importorskip("timm")
    if "/" in name:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    else:
        model, name = timm.create_model(name).eval(), tmp_path / "model"
        timm.models.save_for_hf(model, name, safe_serialization=True)
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(
        Image.open(pictures["0.png"])
    )[None]

    def as_tokens(found):
        if found.ndim == 4:
            return (
                found[0].flatten(0, 1)
                if getattr(model, "output_fmt", "") == "NHWC"
                else found[0].flatten(1).T
            )
        return found[0]

    store = built(
        ImageTeacher, name, tmp_path / "bare", pictures, outputs=["last_hidden_state", "pooler_output"]
    )
    check(store, "last_hidden_state", "0.png", as_tokens(model.forward_features(pixels)))
    check(
        store,
        "pooler_output",
        "0.png",
        model.forward_head(model.forward_features(pixels), pre_logits=True)[0],
    )
    store = built(ImageTeacher, name, tmp_path / "whole", pictures, outputs="logits", **options)
    check(store, "logits", "0.png", model(pixels)[0])
    if "modules" in options:
        check(store, "layer3", "0.png", as_tokens(output_of(model.layer3, lambda: model(pixels))))
    else:
        blocks = next(
            getattr(model, stack) for stack in ("blocks", "stages", "layers") if hasattr(model, stack)
        )
        check(store, "hidden", "0.png", as_tokens(output_of(blocks[1], lambda: model(pixels))), block=1)


def test_the_default_precision_is_the_checkpoints_own(llama, tmp_path):
    AutoModel.from_pretrained(llama, dtype=torch.bfloat16).save_pretrained(save_tokenizer(tmp_path / "half"))
    folder, config = tmp_path / "half", tmp_path / "half" / "config.json"
    for _ in range(2):
        teacher, model = TextTeacher(folder), AutoModel.from_pretrained(folder)
        assert (teacher.precision, model.dtype) == ("bfloat16", torch.bfloat16)
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": None}))
    stored = run_teacher(teacher, tmp_path / "store", {"a": "Hi"})["last_hidden_state"].at(case="a").torch()
    assert torch.equal(stored, model(ids_of(folder, "Hi")).last_hidden_state[0])


@pytest.mark.parametrize("device", ["cuda:1", "auto"])
def test_only_the_needed_weights_are_loaded_and_straight_onto_the_device(llama, monkeypatch, device):
    """The CPU stands in for the GPUs."""
    calls, load = [], transformers.PreTrainedModel.from_pretrained.__func__

    def watched(cls, *args, **options):
        model, report = load(cls, *args, **options | {"device_map": "cpu"})
        calls.append((options["device_map"], dict(model.named_parameters())))
        return model, report

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(watched))
    TextTeacher(llama, blocks=[0]).load(device)
    [(device_map, weights)] = calls
    assert device_map == device
    assert {name.split(".")[1] for name in weights if name.startswith("layers.")} == {"0"}


def test_inputs_go_up_pinned_and_without_a_wait():
    steps = []

    class StandInGpu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.pin_memory or (func is torch.Tensor.to and args[1] == "cuda:1"):
                steps.append((func.__name__, kwargs or {}))
                return args[0]
            return func(*args, **kwargs or {})

    with StandInGpu():
        assert upload(torch.ones(2), "cuda:1", torch.bfloat16).dtype == torch.bfloat16
        assert upload(torch.ones(2, dtype=torch.int64), "cpu", torch.bfloat16).dtype == torch.int64
    assert steps == [("pin_memory", {}), ("to", {"non_blocking": True})]


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(256, 4), nn.Dropout(0.5)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.blocks(self.drop(self.embed(ids))).mean(1))


def as_bytes(row):
    return torch.tensor(list(row["text"].encode()))


def own_teacher(model, **options):
    return ModuleTeacher(
        model, as_bytes, example=torch.zeros(3, dtype=torch.long), columns=["text"], **options
    )


def test_a_users_module_gets_the_same_taps(tmp_path):
    model, texts = Own(), {"a": "one", "b": "three", "c": "two"}
    teacher = own_teacher(
        model, blocks=[-1], modules="embed", outputs="output", max_tokens=8, dtype="float32"
    )
    pf.build(
        tmp_path / "store", teacher, [{"id": case, "text": text} for case, text in texts.items()], workers=0
    )
    assert model.training
    store = pf.open(tmp_path / "store")
    for case, text in texts.items():
        ids = as_bytes({"text": text})
        check(store, "output", case, model.eval()(ids[None])[0])
        check(store, "embed", case, model.embed(ids))
        check(store, "hidden", case, model.blocks(model.embed(ids)), block=1)


@pytest.mark.parametrize("size", [(8, 8), (6, 4)])
def test_a_feature_map_is_read_in_either_order_of_axes(tmp_path, size):
    class Maps(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Conv2d(3, 6, 1), nn.Identity()

        def forward(self, pixels):
            return self.last(self.first(pixels).permute(0, 2, 3, 1))

    model, pixels = Maps(), torch.randn(3, *size)
    teacher = ModuleTeacher(
        model, lambda _: pixels, example=pixels, modules=["first", "last"], dtype="float32"
    )
    store = run_teacher(teacher, tmp_path / "store", {"a": None})
    for name in ("first", "last"):
        check(store, name, "a", model.first(pixels).flatten(1).T)


def test_a_users_weights_are_in_the_contract():
    model = Own()
    before = own_teacher(model).stage
    assert list(before.fields) == ["output"]
    assert own_teacher(model).stage.contract == before.contract
    model.head.bias[0] += 1
    assert own_teacher(model).stage.contract != before.contract
    with pytest.raises(ContractError, match="same weights every time"):
        own_teacher(Own).load("cpu")
