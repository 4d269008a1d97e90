"""A picture of a model: a row for each component, a column for each mode, and above them how the fit went."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.model_file import as_model
from shmbridge.tensor.labels.labels import Labels, printable
from shmbridge.tensor.models.cp import Model, leading
from shmbridge.tensor.models.fitted import Fitted, Matrix

MAX_COMPONENTS, LEAF_VECTORS, BARS, TICKS = 32, 5, 5, 4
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


def save_plot(model: Fitted, path: PathLike) -> None:
    """Of the largest components, or the leaves' first vectors, as PNG, SVG or PDF by the name's suffix."""
    if (kind := Path(path).suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise InputError(f"a plot's name ends in .png, .svg or .pdf, found {path}")
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ShmBridgeError("a plot needs matplotlib: install it, or shmbridge's plot extra") from None
    if isinstance(model := as_model(model), Model):
        model, draw_top = model.normalized(), _draw_progress if model.is_ours and model.history else None
        titles = [f"{number}\nweight\n{weight:.4g}" for number, weight in enumerate(model.weights[:MAX_COMPONENTS], 1)]
    else:
        draw_top = _draw_spectra if model.is_ours and model.report["nodes"] else None
        titles = [f"vector {k + 1}" for k in range(min(max(leaf.shape[1] for leaf in model.factors), LEAF_VECTORS))]
    rows, columns = len(titles), len(model.shape)
    heights = [_TOP_INCHES] * bool(draw_top) + [0.3 + _ROW_INCHES * rows]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure = Figure((_COLUMN_INCHES * max(columns, 2), sum(heights)), dpi=110, layout="constrained")
        *top, bottom = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
        if draw_top:
            draw_top(top[0], model.report)
        _draw_components(bottom.subplots(rows, columns, squeeze=False), model, titles)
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


def _draw_progress(area: Any, report: dict[str, Any]) -> None:
    history, sweep = report["history"], report.get("sweep")
    figure = "fit" if "fit" in history[0] else "loss"
    axes, *more = area.subplots(1, 2 if sweep else 1, squeeze=False).flat
    axes.plot(
        range(1, len(history) + 1), [entry.get(figure) for entry in history], color="0.2", marker=".", markersize=3
    )
    axes.set(xlabel="epoch" if report.get("method") == "gcp" else "iteration", ylabel=figure)
    axes.set_title("convergence", fontweight="bold")
    axes.xaxis.get_major_locator().set_params(integer=True)
    if sweep:
        ranks = [str(entry["rank"]) for entry in sweep["ranks"]]
        more[0].plot(ranks, [entry["held_out"] for entry in sweep["ranks"]], color="0.2", marker="o")
        more[0].set(xlabel="rank", ylabel=f"held-out {figure}")
        more[0].set_title("choice of rank", fontweight="bold")


def _draw_spectra(area: Any, report: dict[str, Any]) -> None:
    axes = area.subplots()
    for node in report["nodes"]:
        values = node["singular_values"]
        axes.semilogy(range(1, len(values) + 1), values, marker=".", markersize=3, label=f"modes {node['modes']}")
    axes.set(xlabel="vector", ylabel="share of the norm")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_title("singular values that were kept", fontweight="bold")
    axes.legend(ncols=6, frameon=False)


def _short(text: str, length: int = 26) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
