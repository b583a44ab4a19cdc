"""Turns the benchmarks' JSON files into the tables and charts of the docs.

A table is rewritten whole, between its marker comments, on whichever page has them. Tables for
which the files hold no race stay as they are. A race in a later file replaces the same race in an
earlier one.
"""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import models
from .harness import charts, families
from .harness.race import Result
from .harness.tables import cell, markdown_table, mebibytes, number, speed_up

SLOWEST_LISTED = 14
UNCHARTED_NAMES = {"add-det": "deterministic index_add_", "softmax-bw": "segment_softmax, backward"}


class Run(NamedTuple):
    """A result, and the machine and options that gave it."""

    result: Result
    setting: dict[str, Any]


@dataclass
class Section:
    name: str
    command: str
    runs: Sequence[Run]
    text: str
    figures: Sequence[charts.Chart] = field(default_factory=list)


def family_sections(runs: Sequence[Run], options: argparse.Namespace) -> Iterator[Section]:
    for name, family in families.chosen(options).items():
        for table in family.TABLES:
            if own := [run for run in runs if run.result.group in table.columns]:
                results, setting = [run.result for run in own], own[-1].setting
                on_gpu = setting["device_type"] == "cuda"
                figures = list(charts.bars(table, results, _machine(setting))) if on_gpu else []
                command = f"benchmarks --family {name}" + ("" if on_gpu else " --device cpu")
                yield Section(table.name, command, own, table.markdown(results), figures)


def sweep_sections(runs: Sequence[Run], _: argparse.Namespace) -> Iterator[Section]:
    results = [run.result for run in runs]
    growth = [r for r in results if r.tags["series"] == "growth"]
    large = [r for r in results if r.tags["series"] != "growth" and not r.error]
    slower = sorted((r for r in large if r.ratio < 1), key=lambda r: r.ratio)[:SLOWEST_LISTED]
    groups = dict.fromkeys(r.group for r in large)
    tables = {
        "### All inputs": [
            _summary_row(group, [r.ratio for r in large if r.group == group]) for group in groups
        ],
        "### The slowest of them": [
            {"Operator": _operator(r.group), "Input": r.problem, "Speed-up": cell(r)}
            for r in slower
        ],
        "### Ten times the size": [_growth_row(r) for r in growth],
    }
    parts = [f"{heading}\n\n{markdown_table(rows)}" for heading, rows in tables.items() if rows]
    if errors := sum(r.error is not None for r in results):
        parts.append(f"{errors} races ended in an **error**.")
    figures = list(charts.sweep_lines(results, _machine(runs[-1].setting)))
    yield Section("sweep", "benchmarks.sweep", runs, "\n\n".join(parts), figures)


def graph_sweep_sections(runs: Sequence[Run], _: argparse.Namespace) -> Iterator[Section]:
    timed = [run.result for run in runs if not run.result.error]
    groups = dict.fromkeys(r.group for r in timed)
    rows = [_summary_row(group, [r.ratio for r in timed if r.group == group]) for group in groups]
    errors = f"\n\n{len(runs) - len(timed)} races ended in an **error**." * (len(timed) < len(runs))
    figures = list(charts.sweep_lines(timed, _machine(runs[-1].setting)))
    text = markdown_table(rows) + errors
    yield Section("graph-sweep", "benchmarks.sweep_graph", runs, text, figures)


def neighbor_sweep_sections(runs: Sequence[Run], _: argparse.Namespace) -> Iterator[Section]:
    rows = [
        {"Search": r.group, "Input": r.problem, "Speed-up": cell(r), "Over": r.peer or ""}
        for r, _setting in sorted(runs, key=lambda run: run.result.group)
    ]
    yield Section("neighbors-sweep", "benchmarks.sweep_neighbors", runs, markdown_table(rows))


def _operator(group: str) -> str:
    return (charts.OPERATOR_NAMES | UNCHARTED_NAMES)[group]


def _summary_row(group: str, ratios: Sequence[float]) -> dict[str, str]:
    return {
        "Operator": _operator(group),
        "Inputs": str(len(ratios)),
        "Slower than PyTorch": str(sum(ratio < 1 for ratio in ratios)),
        "Lowest": speed_up(min(ratios)),
        "Median": speed_up(statistics.median(ratios)),
        "Highest": speed_up(max(ratios)),
    }


def _growth_row(r: Result) -> dict[str, str]:
    weighed = r.peer_peak_bytes
    return {
        "Operator": _operator(r.group),
        "Larger input": r.problem,
        "Time grows": "**error**" if r.error else f"{number(1 / r.ratio)}x",
        "Peak memory grows": f"{number(r.peak_bytes / weighed)}x" if weighed else "",
    }


