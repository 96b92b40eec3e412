"""The chart of docs/performance.md."""

from matplotlib.figure import Figure

_PANELS = [
    ("warm", "from the page cache, GB/s"),
    ("cold", "from disk, GB/s"),
    ("size", "size on disk, of raw"),
]


def draw(results, path):
    large = results["large"]
    names = sorted(large["size"], key=large["warm"].get)
    colours = ["#0b6bcb" if name.startswith("prefeat") else "#a9b1ba" for name in names]
    figure = Figure((11, 4.8), layout="constrained")
    figure.suptitle("Reading bf16 training samples of 62 to 134 MB into batches, on 2 cores")
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), _PANELS, strict=True):
        bars = axes.barh(names, [large[column][name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f" if column == "size" else "%.1f", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.15)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
