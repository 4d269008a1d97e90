"""Plot a model: a row of panels for each component, a column for each mode, and above them how the fit went."""

import functools
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import Chart
from shmbridge.formats.models.fit_charts import fit_charts
from shmbridge.formats.models.panels import MOST_LARGE_DOTS, ModePanels, component_colour, shortened
from shmbridge.on_demand import library
from shmbridge.tensor import Fitted, Matrix

# These sizes leave room for the labels at the font size of `_STYLE`.
_COLUMN_INCHES = 4.0  # The width of one mode's panels.
_ROW_INCHES = 1.05  # The height of one component's panels.
_OVERLAY_INCHES = 2.8  # The height of the panels that all components share.
_TITLE_INCHES = 0.3  # The height of the modes' names.
_CHART_INCHES = 1.9  # The height of the charts at the top.
_DOTS_PER_INCH = 110
# A legend beside the overlaid panels gains a column for every so many components, which fill their height.
_LEGEND_ROWS = 12

_STYLE = {
    "text.parse_math": False,  # a label with dollar signs is no formula
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # which spares a search for what else may lie above each panel
    "axes.spines.top": False,
    "axes.spines.right": False,
    "agg.path.chunksize": 10_000,  # the renderer refuses a very long line unless it may split it
}


def picture_format(path: PathLike) -> str:
    """Return the format that a plot's file name asks for, or refuse the name."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf"):
        raise InputError(f"a plot's name ends in .png, .svg or .pdf, found {path}")
    return kind


@contextmanager
def _styled() -> Iterator[None]:
    """Apply the plots' style within the block, and leave the user's own settings as they are outside it."""
    with library("matplotlib").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a character that the font lacks is drawn as a box
        yield


@functools.cache
def _figure_type() -> Any:
    """Return the class of the plots. It is made on first use, because its base class loads matplotlib."""

    class Figure(library("matplotlib.figure").Figure):  # type: ignore[misc]
        """This figure applies the style whenever it is saved, since its ticks are only made then."""

        def savefig(self, *arguments: Any, **settings: Any) -> None:
            with _styled():
                super().savefig(*arguments, **settings)

        def _repr_png_(self) -> bytes:
            """Return the picture that a notebook shows. This way it needs no pyplot."""
            file = io.BytesIO()
            self.savefig(file, format="png")
            return file.getvalue()

    return Figure


def figure_of(model: Fitted, unit: str | None, overlay: bool) -> Any:
    """Return a matplotlib figure of a model. With `overlay`, the components of a mode share one panel.

    `unit` is what the model's history counts, such as "iteration". If it is None, the history is not drawn.
    """
    family = family_of(model)
    model = family.standard(model)
    titles = family.column_titles(model)
    charts = fit_charts(model, unit) if unit and model.history else []
    charts += family.charts(model)
    slice_figures = family.slice_figures(model)
    modes = [ModePanels(model, mode) for mode in range(len(model.shape))]

    component_heights = [_OVERLAY_INCHES] if overlay else [_ROW_INCHES] * len(titles)
    row_heights = component_heights + [_ROW_INCHES] * len(slice_figures)
    grid_height = _TITLE_INCHES + sum(row_heights)
    has_top = bool(charts) or model.scores is not None
    heights = [_CHART_INCHES, grid_height] if has_top else [grid_height]
    width = _COLUMN_INCHES * max(len(modes), 2)  # the charts need the width of two modes
    with _styled():
        figure = _figure_type()((width, sum(heights)), dpi=_DOTS_PER_INCH, layout="constrained")
        subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        if has_top:
            _draw_top(subfigures[0], charts, model, modes)
        grid = subfigures[-1].subplots(len(row_heights), len(modes), squeeze=False, height_ratios=row_heights)
        for axes, name in zip(grid[0], model.labels.names, strict=True):
            axes.set_title(shortened(name), fontweight="bold")
        if overlay:
            _draw_overlaid(grid[0], modes, model.factors, titles)
        else:
            _draw_apart(grid[: len(titles)], modes, model.factors, titles)
        _draw_slice_figures(grid[len(component_heights) :], modes, slice_figures)
    _pin_empty_labels(figure)
    return figure


def _pin_empty_labels(figure: Any) -> None:
    """Fix the places of the axes' labels that have no text. matplotlib measures every tick to place one, many times."""
    for axes in figure.axes:
        for axis in axes.xaxis, axes.yaxis:
            if not axis.get_label_text():
                axis.set_label_coords(0.5, 0.5)


def _draw_top(subfigure: Any, charts: list[Chart], model: Fitted, modes: list[ModePanels]) -> None:
    """Draw the charts side by side, and after them the model's scores if it has any."""
    scores = model.scores
    panels = len(charts) if scores is None else len(charts) + 1
    (row,) = subfigure.subplots(1, panels, squeeze=False)
    for axes, chart in zip(row, charts, strict=False):
        _draw_chart(axes, chart)
    if scores is not None:
        scored_mode = model.report["scored_mode"]
        modes[scored_mode].draw_slices(row[-1], scores)
        name = shortened(model.labels.names[scored_mode])
        row[-1].set_title(f"how surprising each {name} was", fontweight="bold")


def _draw_chart(axes: Any, chart: Chart) -> None:
    axes.xaxis.get_major_locator().set_params(integer=True)
    for name, (x, y) in chart.lines.items():
        colour = None if name else "0.2"  # lines with names take the cycle's colours, and a lone one is dark grey
        dot_size = 4 if len(x) <= MOST_LARGE_DOTS else 1.5
        axes.plot(x, y, color=colour, marker="o", markersize=dot_size, label=shortened(name))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.set_title(chart.title, fontweight="bold")
    if chart.is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    has_names = any(name for name in chart.lines)
    if has_names:
        axes.legend(ncols=6 if len(chart.lines) > 2 else 1, frameon=False)


def _draw_apart(grid: Any, modes: list[ModePanels], factors: tuple[Matrix, ...], titles: list[str]) -> None:
    """Draw each component in its own row of the grid."""
    for component, (row, title) in enumerate(zip(grid, titles, strict=True)):
        _set_row_title(row, title)
        for axes, panels, factor in zip(row, modes, factors, strict=True):
            if component < factor.shape[1]:
                panels.draw_components(axes, factor[:, [component]], first=component)
            else:  # the factors of a Tucker model differ in width
                axes.set(xticks=[], yticks=[], frame_on=False)


def _draw_overlaid(row: Any, modes: list[ModePanels], factors: tuple[Matrix, ...], titles: list[str]) -> None:
    """Draw all components in one row, with a legend that has the first line of each title."""
    for axes, panels, factor in zip(row, modes, factors, strict=True):
        panels.draw_components(axes, factor[:, : len(titles)], first=0)
    patches = library("matplotlib.patches")
    swatches = [patches.Patch(color=component_colour(component)) for component in range(len(titles))]
    names = [title.partition("\n")[0] for title in titles]
    columns = 1 + len(titles) // _LEGEND_ROWS
    row[-1].legend(swatches, names, frameon=False, ncols=columns, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_slice_figures(grid: Any, modes: list[ModePanels], slice_figures: dict[str, list[Matrix]]) -> None:
    """Draw each of a family's `slice_figures` in its own row of the grid."""
    for row, (title, figures_by_mode) in zip(grid, slice_figures.items(), strict=True):
        _set_row_title(row, title)
        for axes, panels, figures in zip(row, modes, figures_by_mode, strict=True):
            panels.draw_slices(axes, figures)


def _set_row_title(row: Any, title: str) -> None:
    row[0].set_ylabel(title, rotation=0, ha="right", va="center")
