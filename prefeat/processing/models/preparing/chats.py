"""Put a conversation through a model's chat template, and find the assistant's turns in the result.

Each InputError here is the rest of a sentence whose subject, the row, the caller puts in front.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prefeat.common.errors import InputError

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}
_MARK = "PREFEATMARKSTHEASSISTANTSTURN"


class Span(NamedTuple):
    start: int
    end: int


def as_list(value: Any, what: str) -> list[Any]:
    """A cell that holds a list, which a CSV spells as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"needs a list, or a list in JSON, as {what}: {error}.") from error
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise InputError(f"needs a list as {what}, found {type(value).__name__}.")
    return list(value)


def read_messages(value: Any) -> list[Message]:
    """Each with a `role` and a `content`, from that form or from ShareGPT's `from` and `value`."""
    if not (messages := as_list(value, "its messages")):
        raise InputError("has no messages.")
    return [_read_message(message, number) for number, message in enumerate(messages)]


def _read_message(message: Any, number: int) -> Message:
    if isinstance(message, str):  # The hub's JSON columns hold each as text.
        with suppress(ValueError):
            message = json.loads(message)
    if not isinstance(message, Mapping):
        raise InputError(f"needs a role and a content in message {number}; found {message!r:.80}.")
    # Arrow gives every message the keys of all, and templates ask whether a key is there.
    given = {key: value for key, value in message.items() if value is not None}
    if "role" not in given and given.get("from") not in _SHAREGPT_ROLES:
        raise InputError(
            f"needs in message {number} a role, or a `from` among {', '.join(_SHAREGPT_ROLES)}; "
            f"found {message!r:.80}."
        )
    role = given.pop("role", None) or given.pop("from")
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(f"needs a role and a content of text in message {number}; found {message!r:.80}.")
    return given | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}


def assistant_spans(render: Callable[..., str], messages: Sequence[Message], text: str) -> list[Span]:
    """Where in `text`, which `render` made of `messages`, each of the assistant's turns has its words.

    Each turn is swapped for a mark, and what changes is that turn. Searching for the words would not do,
    since templates trim and rewrite them. Nor would rendering the chat turn by turn, since templates move
    the system prompt to the last turn, or drop the reasoning of earlier ones.
    """
    spans = []
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        marked = render(
            [*messages[:number], {"role": "assistant", "content": _MARK}, *messages[number + 1 :]]
        )
        before, mark, after = marked.partition(_MARK)
        if not mark:  # The template leaves this turn out.
            continue
        start = _common(before, text)
        if before[start:].strip():  # The turn opens in another way, as one with reasoning does.
            prompt = render(messages[:number], add_generation_prompt=True)
            start = len(prompt) if text.startswith(prompt) else -1
        shared = _common(after[::-1], text[start:][::-1])
        # It may close with another token, as a tool call does, but the later turns must be as they were.
        if start < 0 or len(after[: len(after) - shared].split()) > 1:
            raise InputError(f"has a message, {number}, whose start or end the chat template hides.")
        spans.append(Span(start, len(text) - shared))
    return spans


def _common(part: str, text: str) -> int:
    """How many characters the two share at their start."""
    if text.startswith(part):
        return len(part)
    return next((at for at, (a, b) in enumerate(zip(part, text, strict=False)) if a != b), len(text))
