"""A chart of speed-ups: the peer's time over ours, so that longer is better."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .race import Result
from .tables import speed_up


def save_bars(
    results: Sequence[Result], headings: Mapping[str, str], title: str, path: Path
) -> None:
    """A bar for each input and each group in `headings`. Inputs go by their first race's gain."""
    timed = [r for group in headings for r in results if r.group == group and not r.error]
    first_ratios = {r.problem: r.ratio for r in reversed(timed)}
    problems = sorted(first_ratios, key=first_ratios.get, reverse=True)
    groups = dict.fromkeys(r.group for r in timed)
    figure = Figure(figsize=(9, 1.2 + 0.15 * len(problems) * len(groups)), layout="constrained")
    figure.suptitle(title, fontsize=11)
    axes = figure.subplots()
    backdrop = {"color": "white", "pad": 0}  # so that the dashed line crosses no label
    for index, group in enumerate(groups):
        own, step = [r for r in timed if r.group == group], 0.8 / len(groups)
        places = [problems.index(r.problem) + step * (index + 0.5) - 0.4 for r in own]
        drawn = axes.barh(places, [r.ratio for r in own], step, label=headings[group])
        axes.bar_label(drawn, fmt=speed_up, padding=2, fontsize=7.5, bbox=backdrop)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0, label="No gain")
    axes.set_yticks(range(len(problems)), problems, fontsize=9)
    axes.set_ylim(len(problems) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Software": None})
