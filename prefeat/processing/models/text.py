"""The teacher for texts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.processing.models.base import ModelTeacher
from prefeat.processing.models.preparing.tokens import Tokenizer, pin_tokenizer
from prefeat.processing.teacher import Row
from prefeat.store.schema import Field, Ragged

if TYPE_CHECKING:
    from prefeat.processing.models.outputs.network import Network
    from prefeat.store import Record

# The token axis is declared at its maximum, and a very long one makes large tiles for short texts.
_DEFAULT_MAX_TOKENS = 8192


class TextTeacher(ModelTeacher):
    """Stores a language model's block outputs for each text, as `hidden` [token, width], with `token_ids`.

    Args:
        model: A hub name or a folder.
        max_tokens: A longer text is refused.
        truncate: Cut off its end instead.
        kv: Add those blocks' `keys` and `values` [head, token, head_width].
        top_k: Add `top_logprobs` and `top_ids` [token, top], where row t predicts token t + 1.
        options: As in docs/models.md: `blocks`, `dtype`, `precision`, `stage`, `batch_size`, `revision`.

    Example:
        pf.TextTeacher("HuggingFaceTB/SmolLM2-135M-Instruct", blocks=[15], top_k=32)
    """

    columns = ("text",)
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
        super().__init__(model, **options)
        self.max_tokens, self.truncate, self.kv = self._limit(max_tokens), bool(truncate), bool(kv)
        self.top_k = None if top_k is None else check_count(top_k, "top_k")
        self._tokenizer: Tokenizer | None = None
        fields = self._fields()
        # `truncate` is in the contract so that a reader can tell whether a text may have lost its end.
        tokenizer = {
            "sha256": pin_tokenizer(self._checkpoint),
            "max_tokens": self.max_tokens,
            "truncate": self.truncate,
        }
        self.stage = self._make_stage(fields, self._describe_model() | {"tokenizer": tokenizer})

    def load(self, device: str) -> None:
        self._tokenizer = Tokenizer(self._checkpoint, max_tokens=self.max_tokens, truncate=self.truncate)
        network = self._load_network(device, head=self.top_k is not None)
        self._try_out(network)
        self._loaded = network

    def length(self, row: Row) -> int:
        """The text's size in UTF-8, which follows its token count across scripts and needs no tokenizer."""
        return len(str(row["text"]).encode(errors="replace"))

    def prepare(self, row: Row) -> list[int]:
        """The row's token ids."""
        text, where = row["text"], f"The text of case {row['case']!r}" if "case" in row else "The text"
        if not isinstance(text, str):
            raise InputError(f"{where} must be a string, found {type(text).__name__}.")
        if self._tokenizer is None:
            raise self._not_loaded()
        ids = self._tokenizer(text, where)
        if max(ids) >= self._size("vocabulary"):
            raise InputError(f"{where} has the token id {max(ids)}, which the model's vocabulary lacks.")
        return ids

    def extract(self, batch: Sequence[list[int]], records: Sequence[Record]) -> None:
        for ids, outputs, record in zip(batch, self._run(self._network, batch), records, strict=True):
            record.put(self.name("token_ids"), np.array(ids, np.int64))
            for word, output in outputs.items():
                if isinstance(output, list):
                    self._put_blocks(record, word, output)
                else:
                    record.put(self.name(word), output)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tokenizer": None}

    def _run(self, network: Network, batch: Sequence[list[int]]) -> list[dict[str, Any]]:
        from prefeat.processing.models.outputs.language import run_texts

        return run_texts(network, batch, kv=self.kv, top_k=self.top_k)

    def _try_out(self, network: Network) -> None:
        """Run three tokens, so that a model that does not fit the stage fails once and not for every text."""
        expected: dict[str, tuple[int, ...]] = {"hidden": (3, self._size("width"))}
        if self.kv:
            expected |= dict.fromkeys(
                ("keys", "values"), (self._size("kv_heads"), 3, self._size("head_width"))
            )
        try:
            [outputs] = self._run(network, [[0, 1, 2]])
            for word, shape in expected.items():
                if found := {tuple(tensor.shape) for tensor in outputs[word]} - {shape}:
                    raise ValueError(f"expected {word} of shape {shape} for 3 tokens, found {found.pop()}")
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"The model {network.name} does not give {', '.join(expected)} in the usual form: {error}. "
                "Write a teacher of your own for it."
            ) from error
        network.check_missing(
            lambda: [*outputs["hidden"], *([outputs["top_logprobs"]] if self.top_k else [])]
        )

    def _limit(self, max_tokens: int | None) -> int:
        positions = self._outline.positions
        if max_tokens is None:
            stated = self._checkpoint.settings("tokenizer_config.json").get("model_max_length")
            limits = (positions, stated, _DEFAULT_MAX_TOKENS)
            return int(min(limit for limit in limits if isinstance(limit, int | float) and limit > 0))
        if check_count(max_tokens, "max_tokens") > (positions or max_tokens):
            raise UsageError(
                f"max_tokens is {max_tokens}, but {self._checkpoint.name} takes at most {positions}."
            )
        return int(max_tokens)

    def _fields(self) -> dict[str, Field]:
        if (self.kv or self.top_k) and not self._outline.causal:
            raise UsageError(f"kv and top_k need a decoder-only model, which {self._checkpoint.name} is not.")
        token = Ragged(self.max_tokens)
        fields = {
            "hidden": self._block_field({"token": token, "width": self._size("width")}),
            "token_ids": self._case_field({"token": token}, "int64"),
        }
        if self.kv:
            heads, width = self._size("kv_heads"), self._size("head_width")
            fields["keys"] = fields["values"] = self._block_field(
                {"head": heads, "token": token, "head_width": width}
            )
        if self.top_k:
            if self.top_k > self._size("vocabulary"):
                raise UsageError(
                    f"top_k is {self.top_k}, but the vocabulary has {self._size('vocabulary')} ids."
                )
            fields["top_logprobs"] = self._case_field({"token": token, "top": self.top_k}, "float32")
            fields["top_ids"] = self._case_field({"token": token, "top": self.top_k}, "int64")
        return fields

    def _size(self, name: str) -> int:
        size: int | None = getattr(self._outline, name)
        if size is None:
            raise UsageError(f"The config of {self._checkpoint.name} does not state its {name}.")
        return size
