"""Chats, token ids, padding and older stores, against direct calls on one text at a time."""

import json

import pytest
import torch
from tiny_models import run_teacher, save_language_model, save_model, save_processor, save_tokenizer
from tokenizers import processors
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

from prefeat.common.errors import ContractError, InputError, UsageError
from prefeat.processing.models import TextTeacher
from prefeat.store.schema import Field, Ragged

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {"short": "Hi", "same": "Ho", "long": "A cat sleeps on the warm mat."}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = LAYERS | {"vocab_size": 258, "max_position_embeddings": 64}
LONGROPE = {
    "model_type": "phi3",
    "pad_token_id": 0,
    "original_max_position_embeddings": 8,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say no."},
    {"role": "assistant", "content": " no "},
    {"role": "user", "content": "no?"},
    {"role": "assistant", "content": "Né!"},
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("llama"))


def loaded(model, *columns, stored=None, **options):
    teacher = TextTeacher(model, **options)
    teacher.choose_columns(columns or ["text"])
    if stored:
        teacher.adopt(stored)
    teacher.load("cpu")
    return teacher


def released(model, *, truncate=False, top_k=None, **options):
    """The stage that version 0.1.0 declared."""
    stage = TextTeacher(model, **{"blocks": [-1], "precision": "float32"} | options).stage
    axes = {"token": Ragged(stage.contract["tokenizer"]["max_tokens"]), "top": top_k}
    top = {"top_logprobs": "float32", "top_ids": "int64"} if top_k else {}
    return stage.replace(
        contract=stage.contract | {"tokenizer": stage.contract["tokenizer"] | {"truncate": truncate}},
        fields=stage.fields | {name: Field("case", axes, dtype) for name, dtype in top.items()},
    )


def save_padded(folder, model_type):
    if model_type == "phi3":
        return save_language_model(folder, **LONGROPE)
    return save_tokenizer(save_model(folder, model_type, embedding_size=16, **TEXT))


@pytest.mark.parametrize("model_type", ["phi3", "convbert", "nystromformer", "fnet", "mobilebert"])
@torch.no_grad()
def test_a_text_does_not_depend_on_its_batch(tmp_path, model_type):
    folder = save_padded(tmp_path / "model", model_type)
    teacher = TextTeacher(folder, dtype="float32")
    store, model = run_teacher(teacher, tmp_path / "store", TEXTS), AutoModel.from_pretrained(folder)
    for case in TEXTS:
        direct = model(store["token_ids"].at(case=case).torch()[None]).last_hidden_state[0]
        assert_close(
            store["last_hidden_state"].at(case=case).torch(),
            direct,
            rtol=1e-4,
            atol=1e-5 * direct.abs().max(),
        )
    short, same, long = (teacher.group({"text": text}) for text in TEXTS.values())
    assert short == same != long


@pytest.mark.parametrize("model_type", ["phi3", "convbert"])
def test_an_older_store_of_such_a_model_takes_no_more(tmp_path, model_type):
    folder = save_padded(tmp_path, model_type)
    with pytest.raises(ContractError, match="its values are wrong"):
        loaded(folder, blocks=[-1], stored=released(folder))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_that_masks_its_padding_shares_batches(tmp_path, precision):
    bert = save_padded(tmp_path, "bert")
    teacher = loaded(bert, blocks=[-1], precision=precision, stored=released(bert, precision=precision))
    assert len({teacher.group({"text": text}) for text in TEXTS.values()}) == 1


@torch.no_grad()
def test_siglip_is_padded_as_in_training(tmp_path):
    config = {"text_config": TEXT, "vision_config": LAYERS | {"image_size": 32, "patch_size": 8}}
    folder = save_tokenizer(save_processor(save_model(tmp_path / "model", "siglip", **config)))
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    teacher = TextTeacher(folder, outputs=["last_hidden_state", "text_embeds"], dtype="float32")
    store = run_teacher(teacher, tmp_path / "store", TEXTS)
    ids = tokenizer("Hi", padding="max_length", max_length=64, return_tensors="pt").input_ids
    direct = AutoModel.from_pretrained(folder)(input_ids=ids, pixel_values=torch.zeros(1, 3, 32, 32))
    assert_close(store["text_embeds"].at(case="short").torch(), direct.text_embeds[0])
    stored = store["last_hidden_state"].at(case="short").torch()
    assert_close(stored, direct.text_model_output.last_hidden_state[0, :3])
    with pytest.raises(ContractError, match="without the padding"):
        TextTeacher(folder, blocks=[-1]).adopt(released(folder))


