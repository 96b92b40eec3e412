"""Patterns such as `case_{case}/chunk_{chunk:d}.safetensors`, which read labels out of names."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable
from typing import Any

from prefeat.common.errors import UsageError
from prefeat.store.schema import Label, check_name

FIELD = "field"

_DIGITS = "[0-9]{1,18}"


class Pattern:
    """`{name}` stands for text within one part of a path, `{name:d}` for digits, which give an int.

    All else is literal. A name that comes twice must have the same text both times. With `slashes`, as for
    the names of tensors, a slash is text like any other.
    """

    def __init__(self, text: str, *, slashes: bool = False) -> None:
        self.text, self._any_text = text, ".+?" if slashes else "[^/]+?"
        self.kinds: dict[str, str] = {}
        """Each placeholder's `d`, `s` or nothing, in the order of the text."""
        self._groups: dict[str, str] = {}
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UsageError(
                f"cannot read the pattern {text!r}: {error}. Write a brace itself twice"
            ) from None
        parts = (
            re.escape(literal) + self._placeholder(name, kind or "") for literal, name, kind, _ in pieces
        )
        self._expression = re.compile("".join(parts), re.DOTALL)
        words = re.findall(r"[^\W_]+", " ".join(literal for literal, *_ in pieces))
        self.stem = "_".join(word for word in words if word not in self.kinds) if self.kinds else text
        """The literal words, less those that only repeat a placeholder: `flow` of `flow_step_{step}`."""

    def _placeholder(self, name: str | None, kind: str) -> str:
        if name is None:
            return ""
        if re.fullmatch("[0-9]+d", kind):  # as copied from the f-string that wrote the files
            kind = "d"
        if kind not in ("", "s", "d") or not name:
            raise UsageError(f"a placeholder of {self.text!r} is not like {{case}}, {{case:d}} or {{case:s}}")
        if name in self._groups:
            return f"(?P={self._groups[name]})"
        self.kinds[check_name(name, "dimension")], self._groups[name] = kind, f"g{len(self._groups)}"
        return f"(?P<{self._groups[name]}>{_DIGITS if kind == 'd' else self._any_text})"

    def match(self, text: str) -> dict[str, Any] | None:
        if not (found := self._expression.fullmatch(text)):
            return None
        return {
            n: int(found[group]) if self.kinds[n] == "d" else found[group]
            for n, group in self._groups.items()
        }


def as_labels(texts: Iterable[Label]) -> dict[Label, Label]:
    """Each text's label: ints if all are digits and no two give the same number, or else the texts."""
    distinct = set(texts)
    numbers: dict[Label, Label] = {text: int(text) for text in distinct if re.fullmatch(_DIGITS, str(text))}
    return numbers if len(set(numbers.values())) == len(distinct) else {text: str(text) for text in distinct}
