"""Results as Markdown tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from .race import Result


@dataclass(frozen=True)
class Table:
    """A table of the docs, with a line for each input and a column for each group of races."""

    name: str  # goes between <!-- begin NAME DEVICE --> and <!-- end NAME DEVICE -->
    title: str  # of its chart
    columns: dict[str, str]  # group: heading
    charted: tuple[str, ...] = ()  # the groups that get bars in a chart of the GPU's figures

    def markdown(self, results: Sequence[Result]) -> str:
        weighed = [g for g in self.columns if any(r.peak_bytes for r in results if r.group == g)]
        lines = []
        for problem in dict.fromkeys(r.problem for r in results):
            races = {r.group: r for r in results if r.problem == problem}
            line = {"Input": problem}
            line |= {heading: cell(races.get(group)) for group, heading in self.columns.items()}
            for group in weighed:
                line[f"Peak MiB of {self.columns[group]}"] = _peaks(races.get(group))
            lines.append(line)
        return markdown_table(lines)


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(r: Result | None) -> str:
    """The speed-up, then our time and its share of the floor."""
    if r is None:
        return ""
    if r.error:
        return "**error**"
    share = f", {r.floor_share:.0%}" if r.floor_share else ""
    return f"**{speed_up(r.ratio)}** ({number(r.ours_ms)} ms{share})"


def speed_up(ratio: float) -> str:
    decimals = 0 if ratio >= 99.95 else 1 if ratio >= 9.995 else 2
    return f"{ratio:.{decimals}f}x"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def mebibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:.0f}"


def _peaks(r: Result | None) -> str:
    if r is None or r.peak_bytes is None:
        return ""
    return f"{mebibytes(r.peak_bytes)} against {mebibytes(r.peer_peak_bytes)}"