def training_sections(runs: Sequence[Run], _: argparse.Namespace) -> Iterator[Section]:
    rows = []
    for r, _setting in runs:
        # Like with like: our eager step against PyTorch's, and our compiled one against its own.
        plain_ms = r.peers_ms.get(r.group)
        rows.append(
            {
                "Model": f"{r.row}: {r.problem}",
                "Mode": r.group,
                "Speed-up": f"**{speed_up(plain_ms / r.ours_ms)}**" if plain_ms else "",
                "Ours, ms": "**error**" if r.error else number(r.ours_ms),
                "Peak MiB": mebibytes(r.peak_bytes),
                "PyTorch's peak": mebibytes(r.peers_peak_bytes.get(r.group)),
            }
        )
    yield Section("training", "benchmarks.training", runs, markdown_table(rows))


def select_sweep_sections(runs: Sequence[Run], _: argparse.Namespace) -> Iterator[Section]:
    lines = defaultdict(lambda: dict.fromkeys((run.result.tags["column"] for run in runs), ""))
    for r, _setting in runs:
        theirs = dict(r.peers_ms)
        msort_ms = theirs.pop("our msort", None)
        ratios = [] if r.error else [min(theirs.values()) / r.ours_ms, msort_ms / r.ours_ms]
        lines[r.tags["line"]][r.tags["column"]] = ", ".join(map(speed_up, ratios)) or "**error**"
    rows = [
        {"Length": name, **dict(sorted(line.items(), key=_by_k))} for name, line in lines.items()
    ]
    yield Section("select-sweep", "benchmarks.sweep_select", runs, markdown_table(rows))


def _by_k(column: tuple[str, str]) -> tuple[bool, int]:
    number = column[0].removeprefix("k = ")
    return not number.isdigit(), int(number) if number.isdigit() else 0


def model_sections(runs: Sequence[Run], _: argparse.Namespace) -> Iterator[Section]:
    for table, names in models.TABLES:
        if own := [run for name in names for run in runs if run.result.row == name]:
            results = [run.result for run in own]
            figures = list(charts.bars(table, results, _machine(own[-1].setting)))
            yield Section(table.name, "benchmarks.models", own, table.markdown(results), figures)


SECTIONS_OF_COMMAND = {
    "benchmarks": family_sections,
    "benchmarks.models": model_sections,
    "benchmarks.sweep": sweep_sections,
    "benchmarks.sweep_select": select_sweep_sections,
    "benchmarks.sweep_graph": graph_sweep_sections,
    "benchmarks.sweep_neighbors": neighbor_sweep_sections,
    "benchmarks.training": training_sections,
}


def _machine(setting: dict[str, Any]) -> str:
    return f"{setting['device']}, PyTorch {setting['torch']}"


def publish(section: Section, device: str, docs: Path) -> str:
    """Writes the section into the page that has its markers, and says what was done."""
    marker = f"{section.name} {device}"
    between = re.compile(rf"(<!-- begin {marker} -->\n).*?(<!-- end {marker} -->)", re.DOTALL)
    page = next((page for page in docs.glob("*.md") if between.search(page.read_text())), None)
    if page is None:
        return f"left out: no page has <!-- begin {marker} --> and <!-- end {marker} -->"
    parts = []
    for chart in section.figures:
        image = f"images/{chart.name}-{device}.png"
        charts.save(chart.figure, docs / image)
        parts.append(f"![{chart.title}]({image})")
    machines = "; ".join(dict.fromkeys(_machine(run.setting) for run in section.runs))
    eager_only = not all(run.setting["compiled_peers"] for run in section.runs)
    peers = ", eager peers only" if eager_only else ""
    parts += [section.text, f"*{machines}{peers}: `python -m {section.command}`*"]
    text = "\n\n".join(parts)
    page.write_text(between.sub(lambda m: f"{m[1]}\n{text}\n\n{m[2]}", page.read_text()))
    return f"{page.name}: {marker}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    families.add_option(parser)
    options = parser.parse_args()

    runs = defaultdict(dict)
    for path in options.files:
        saved = json.loads(path.read_text())
        setting = saved["setting"]
        for r in saved["results"]:
            run = Run(Result(**r), setting)
            runs[setting["module"], setting["device_type"]][r["group"], r["row"]] = run
    for (command, device), by_name in runs.items():
        for section in SECTIONS_OF_COMMAND[command](list(by_name.values()), options):
            print(publish(section, device, options.docs))
    return 0


if __name__ == "__main__":
    sys.exit(main())
