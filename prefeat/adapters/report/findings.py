"""What stands out in a tally, and the map of records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prefeat.adapters.report.tally import Sums, ratio
from prefeat.common.arrays import Array, ceil_div
from prefeat.store.schema import Key, Status

NOT_WANTED = len(Status)
"""In the place of a status: no input asked for the key, or it was dropped."""
MAX_SQUARES = 2000
MAX_ROWS = 10
CHANNEL_RMS_FACTOR = 5
CHANNEL_PEAK_FACTOR = 10
RECORD_DEVIATIONS = 5
RECORD_FACTOR = 1.25
DISTANCE_FACTOR = 2
MIN_JUDGED_RECORDS = 8


@dataclass(frozen=True)
class Outlier:
    place: int
    rms: float
    peak: float
    why: str


def outsized_channels(channels: Sums) -> list[Outlier]:
    """The channels far above the median one in norm or in their largest value, worst first."""
    rms, peak = _over_median(channels.rms), _over_median(np.where(channels.count > 0, channels.peak, np.nan))
    excess = np.fmax(rms / CHANNEL_RMS_FACTOR, peak / CHANNEL_PEAK_FACTOR)
    norms = channels.rms
    return [
        Outlier(at, norms[at], channels.peak[at], f"norm {_times(rms[at])}, largest value {_times(peak[at])}")
        for at in _worst(excess)
    ]


def _over_median(values: Array) -> Array:
    """Zeros do not count, or a sparse field's median would be one."""
    usual = values[values > 0]
    return ratio(values, np.median(usual)) if usual.size else np.full(len(values), np.nan)


def _worst(excess: Array) -> list[int]:
    found = np.flatnonzero(excess >= 1)
    places: list[int] = found[np.argsort(-excess[found], kind="stable")].tolist()
    return places


def _times(factor: float) -> str:
    return (
        f"{factor:,.0f}\N{MULTIPLICATION SIGN}" if factor >= 100 else f"{factor:.2g}\N{MULTIPLICATION SIGN}"
    )


def odd_records(records: Sums, distances: Array, *, by_size: bool) -> tuple[int, list[Outlier]]:
    """How many records stand out, and the worst. Those with NaN or Inf or only zeros come first."""
    norms, peaks = records.rms, np.where(records.count > 0, records.peak, np.nan)
    zeros = (peaks == 0) & ((peaks == 0).sum() < (peaks > 0).sum()) & by_size
    scores = by_size * np.stack(
        [
            np.abs(_deviations(norms, RECORD_FACTOR)),
            np.abs(_deviations(peaks, RECORD_FACTOR)),
            _deviations(distances, DISTANCE_FACTOR),
        ]
    )
    worst = _worst(np.where(zeros | (records.nonfinite > 0), np.inf, scores.max(axis=0)))
    factors = {"norm": norms, "largest value": peaks, "distance from the typical record": distances}
    factors = {name: _over_median(values) for name, values in factors.items()}

    def why(at: int) -> str:
        if records.nonfinite[at]:
            return f"{records.nonfinite[at]:,.0f} NaN or Inf"
        name = list(factors)[np.argmax(scores[:, at] >= 1)]
        return "all zeros" if zeros[at] else f"{name} {_times(factors[name][at])} the median"

    return len(worst), [Outlier(at, norms[at], peaks[at], why(at)) for at in worst[:MAX_ROWS]]


def _deviations(values: Array, least_factor: float) -> Array:
    """The signed distance from the median on a log scale, where 1 is the least that counts as far."""
    usual, distances = values > 0, np.zeros(len(values))
    if usual.sum() >= MIN_JUDGED_RECORDS:
        logs = np.log(values[usual])
        gaps = logs - np.median(logs)
        deviation = 1.4826 * np.median(np.abs(gaps))  # of a normal distribution with this median gap
        distances[usual] = gaps / max(RECORD_DEVIATIONS * deviation, np.log(least_factor))
    return distances


def squares(status: Array) -> tuple[int, Array]:
    """The records in a square of the map, and int64 [square, status]: how many of them have each status."""
    flat = status.reshape(-1)
    each = max(1, ceil_div(flat.size, MAX_SQUARES))
    runs = (flat[start : start + each] for start in range(0, flat.size, each))
    return each, np.array([np.bincount(run, minlength=NOT_WANTED + 1) for run in runs]).reshape(
        -1, NOT_WANTED + 1
    )


def reasons(failures: Sequence[tuple[Key, str]]) -> list[tuple[str, int, list[Key]]]:
    """The commonest reasons, each with its count and its first few keys."""
    counts = dict(Counter(reason for _, reason in failures).most_common(2 * MAX_ROWS))
    examples: dict[str, list[Key]] = {reason: [] for reason in counts}
    for key, reason in failures:
        if reason in examples and len(examples[reason]) < 3:
            examples[reason].append(key)
    return [(reason, count, examples[reason]) for reason, count in counts.items()]
