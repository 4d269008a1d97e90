"""Draw the panels of one mode in a plot: along an axis if its indices have an order, and otherwise as bars."""

from typing import Any

import numpy as np

from shmbridge.formats.models.entries import largest_indices
from shmbridge.formats.models.labelled import typed_labels
from shmbridge.on_demand import library
from shmbridge.tensor import Fitted, Matrix
from shmbridge.tensor.labels.labels import printable

# Up to this many points are far enough apart to be drawn as large dots.
MOST_LARGE_DOTS = 30

# This many labels get a bar in the low panel of one component, and in the taller panel that several share.
_BARS_ALONE = 5
_BARS_OVERLAID = 15
# The share of the distance between two labels that the bars of one label fill.
_BAR_GROUP_HEIGHT = 0.8
# The bars' axis gets a negative half only for an entry under this, since a smaller one would not show.
_VISIBLY_NEGATIVE = -0.01

# An axis of texts has room for this many short labels, so it names all indices if it has no more.
_MOST_TICKS = 7
# A longer axis gets this many ticks, or one fewer if its labels have more characters than `_LONG_LABEL`.
_SPREAD_TICKS = 4
_LONG_LABEL = 12
# A tick's label is cut to this many characters, which a date with a time of day just fits.
_TICK_LENGTH = 19

# A factor is smooth if the correlation between neighbouring rows is above this, which noise seldom reaches.
_SMOOTH_CORRELATION = 0.6
# With fewer rows than this, noise reaches that correlation too often.
_FEWEST_SMOOTH_ROWS = 8
# Only this many columns are judged, because later ones are rougher.
_JUDGED_COLUMNS = 5

_CYCLE_LENGTH = 10  # matplotlib's default cycle has this many colours.


