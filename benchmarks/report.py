"""Turns the benchmarks' JSON files into the tables of docs/benchmarks.md and their charts.

A race in a later file replaces the same race in an earlier one. Sections with no file stay as they
are, and so does all text outside the marker comments.
"""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from . import charts
from .race import Result
from .sweep import worst_first

WORST_LISTED = 15

# heading: the groups of races under it
TABLES = {
    "`msort`": ("sort",),
    "`msort_backward`, and both passes together (`sort-step`)": ("sort-bw", "sort-step"),
    "`index_add_`": ("add",),
    "`index_add_` with `deterministic=True`": ("add-det",),
    "`segment_mean`": ("mean",),
    "`segment_mean` with `deterministic=True`": ("mean-det",),
    "`segment_mean` with `Segments` built beforehand": ("segments",),
    "`index_select`": ("select",),
    "`segment_mean_backward`, against a bare gather": ("mean-bw",),
    "`segment_max`, against `amax` without positions": ("max",),
    "`segment_softmax` and its backward": ("softmax", "softmax-bw"),
    "The torch-scatter layer, against the operator under it": (
        "scatter-sum",
        "scatter-mean",
        "scatter-max",
    ),
    "`fill_`, `full` and `trace`": ("fill", "full", "trace"),
}
SECTION_OF_MODULE = {
    "benchmarks": "table",
    "benchmarks.sweep": "sweep",
    "benchmarks.training": "training",
}


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return (f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}") + unit


def _mebibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:.0f}"


def _race_row(r: Result, name: str) -> dict[str, str]:
    verdict = "**error**" if r.error else {True: "met", False: "**missed**", None: ""}[r.met]
    return {
        "Row": name,
        "Input": r.problem,
        "Ours, ms": _number(r.ours_ms),
        "Peer, ms": _number(r.peer_ms),
        "Fastest peer": r.peer or "",
        "Ratio": _number(r.ratio, "x"),
        "Target": f"{r.target or ''} {verdict}".strip(),
        "Share of floor": f"{r.floor_share:.0%}" if r.floor_share else "",
        "Peak, MiB": _mebibytes(r.peak_bytes),
        "Peer's peak": _mebibytes(r.peer_peak_bytes),
    }


def _tally(results: Sequence[Result], things: str) -> str:
    verdicts = [r.met for r in results if r.met is not None]
    errors = sum(r.error is not None for r in results)
    failed = f" {errors} races ended in an error." if errors else ""
    return f"{sum(verdicts)} of {len(verdicts)} {things}.{failed}"


def table_section(results: Sequence[Result]) -> list[str]:
    parts = [_tally(results, "targets are met")]
    for heading, groups in TABLES.items():
        rows = [
            _race_row(r, f"{group} {r.row}" if len(groups) > 1 else r.row)
            for group in groups
            for r in results
            if r.group == group
        ]
        if rows:
            parts += [f"### {heading}", markdown_table(rows)]
    return parts


def sweep_section(results: Sequence[Result]) -> list[str]:
    growth = [r for r in results if r.tags["series"] == "growth"]
    points = [r for r in results if r.tags["series"] != "growth"]
    judged = worst_first(points)
    parts = [_tally(points, "points with a bar reach it")]
    if judged:
        summary = []
        for group in dict.fromkeys(r.group for r in points):
            if own := [r for r in judged if r.group == group]:
                ratios = [r.ratio for r in own]
                summary.append(
                    {
                        "Operator": group,
                        "Points": str(len(own)),
                        "Under the bar": str(sum(not r.met for r in own)),
                        "Slower than the peer": str(sum(ratio < 1 for ratio in ratios)),
                        "Lowest ratio": _number(min(ratios), "x"),
                        "Median": _number(statistics.median(ratios), "x"),
                        "Highest": _number(max(ratios), "x"),
                    }
                )
        worst = [_race_row(r, r.group) for r in judged[:WORST_LISTED]]
        parts += [markdown_table(summary), "### The worst points", markdown_table(worst)]
    if growth:
        parts += ["### Ten times the size", markdown_table([_growth_row(r) for r in growth])]
    return parts


def _growth_row(r: Result) -> dict[str, str]:
    return {
        "Operator": r.group,
        "Larger input": r.problem,
        "Time grows": "**error**" if r.error else _number(1 / r.ratio, "x"),
        "Peak memory grows": _number(r.peak_bytes / r.peer_peak_bytes, "x")
        if r.peer_peak_bytes
        else "",
    }


def training_section(results: Sequence[Result]) -> list[str]:
    rows = []
    for r in results:
        # Like with like: our eager step against PyTorch's, and our compiled one against its own.
        plain_ms = r.peers_ms.get(r.group)
        rows.append(
            {
                "Model": f"{r.row}: {r.problem}",
                "Mode": r.group,
                "Ours, ms": "**error**" if r.error else _number(r.ours_ms),
                "Plain PyTorch, ms": _number(plain_ms),
                "Ratio": _number(plain_ms / r.ours_ms, "x") if plain_ms else "",
                "Peak, MiB": _mebibytes(r.peak_bytes),
                "Plain peak": _mebibytes(r.peers_peak_bytes.get(r.group)),
            }
        )
    return [markdown_table(rows)]


def _provenance(settings: Iterable[dict[str, Any]]) -> str:
    return "\n".join(
        f"- `{s['command']}` on {s['device']}, PyTorch {s['torch']}, "
        f"copy bandwidth {s['copy_bytes_per_s'] / 1e9:.0f} GB/s"
        for s in settings
    )


def replace_section(page: str, name: str, text: str) -> str:
    """A section that the page has no markers for goes at its end."""
    pattern = rf"(<!-- begin {name} -->\n).*?(<!-- end {name} -->)"
    page, found = re.subn(pattern, lambda m: f"{m[1]}\n{text}\n\n{m[2]}", page, flags=re.DOTALL)
    return page if found else f"{page}\n<!-- begin {name} -->\n\n{text}\n\n<!-- end {name} -->\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    default_page = Path(__file__).parents[1] / "docs" / "benchmarks.md"
    parser.add_argument("--page", type=Path, default=default_page, help="charts go beside it")
    options = parser.parse_args()

    settings, races = defaultdict(list), defaultdict(dict)
    for path in options.files:
        run = json.loads(path.read_text())
        section = SECTION_OF_MODULE[run["setting"]["module"]], run["setting"]["device_type"]
        settings[section].append(run["setting"])
        races[section] |= {(r["group"], r["row"]): Result(**r) for r in run["results"]}

    page = options.page.read_text()
    writers = {"table": table_section, "sweep": sweep_section, "training": training_section}
    for (kind, device), by_name in races.items():
        results, setting = list(by_name.values()), settings[kind, device][-1]
        caption = f"{setting['device']}, PyTorch {setting['torch']}"
        parts = [_provenance(settings[kind, device])]
        for name, title, figure in charts.draw(kind, results, caption):
            image = f"images/{name}-{device}.png"
            charts.save(figure, options.page.parent / image)
            parts.append(f"![{title}]({image})")
        parts += writers[kind](results)
        page = replace_section(page, f"{kind} {device}", "\n\n".join(parts))
    options.page.write_text(page)
    return 0


if __name__ == "__main__":
    sys.exit(main())