def with_special_tokens(folder, single):
    tokenizer = AutoTokenizer.from_pretrained(save_language_model(folder))
    special = [("<s>", 1), ("<pad>", 0)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
    tokenizer.add_tokens(["<pad>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(("single", "spelt"), [("<s> $A", "<s>Hi"), ("<s> $A <pad>", "<s>Hi<pad>")])
def test_special_tokens_are_not_doubled(tmp_path, single, spelt):
    tokenizer = with_special_tokens(tmp_path, single)
    teacher = loaded(tmp_path, max_tokens=6, truncate=True)
    assert teacher.prepare({"text": spelt}).ids == tokenizer.encode(spelt, add_special_tokens=False)
    for text in ("Hi", "", "A long text"):
        assert teacher.prepare({"text": text}).ids == tokenizer.encode(text, truncation=True, max_length=6)


def test_only_records_with_a_doubled_start_token_become_stale(llama):
    teacher = TextTeacher(llama)
    assert [bool(teacher.edition({"text": text})) for text in ("Hi", "Hi<s>", "<s>Hi")] == [
        False,
        False,
        True,
    ]


def test_an_older_store_keeps_its_types_and_takes_truncate(llama, tmp_path):
    stored, teacher = (
        released(llama, top_k=3, max_tokens=8),
        TextTeacher(llama, blocks=[-1], top_k=3, max_tokens=8, truncate=True),
    )
    teacher.adopt(stored)
    store = run_teacher(teacher, tmp_path / "store", TEXTS)
    assert store.stages["features"].fields == stored.fields
    assert store["top_ids"].at(case="long").torch().shape == (8, 3)
    with pytest.raises(ContractError, match="give --max-tokens 8"):
        TextTeacher(llama, blocks=[-1], top_k=3, max_tokens=9).adopt(stored)


def test_the_refusal_of_an_older_store_names_the_options():
    with pytest.raises(ContractError, match="give --blocks 29 --precision float32"):
        TextTeacher(SMOL).adopt(released(SMOL))


def test_an_older_store_of_a_sentence_model_keeps_the_texts_within_its_limit(tmp_path):
    folder = save_padded(tmp_path, "bert")
    stored = released(folder, truncate=True)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    teacher = loaded(folder, blocks=[-1], truncate=True, stored=stored)
    assert [bool(teacher.edition({"text": text})) for text in TEXTS.values()] == [False, False, True]
    assert len(teacher.prepare({"text": TEXTS["long"]})) == 8


def test_a_text_without_tokens_is_stored_empty(tmp_path):
    with_special_tokens(tmp_path / "model", "$A")
    teacher = TextTeacher(tmp_path / "model", top_k=2, outputs="last_hidden_state")
    for name, texts in {"beside": {"empty": "", "short": "Hi"}, "alone": {"empty": ""}}.items():
        store = run_teacher(teacher, tmp_path / name, texts)
        assert store["last_hidden_state"].at(case="empty").torch().shape == (0, 16)
    with pytest.raises(InputError, match="no tokens to pool"):
        loaded(tmp_path / "model", pool="mean").prepare({"text": ""})


def test_length_is_the_number_of_tokens():
    teacher, tokenizer = loaded(SMOL, blocks=[0]), AutoTokenizer.from_pretrained(SMOL)
    assert teacher.length({"text": TEXTS["long"]}) == len(tokenizer.encode(TEXTS["long"]))
    teacher.choose_columns(["messages", "text"])
    tokens = teacher.prepare({"messages": CHAT})
    assert tokens.ids == tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert teacher.length({"messages": CHAT}) == len(tokens)
    learnt = [token for token, counts in zip(tokens.ids, tokens.beside["loss_mask"], strict=True) if counts]
    assert tokenizer.decode(learnt) == " no <|im_end|>Né!<|im_end|>"


# Each has the habits of a family's template, and marks that transformers reads as the oracle.
OPEN, CLOSE = "{% generation %}", "{% endgeneration %}"
TEMPLATES = {
    "headers and trimmed words": (
        "<s>{% for m in messages %}<h>{{ m.role }}: {% if m.role == 'assistant' %}"
        f"{OPEN}{{{{ m.content | trim }}}}<e>{CLOSE}"
        "{% else %}{{ m.content | trim }}<e>{% endif %};{% endfor %}"
    ),
    "the system prompt moves to the last question, and a blank comes before the end": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}]"
        f"{{% else %}}{OPEN}{{{{ m.content }}}} <e>{CLOSE}{{% endif %}}{{% endfor %}}"
    ),
    "no end token": (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}"
        f"{OPEN}{{{{ m.content }}}}{CLOSE}"
        "{% else %}{{ m.content }}{% endif %} . {% endfor %}"
    ),
    "reasoning in the last turn only, and tool calls": (
        "{{ tools | tojson if tools }}{% for m in messages %}<h>{{ m.role }}{% if m.role == 'assistant' %}"
        f"{OPEN}{{% if loop.last and m.thinking %}}({{{{ m.thinking }}}}){{% endif %}}{{{{ m.content }}}}"
        f"{{% if 'tool_calls' in m %}}{{{{ m.tool_calls[0].name }}}}<c>{{% else %}}<e>{{% endif %}}{CLOSE}"
        "{% else %}{{ m.content }}<e>{% endif %}{% endfor %}"
    ),
}


