"""The text teacher, against direct calls of the models on one unpadded text at a time."""

import json

import pytest
import torch
from tiny_models import run_teacher, save_language_model, save_model, save_tokenizer
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.models import TextTeacher
from prefeat.processing.models.outputs import language

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {"short": "Hi", "long": 'A cat, "Tom", sleeps\non the warm mat.', "script": "猫が寝ている"}
SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 258}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("language"))


def loaded(model, **options):
    teacher = TextTeacher(model, **options)
    teacher.load("cpu")
    return teacher


@torch.no_grad()
def check_against_direct_calls(model, store, blocks, *, rtol, atol):
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for case, text in TEXTS.items():
        ids, cache = tokenizer(text, return_tensors="pt").input_ids, DynamicCache()
        direct = network(ids, output_hidden_states=True, cache=cache, use_cache=True)
        assert torch.equal(store["token_ids"].at(case=case).torch(), ids[0])
        for block in blocks:
            layer = cache.layers[block]
            expected = {"hidden": direct.hidden_states[block + 1], "keys": layer.keys, "values": layer.values}
            for field, tensor in expected.items():
                stored = store[field].at(case=case, block=block).torch()
                assert_close(stored.float(), tensor[0], rtol=rtol, atol=atol)
        logprobs = direct.logits[0].log_softmax(-1)
        stored, top_ids = (store[field].at(case=case).torch() for field in ("top_logprobs", "top_ids"))
        rounding = torch.finfo(stored.dtype).eps
        assert_close(stored.float(), logprobs.topk(5).values, rtol=rounding, atol=atol)
        assert_close(stored.float(), logprobs.gather(1, top_ids), rtol=rounding, atol=atol)


def test_a_padded_batch_of_smollm2_matches_single_direct_calls(tmp_path):
    teacher = TextTeacher(SMOL, blocks=[2, 9], kv=True, top_k=5, precision="float32")
    store = run_teacher(teacher, tmp_path / "store", TEXTS)
    assert store["hidden"].at(case="short", block=2).torch().dtype == torch.bfloat16
    check_against_direct_calls(SMOL, store, [2, 9], rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize(
    "config",
    [{}, {"model_type": "gemma2", "head_dim": 4, "sliding_window": 4, "final_logit_softcapping": 1.0}],
    ids=["llama", "capped logits and a sliding window"],
)
def test_logits_in_slices_match_direct_calls(tmp_path, monkeypatch, config):
    monkeypatch.setattr(language, "_LOGITS_PER_PASS", 258 * 7)
    model = save_language_model(tmp_path / "model", **config)
    teacher = TextTeacher(model, blocks=[0, 1], kv=True, top_k=5, dtype="float32")
    sizes = []

    def watch(module, args, output):
        if getattr(module, "out_features", None) == 258:
            sizes.append(output.numel())

    with torch.nn.modules.module.register_module_forward_hook(watch):
        store = run_teacher(teacher, tmp_path / "store", TEXTS)
    assert max(sizes) == 258 * 7
    check_against_direct_calls(model, store, [0, 1], rtol=1e-4, atol=1e-4)


def test_keys_and_values_are_the_same_when_the_pass_stops_early(model, tmp_path):
    early = run_teacher(TextTeacher(model, blocks=[1], kv=True), tmp_path / "early", TEXTS)
    whole = run_teacher(TextTeacher(model, blocks=[1], kv=True, top_k=1), tmp_path / "whole", TEXTS)
    for field in ("hidden", "keys", "values"):
        assert torch.equal(*(store[field].at(case="script", block=1).torch() for store in (early, whole)))


@pytest.mark.parametrize(
    ("model_type", "auto", "config"),
    [
        ("bert", "AutoModelForMaskedLM", {}),
        ("roberta", "AutoModel", {}),
        ("distilbert", "AutoModel", {}),
        ("gpt2", "AutoModelForCausalLM", {"bos_token_id": 1, "eos_token_id": 1}),
        ("t5", "AutoModel", {}),
        ("qwen2", "AutoModel", {"num_key_value_heads": 1, "intermediate_size": 32}),
    ],
)
def test_other_architectures_match_single_direct_calls(tmp_path, model_type, auto, config):
    folder = save_tokenizer(save_model(tmp_path / "model", model_type, auto=auto, **SIZES | config))
    store = run_teacher(TextTeacher(folder, blocks=[1], dtype="float32"), tmp_path / "store", TEXTS)
    network = AutoModel.from_pretrained(folder)
    network = network.encoder if model_type == "t5" else network
    for case in TEXTS:
        direct = network(store["token_ids"].at(case=case).torch()[None], output_hidden_states=True)
        stored = store["hidden"].at(case=case, block=1).torch()
        assert_close(stored, direct.hidden_states[2][0], rtol=1e-4, atol=1e-4)


def test_a_long_text_is_refused_unless_truncated(model):
    strict, cutting = loaded(model, max_tokens=6), loaded(model, max_tokens=6, truncate=True)
    fitting = strict.prepare({"text": "abcde"})
    assert len(fitting) == 6
    for text, count in [("abcdef", "7"), ("abcde" * 10**6, r"over \d{4}")]:
        with pytest.raises(InputError, match=f"case 'x' has {count} tokens, and the limit is 6"):
            strict.prepare({"case": "x", "text": text})
        assert cutting.prepare({"text": text}) == fitting


@pytest.mark.parametrize(("text", "message"), [(None, "must be a string"), ("a\ud800", "not valid Unicode")])
def test_what_is_no_text_is_refused(model, text, message):
    with pytest.raises(InputError, match=message):
        loaded(model).prepare({"text": text})


def test_length_orders_texts_without_loading(model):
    teacher = TextTeacher(model)
    assert sorted(TEXTS, key=lambda case: teacher.length({"text": TEXTS[case]})) == [
        "short",
        "script",
        "long",
    ]


def test_the_limit_follows_the_model(model, tmp_path):
    assert TextTeacher(model).max_tokens == 64
    roberta = save_tokenizer(save_model(tmp_path, "roberta", max_position_embeddings=34, **SIZES))
    assert TextTeacher(roberta).max_tokens == 32
    with pytest.raises(UsageError, match="at most 64"):
        TextTeacher(model, max_tokens=65)


def test_the_tokenizer_is_needed_and_in_the_contract(tmp_path):
    path = save_language_model(tmp_path) / "tokenizer.json"
    before = TextTeacher(tmp_path).stage.contract
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    assert TextTeacher(tmp_path).stage.contract["tokenizer"] != before["tokenizer"]
    path.unlink()
    with pytest.raises(UsageError, match="no tokenizer"):
        TextTeacher(tmp_path)


def test_top_k_needs_a_decoder_with_its_head(model, tmp_path):
    with pytest.raises(UsageError, match="decoder-only"):
        TextTeacher(save_tokenizer(save_model(tmp_path / "bert", "bert", **SIZES)), top_k=2)
    with pytest.raises(UsageError, match="258 ids"):
        TextTeacher(model, top_k=259)
    with pytest.raises(UsageError, match=r"would be random.*lm_head"):
        loaded(save_language_model(tmp_path / "headless", auto="AutoModel"), top_k=2)
