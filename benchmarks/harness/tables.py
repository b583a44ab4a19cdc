"""Results as Markdown tables."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .race import Result


@dataclass(frozen=True)
class Table:
    """A table of the docs, with a line for each input and a column for each group of races."""

    name: str  # goes between <!-- begin NAME --> and <!-- end NAME -->
    headings: dict[str, str]  # of each group

    def markdown(self, results: Sequence[Result]) -> str:
        lines = []
        for problem in dict.fromkeys(r.problem for r in results):
            races = {r.group: r for r in results if r.problem == problem}
            lines.append({"Input": problem} | self.cells(races))
        return markdown_table(lines)

    def cells(self, races: Mapping[str, Result]) -> dict[str, str]:
        """One input's races by group. Memory is that of the first column that was weighed."""
        weighed = (peaks(races[group]) for group in self.headings if group in races)
        line = {heading: cell(races.get(group)) for group, heading in self.headings.items()}
        return line | {"Peak MiB": next(filter(None, weighed), "")}


class LongTable(Table):
    """A line for each race, for groups that share few inputs."""

    def markdown(self, results: Sequence[Result]) -> str:
        return markdown_table(
            [
                {
                    "Operator": self.headings[r.group],
                    "Input": r.problem,
                    "Speed-up": cell(r),
                    "Over": r.peer or "",
                    "Peak MiB": peaks(r),
                }
                for r in results
            ]
        )


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [name for name in rows[0] if any(row.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(x, "") for x in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(r: Result | None) -> str:
    """The speed-up, then our time."""
    if r is None:
        return ""
    return "**error**" if r.error else f"**{speed_up(r.ratio)}** ({number(r.ours_ms)} ms)"


def spread(results: Sequence[Result]) -> dict[str, str]:
    """How the speed-ups of many races lie."""
    ratios = [r.ratio for r in results if not r.error]
    line = {"Inputs": str(len(results)), "Errors": str(len(results) - len(ratios) or "")}
    marks = {"Lowest": min, "Median": statistics.median, "Highest": max}
    return line | {name: speed_up(mark(ratios)) if ratios else "" for name, mark in marks.items()}


def speed_up(ratio: float) -> str:
    decimals = 0 if ratio >= 99.95 else 1 if ratio >= 9.995 else 2
    return f"{ratio:.{decimals}f}x"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def peaks(r: Result) -> str:
    if r.peak_bytes is None:
        return ""
    return f"{r.peak_bytes / 2**20:.0f} against {r.peer_peak_bytes / 2**20:.0f}"
