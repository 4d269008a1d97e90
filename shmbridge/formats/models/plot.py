"""A picture of a model: a row for each component, a column for each mode, and above them how the fit went."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import Chart
from shmbridge.tensor import Fitted, Labels, Matrix
from shmbridge.tensor.labels.labels import printable
from shmbridge.tensor.models.fitted import leading

BARS, TICKS = 5, 4
_ROW_INCHES, _COLUMN_INCHES, _TOP_INCHES = 1.05, 4.0, 1.9
_STYLE = {
    "text.parse_math": False,  # labels stay text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "agg.path.chunksize": 10_000,
}


def draw(model: Fitted, path: PathLike, unit: str | None) -> None:
    """`unit` is what the model's history counts, if it is to be drawn."""
    if (kind := Path(path).suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise InputError(f"a plot's name ends in .png, .svg or .pdf, found {path}")
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ShmBridgeError("a plot needs matplotlib: install it, or shmbridge's plot extra") from None
    family = family_of(model)
    titles = family.column_titles(model := family.standard(model))
    charts = (_progress(model, unit) if unit and model.history else []) + family.charts(model)
    if (scores := model.scores) is not None:
        line = {"": (range(len(scores)), scores.tolist())}
        charts.append(
            Chart(
                "how badly each was explained", _short(model.labels.names[model.report["scored_mode"]]), "score", line
            )
        )
    by_slice = family.by_slice(model)
    rows, columns = len(titles) + len(by_slice), len(model.shape)
    heights = [_TOP_INCHES] * bool(charts) + [0.3 + _ROW_INCHES * rows]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure = Figure((_COLUMN_INCHES * max(columns, 2), sum(heights)), dpi=110, layout="constrained")
        *top, bottom = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
        for axes, chart in zip(top[0].subplots(1, len(charts), squeeze=False).flat if top else (), charts, strict=True):
            _draw_chart(axes, chart)
        grid = bottom.subplots(rows, columns, squeeze=False)
        _draw_components(grid[: len(titles)], model, titles)
        for row, (title, by_mode) in zip(grid[len(titles) :], by_slice.items(), strict=True):
            _draw_slices(row, by_mode, model.labels, title)
        with replacing(path) as file:
            figure.savefig(file, format=kind)


def _draw_components(grid: Any, model: Fitted, titles: list[str]) -> None:
    for mode, factor in enumerate(model.factors):
        grid[0, mode].set_title(_short(model.labels.names[mode]), fontweight="bold")
        draw = _draw_line if model.labels.is_ordered(mode) else _draw_bars
        for component, axes in enumerate(grid[:, mode]):
            if component < factor.shape[1]:
                draw(axes, factor[:, component], model.labels, mode, f"C{component % 10}")
            else:
                axes.set(xticks=[], yticks=[], frame_on=False)
    for title, axes in zip(titles, grid[:, 0], strict=True):
        axes.set_ylabel(title, rotation=0, ha="right", va="center")


def _draw_slices(row: Any, by_mode: list[Matrix], labels: Labels, title: str) -> None:
    """Where neighbours are related, the highest is named."""
    row[0].set_ylabel(title, rotation=0, ha="right", va="center")
    for mode, (axes, column) in enumerate(zip(row, by_mode, strict=True)):
        known = np.nan_to_num(column)
        if labels.is_ordered(mode):
            _draw_line(axes, column, labels, mode, "0.3")
            side = "left" if (top := int(known.argmax())) < len(column) / 2 else "right"
            axes.annotate(f"  {_short(labels.text(mode, top))}  ", (top, known[top]), ha=side, va="top")
        else:
            _draw_bars(axes, known, labels, mode, "0.5")
            axes.set_xlim(0, 1.05 * known.max() or 1)
        if np.isnan(column).any() and labels.is_ordered(mode):  # a line skips the points that have no neighbour
            axes.plot(column, ".", color="0.3", markersize=2)


def _draw_line(axes: Any, column: Matrix, labels: Labels, mode: int, colour: str) -> None:
    axes.axhline(0, color="0.8", linewidth=0.6)
    axes.plot(column, color=colour, linewidth=0.9, marker="." if len(column) <= 30 else "")
    is_long = len(labels.text(mode, 0)) > 12
    ticks = np.unique(np.linspace(0, len(column) - 1, TICKS - is_long).round().astype(int)).tolist()
    axes.set_xticks(ticks, [_short(labels.text(mode, index), 19) for index in ticks])


def _draw_bars(axes: Any, column: Matrix, labels: Labels, mode: int, colour: str) -> None:
    largest = leading(column, BARS)
    axes.barh(range(len(largest)), column[largest], color=colour)
    axes.set_yticks(range(len(largest)), [_short(labels.text(mode, index)) for index in largest])
    axes.set_ylim(min(BARS, len(column)) - 0.4, -0.6)
    axes.set_xlim(-1 if column.min() < -0.01 else 0, 1)


def _progress(model: Fitted, unit: str) -> list[Chart]:
    figure, counts = "loss" if model.fit is None else "fit", range(1, len(model.history) + 1)
    charts = [Chart("convergence", unit, figure, {"": (counts, [entry[figure] for entry in model.history])})]
    if sweep := model.report.get("sweep"):
        ranks = [str(entry["rank"]) for entry in sweep["ranks"]]

        def line(key: str, scale: float = 1.0, least: float = -np.inf) -> tuple[list[str], list[float]]:
            return ranks, (np.array([entry.get(key) for entry in sweep["ranks"]], float) * scale).clip(least).tolist()

        charts.append(Chart("prediction", "rank", f"held-out {figure}", {"": line("held_out")}))
        evidence = {"match of halves": line("halves"), "core consistency": line("core_consistency", 0.01, 0)}
        if lines := {name: (x, y) for name, (x, y) in evidence.items() if not np.isnan(y).all()}:
            charts.append(Chart("reliability", "rank", "", lines))
    return charts


def _draw_chart(axes: Any, chart: Chart) -> None:
    axes.xaxis.get_major_locator().set_params(integer=True)
    for name, (x, y) in chart.lines.items():
        axes.plot(x, y, color=None if name else "0.2", marker="o", markersize=4 if len(x) <= 30 else 1.5, label=name)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.set_title(chart.title, fontweight="bold")
    if chart.is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if any(chart.lines):
        axes.legend(ncols=6 if len(chart.lines) > 2 else 1, frameon=False)


def _short(text: str, length: int = 26) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
