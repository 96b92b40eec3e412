"""What a teacher keeps of a forward pass: blocks, named submodules and the model's own outputs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from prefeat.common.errors import UsageError

BLOCK_FIELD = "hidden"
SENTENCE_FIELD = "sentence_embedding"
POOLS = ("mean", "cls", "last")

_BARE_OUTPUTS = {"last_hidden_state", "pooler_output", SENTENCE_FIELD}
_MOST_NAMES = 60


@dataclass(frozen=True)
class Taps:
    """Each list is sorted, so that the order of an option's items never changes a contract."""

    blocks: tuple[int, ...] = ()
    modules: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    pool: str | None = None
    next_tokens: bool = False
    """Whether a language model's head runs, for its likeliest next tokens."""

    @property
    def need_head(self) -> bool:
        """Whether an output is wanted that only a model's head or projection can give."""
        return not _BARE_OUTPUTS.issuperset(self.outputs)

    def describe(self) -> dict[str, object]:
        """For a contract."""
        asked = {"blocks": self.blocks, "modules": self.modules, "outputs": self.outputs, "pool": self.pool}
        return {option: value for option, value in asked.items() if value}


class Traced(NamedTuple):
    shapes: dict[str, list[int]]
    """One record's [token, width] or [width] by field, before pooling."""
    unused: list[str]
    """The layers that need not be loaded."""


def check_blocks(blocks: object, depth: int | None, model: str) -> tuple[int, ...]:
    """Counted from zero, with -1 for the last."""
    if blocks is None:
        return ()
    if depth is None:
        raise UsageError(
            f"The model {model} keeps no single list of separate blocks, so their outputs cannot be told "
            "apart. Name its parts with --modules or --outputs (modules= and outputs= in Python)."
        )
    chosen = list(blocks) if isinstance(blocks, Iterable) else []
    numbers = all(isinstance(block, Integral) and not isinstance(block, bool) for block in chosen)
    if not (chosen and numbers and all(-depth <= block < depth for block in chosen)):
        raise UsageError(
            f"{model} has {depth} blocks, so blocks must be a list of numbers from 0 to {depth - 1}, "
            f"or from -1 for the last to {-depth}; found {blocks!r}."
        )
    return tuple(sorted({int(block) % depth for block in chosen}))


def check_names(names: object, option: str) -> tuple[str, ...]:
    chosen = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else []
    if names is not None and not (chosen and all(isinstance(name, str) and name for name in chosen)):
        raise UsageError(f"{option} must be a name or a list of names; found {names!r}.")
    return tuple(sorted(set(chosen)))


def unknown_name(model: str, kind: str, name: str, known: Collection[str]) -> UsageError:
    """Lists the right names. Those that differ only in a layer's number share one entry."""
    families: dict[str, list[str]] = {}
    for other in known:
        families.setdefault(re.sub(r"\b\d+\b", "N", other), []).append(other)
    listed = [names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}" for names in families.values()]
    more = f" and {len(listed) - _MOST_NAMES} more" if len(listed) > _MOST_NAMES else ""
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
    return UsageError(
        f"{model} has no {kind} {name!r}.{guess} It has: {', '.join(listed[:_MOST_NAMES])}{more}."
    )
