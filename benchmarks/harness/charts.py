"""Charts of the ratios: the fastest peer's time over ours, so that higher is better."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .race import Result
from .tables import Table, speed_up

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
    "elements": "scatter_sum",
    "csr": "segment_csr",
    "aggregate": "aggregate",
    "edge-dot": "edge_dot",
}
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
    "layout": ("Other layouts of data and ids", "row width"),
    "graph-width": ("Graphs, by row width", "row width"),
    "graph-degree": ("Graphs, by edges for each node", "mean degree"),
    "graph-skew": ("Graphs, by skew", "exponent of the power law"),
}
COLOURS = colormaps["tab10"].colors


class Chart(NamedTuple):
    name: str
    title: str
    figure: Figure


def bars(table: Table, results: Sequence[Result], machine: str) -> Iterator[Chart]:
    """A bar for each input and charted group of the table; nothing if there are none."""
    shown = [r for r in _timed(results) if r.group in table.charted]
    if not shown:
        return
    problems = list(dict.fromkeys(r.problem for r in shown))
    groups = [group for group in table.charted if any(r.group == group for r in shown)]
    height = 1.4 + 0.17 * len(problems) * len(groups)
    figure = Figure(figsize=(9, height), layout="constrained")
    title = f"{table.title}: speed-up over PyTorch"
    figure.suptitle(f"{title}\n{machine}", fontsize=11)
    axes = figure.subplots()
    step = 0.8 / len(groups)
    backdrop = {"color": "white", "pad": 0}  # so that the dashed line crosses no label
    for index, group in enumerate(groups):
        own = [r for r in shown if r.group == group]
        places = [problems.index(r.problem) + step * (index + 0.5) - 0.4 for r in own]
        label = table.columns[group].replace("`", "")
        drawn = axes.barh(places, [r.ratio for r in own], step, color=COLOURS[index], label=label)
        axes.bar_label(drawn, fmt=speed_up, padding=2, fontsize=8, bbox=backdrop)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0, label="PyTorch")
    axes.set_yticks(range(len(problems)), problems, fontsize=9)
    axes.set_ylim(len(problems) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    yield Chart(table.name, title, figure)


def sweep_lines(results: Sequence[Result], machine: str) -> Iterator[Chart]:
    for series, (title, x_label) in SERIES.items():
        if points := [r for r in _timed(results) if r.tags["series"] == series]:
            yield Chart(f"sweep-{series}", title, _lines(points, f"{title}: {machine}", x_label))


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _timed(results: Sequence[Result]) -> list[Result]:
    return [r for r in results if r.ratio is not None and not r.error]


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
