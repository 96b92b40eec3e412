"""Turn a text, a chat or a row's own ids into a model's tokens.

Each InputError here is the rest of a sentence whose subject, the row, the caller puts in front.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

import numpy as np

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.loading.files import Files
from prefeat.processing.models.preparing.chats import Span, as_list, assistant_spans, read_messages

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "*.model", "*.codes")
_TEMPLATE = "chat_template.jinja"
# Far more than an ordinary token spans, so a head of this many characters a token is usually over the limit.
_CHARACTERS_PER_TOKEN = 32
# A build asks for the lengths of many texts, and soon after for their tokens.
_RECENT_TEXTS, _RECENT_CHARACTERS = 2048, 8192
_NO_LOSS = -100


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    beside: Mapping[str, list[Any]] = field(default_factory=dict)
    """Fields with a value for each token, such as `loss_mask`."""
    closing: int = 0
    """How many of the last ids the tokenizer added."""
    whole: bool = True
    """False if the text went on, far past the limit."""

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, count: int) -> Tokens:
        """The first `count`, ending in the tokenizer's own closing tokens as its truncation does."""
        ids = self.ids[: count - self.closing] + self.ids[len(self.ids) - self.closing :]
        return Tokens(ids, {name: values[:count] for name, values in self.beside.items()})


def tokenizer_files(checkpoint: Checkpoint) -> Files:
    return checkpoint.holder("tokenizer.json", *_VOCABULARIES)


def pin_tokenizer(files: Files) -> str:
    """The hash of the files that define the tokenizer."""
    patterns = ["tokenizer.json"] if files.has("tokenizer.json") else _VOCABULARIES
    vocabulary = [path.name for pattern in patterns for path in files.folder.glob(pattern)]
    if not vocabulary:  # transformers would make an empty tokenizer, and say nothing.
        raise UsageError(
            f"The model {files.name} has no tokenizer.json or other vocabulary. "
            "Save its tokenizer beside it with save_pretrained."
        )
    return files.pin([*vocabulary, *filter(files.has, _SETTINGS)])


def describe_template(files: Files) -> dict[str, str]:
    """For a contract. A template in the tokenizer's settings is covered by their hash."""
    inline = files.settings("tokenizer_config.json").get("chat_template")
    files.fetch([_TEMPLATE])
    found = {"template_sha256": files.pin([_TEMPLATE])} if files.has(_TEMPLATE) else {}
    if not (template := (files.folder / _TEMPLATE).read_text("utf-8") if found else inline):
        raise UsageError(
            f"The inputs are chats, but the model {files.name} has no chat template. Use its instruction-"
            "tuned version, or name a column of texts with --text-column."
        )
    # Some templates print the day. A store keeps that of its first build.
    return found | ({"date": datetime.now().date().isoformat()} if "strftime_now" in str(template) else {})


def given_tokens(row: Mapping[str, Any]) -> Tokens:
    """A row's `input_ids` and what is beside them, without the padding that its `attention_mask` marks."""
    names = [name for name in ("input_ids", "loss_mask", "labels", "attention_mask") if name in row]
    columns = {name: np.fromiter(as_list(row[name], f"its {name}"), object) for name in names}
    for name, values in columns.items():
        kinds = {int, bool, float} if name.endswith("mask") else {int}
        if not set(map(type, values)) <= kinds or (name.endswith("mask") and not set(values) <= {0, 1}):
            expected = "0 and 1" if name.endswith("mask") else "whole numbers"
            raise InputError(f"needs a flat list of {expected} as its {name}.")
        if len(values) != len(columns["input_ids"]):
            raise InputError(f"has {len(columns['input_ids'])} input_ids, but {len(values)} in {name}.")
    real = columns.pop("attention_mask").astype(bool) if "attention_mask" in columns else slice(None)
    if "labels" in columns:
        columns.setdefault("loss_mask", columns["labels"] != _NO_LOSS)
    kept = {name: values[real].tolist() for name, values in columns.items()}
    return Tokens(kept.pop("input_ids"), kept)


