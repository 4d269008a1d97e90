"""A benchmark's tables, rewritten as each row arrives, and the comparison's plot."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
    return "" if value is None else str(value)


class Results:
    def __init__(self, folder: Path, stem: str = "comparison") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._tables = folder / stem, defaultdict(list)

    def add(self, title: str, row: dict[str, object]) -> None:
        print(title, {name: cell(value) for name, value in row.items()}, flush=True)
        self._tables[title].append(row)
        lines = []
        for heading, rows in self._tables.items():
            lines += [f"## {heading}", "", f"| {' | '.join(rows[0])} |", f"|{'---|' * len(rows[0])}"]
            lines += [*(f"| {' | '.join(map(cell, each.values()))} |" for each in rows), ""]
        self._path.with_suffix(".md").write_text("\n".join(lines))

    def add_race(self, title: str, row: dict[str, object], times: dict[str, float | None]) -> None:
        """The speed-up is of the last of `times`, over the fastest peer."""
        best = min(time for name, time in times.items() if time and "shmbridge" not in name)
        self.add(title, row | times | {"Speed-up": best / list(times.values())[-1]})

    def plot(self, title: str) -> None:
        rows = self._tables[title]
        tensors, ranks, cores = (sorted({row[key] for row in rows}) for key in ("Tensor", "Rank", "Cores"))
        figure = Figure(figsize=(3.2 * len(tensors), 3.2), layout="constrained")
        panels = figure.subplots(1, len(tensors), sharey=True, squeeze=False)[0]
        for axes, tensor in zip(panels, tensors, strict=True):
            for i, count in enumerate(cores):
                found = {
                    row["Rank"]: row["Speed-up"] for row in rows if (row["Tensor"], row["Cores"]) == (tensor, count)
                }
                places = [place + 0.4 * (i - (len(cores) - 1) / 2) for place in range(len(ranks))]
                bars = axes.bar(places, [found[rank] for rank in ranks], 0.4, label=f"{count} core{'s' * (count > 1)}")
                axes.bar_label(bars, fmt="%.1f", fontsize=8)
            axes.margins(y=0.1)
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set(title=tensor, xlabel="Rank", xticks=range(len(ranks)), xticklabels=ranks)
        panels[0].set_ylabel("ALS speed-up over the fastest peer")
        panels[0].legend()
        figure.savefig(self._path.with_suffix(".png"), dpi=100)
