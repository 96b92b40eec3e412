"""What the long calls return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Result(ABC):
    """The account of a build, verify, copy, import, export or report.

    `str(result)` is what the command prints, and `result.to_json()` what it prints with `--json`.
    """

    @property
    def ok(self) -> bool:
        """Whether all that was asked for was done. The command exits with 1 if not."""
        return True

    def to_json(self) -> dict[str, Any]:
        """The fields and `ok`, as plain JSON values."""
        return {**vars(self), "ok": self.ok}

    @abstractmethod
    def __str__(self) -> str: ...


class JsonResult(dict[str, Any], Result):
    """A result that is a dict of JSON values, with the text that stands for it."""

    def __init__(self, values: Mapping[str, Any], text: str = "") -> None:
        super().__init__(values)
        self._text = text

    def to_json(self) -> dict[str, Any]:
        return {**self, "ok": self.ok}

    def __str__(self) -> str:
        return self._text
