"""One mode's panels in a plot: lines where neighbours are related, and otherwise dots or the largest entries' bars."""

from typing import Any

import numpy as np

from shmbridge.formats.models.family import leading
from shmbridge.formats.models.labelled import typed
from shmbridge.on_demand import library
from shmbridge.tensor import Fitted, Matrix
from shmbridge.tensor.labels.labels import printable

BARS, MOST_BARS, TICKS = 5, 15, 4
FEWEST_FOR_A_LINE = 8  # indices, from which the factor can show that they have an order
RELATED = 0.6  # the correlation between neighbours that shows it


class ModeAxis:
    def __init__(self, model: Fitted, mode: int) -> None:
        """Numbers may be wavelengths, or only count samples. Their factor tells which."""
        self._labels, self._mode, places = model.labels, mode, typed(model.labels, mode)
        is_monotone = places.dtype != object and abs(np.sign(np.diff(places.astype(float))).sum()) == places.size - 1
        is_smooth = _neighbours_agree(model.factors[mode])
        self._has_axis = model.labels.is_ordered(mode) or (is_monotone and is_smooth)
        self._is_joined = is_smooth or places.dtype.kind not in "if"
        self._places = places if is_monotone else None

    def draw(self, axes: Any, columns: Matrix, first: int) -> None:
        """They are the components from `first` on."""
        colours = [f"C{(first + k) % 10}" for k in range(columns.shape[1])]
        if self._has_axis:
            self._draw_along(axes, columns, colours)
        else:
            self._draw_bars(axes, columns, colours)
            reach = max(1.0, np.abs(columns).max())
            axes.set_xlim(-reach if columns.min() < -0.01 else 0, reach)

    def draw_slices(self, axes: Any, column: Matrix) -> None:
        """A figure that may be NaN. Along an axis, the highest is named."""
        known = np.nan_to_num(column)
        if not self._has_axis:
            self._draw_bars(axes, known[:, None], ["0.5"])
            axes.set_xlim(0, 1.05 * known.max() or 1)
            return
        self._draw_along(axes, column[:, None], ["0.3"])
        top = int(known.argmax())
        place = top if self._places is None else self._places[top]
        side = "left" if axes.convert_xunits(place) < np.mean(axes.get_xlim()) else "right"
        axes.annotate(f"  {short(self._labels.text(self._mode, top))}  ", (place, known[top]), ha=side, va="top")

    def _draw_along(self, axes: Any, columns: Matrix, colours: list[str]) -> None:
        length, places = len(columns), np.arange(len(columns)) if self._places is None else self._places
        has_dots = length <= 30 or not self._is_joined or np.isnan(columns).any()  # a line skips a lone point
        style = {
            "linestyle": "-" * self._is_joined,
            "marker": "o" * bool(has_dots),
            "markersize": 4 if length <= 30 else 1.8,
        }
        axes.axhline(0, color="0.8", linewidth=0.6)
        for column, colour in zip(columns.T, colours, strict=True):
            axes.plot(places, column, color=colour, linewidth=0.9, **style)
        if self._places is None:
            is_long = len(self._labels.text(self._mode, 0)) > 12
            ticks = np.unique(
                np.linspace(0, length - 1, length if length <= 7 and not is_long else TICKS - is_long).round()
            )
            axes.set_xticks(ticks, [short(self._labels.text(self._mode, int(index)), 19) for index in ticks])
        elif places.dtype.kind == "M":
            dates = library("matplotlib.dates")
            axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        else:
            axes.xaxis.get_major_locator().set_params(nbins=6, steps=[1, 2, 5, 10], integer=places.dtype.kind == "i")

    def _draw_bars(self, axes: Any, columns: Matrix, colours: list[str]) -> None:
        count = BARS if len(colours) == 1 else MOST_BARS
        largest, height = leading(np.abs(columns).max(axis=1), count), 0.8 / len(colours)
        largest = largest if len(colours) == 1 else sorted(largest)
        for k, colour in enumerate(colours):
            axes.barh(np.arange(len(largest)) - 0.4 + (k + 0.5) * height, columns[largest, k], height, color=colour)
        axes.set_yticks(range(len(largest)), [short(self._labels.text(self._mode, index)) for index in largest])
        axes.set_ylim(min(count, len(columns)) - 0.4, -0.6)


def _neighbours_agree(factor: Matrix) -> bool:
    """In most of its first columns, by von Neumann's ratio."""
    columns = factor[:, :BARS] / (np.abs(factor).max() or 1)
    if len(columns) < FEWEST_FOR_A_LINE or not (varying := columns.var(axis=0) > 0).any():
        return False
    ratios = np.square(np.diff(columns[:, varying], axis=0)).mean(axis=0) / columns[:, varying].var(axis=0)
    return bool(1 - np.median(ratios) / 2 > RELATED)


def short(text: str, length: int = 26) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