class ModePanels:
    """A ModePanels draws the panels of one mode, all in the same way."""

    def __init__(self, model: Fitted, mode: int) -> None:
        """Choose how to draw the mode.

        Labels that are numbers may be measures, such as wavelengths, or may only count samples. They are taken for
        measures, and joined by a line, if the factor is smooth.
        """
        self._labels = model.labels
        self._mode = mode
        typed = typed_labels(model.labels, mode)
        is_monotone = _is_strictly_monotone(typed)
        is_smooth = _is_smooth(model.factors[mode])
        are_numbers = typed.dtype.kind in "if"
        self._has_axis = model.labels.is_ordered(mode) or (is_monotone and is_smooth)
        self._is_joined = is_smooth or not are_numbers
        self._positions = typed if is_monotone else None  # Without positions on the axis, indices are evenly spaced.

    def draw_components(self, axes: Any, columns: Matrix, first: int) -> None:
        """Draw some `columns` of the factor in one panel. They get the colours of the components from `first` on."""
        colours = [component_colour(first + offset) for offset in range(columns.shape[1])]
        if self._has_axis:
            self._draw_along_axis(axes, columns, colours)
            return
        self._draw_bars(axes, columns, colours)
        limit = max(1.0, np.abs(columns).max())
        axes.set_xlim(-limit if columns.min() < _VISIBLY_NEGATIVE else 0, limit)

    def draw_slices(self, axes: Any, figures: Matrix) -> None:
        """Draw a figure for each slice, or nothing where it is NaN. Along an axis, the highest gets its label."""
        known = np.nan_to_num(figures)
        if not self._has_axis:
            self._draw_bars(axes, known[:, None], ["0.5"])
            axes.set_xlim(0, 1.05 * known.max() or 1)
            return
        self._draw_along_axis(axes, figures[:, None], ["0.3"])
        highest = int(known.argmax())
        position = highest if self._positions is None else self._positions[highest]
        is_in_left_half = axes.convert_xunits(position) < np.mean(axes.get_xlim())
        alignment = "left" if is_in_left_half else "right"  # so the label runs towards the middle
        axes.annotate(f"  {shortened(self._label(highest))}  ", (position, known[highest]), ha=alignment, va="top")

    def _label(self, index: int) -> str:
        return self._labels.text(self._mode, index)

    def _draw_along_axis(self, axes: Any, columns: Matrix, colours: list[str]) -> None:
        """Draw each column against the mode's indices, as a line, as dots or as both."""
        length = len(columns)
        positions = np.arange(length) if self._positions is None else self._positions
        is_short = length <= MOST_LARGE_DOTS
        has_gaps = np.isnan(columns).any()  # a line alone would not show a point between two gaps
        has_dots = is_short or has_gaps or not self._is_joined
        axes.axhline(0, color="0.8", linewidth=0.6)
        for column, colour in zip(columns.T, colours, strict=True):
            axes.plot(
                positions,
                column,
                color=colour,
                linewidth=0.9,
                linestyle="-" if self._is_joined else "",
                marker="o" if has_dots else "",
                markersize=4 if is_short else 1.8,
            )
        if self._positions is None:
            self._set_text_ticks(axes, length)
        elif positions.dtype.kind == "M":
            dates = library("matplotlib.dates")
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        else:
            are_integers = positions.dtype.kind == "i"
            axes.xaxis.get_major_locator().set_params(nbins=6, steps=[1, 2, 5, 10], integer=are_integers)

    def _set_text_ticks(self, axes: Any, length: int) -> None:
        """Label as many evenly spaced indices as the axis has room for."""
        if len(self._label(0)) > _LONG_LABEL:
            count = _SPREAD_TICKS - 1
        elif length > _MOST_TICKS:
            count = _SPREAD_TICKS
        else:
            count = length
        ticks = np.unique(np.linspace(0, length - 1, count).round())
        axes.set_xticks(ticks, [shortened(self._label(int(index)), _TICK_LENGTH) for index in ticks])

    def _draw_bars(self, axes: Any, columns: Matrix, colours: list[str]) -> None:
        """Draw horizontal bars for the rows with the largest entries, with one bar in each row for each column."""
        is_overlay = len(colours) > 1
        count = _BARS_OVERLAID if is_overlay else _BARS_ALONE
        rows = largest_indices(np.abs(columns).max(axis=1), count)
        if is_overlay:  # no order by size suits all the columns, so the mode's own is kept
            rows.sort()
        height = _BAR_GROUP_HEIGHT / len(colours)
        group_starts = np.arange(len(rows)) - _BAR_GROUP_HEIGHT / 2
        for column, colour in enumerate(colours):
            axes.barh(group_starts + (column + 0.5) * height, columns[rows, column], height, color=colour)
        axes.set_yticks(range(len(rows)), [shortened(self._label(index)) for index in rows])
        axes.set_ylim(min(count, len(columns)) - 0.4, -0.6)  # the axis is reversed, so the first row is at the top


def _is_strictly_monotone(typed: np.ndarray[Any, Any]) -> bool:
    """Tell whether labels are numbers or times that rise at every step, or fall at every step."""
    if typed.dtype == object:
        return False
    steps = np.diff(typed.astype(float))
    return bool((steps > 0).all() or (steps < 0).all())


def _is_smooth(factor: Matrix) -> bool:
    """Tell whether neighbouring rows are alike, in most of a factor's first columns.

    Von Neumann's ratio of a column a is mean((a[i + 1] - a[i])^2) / var(a). It is about 2 (1 - c), where c is the
    correlation between neighbours. The median over the columns decides.
    """
    if len(factor) < _FEWEST_SMOOTH_ROWS:
        return False
    columns = factor[:, :_JUDGED_COLUMNS] / (np.abs(factor).max() or 1)
    varying = columns[:, columns.var(axis=0) > 0]
    if not varying.size:
        return False
    ratios = np.square(np.diff(varying, axis=0)).mean(axis=0) / varying.var(axis=0)
    return bool(1 - np.median(ratios) / 2 > _SMOOTH_CORRELATION)


def component_colour(component: int) -> str:
    """Return matplotlib's name for the colour of a component, which counts from 0."""
    return f"C{component % _CYCLE_LENGTH}"


def shortened(text: str, length: int = 26) -> str:
    """Return a text with its control characters escaped, and with its middle cut out if it is over `length`."""
    text = printable(text)
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}…{text[-(half - 1) :]}"
