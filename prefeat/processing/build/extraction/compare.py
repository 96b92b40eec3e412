"""Whether two stores hold the same record, but for rounding."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from prefeat.common.arrays import Array, is_float
from prefeat.processing.build.extraction.runner import Runner
from prefeat.processing.build.planning.items import Item
from prefeat.store import Store
from prefeat.store.schema import ENCODED, Key, describe

TOLERANCE = 0.02
HALF_PRECISION_TOLERANCE = 0.1
_PRODUCTS = re.compile("mm|matmul|linear|conv|einsum|attention")
_FEW_VALUES = 16
"""In half precision, so few values may all be near zero or near a tie, where rounding changes them wholly."""


@dataclass(frozen=True)
class Difference:
    key: Key
    field: str | None
    """None if the teacher failed on the record."""
    error: float | None
    """The worst cell's: relative for floats, else the share of values that differ. None: no match at all."""
    detail: str
    tolerance: float = 0

    @property
    def excess(self) -> float:
        return math.inf if self.error is None else self.error - self.tolerance


class _Habits(NamedTuple):
    half_precision: bool = False
    draws_numbers: bool = False


class Comparer:
    """Allows more for a teacher that computes in half precision, unless it or the caller sets a tolerance."""

    def __init__(self, runner: Runner, tolerance: float | None = None) -> None:
        self._runner = runner
        self._tolerance = runner.teacher.tolerance if tolerance is None else tolerance
        self._habits: _Habits | None = None

    def differences(self, old: Store, new: Store, item: Item, *, same_pass: bool = False) -> list[Difference]:
        """One for each field. `same_pass` says that both ran on this device in the same batch shape."""
        given = self._tolerance
        found = self._compare(old, new, item, TOLERANCE if given is None else given, rough=False)
        if all(difference.excess <= 0 for difference in found):
            return found
        habits = self._habits = self._habits or self._observe(item)
        if not habits.half_precision or (same_pass and habits.draws_numbers):
            return found
        return self._compare(old, new, item, HALF_PRECISION_TOLERANCE if given is None else given, rough=True)

    def _observe(self, item: Item) -> _Habits:
        """Run the record once more, and see what torch does meanwhile."""
        if "torch" not in sys.modules:
            return _Habits()
        import torch

        def states() -> list[bytes]:
            on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]

        products, before = set[torch.dtype](), states()
        with ExitStack() as lifetime, _noting_products()(products.add):
            self._runner.trial([item], lifetime)
        return _Habits(bool(products & {torch.bfloat16, torch.float16}), states() != before)

    def _compare(self, old: Store, new: Store, item: Item, tolerance: float, rough: bool) -> list[Difference]:
        job = self._runner.job
        key, fields = job.key(item.row), job.teacher.stage.fields
        found = []
        for name, field in fields.items():
            cells = job.cells(name)
            # The least noise moves some values by a whole step of the rounding, and of a few values all.
            step = 0 if field.keep_bits is None else 2.0**-field.keep_bits
            allowed = tolerance + (step if math.prod(field.sizes) < _FEW_VALUES else step / 2)
            twins = [x for x, other in fields.items() if (other.dims, other.axes) == (field.dims, field.axes)]
            scores = next((x for x in twins if "float" in fields[x].dtype), None)
            errors = [_error(old, new, name, scores, key | cell, tolerance, rough) for cell in cells]
            error, cell = max(zip(errors, cells, strict=True), key=lambda pair: pair[0])
            where = f"field {name!r}" + (f" at {describe(cell)}" if cell else "")
            if math.isinf(error):
                detail = f"{where} has another shape, text or pattern of NaN and Inf"
                found.append(Difference(key, name, None, detail))
            else:
                found.append(Difference(key, name, error, f"{where} is off by {error:.2g}", allowed))
        return found


@cache
def _noting_products() -> Callable[[Callable[[Any], None]], Any]:
    """A mode that reports the type of torch's sums of products, whose rounding depends on their order."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __init__(self, note: Callable[[Any], None]) -> None:
            super().__init__()
            self._note = note

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and _PRODUCTS.search(getattr(func, "__name__", "")):
                self._note(result.dtype)
            return result

    return Mode


def _error(
    before: Store, after: Store, name: str, scores: str | None, cell: Key, tolerance: float, rough: bool
) -> float:
    """`scores` is a float field of the same shape, which may be what this one's integers are ranked by."""
    stored, fresh = before[name].at(**cell), after[name].at(**cell)
    if not (stored.present() and fresh.present()):
        return 0 if stored.present() == fresh.present() else math.inf
    old, new, kind = stored.numpy(), fresh.numpy(), stored.field.declared.dtype
    if old.shape == new.shape and old.tobytes() == new.tobytes():
        return 0
    if kind == "json":
        (frame, old), (new_frame, new) = _split_json(old), _split_json(new)
        return _float_error(old, new, rough) if frame == new_frame and len(old) == len(new) else math.inf
    if old.shape != new.shape or kind in ENCODED:
        return math.inf
    if is_float(old.dtype):
        return _float_error(old, new, rough)
    if scores and old.ndim and (ranked := after[scores].at(**cell)).present():
        clear = _clear_ranks(ranked.numpy().astype(np.float64), tolerance)
        if clear is not None:
            return _share((old != new)[clear], rough)
    return _share(_absent(old, new) if rough and old.ndim > 1 else old != new, rough)


def _split_json(text: Array) -> tuple[Any, Array]:
    """A value with None for each of its floats, and those."""
    floats: list[float] = []
    return json.loads(text.tobytes(), parse_float=lambda x: floats.append(float(x))), np.array(floats)


def _float_error(old: Array, new: Array, rough: bool) -> float:
    old, new = old.astype(np.float64), new.astype(np.float64)
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return math.inf
    norms = float(np.linalg.norm(old[finite])), float(np.linalg.norm(new[finite]))
    scale = max(*norms, rough and old.size < _FEW_VALUES)
    return float(np.linalg.norm(old[finite] - new[finite]) / scale) if scale else 0


def _clear_ranks(scores: Array, tolerance: float) -> Array | None:
    """Where a sorted score is too far from its neighbours to swap with one. None if they are not sorted."""
    with np.errstate(invalid="ignore"):
        gaps = -np.diff(scores, axis=-1)
    if (gaps < 0).any() and (gaps > 0).any():
        return None
    apart = np.abs(gaps) > tolerance * np.abs(scores[np.isfinite(scores)]).sum() / scores.size
    edges = [(0, 0)] * (scores.ndim - 1)
    # The last rank's rival is not stored, so it is never known to be clear.
    return np.asarray(np.pad(apart, [*edges, (1, 0)], constant_values=True) & np.pad(apart, [*edges, (0, 1)]))


def _absent(old: Array, new: Array) -> Array:
    """Which values are nowhere in the same row of `new`."""
    rows = zip(old.reshape(-1, old.shape[-1]), new.reshape(-1, old.shape[-1]), strict=True)
    return np.array([np.isin(*pair, invert=True) for pair in rows])


def _share(wrong: Array, rough: bool) -> float:
    return float(wrong.sum() / max(wrong.size, _FEW_VALUES if rough else 1))
