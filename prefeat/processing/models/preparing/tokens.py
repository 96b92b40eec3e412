"""Turn a text into token ids with the model's own tokenizer, within a limit."""

from __future__ import annotations

import threading

from prefeat.common.errors import InputError, UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "*.model", "*.codes")
# Far more than an ordinary token spans, so a head of this many characters a token is usually over the limit.
_CHARACTERS_PER_TOKEN = 32


def pin_tokenizer(checkpoint: Checkpoint) -> str:
    """The hash of the files that define the tokenizer."""
    patterns = ["tokenizer.json"] if checkpoint.has("tokenizer.json") else _VOCABULARIES
    vocabulary = [path.name for pattern in patterns for path in checkpoint.folder.glob(pattern)]
    if not vocabulary:  # transformers would make an empty tokenizer, and say nothing.
        raise UsageError(
            f"The model {checkpoint.name} has no tokenizer.json or other vocabulary. "
            "Save its tokenizer beside it with save_pretrained."
        )
    return checkpoint.pin([*vocabulary, *filter(checkpoint.has, _SETTINGS)])


class Tokenizer:
    """A loaded tokenizer that any thread may call."""

    def __init__(self, checkpoint: Checkpoint, *, max_tokens: int, truncate: bool) -> None:
        from transformers import AutoTokenizer

        from prefeat.processing.models.loading.architecture import loading, read_config

        with loading(checkpoint):
            self._tokenizer = AutoTokenizer.from_pretrained(
                checkpoint.folder,
                config=read_config(checkpoint),
                trust_remote_code=False,
                truncation_side="right",
            )
        self._max_tokens, self._truncate = max_tokens, truncate
        self._lock = threading.Lock()  # Each call sets the truncation on the shared Rust tokenizer.
        if max_tokens <= (special := self._tokenizer.num_special_tokens_to_add()):
            raise UsageError(
                f"max_tokens is {max_tokens}, but the tokenizer adds {special} tokens of its own."
            )

    def __call__(self, text: str, where: str) -> list[int]:
        """The ids of `text`, with the tokenizer's special tokens. `where` names the text in errors."""
        head = self._enough(text, where)
        ids = self._encode(head, where, limit=self._max_tokens if self._truncate else None)
        if len(ids) > self._max_tokens:
            raise InputError(
                f"{where} has {'over ' if len(head) < len(text) else ''}{len(ids)} tokens, and the limit is "
                f"{self._max_tokens}. Shorten it, or build a new store or stage with --truncate or a larger "
                "--max-tokens (truncate= and max_tokens= in Python)."
            )
        if not ids:
            raise InputError(f"{where} has no tokens.")
        return ids

    def _enough(self, text: str, where: str) -> str:
        """A head of `text` that is well over the limit, so that a huge text is cheap, or all of it."""
        size = (self._max_tokens + 64) * _CHARACTERS_PER_TOKEN
        while size < len(text) and len(self._encode(text[:size], where)) < 2 * self._max_tokens + 64:
            size *= 4
        return text[:size]

    def _encode(self, text: str, where: str, *, limit: int | None = None) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where} is not valid Unicode: {error}") from error
        with self._lock:
            ids: list[int] = self._tokenizer.encode(
                text, truncation=limit is not None, max_length=limit, verbose=False
            )
        return ids
