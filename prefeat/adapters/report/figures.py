"""The report's charts and pictures, each as a data URL."""

from __future__ import annotations

import base64
import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import matplotlib.image
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from prefeat.adapters.report.tally import Likeness, Sums, Values
from prefeat.common.arrays import Array, ceil_div
from prefeat.store.schema import Label

P = ParamSpec("P")

BLUE, ORANGE, GREY = "#2b6cb0", "#d9730d", "#6b7280"
_BARS = 80
_LARGEST = 1e38
_STYLE = {
    "text.parse_math": False,  # labels are the user's text
    "svg.fonttype": "none",  # the browser has more scripts than matplotlib's font
    "svg.hashsalt": "prefeat",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "lines.markersize": 4,
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
}


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def picture(colours: Array) -> str:
    content = io.BytesIO()
    matplotlib.image.imsave(content, colours, format="png", origin="upper", metadata={"Software": None})  # type: ignore[dict-item]
    return _data_url("png", content)


def _chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    @functools.wraps(draw)
    def render(*args: P.args, **options: P.kwargs) -> str:
        content = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
            figure = Figure(figsize=(2.9, 2.15), layout="constrained")
            draw(figure.add_subplot(), *args, **options)
            figure.savefig(
                content, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
            )
        return _data_url("svg+xml", content)

    return render


def _plain(axis: Any) -> None:
    """matplotlib writes the powers of ten on a log scale in mathtext, which is off."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _sizes(axes: Axes, *series: Array) -> None:
    """A y axis for values of at least 0: from 0, or logarithmic if they span much."""
    values = np.concatenate(series)
    positive = values[values > 0]
    if positive.size and positive.max() > 30 * positive.min():
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_locator(LogLocator(numticks=7))
    else:
        axes.set_ylim(0, 1.1 * positive.max() if positive.size else 1)
    _plain(axes.yaxis)


def _drawable(values: Array) -> Array:
    return np.where(values <= _LARGEST, values, np.nan)


def _labelled(axes: Axes, name: str, labels: Sequence[Label]) -> None:
    texts = [label if isinstance(label, str) else str(label) for label in labels]
    texts = [text if text.isprintable() else repr(text)[1:-1] for text in texts]  # XML has no such characters
    texts = [text if len(text) <= 12 else f"{text[:11]}\N{HORIZONTAL ELLIPSIS}" for text in texts]
    step = ceil_div(len(texts), 28 // (max(map(len, texts)) + 1))
    axes.set_xticks(range(0, len(texts), step), texts[::step])
    axes.set(xlabel=name, xlim=(-0.4, len(texts) - 0.6))


def _legend(axes: Axes) -> None:
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderpad=0, borderaxespad=0.3, columnspacing=1
    )


@_chart
def distribution(axes: Axes, values: Values, *, whole: bool) -> None:
    """The share of values in each bar, or at each value if they are few. `whole` says they are integers."""
    lower, upper, counts = values.occupied()
    shares = counts / values.count
    if len(counts) <= 16 or (whole and max(-values.low, values.high) <= 128):
        places = np.where(lower < 0, upper, lower).clip(
            *np.clip([values.low, values.high], -_LARGEST, _LARGEST)
        )
        axes.vlines(places, 0, shares, color=BLUE, linewidth=min(6, 100 / len(places)))
        axes.set_ylim(bottom=0)
    else:
        edges, total = _edges(axes, lower, upper, shares), shares.cumsum()
        # Each bin's values are spread over its width, or bars of unequal numbers of bins would form a comb.
        ends, below = np.stack([lower, upper], 1).ravel(), np.stack([total - shares, total], 1).ravel()
        bars = np.diff(np.interp(edges, ends, below))
        axes.stairs(bars, edges, fill=True, color=BLUE)
        axes.set(yscale="log", ylim=(max(0.3 / values.count, bars[bars > 0].min() / 3), bars.max() * 2))
        _plain(axes.yaxis)
    axes.set(xlabel="value", ylabel="share of values")


def _edges(axes: Axes, lower: Array, upper: Array, shares: Array) -> Array:
    """Bars of one width on the x axis, which long tails make logarithmic away from zero."""
    sizes = np.maximum(-lower, upper)
    order = np.argsort(sizes)
    typical = max(sizes[order][np.searchsorted(shares[order].cumsum(), 0.9)], sizes.max() * 1e-6)
    if sizes.max() <= 12 * typical:
        return np.asarray(np.linspace(lower[0], upper[-1], _BARS))
    _tails(axes, typical, lower[0], upper[-1])
    low, high = np.arcsinh([lower[0] / typical, upper[-1] / typical])
    return np.asarray(np.sinh(np.linspace(low, high, _BARS)) * typical)


def _tails(axes: Axes, typical: float, low: float, high: float) -> None:
    axes.set_xscale("asinh", linear_width=typical)
    first = np.ceil(np.log10(typical))
    powers = 10.0 ** np.arange(first, np.log10(max(-low, high)) + 0.01)
    powers = powers[:: max(1, ceil_div(len(powers), 3))]
    axes.set_xticks([tick for tick in (*-powers, 0, *powers) if low <= tick <= high])
    axes.set_xticks([], minor=True)
    _plain(axes.xaxis)


@_chart
def norms(axes: Axes, dim: str, labels: Sequence[Label], sums: Sums) -> None:
    rms, peak = _drawable(sums.rms), _drawable(np.where(sums.count > 0, sums.peak, np.nan))
    marker = "o" if len(labels) <= 64 else ""
    axes.plot(rms, marker=marker, color=BLUE, label="norm")
    axes.plot(peak, marker=marker, color=ORANGE, label="largest value")
    _sizes(axes, rms, peak)
    _labelled(axes, dim, labels)
    _legend(axes)


@_chart
def channels(axes: Axes, axis: str, sums: Sums, outsized: Sequence[int]) -> None:
    rms, peak = _drawable(sums.rms), _drawable(sums.peak)
    axes.plot(rms, color=BLUE, linewidth=0.8, label="norm")
    axes.plot(peak, color=ORANGE, linewidth=0.8, label="largest value")
    axes.plot(outsized, peak[list(outsized)], "o", color=ORANGE)
    _sizes(axes, rms, peak)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_xlabel(axis)
    _legend(axes)


@_chart
def likeness(
    axes: Axes, dim: str, labels: Sequence[Label], neighbours: Likeness, unrelated: Likeness
) -> None:
    cosines, marker = neighbours.means()[0], "o" if len(labels) <= 64 else ""
    axes.plot(cosines, marker=marker, color=BLUE, label="the one before")
    floor = unrelated.means()[0]
    if np.isfinite(floor[0]):
        axes.axhline(floor[0], color=GREY, linestyle="--", linewidth=1, label="another record")
    axes.set(ylim=(min(0, np.nanmin([*cosines, *floor])) - 0.05, 1.05), ylabel="cosine")
    _labelled(axes, dim, labels)
    _legend(axes)


@_chart
def lengths(axes: Axes, axis: str, values: Array) -> None:
    low, high = int(values.min()), int(values.max())
    step = ceil_div(high - low + 1, _BARS)
    counts = np.bincount((values - low) // step)
    axes.stairs(counts, low - 0.5 + step * np.arange(len(counts) + 1), fill=True, color=BLUE)
    axes.set(xlabel=f"length of {axis}", ylabel="cells", xlim=(low - 2 * step, high + 2 * step))
    for ticks in (axes.xaxis, axes.yaxis):
        ticks.set_major_locator(MaxNLocator(4, integer=True))
