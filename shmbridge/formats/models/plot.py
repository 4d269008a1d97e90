"""A picture of a model: a row for each component, a column for each mode, and above them how the fit went."""

import functools
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import Chart
from shmbridge.formats.models.panels import ModeAxis, short
from shmbridge.on_demand import library
from shmbridge.tensor import Fitted, Matrix
from shmbridge.tensor.models.diagnostics import with_telling_cores

_ROW_INCHES, _OVERLAY_INCHES, _COLUMN_INCHES, _TOP_INCHES = 1.05, 2.8, 4.0, 1.9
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


def picture_format(path: PathLike) -> str:
    if (kind := Path(path).suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise InputError(f"a plot's name ends in .png, .svg or .pdf, found {path}")
    return kind


@contextmanager
def _styled() -> Iterator[None]:
    with library("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        yield


@functools.cache
def _figure_type() -> Any:
    class Figure(library("matplotlib.figure").Figure):  # type: ignore[misc]
        """Ticks are made as it is drawn, so that needs the style too. A notebook shows it without pyplot."""

        def savefig(self, *arguments: Any, **settings: Any) -> None:
            with _styled():
                super().savefig(*arguments, **settings)

        def _repr_png_(self) -> bytes:
            self.savefig(file := io.BytesIO(), format="png")
            return file.getvalue()

    return Figure


def figure_of(model: Fitted, unit: str | None, overlay: bool) -> Any:
    """`unit` is what the model's history counts, if it is to be drawn."""
    family = family_of(model)
    titles = family.column_titles(model := family.standard(model))
    charts = (_progress(model, unit) if unit and model.history else []) + family.charts(model)
    scores = model.scores
    panels = len(charts) + (scores is not None)
    by_slice, modes = family.by_slice(model), [ModeAxis(model, mode) for mode in range(len(model.shape))]
    rows = ([_OVERLAY_INCHES] if overlay else [_ROW_INCHES] * len(titles)) + [_ROW_INCHES] * len(by_slice)
    heights = [_TOP_INCHES] * bool(panels) + [0.3 + sum(rows)]
    with _styled():
        figure = _figure_type()((_COLUMN_INCHES * max(len(modes), 2), sum(heights)), dpi=110, layout="constrained")
        *top, bottom = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
        above = top[0].subplots(1, panels, squeeze=False)[0] if top else []
        for axes, chart in zip(above, charts, strict=False):
            _draw_chart(axes, chart)
        if scores is not None:
            modes[model.report["scored_mode"]].draw_slices(above[-1], scores)
            name = short(model.labels.names[model.report["scored_mode"]])
            above[-1].set_title(f"how surprising each {name} was", fontweight="bold")
        grid = bottom.subplots(len(rows), len(modes), squeeze=False, height_ratios=rows)
        for axes, name in zip(grid[0], model.labels.names, strict=True):
            axes.set_title(short(name), fontweight="bold")
        if overlay:
            _draw_together(grid[0], modes, model.factors, titles)
        else:
            _draw_apart(grid[: len(titles)], modes, model.factors, titles)
        for row, (title, by_mode) in zip(grid[len(rows) - len(by_slice) :], by_slice.items(), strict=True):
            row[0].set_ylabel(title, rotation=0, ha="right", va="center")
            for axes, mode, column in zip(row, modes, by_mode, strict=True):
                mode.draw_slices(axes, column)
    return figure


def _draw_apart(grid: Any, modes: list[ModeAxis], factors: tuple[Matrix, ...], titles: list[str]) -> None:
    for component, (row, title) in enumerate(zip(grid, titles, strict=True)):
        row[0].set_ylabel(title, rotation=0, ha="right", va="center")
        for axes, mode, factor in zip(row, modes, factors, strict=True):
            if component < factor.shape[1]:
                mode.draw(axes, factor[:, [component]], component)
            else:
                axes.set(xticks=[], yticks=[], frame_on=False)


def _draw_together(row: Any, modes: list[ModeAxis], factors: tuple[Matrix, ...], titles: list[str]) -> None:
    for axes, mode, factor in zip(row, modes, factors, strict=True):
        mode.draw(axes, factor[:, : len(titles)], 0)
    marks = [library("matplotlib.patches").Patch(color=f"C{component % 10}") for component in range(len(titles))]
    names = [title.partition("\n")[0] for title in titles]
    row[-1].legend(marks, names, frameon=False, ncols=1 + len(titles) // 12, loc="upper left", bbox_to_anchor=(1, 1))


def _progress(model: Fitted, unit: str) -> list[Chart]:
    """The distance from the best figure, on a logarithmic scale, shows a slow tail."""
    figure = "loss" if model.fit is None else "fit"
    values = np.array([entry[figure] for entry in model.history], float)
    gaps = np.abs(values - (np.nanmax if figure == "fit" else np.nanmin)(values))
    counts = np.flatnonzero(gaps > 0)
    tail = {"": ((counts + 1).tolist(), gaps[counts].tolist())}
    charts = [Chart("convergence", unit, f"distance from the best {figure}", tail, True)] if counts.size else []
    if sweep := model.report.get("sweep"):
        entries = with_telling_cores(sweep["ranks"])
        ranks = [str(entry["rank"]) for entry in entries]

        def line(key: str, scale: float = 1.0, least: float = -np.inf) -> tuple[list[str], list[float]]:
            return ranks, (np.array([entry.get(key) for entry in entries], float) * scale).clip(least).tolist()

        charts.append(Chart("prediction", "rank", f"held-out {figure}", {"": line("held_out")}))
        evidence = {"match of halves": line("halves"), "core consistency": line("core_consistency", 0.01, 0)}
        if lines := {name: (x, y) for name, (x, y) in evidence.items() if not np.isnan(y).all()}:
            charts.append(Chart("reliability", "rank", "", lines))
    return charts


def _draw_chart(axes: Any, chart: Chart) -> None:
    axes.xaxis.get_major_locator().set_params(integer=True)
    for name, (x, y) in chart.lines.items():
        axes.plot(
            x, y, color=None if name else "0.2", marker="o", markersize=4 if len(x) <= 30 else 1.5, label=short(name)
        )
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.set_title(chart.title, fontweight="bold")
    if chart.is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if any(chart.lines):
        axes.legend(ncols=6 if len(chart.lines) > 2 else 1, frameon=False)
