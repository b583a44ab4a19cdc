"""Turns the benchmarks' JSON files into the tables and the chart of the README and the docs.

A section is rewritten whole, between its marker comments, on whichever page has them. Sections for
which the files hold no race stay as they are. A race in a later file replaces the same race in an
earlier one.
"""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import bench_neighbors, models, replay
from .harness import charts, families
from .harness.race import Result
from .harness.tables import markdown_table, number, speed_up, spread
from .unedited import MODELS, ON_A_LARGE_GRAPH, ORDINARY, OTHERS

CHART = "docs/images/ordinary-models.png"
CHARTED = {"eager": "Eager", "compiled": "Both under torch.compile"}
HEADLINE_MODELS = {
    f"The {len(ORDINARY)} models of the chart": ORDINARY,
    "GCN, GraphSAGE, GAT and GATv2 on 2.3 million edges": ON_A_LARGE_GRAPH,
}
HEADLINE_GROUPS = "sort", "topk", "add", "mean", "aggregate", "propagate-step"
TABLES = [table for name in families.NAMES for table in families.load(name).TABLES]
HEADINGS = {group: heading for table in TABLES for group, heading in table.headings.items()}

Section = tuple[str, str]  # its marker's name, and its text


class Run(NamedTuple):
    """All that one command measured on one kind of device."""

    results: list[Result]
    settings: list[dict[str, Any]]

    @property
    def machine(self) -> str:
        names = (f"{x['device']}, PyTorch {x['torch']}" for x in self.settings)
        return "; ".join(dict.fromkeys(names))

    def signed(self, table: str) -> str:
        """The table above the machine and the command that it came from."""
        setting = self.settings[-1]
        command = f"python -m {setting['module']}"
        command += " --device cpu" * (setting["device_type"] == "cpu")
        command += "".join({f" --scale {x['scale']:g}" for x in self.settings if x["scale"] != 1})
        peers = "" if all(x["compiled_peers"] for x in self.settings) else ", eager peers only"
        return f"{table}\n\n*{self.machine}{peers}: `{command}`*"


def _by(key: Callable[[Result], Hashable], results: Iterable[Result]) -> dict[Any, list[Result]]:
    parts = defaultdict(list)
    for r in results:
        parts[key(r)].append(r)
    return parts


def _summary(results: Sequence[Result]) -> str:
    """A line for each operator, with the input on which it does worst."""
    lines = []
    for group, own in _by(lambda r: r.group, results).items():
        timed = [r for r in own if not r.error]
        worst = min(timed, key=lambda r: r.ratio).problem if timed else ""
        losses = str(sum(r.ratio < 1 for r in timed))
        lines.append({"Operator": HEADINGS[group], **spread(own), "Losses": losses, "Worst": worst})
    return markdown_table(lines)


def operator_sections(run: Run, _: Path) -> Iterator[Section]:
    for table in TABLES:
        if own := [r for r in run.results if r.group in table.headings]:
            yield table.name, run.signed(table.markdown(own))
    large = _by(lambda r: r.group, (r for r in run.results if not r.host_bound))
    if lines := [{"Call": HEADINGS[g], **spread(large[g])} for g in HEADLINE_GROUPS if g in large]:
        yield "operator-headlines", run.signed(markdown_table(lines))


def cpu_sections(run: Run, _: Path) -> Iterator[Section]:
    yield "cpu", run.signed(_summary(run.results))


def sweep_sections(run: Run, _: Path) -> Iterator[Section]:
    (neighbors,) = bench_neighbors.TABLES
    if others := [r for r in run.results if r.group not in neighbors.headings]:
        yield "sweep", run.signed(_summary(others))
    searches = (r for group in neighbors.headings for r in run.results if r.group == group)
    if lines := [
        {"Operator": HEADINGS[group], "By": series, **spread(own), "Our time": _times(own)}
        for (group, series), own in _by(lambda r: (r.group, r.tags["series"]), searches).items()
    ]:
        yield "neighbors-sweep", run.signed(markdown_table(lines))