class Tokenizer:
    """A loaded tokenizer that any thread may call, since no call changes its settings."""

    def __init__(self, checkpoint: Checkpoint, *, max_tokens: int, date: str | None = None) -> None:
        from transformers import AutoTokenizer

        from prefeat.processing.models.loading.architecture import loading, read_config

        with loading(checkpoint):
            self._tokenizer = AutoTokenizer.from_pretrained(
                tokenizer_files(checkpoint).folder, config=read_config(checkpoint), trust_remote_code=False
            )
        self.pad_id: int | None = self._tokenizer.pad_token_id
        self._max_tokens = max_tokens
        self._recent = lru_cache(_RECENT_TEXTS)(self._text)
        self._prelude = _fixed_clock(date) if date else ""
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        added = sample["special_tokens_mask"]
        self._opening: list[int] = sample["input_ids"][: [*added, 0].index(0)]
        self._closing: list[int] = sample["input_ids"][len(self._opening) + added.count(0) :]
        self.start: str = "".join(self._tokenizer.convert_ids_to_tokens(self._opening))
        """How a text spells the tokens that the tokenizer puts in front."""
        self._marks = {i for i, token in self._tokenizer.added_tokens_decoder.items() if str(token).strip()}
        if max_tokens <= sum(added):
            raise UsageError(
                f"max_tokens is {max_tokens}, but the tokenizer adds {sum(added)} tokens of its own."
            )

    def text(self, text: str) -> Tokens:
        """With the tokenizer's special tokens, unless the text has them already, as from a chat template."""
        return (self._recent if len(text) < _RECENT_CHARACTERS else self._text)(text)

    def _text(self, text: str) -> Tokens:
        head = self._enough(text)
        ids, opening, closing = self._encode(head)["input_ids"], self._opening, self._closing
        if opening and text.startswith(self.start) and ids[: 2 * len(opening)] == 2 * opening:
            ids = ids[len(opening) :]
            if closing and ids[-2 * len(closing) :] == 2 * closing:
                ids = ids[: -len(closing)]
        return Tokens(ids, closing=len(closing), whole=len(head) == len(text))

    def chat(self, messages: Any, tools: Any, *, masked: bool) -> Tokens:
        """As `apply_chat_template` gives them, and if `masked` with a `loss_mask`."""
        if not self._tokenizer.is_fast:
            raise UsageError("Chats need a tokenizer.json, which tells where in a text each token lies.")
        messages = read_messages(messages)
        render = partial(
            self._render, tools=None if tools in (None, "") else as_list(tools, "its tools") or None
        )
        text = render(messages)
        encoded = self._encode(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, mask = encoded["input_ids"], np.zeros(len(encoded["input_ids"]), bool)
        if not masked:
            return Tokens(ids)
        for span in assistant_spans(render, messages, text):
            mask[self._turn(span, text, ids, encoded["offset_mapping"])] = True
        return Tokens(ids, {"loss_mask": mask.tolist()})

    def _turn(self, words: Span, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> slice:
        """The tokens of the words, and the special token that ends the turn if only blanks come before it."""
        first = bisect_right(offsets, words.start, key=lambda offset: offset[1])
        end = bisect_left(offsets, words.end, key=lambda offset: offset[0])
        if end > first and ids[end - 1] in self._marks and offsets[end - 1][1] > words.end:
            return slice(first, end)
        following = (at for at in range(end, len(ids)) if text[slice(*offsets[at])].strip())
        closing = next(following, None)
        return slice(first, closing + 1 if closing is not None and ids[closing] in self._marks else end)

    def _render(self, messages: Any, **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            template = self._prelude + self._tokenizer.get_chat_template(tools=options["tools"])
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, **options
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"is refused by the chat template: {error}") from error

    def _enough(self, text: str) -> str:
        """A head of `text` that is well over the limit, so that a huge text is cheap, or all of it."""
        size = (self._max_tokens + 64) * _CHARACTERS_PER_TOKEN
        while size < len(text) and len(self._encode(text[:size])["input_ids"]) < 2 * self._max_tokens + 64:
            size *= 4
        return text[:size]

    def _encode(self, text: str, **options: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"is not valid Unicode: {error}") from error
        return self._tokenizer(text, verbose=False, return_attention_mask=False, **options)


def _fixed_clock(date: str) -> str:
    """Jinja that replaces transformers' `strftime_now` with one that always gives this day."""
    codes = [f"%{code}" for code in (*"aAbBdeHIjmMpSyY", "-d", "-m")]
    filters = "".join(f"|replace('{code}', '{datetime.fromisoformat(date):{code}}')" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro +%}}"
