"""The teacher for texts, chats and token ids."""

from __future__ import annotations

import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from prefeat.common.arguments import check_count
from prefeat.common.errors import ContractError, InputError, UsageError
from prefeat.processing.models.base import Axes, ModelTeacher, split_by
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.loading.sentences import is_sentence_model, read_recipe, trained_length
from prefeat.processing.models.preparing.tokens import (
    Tokenizer,
    Tokens,
    describe_template,
    given_tokens,
    pin_tokenizer,
    tokenizer_files,
)
from prefeat.processing.models.survey import remembered
from prefeat.processing.models.taps import BLOCK_FIELD, SENTENCE_FIELD
from prefeat.processing.teacher import Row
from prefeat.store.schema import Field, Ragged, Stage

if TYPE_CHECKING:
    from torch import Tensor

    from prefeat.processing.models.outputs.network import Network
    from prefeat.store import Record

# The token axis is declared at its maximum, and a very long one makes large tiles for short texts.
_DEFAULT_MAX_TOKENS = 8192
_SOURCES = ("input_ids", "messages", "text")
_TRIAL_TOKENS = 7


class TextTeacher(ModelTeacher):
    """Stores a language model's outputs for each text, chat or list of token ids.

    Args:
        model: A hub name or a folder.
        max_tokens: A longer text is refused.
        truncate: Cut off its end instead.
        kv: Store the `keys` and `values` [head, token, head_width] of `blocks`, or else of the last block.
        top_k: Store `top_logprobs` and `top_ids` [token, top], where row t predicts token t + 1.
        options: Those of all model teachers: outputs, modules, blocks, pool, dtype, keep_bits,
            precision, stage, batch_size and revision.

    Example:
        pf.TextTeacher("HuggingFaceTB/SmolLM2-135M-Instruct", top_k=32)
    """

    columns: Sequence[str] = ("text",)
    optional_columns: Sequence[str]
    batch_size = 8
    _modality = "text"
    _kinds = ("language",)
    _input = "texts"

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_tokens: int | None = None,
        truncate: bool = False,
        kv: bool = False,
        top_k: int | None = None,
        **options: Any,
    ) -> None:
        self.truncate, self.kv = bool(truncate), bool(kv)
        self.top_k = None if top_k is None else check_count(top_k, "top_k")
        super().__init__(model, **options)
        self.max_tokens, self._default_limit = self._limit(max_tokens), max_tokens is None
        self._recipe = (
            read_recipe(self._checkpoint)
            if SENTENCE_FIELD in self._taps.outputs and is_sentence_model(self._checkpoint)
            else None
        )
        self._outputs = self._output_fields()
        self._tokenizer_sha256 = pin_tokenizer(tokenizer_files(self._checkpoint))
        self.choose_columns(["text"])

    def choose_columns(self, available: Collection[str]) -> None:
        """Read `input_ids` if the inputs have them, else chats, else texts."""
        self._available = frozenset(available)
        self._declare(next((source for source in _SOURCES if source in available), "text"))

    def adopt(self, stored: Stage) -> None:
        if (source := stored.contract.get("input", "text")) in self._available:
            self._declare(source)
        super().adopt(stored)
        if self._outline.padding == "full":
            self._refuse_old_store("without the padding that the model was trained on")
        if (self._outline.switch or np.inf) < self._stored_limit:
            self._refuse_old_store("when a long text changed the positions of its neighbours in a batch")

    def load(self, device: str) -> None:
        from prefeat.processing.models.outputs.language import Padding, padding_leaks

        # A classifier finds a text's end by the config's padding token.
        pad_id, tokenizer = self._outline.pad_id or 0, self._tokenizer
        self._padding = Padding(pad_id if 0 <= pad_id < self._vocabulary else 0)
        if self._outline.padding == "full":
            pad_id = self._padding.token if tokenizer.pad_id is None else tokenizer.pad_id
            self._padding = Padding(pad_id, self._outline.positions or 1, masked=False)
        trial = [self._vocabulary // (2 + at) for at in range(self._trial_tokens)]
        network = self._load_network(device, lambda network: self._run(network, [trial]))
        self._leaks = self._outline.padding == "unknown" and padding_leaks(network, trial, self._padding)
        if self._leaks:
            self._refuse_old_store("when the padding of a batch reached this model's values")
        self._loaded = network

    def edition(self, row: Row) -> str:
        """Version 0.1.0 doubled a start token that a text spelt out, and could pass a model's own limit."""
        text = row.get("text")
        if isinstance(text, str) and self._start and text.startswith(self._start):
            return "one start token"
        with suppress(InputError):
            if self._stored_limit > self.max_tokens and len(self._tokens(row)) > self.max_tokens:
                return f"at most {self.max_tokens} tokens"
        return ""

    def length(self, row: Row) -> int:
        """The row's number of tokens."""
        with suppress(InputError):  # `prepare` reports it.
            return min(len(self._tokens(row, masked=False)), self.max_tokens)
        return 0

    def group(self, row: Row) -> Hashable:
        return (
            self._padding_group(self.length(row))
            if self._loaded and (self._leaks or self._outline.switch)
            else None
        )

    def prepare(self, row: Row) -> Tokens:
        """The row's token ids, and what is stored beside them."""
        try:
            return self._checked(self._tokens(row))
        except InputError as error:
            what = "chat" if "messages" in self.columns else "text"
            where = f"The {what} of case {row['case']!r}" if "case" in row else f"The {what}"
            raise InputError(f"{where} {error}") from error

    def extract(self, batch: Sequence[Tokens], records: Sequence[Record]) -> None:
        for places in split_by([self._padding_group(len(tokens)) for tokens in batch]):
            texts = [batch[at].ids for at in places]
            results = self._run(self._network, texts)
            stored = {word: results[word] for word in self._outputs}
            self._put([records[at] for at in places], stored, list(map(len, texts)))
        for tokens, record in zip(batch, records, strict=True):
            for word, values in {"token_ids": tokens.ids, **tokens.beside}.items():
                if field := self.stage.fields.get(self.name(word)):
                    record.put(self.name(word), np.array(values, field.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        date = self.stage.contract.get("chat", {}).get("date")
        return Tokenizer(self._checkpoint, max_tokens=self.max_tokens, date=date)

    @cached_property
    def _start(self) -> str:
        """Kept on disk, so that a build with nothing left to do never imports transformers."""
        return str(remembered(_start_of, self._checkpoint, self._tokenizer_sha256))

    def _choose_taps(self, default: str = "last_hidden_state") -> None:
        if (self.kv or self.top_k) and not self._outline.causal:
            raise UsageError(f"kv and top_k need a decoder-only model, which {self._checkpoint.name} is not.")
        if self.top_k and "logits" in self._taps.outputs:
            raise UsageError("top_k stores the largest of the logits. Ask for one of the two.")
        self._taps = replace(self._taps, next_tokens=self.top_k is not None)
        self._stores_hidden = self._asked_blocks is not None
        if self.kv and self._asked_blocks is None:
            self._asked_blocks = [-1]
        sentences = is_sentence_model(self._checkpoint) and not self._taps.pool
        super()._choose_taps(SENTENCE_FIELD if sentences else default)

    def _limit(self, max_tokens: int | None) -> int:
        positions = self._outline.positions
        if max_tokens is None:
            stated = (
                tokenizer_files(self._checkpoint).settings("tokenizer_config.json").get("model_max_length")
            )
            limits = (positions, trained_length(self._checkpoint) or stated, _DEFAULT_MAX_TOKENS)
            return int(min(limit for limit in limits if isinstance(limit, int | float) and limit > 0))
        if check_count(max_tokens, "max_tokens") > (positions or max_tokens):
            raise UsageError(
                f"max_tokens is {max_tokens}, but {self._checkpoint.name} takes at most {positions}."
            )
        return int(max_tokens)

    @property
    def _vocabulary(self) -> int:
        if self._outline.vocabulary is None:
            raise UsageError(f"The config of {self._checkpoint.name} does not state its vocabulary.")
        return self._outline.vocabulary

    @property
    def _trial_tokens(self) -> int:
        """Few, and with room for as much padding."""
        return min(_TRIAL_TOKENS, (self._outline.positions or _DEFAULT_MAX_TOKENS) // 2)

    def _output_fields(self) -> dict[str, Field]:
        token = Ragged(self.max_tokens)
        shapes = dict(self._survey(tokens=self._trial_tokens, kv=self.kv))
        if self.blocks and not self._stores_hidden:
            del shapes[BLOCK_FIELD]
        cached: dict[str, Axes] = {}
        for word in ("keys", "values") if self.kv else ():
            _, heads, _, width = shapes.pop(word)
            cached[word] = {"head": heads, "token": token, "head_width": width}
        fields = self._tap_fields(shapes, token=token)
        fields |= self._float_fields(cached, by_block=cached)
        if self.top_k:
            if self.top_k > self._vocabulary:
                raise UsageError(f"top_k is {self.top_k}, but the vocabulary has {self._vocabulary} ids.")
            axes: Axes = {"token": token, "top": self.top_k}
            # Log-probabilities have a small range, so float16's three more bits are all gain.
            logprobs = self._case_field(axes, self.dtype.replace("bfloat", "float"))
            fields["top_logprobs"] = logprobs.replace(round=True)
            fields["top_ids"] = self._case_field(axes, "int32")
        return fields

    def _declare(self, source: str) -> None:
        """Set the columns and the stage, for inputs of this kind."""
        contract = self._describe_model()
        contract["tokenizer"] = {"sha256": self._tokenizer_sha256, "max_tokens": self.max_tokens}
        contract |= {"sentence_transformers_sha256": self._recipe.sha256} if self._recipe else {}
        contract |= {} if source == "text" else {"input": source}
        self.columns, self.optional_columns, beside = (source,), (), {}
        if source == "messages":
            contract["chat"] = describe_template(tokenizer_files(self._checkpoint))
            self.optional_columns, beside = ("tools",), {"loss_mask": "bool"}
        elif source == "input_ids":
            given = [name for name in ("loss_mask", "labels") if name in self._available]
            self.columns, self.optional_columns = (source, *given), ("attention_mask",)
            beside = ({"loss_mask": "bool"} if given else {}) | (
                {"labels": "int64"} if "labels" in given else {}
            )
        if beside or any(field.ragged for field in self._outputs.values()):
            beside = {"token_ids": "int64"} | beside
        axes = {"token": Ragged(self.max_tokens)}
        fields = self._outputs | {word: self._case_field(axes, dtype) for word, dtype in beside.items()}
        self.stage = self._make_stage(fields, contract)
        vars(self).pop("_tokenizer", None)  # It holds the stage's date.

    def _as_current(self, stored: Stage) -> Stage:
        contract, fields, mine = dict(stored.contract), dict(stored.fields), self.stage
        if "date" in contract.get("chat", {}) and "date" in mine.contract.get("chat", {}):
            contract["chat"] = contract["chat"] | {"date": mine.contract["chat"]["date"]}
        if not _is_old(stored):
            return stored.replace(contract=contract)
        limit = contract["tokenizer"]["max_tokens"]
        limit = min(limit, self.max_tokens) if self._default_limit else limit
        contract["tokenizer"] = {"sha256": contract["tokenizer"]["sha256"], "max_tokens": limit}
        for name in fields.keys() & mine.fields.keys():
            axes = {
                axis: Ragged(limit) if axis in fields[name].ragged else n
                for axis, n in fields[name].axes.items()
            }
            # Its top tokens stay in their wider types.
            typed = mine.fields[name] if self.name("top") in axes else fields[name]
            fields[name] = fields[name].replace(axes=axes, dtype=typed.dtype, round=typed.round)
        return stored.replace(contract=contract, fields=fields)

    def _options_to_resume(self, stored: Stage) -> Iterator[str]:
        yield from super()._options_to_resume(stored)
        if (limit := self._as_current(stored).contract.get("tokenizer", {}).get("max_tokens")) not in (
            None,
            self.max_tokens,
        ):
            yield f"--max-tokens {limit}"

    @property
    def _stored_limit(self) -> int:
        """`max_tokens`, or more in an old store."""
        return int(self.stage.contract["tokenizer"]["max_tokens"])

    def _refuse_old_store(self, when: str) -> None:
        if _is_old(self.stage):
            raise ContractError(
                f"The stage {self.stage.name!r} was built {when}, so its values are wrong, and new records "
                f"would not match them. Build a new store or stage."
            )

    def _tokens(self, row: Row, *, masked: bool = True) -> Tokens:
        if "input_ids" in self.columns:
            return given_tokens(row)
        if "messages" in self.columns:
            return self._tokenizer.chat(row["messages"], row.get("tools"), masked=masked)
        if not isinstance(text := row["text"], str):
            raise InputError(f"must be a string, found {type(text).__name__}.")
        if self._recipe:
            text = self._recipe.prompt + text
            text = text.lower() if self._recipe.lower_case else text
        return self._tokenizer.text(text)

    def _checked(self, tokens: Tokens) -> Tokens:
        if len(tokens) > self.max_tokens:
            count = f"{'' if tokens.whole else 'over '}{len(tokens)}"
            found = f"has {count} tokens, and the limit is {self.max_tokens}."
            if not self.truncate:
                raise InputError(
                    f"{found} Shorten it, run again with --truncate, or build a new store or stage with a "
                    "larger --max-tokens (truncate= and max_tokens= in Python)."
                )
            tokens = tokens.cut(self.max_tokens)
        if not tokens.ids:
            if not all(field.ragged for field in self._outputs.values()):
                raise InputError("has no tokens to pool, since this tokenizer adds none of its own.")
        elif not 0 <= min(tokens.ids) <= max(tokens.ids) < self._vocabulary:
            wrong = next(token for token in tokens.ids if token not in range(self._vocabulary))
            raise InputError(f"has the token id {wrong}, which the model's vocabulary lacks.")
        return tokens

    def _padding_group(self, count: int) -> int:
        """Texts of one group may be padded to one length, and still give what each does alone."""
        return count if self._leaks else count > (self._outline.switch or count)

    def _run(self, network: Network, texts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        from prefeat.processing.models.outputs.language import run_texts

        return run_texts(network, texts, self._padding, kv=self.kv, top_k=self.top_k)


def _start_of(checkpoint: Checkpoint, tokenizer_sha256: str) -> str:
    return Tokenizer(checkpoint, max_tokens=_DEFAULT_MAX_TOKENS).start


def _is_old(stage: Stage) -> bool:
    """Whether version 0.1.0 declared it, which padded the batches of every model alike."""
    return "truncate" in stage.contract.get("tokenizer", {})
