"""The common jobs, each from one command, against direct calls of transformers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from tiny_models import save_image_model, save_language_model
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, BitImageProcessorPil

import prefeat as pf
from prefeat.cli import main

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<s>{% endgeneration %}{% else %}{{ m.content }}<s>{% endif %}{% endfor %}"
)
CHATS = {
    "a": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}],
    "b": [{"role": "user", "content": "A colour?"}, {"role": "assistant", "content": "Teal, I think."}],
}
BFLOAT16 = {"rtol": 2**-8, "atol": 1e-4}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_language_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=5)
    (folder / "chat_template.jinja").write_text(
        TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    )
    return folder


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


def write_rows(rows):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return "rows.jsonl"


def build(inputs, model, *options, code=0):
    assert main(["build", inputs, "store", "--model", str(model), "--workers", "0", *options]) == code
    return pf.open("store")


def cell(store, field, case, **labels):
    found = store[field].at(case=case, **labels).torch()
    return found.float() if found.is_floating_point() else found


def rendered(model, chat):
    return AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat, chat_template=TEMPLATE, return_assistant_tokens_mask=True, return_tensors="pt"
    )


def test_top_k_on_chats(llama):
    inputs = write_rows({"id": case, "prompt": "unread", "messages": chat} for case, chat in CHATS.items())
    store, model = build(inputs, llama, "--top-k", "4"), AutoModelForCausalLM.from_pretrained(llama)
    assert set(store.stages["features"].fields) == {"top_ids", "top_logprobs", "token_ids", "loss_mask"}
    for case, chat in CHATS.items():
        direct = rendered(llama, chat)
        top = model(direct.input_ids).logits[0].log_softmax(-1).topk(4)
        assert torch.equal(cell(store, "token_ids", case), direct.input_ids[0])
        assert torch.equal(cell(store, "loss_mask", case), direct.assistant_masks[0].bool())
        assert torch.equal(cell(store, "top_ids", case).long(), top.indices)
        assert_close(cell(store, "top_logprobs", case), top.values, rtol=2**-10, atol=1e-4)


def test_three_layers_and_the_final_state_on_sharegpt_chats(llama):
    names = {"user": "human", "assistant": "gpt"}
    chats = [[{"from": names[m["role"]], "value": m["content"]} for m in chat] for chat in CHATS.values()]
    pq.write_table(pa.table({"id": list(CHATS), "conversations": chats}), "chats.parquet")
    store = build("chats.parquet", llama, "--blocks", "0,2,-2", "--outputs", "last_hidden_state")
    for case, chat in CHATS.items():
        direct = AutoModel.from_pretrained(llama)(rendered(llama, chat).input_ids, output_hidden_states=True)
        layers = torch.cat([direct.hidden_states[at] for at in (1, 3, 4)])
        assert_close(cell(store, "hidden", case), layers, **BFLOAT16)
        assert_close(cell(store, "last_hidden_state", case), direct.last_hidden_state[0], **BFLOAT16)


def test_an_mlps_output_on_token_ids(tmp_path):
    gpt2 = save_language_model(tmp_path / "gpt2", model_type="gpt2")
    rows = {"a": [5, 6, 7], "b": [9, 8, 7, 6, 5]}
    inputs = write_rows(
        {"id": case, "input_ids": ids, "labels": [-100, *ids[1:]]} for case, ids in rows.items()
    )
    store, model, seen = build(inputs, gpt2, "--modules", "h.2.mlp"), AutoModel.from_pretrained(gpt2), []
    model.h[2].mlp.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    for case, ids in rows.items():
        model(torch.tensor([ids]))
        assert_close(cell(store, "h.2.mlp", case), seen[-1], **BFLOAT16)
        assert cell(store, "token_ids", case).tolist() == ids
        assert cell(store, "loss_mask", case).tolist() == [False] + [True] * (len(ids) - 1)


def test_pooled_embeddings_of_a_class_folder(tmp_path):
    dino, pictures = save_image_model(tmp_path / "dino"), {}
    for seed, name in enumerate(["cat/a.png", "dog/b.png"]):
        (tmp_path / "photos" / name).parent.mkdir(parents=True)
        pictures[name] = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 50, 3), np.uint8))
        pictures[name].save(tmp_path / "photos" / name)
    store = build("photos", dino, "--pool", "mean")
    for name, picture in pictures.items():
        pixels = BitImageProcessorPil.from_pretrained(dino)(picture, return_tensors="pt").pixel_values
        direct = AutoModel.from_pretrained(dino)(pixels).last_hidden_state[0].mean(0)
        assert_close(cell(store, "last_hidden_state", name), direct, **BFLOAT16)
        assert store.table().row(case=name)["class"] == name.split("/")[0]


def test_truncate_finishes_a_build_that_has_the_empty_prompt(llama):
    inputs = write_rows({"id": case, "text": text} for case, text in {"empty": "", "long": "x" * 99}.items())
    build(inputs, llama, code=1)
    store = build(inputs, llama, "--truncate")
    assert [len(cell(store, "last_hidden_state", case)) for case in ("empty", "long")] == [1, 64]


def test_keep_bits_rounds_the_activations_alone(llama, capsys):
    inputs, options = write_rows([{"id": "a", "text": "A cat"}]), ("--blocks", "0", "--top-k", "4")
    store = build(inputs, llama, *options, "--keep-bits", "3")
    direct = AutoModelForCausalLM.from_pretrained(llama)(
        cell(store, "token_ids", "a")[None], output_hidden_states=True
    )
    stored = cell(store, "hidden", "a", block=0)
    assert_close(stored, direct.hidden_states[1][0], rtol=2**-4, atol=0)
    assert not (stored.view(torch.int32) & (2**20 - 1)).any()
    top = direct.logits[0].log_softmax(-1).topk(4).values
    assert_close(cell(store, "top_logprobs", "a"), top, rtol=2**-10, atol=1e-4)
    build(inputs, llama, *options, code=1)
    assert "give --keep-bits 3" in capsys.readouterr().err