def save_chat_model(folder, template):
    save_language_model(folder, vocab_size=264, max_position_embeddings=256)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<h>", "<e>", "<c>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("marks", [False, True])
def test_the_loss_mask_is_that_of_generation_marks(tmp_path, name, marks):
    template = TEMPLATES[name]
    tokenizer = save_chat_model(
        tmp_path, template if marks else template.replace(OPEN, "").replace(CLOSE, "")
    )
    teacher, tools = loaded(tmp_path, "messages"), [{"name": "add"}]
    agent = [
        *CHAT[:2],
        CHAT[2] | {"tool_calls": tools},
        CHAT[3],
        {"role": "assistant", "content": "No", "thinking": "hm"},
    ]
    for chat in (CHAT, agent, CHAT[:4]):
        direct = tokenizer.apply_chat_template(
            chat, tools, chat_template=template, return_assistant_tokens_mask=True
        )
        tokens = teacher.prepare({"messages": chat, "tools": json.dumps(tools)})
        assert tokens.ids == direct["input_ids"]
        assert tokens.beside["loss_mask"] == list(map(bool, direct["assistant_masks"]))


def test_chats_are_taken_in_their_usual_forms(tmp_path):
    save_chat_model(tmp_path / "model", TEMPLATES["reasoning in the last turn only, and tool calls"])
    teacher = loaded(tmp_path / "model", "messages", max_tokens=50, truncate=True)
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    forms = {
        "plain": CHAT,
        "sharegpt": [{"from": names[m["role"]], "value": m["content"]} for m in CHAT],
        "csv": json.dumps(CHAT),
        "json cells": [json.dumps(m) for m in CHAT],
        "parquet": [m | {"tool_calls": None} for m in CHAT],
        "parts": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT],
    }
    store = run_teacher(teacher, tmp_path / "store", forms)
    for field in ("token_ids", "loss_mask"):
        stored = store[field].at().torch()
        assert stored.shape == (len(forms), 50) and stored.any() and (stored == stored[0]).all()
    for wrong in ([], "hello", ["hello"], [{"from": "narrator", "value": "x"}], [{"role": "user"}]):
        with pytest.raises(InputError, match=r"The chat of case 'x' (needs|has no)"):
            teacher.prepare({"case": "x", "messages": wrong})


def test_the_template_is_needed_and_in_the_contract(llama, tmp_path):
    with pytest.raises(UsageError, match="no chat template"):
        loaded(llama, "messages")
    save_chat_model(tmp_path, "{{ strftime_now('%Y') }}" + TEMPLATES["no end token"])
    stage = loaded(tmp_path, "messages").stage
    older = stage.replace(contract=stage.contract | {"chat": stage.contract["chat"] | {"date": "1999-01-01"}})
    ids = loaded(tmp_path, "messages", stored=older).prepare({"messages": CHAT}).ids
    assert AutoTokenizer.from_pretrained(tmp_path).convert_ids_to_tokens(ids[:5]) == list("1999s")
    save_chat_model(tmp_path, "{{ strftime_now('%Y') }}!" + TEMPLATES["no end token"])
    with pytest.raises(ContractError, match="template_sha256"):
        loaded(tmp_path, "messages", stored=stage)


def test_a_store_of_texts_goes_on_with_them_beside_other_columns(llama):
    assert loaded(llama, "text", "input_ids").columns == ("input_ids",)
    assert loaded(llama, "text", "input_ids", stored=TextTeacher(llama).stage).columns == ("text",)


def test_token_ids_are_used_as_they_are(llama):
    teacher = loaded(llama, "input_ids", "labels")
    row = {"input_ids": [0, 9, 8, 7], "labels": [-100, -100, 8, 7], "attention_mask": [0, 1, 1, 1]}
    tokens = teacher.prepare(row)
    assert (tokens.ids, tokens.beside) == (
        [9, 8, 7],
        {"labels": [-100, 8, 7], "loss_mask": [False, True, True]},
    )
    for wrong, message in [
        ({"labels": [1]}, "4 input_ids, but 1 in labels"),
        ({"input_ids": [0, 1, 2, 258]}, "token id 258"),
        ({"input_ids": [0, 1, 2, -1]}, "token id -1"),
        ({"input_ids": [0, 1, 2, 2.5]}, "whole numbers"),
        ({"input_ids": [[0, 1, 2, 3]]}, "flat list"),
        ({"attention_mask": [0, 1, 2, 2]}, "0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            teacher.prepare(row | wrong)
