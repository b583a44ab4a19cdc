"""Charts of the ratios: the fastest peer's time over ours, so that higher is better."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .race import Result

OPERATOR_NAMES = {
    "sort": "msort",
    "sort-bw": "msort_backward",
    "add": "index_add_",
    "select": "index_select",
    "sum": "segment_sum",
    "mean": "segment_mean",
    "mean-bw": "segment_mean_backward",
    "max": "segment_max",
    "softmax": "segment_softmax",
}
# title of a panel of bars: its groups
HEADLINES = {"Stable sort": ("sort", "sort-bw"), "Scatter": ("add", "mean")}
# series: title, label of the x axis
SERIES = {
    "length": ("Sorting, by row length", "row length"),
    "keys": ("Sorting, by distribution of keys", "row length"),
    "dim": ("Sorting along another dim than the last", "length of the sorted dim"),
    "width": ("Segment operators, by row width", "row width"),
    "count": ("Segment operators, by number of segments", "segments"),
    "ids": ("Segment operators, by distribution of ids", "row width"),
    "last": ("Ids along the last dim", "ids"),
    "sparse": ("Few rows and a large table", "rows"),
}
COLOURS = colormaps["tab10"].colors


def draw(kind: str, results: Sequence[Result], caption: str) -> Iterator[tuple[str, str, Figure]]:
    """Yields a file name, a title and a figure for each chart that the results can fill."""
    results = [r for r in results if r.ratio is not None and not r.error]
    if kind == "table":
        shown = [r for r in results if r.floor_ms]  # the others measure the host, not the kernel
        title = "Speed-up over the fastest PyTorch peer"
        if any(r.group in groups for r in shown for groups in HEADLINES.values()):
            yield "speedup", title, _headline(shown, f"{title}: {caption}")
    if kind == "sweep":
        for series, (title, x_label) in SERIES.items():
            if points := [r for r in results if r.tags["series"] == series]:
                yield f"sweep-{series}", title, _lines(points, f"{title}: {caption}", x_label)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _headline(results: Sequence[Result], title: str) -> Figure:
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    for axes, (name, groups) in zip(figure.subplots(1, len(HEADLINES)), HEADLINES.items()):
        problems = list(dict.fromkeys(r.problem for r in results if r.group in groups))
        for index, group in enumerate(groups):
            own = [r for r in results if r.group == group]
            places = [problems.index(r.problem) + 0.4 * index - 0.2 for r in own]
            ratios = [r.ratio for r in own]
            bars = axes.barh(
                places, ratios, 0.38, color=COLOURS[index], label=OPERATOR_NAMES[group]
            )
            axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0, label="PyTorch")
        axes.set_yticks(range(len(problems)), problems, fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.01)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(name, fontsize=11)
        axes.legend(loc="upper center", bbox_to_anchor=(0.35, -0.06), ncols=3, frameon=False)
    return figure


def _lines(points: Sequence[Result], title: str, x_label: str) -> Figure:
    panels: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for r in points:
        panel, line = OPERATOR_NAMES.get(r.group), r.tags["line"]
        if r.tags["series"] == "keys":  # too many lines for one panel
            panel, line = line.split(", ")
            if panel.startswith("int"):
                panel, line = "integers", f"{panel}, {line}"
        if panel:
            panels[panel][line].append(r)
    labels = list(dict.fromkeys(line for lines in panels.values() for line in lines))
    columns = 2 if len(panels) in (1, 2, 4) else 3
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(12, 1.4 + 3 * rows), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    handles = {}
    for place, (panel, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, title=panel, xlabel=x_label)
        for line, own in lines.items():
            lap, colour = divmod(labels.index(line), len(COLOURS))
            xs, ratios = zip(*sorted((r.tags["x"], r.ratio) for r in own))
            style = {"color": COLOURS[colour], "linestyle": "--" if lap else "-", "linewidth": 1.1}
            (handles[line],) = axes.plot(xs, ratios, marker=".", markersize=4, **style)
        _dress_ratio_axes(axes)
    figure.supylabel("speed-up over the fastest peer", fontsize=10)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=6, frameon=False)
    return figure


def _dress_ratio_axes(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.8), max(high, 2.2))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.axhline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