def _times(results: Sequence[Result]) -> str:
    times = [r.ours_ms for r in results if not r.error]
    return f"{number(min(times))} to {number(max(times))} ms" if times else ""


def model_sections(run: Run, root: Path) -> Iterator[Section]:
    by_model = _by(lambda r: r.row, run.results)
    for table, names in (models.ORDINARY_TABLE, ORDINARY), (models.OTHER_TABLE, OTHERS):
        if lines := [
            {"Model": MODELS[name].title, "Size": MODELS[name].size}
            | table.cells({r.group: r for r in by_model[name]})
            for name in names
            if name in by_model
        ]:
            yield table.name, run.signed(markdown_table(lines))
    if ordinary := [r for r in run.results if r.row in ORDINARY]:
        title = "Speed-up of a training step under enable()"
        charts.save_bars(ordinary, CHARTED, f"{title}\n{run.machine}", root / CHART)
        lines = [_means(label, names, run.results) for label, names in HEADLINE_MODELS.items()]
        yield "model-headlines", f"![{title}]({CHART})\n\n{run.signed(markdown_table(lines))}"


def _means(label: str, names: Collection[str], results: Sequence[Result]) -> dict[str, str]:
    def mean(ratios: Sequence[float]) -> str:
        if not ratios:
            return ""
        middle, low, high = (speed_up(f(ratios)) for f in (statistics.geometric_mean, min, max))
        some = f", {len(ratios)} of them" * (len(ratios) < len(names))
        return f"**{middle}** ({low} to {high}{some})"

    timed = _by(lambda r: r.group, (r for r in results if r.row in names and not r.error))
    line = {"Geometric mean (range)": label}
    for group, heading in models.ORDINARY_TABLE.headings.items():
        line[heading] = mean([r.ratio for r in timed[group]])
    savings = [r.peer_peak_bytes / r.peak_bytes for r in timed["eager"] if r.peak_bytes]
    return line | {"Less memory, eager": mean(savings)}


def replay_sections(run: Run, _: Path) -> Iterator[Section]:
    yield replay.TABLE.name, run.signed(replay.TABLE.markdown(run.results))


# The runs that the docs show, by command and kind of device.
SECTIONS = {
    ("benchmarks", "cuda"): operator_sections,
    ("benchmarks", "cpu"): cpu_sections,
    ("benchmarks.models", "cuda"): model_sections,
    ("benchmarks.replay", "cuda"): replay_sections,
    ("benchmarks.sweep", "cuda"): sweep_sections,
}


def publish(name: str, text: str, root: Path) -> str:
    """Writes the section into the page that has its markers, and says what was done."""
    between = re.compile(rf"(<!-- begin {name} -->\n).*?(<!-- end {name} -->)", re.DOTALL)
    for page in root / "README.md", *root.glob("docs/*.md"):
        rewritten, count = between.subn(lambda m: f"{m[1]}\n{text}\n\n{m[2]}", page.read_text())
        if count:
            page.write_text(rewritten)
            return f"{page.name}: {name}"
    return f"left out: no page has <!-- begin {name} --> and <!-- end {name} -->"


def load(paths: Sequence[Path]) -> dict[tuple[str, str], Run]:
    races, settings = defaultdict(dict), defaultdict(list)
    for path in paths:
        saved = json.loads(path.read_text())
        key = saved["setting"]["module"], saved["setting"]["device_type"]
        settings[key].append(saved["setting"])
        races[key] |= {(r["group"], r["row"]): Result(**r) for r in saved["results"]}
    return {key: Run(list(races[key].values()), settings[key]) for key in races}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parents[1], help="holds README.md and docs/"
    )
    options = parser.parse_args()
    for (command, device), run in load(options.files).items():
        if (command, device) not in SECTIONS:
            print(f"left out: the docs do not show {command} on {device}")
            continue
        for name, text in SECTIONS[command, device](run, options.root):
            print(publish(name, text, options.root))
    return 0


if __name__ == "__main__":
    sys.exit(main())
