"""This module has what every family of models shares: labels, the report of a fit, indexing and predictions."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge import on_demand
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.tensor.boxes.box import Box, Shape, format_shape
from shmbridge.tensor.boxes.tiling import check_boxes, tiles
from shmbridge.tensor.labels.labels import Labels, loosely, printable
from shmbridge.tensor.lookup import BadIndexError
from shmbridge.tensor.losses import Mean, Noise, loss_in_report
from shmbridge.tensor.losses.noise import level_in
from shmbridge.tensor.part import read_only
from shmbridge.tensor.passes import by_chunks

log = logging.getLogger(__name__)

# The most cells that `total` visits one by one. A larger box is refused, so that a call does not seem to hang.
MAX_SUMMED_CELLS = 10**9
# `total` holds the values of this many cells at a time, which take 8 MB.
_TILE_CELLS = 1 << 20
# `evaluate_cells` gathers this many entries of each matrix at a time, so that they stay in the cache.
_GATHERED_ENTRIES = 1 << 16

Matrix = NDArray[np.float64]


class Prediction(NamedTuple):
    """A Prediction is the expected `value` of data, with the `lower` and `upper` bounds of an interval for them.

    Each field is a float for one cell, and an array for several.
    """

    value: Any
    lower: Any
    upper: Any


class Scale(NamedTuple):
    """A Scale says how a fit scaled its data: it divided each slice of `mode` by that slice's entry in `sizes`."""

    mode: int
    sizes: Matrix

    def as_data(self) -> dict[str, Any]:
        """Return the scale as a report holds it."""
        return {"mode": self.mode, "sizes": self.sizes.tolist()}

    def at(self, coords: NDArray[np.int64]) -> Matrix:
        """Return the divisor of each cell, given as for `Fitted.values_at`. A new label gets the mean divisor."""
        return np.asarray(np.append(self.sizes, self.sizes.mean())[coords[self.mode]])


class Fitted:
    """A Fitted is a model of a tensor. It is the base class of `Model`, `TuckerModel` and `HtModel`.

    ``model[3, :, 10:20]`` gives the model's own values. `predict` and `total` give the means of the data, which are
    the same except under losses such as ``poisson-log``.

    - `report` is a dict of the figures of the fit, as ``--json`` prints them.
    - `labels` has the names of the modes and the labels of their indices.
    - `mean` is None, or a function from the model's values to the means of the data. It is for a loss of your own.
      No file can hold a function, so set it again after loading such a model.

    After a fit on several procs, only proc 0 has the factors and the labels.
    """

    report: dict[str, Any]
    labels: Labels
    mean: Callable[[Matrix], Any] | None = None

    # Each family defines the following.

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """Return a matrix for each mode, with a row for each index."""
        raise NotImplementedError

    def arrays(self) -> dict[str, Matrix]:
        """Return all of the model's arrays, under the names that they have in files and in shared memory."""
        raise NotImplementedError

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        """Return the model that has these arrays, which are named as `arrays` names them."""
        raise NotImplementedError

    def _values_from_rows(self, rows: Sequence[Matrix], /) -> Matrix:
        """Return the value of each of some cells. ``rows[k][c]`` is the row that cell c has in factor k."""
        raise NotImplementedError

    def _values_on_grid(self, rows: Sequence[Matrix], /) -> Matrix:
        """Return the values for all ways to pick one of the `rows` of each factor, in C order and in any shape."""
        raise NotImplementedError

    # A family defines the following if it needs them.

    def rearranged(self, modes: Sequence[int], factors: Sequence[Matrix]) -> "Fitted":
        """Return a model whose mode k is this one's ``modes[k]``, with ``factors[k]`` as its factor.

        The result has no labels and no report. Only a family that can be a fit's guess needs this.
        """
        raise NotImplementedError

    def _deviation_at(self, coords: NDArray[np.int64]) -> Matrix:
        """Return the standard deviation of the model's value at each cell, given as for `values_at`."""
        return np.zeros(coords.shape[1:])

    def _relative_noise_at(self, coords: NDArray[np.int64]) -> Matrix | float:
        """Return the noise level of each cell, over that of the whole tensor."""
        return 1.0

    def _widening_at(self, coords: NDArray[np.int64]) -> Matrix | float:
        """Return how many times larger the error at each cell is expected to be than `moments_at` says."""
        return 1.0

    def _offsets_in(self, key: Any) -> Any:
        """Return what is added to the values that the factors give at ``model[key]``."""
        return 0.0

    # The rest is the same for all families.

    @property
    def shape(self) -> Shape:
        """Return the shape of the tensor that the model stands for."""
        return tuple(len(factor) for factor in self.factors)

    @property
    def fit(self) -> float | None:
        """Return 1 - |X - M| / |X| for the model M and its data X, or None if the method does not report that."""
        return self.report.get("fit")

    @property
    def loss(self) -> float | None:
        """Return the loss summed over every observed cell, or None if the method does not report that."""
        return self.report.get("loss")

    @property
    def scores(self) -> Matrix | None:
        """Return how surprising each step of a stream was, or each slice that `transform` fitted.

        A score counts standard deviations from what is usual, and is NaN if unknown. Other models have None.
        """
        return np.array(self.report["scores"], float) if self.is_ours and "scores" in self.report else None

    @property
    def scale(self) -> Scale | None:
        """Return the numbers by which a fit with `scale` divided the slices of a mode, or None after any other fit.

        The factors have them multiplied in again, so the model is in the units of the data.
        """
        scale = self.report.get("scale") if self.is_ours else None
        return Scale(scale["mode"], np.array(scale["sizes"], float)) if scale else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """Return a dict of figures, such as ``fit`` or ``loss``, for each iteration of the fit."""
        return list(self.report.get("history", ()))

    @property
    def is_ours(self) -> bool:
        """Return whether shmbridge wrote the report. Another program's report may hold anything."""
        return "shmbridge" in self.report

    @property
    def stop_reason(self) -> str | None:
        """Return why the fit ended, such as "converged" or "max_iters", or None if the report does not say."""
        return self.report.get("stop_reason")

    def predict(self, cells: Any = None, /, *, interval: Any = None, **by_name: Any) -> Any:
        """Return the expected values of the data at some cells: a float for one cell, and an array for several.

        The cells can be given in three ways:

            model.predict((3, 0, 17))                       # for each mode an index, a label or an array of them
            model.predict(date="2013-07-04", carrier="UA")  # labels, by the names of all the modes
            model.predict(table)                            # labels, in a table with a column for each mode

        A mode of binned times, such as ``start:day``, also takes the times themselves under the name ``start``.
        A label that the model has not seen counts as the mean row of its mode, and a warning is logged. An index
        outside the shape is an error.

        With an `interval` such as 0.9, the result is a `Prediction` of `value`, `lower` and `upper`, whose bounds
        hold that share of the data. That needs the noise level, which a CP fit measures with its diagnostics.
        """
        if cells is None and interval is not None and "interval" in map(loosely, self.labels.names):
            # A mode has the name of this parameter, so the keyword gives that mode's labels.
            by_name["interval"] = interval
            interval = None
        coords = on_demand.mode_columns.cells_asked(self.labels, cells, by_name)
        to_mean = self.to_mean()
        self._warn_of_new_labels(coords)
        if interval is None:
            return _float_if_scalar(to_mean(self.values_at(coords)))

        if not (isinstance(interval, Real) and 0 < float(interval) < 1):
            raise InputError(f"an interval is a share between 0 and 1, such as 0.9; found {interval!r:.80}")
        level = level_in(self.report) if self.is_ours else None
        if level is None:
            raise InputError("an interval needs the noise, which only a whole CP fit measures, with its diagnostics")
        noise = loss_in_report(self.report["settings"].get("loss", "")).noise
        means, deviations = self.moments_at(coords, to_mean, noise, level)
        are_whole = bool(self.report.get("whole_numbers"))
        lower, upper = noise.bounds(means, deviations * self._widening_at(coords), float(interval), are_whole)
        return Prediction(_float_if_scalar(means), _float_if_scalar(lower), _float_if_scalar(upper))

    def moments_at(self, coords: NDArray[np.int64], to_mean: Mean, noise: Noise, level: float) -> tuple[Matrix, Matrix]:
        """Return the mean and the standard deviation of the datum at each cell, given as for `values_at`.

        A datum's variance is that of its mean plus that of the `noise`, which has this `level` over the whole tensor.
        """
        values = self.values_at(coords)
        means = to_mean(values)
        of_means = to_mean(values + self._deviation_at(coords)) - means
        levels = level * self._relative_noise_at(coords)
        if scale := self.scale:  # the level was measured on the divided data
            levels = levels * scale.at(coords)
        return means, np.hypot(levels * noise.shape(means), of_means)

    def _mark_new_labels(self, coords: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Mark the indices that stand for labels which the model has not seen, in an array of modes x cells."""
        return np.asarray(coords.reshape(len(coords), -1) == np.array(self.shape)[:, None])

    def _warn_of_new_labels(self, coords: NDArray[np.int64]) -> None:
        is_new = self._mark_new_labels(coords)
        count = np.count_nonzero(is_new.any(axis=0))
        if not count:
            return
        modes = np.flatnonzero(is_new.any(axis=1))
        log.warning(
            "%s of %s rows have a label of %s that the model has not seen, and get the value for a typical one",
            f"{count:,}",
            f"{is_new.shape[1]:,}",
            " or ".join(printable(self.labels.names[mode]) for mode in modes),
        )

    def values_at(self, coords: NDArray[np.int64]) -> Matrix:
        """Return the model's own values at the cells whose indices in mode k are ``coords[k]``.

        Indices count from 0. One that equals its mode's length stands for a new label, and gets the mean row.
        """
        return evaluate_cells(coords, self.factors, self._mean_row, self._values_from_rows)

    def _mean_row(self, mode: int) -> Matrix:
        return np.asarray(self.factors[mode].mean(axis=0))

    def total(self, box: Iterable[Iterable[int]] | None = None, /, **by_name: Any) -> float:
        """Return the sum of the predictions over a box of cells, which by default is the whole tensor.

        `box` has a half-open range ``(start, stop)`` of indices from 0 for each mode. A keyword narrows the mode of
        that name to one label, or to the labels from a first to a last, both included:

            model.total(carrier="UA", date=("2013-07-01", "2013-07-31"))

        Under a loss whose mean is not a multiple of the model's value, every cell must be visited, and a box of more
        than 10^9 cells is refused.
        """
        given = Box.whole(self.shape) if box is None else Box(box)
        check_boxes([given], self.shape)
        summed = given.intersection(self.labels.box(by_name))
        to_mean = self.to_mean()
        if not to_mean.curve:
            # The model is linear in each factor, so its sum over a box is its value at the sums of the rows.
            row_sums = [rows.sum(axis=0)[None] for rows in self._rows_in(summed)]
            from_factors = self._values_on_grid(row_sums).item()
            from_offsets = float(np.sum(self._offsets_in(summed.slices())))
            return to_mean.scale * (from_factors + from_offsets)
        if summed.cells > MAX_SUMMED_CELLS:
            raise InputError(
                f"under this model's loss a total visits every cell, up to {MAX_SUMMED_CELLS:,}, "
                f"and this box has {summed.cells:,}; narrow it"
            )
        values_by_tile = (self._values_on_grid(self._rows_in(tile)) for tile in tiles(summed, _TILE_CELLS))
        return math.fsum(to_mean(values).sum() for values in values_by_tile)

    def _rows_in(self, box: Box) -> list[Matrix]:
        return [factor[rows] for factor, rows in zip(self.factors, box.slices(), strict=True)]

    def to_mean(self) -> Mean:
        """Return the function from the model's own values to the means of the data.

        That is `mean` if it is set, and otherwise the function of the fit's loss. If neither is known, it is the
        identity.
        """
        if self.mean or not self.is_ours:
            return Mean(self.mean)
        if self.report.get("needs_mean"):
            log.warning(
                "these are the model's own values, and not the data's means: it was fitted with a loss of your own, "
                "so set model.mean to the function from one to the other"
            )
        return loss_in_report(self.report.get("settings", {}).get("loss", "")).to_mean

    def __getitem__(self, key: Any) -> Any:
        """Return the model's own values at integers and slices, as numpy would. ``model[...]`` is the whole tensor.

        The result is a float for one cell, and otherwise an array. Only the cells that are asked for take memory.
        For labels or arrays of indices, use `predict`.
        """
        rows = [factor[index] for factor, index in zip(self.factors, self._index_per_mode(key), strict=True)]
        shape = [len(picked) for picked in rows if picked.ndim == 2]  # an integer drops its mode
        values = self._values_on_grid([np.atleast_2d(picked) for picked in rows]).reshape(shape)
        offsets = self._offsets_in(key)
        if np.any(offsets):
            values = values + offsets
        return _float_if_scalar(values)

    __iter__ = None  # Without this, Python would iterate over a model by `__getitem__`.

    def indices_in(self, key: Any) -> tuple[range | int, ...]:
        """Return the indices that ``model[key]`` covers in each mode: a range for a slice, or a single index."""
        return tuple(range(length)[index] for length, index in zip(self.shape, self._index_per_mode(key), strict=True))

    def _index_per_mode(self, key: Any) -> list[Any]:
        """Return an integer or a slice for each mode, or refuse the key. Modes that it leaves out are taken whole."""
        order = len(self.shape)
        given = list(key) if isinstance(key, tuple) else [key]
        ellipsis_at = next((position for position, index in enumerate(given) if index is Ellipsis), len(given))
        before = given[:ellipsis_at]
        after = given[ellipsis_at + 1 :]
        indices = before + [slice(None)] * (order - len(before) - len(after)) + after
        if len(indices) != order or not all(map(_is_integer_or_slice, indices)):
            raise BadIndexError(f"expected an integer or a slice for up to {order} modes; predict takes arrays")
        for mode, (length, index) in enumerate(zip(self.shape, indices, strict=True)):
            try:
                range(length)[index]
            except (IndexError, TypeError, ValueError):
                raise BadIndexError(f"cannot take {index} of mode {mode}, whose length is {length:,}") from None
        return indices

    def transform(
        self, x: Any, mode: int | str, *, missing: Any = None, loss: Any = None, cell_weights: Any = None
    ) -> Self:
        """Return a model of the new data `x`, in which only the rows of one `mode` are fitted.

        `mode` is a name, or a number from 0. The result has a row of that mode for each slice of `x`, and this
        model's other factors. Its `scores` say how surprising each slice is. `x` may also be a single slice, without
        that mode.

        The other modes are paired by name, and their indices by label. Labels that this model has not seen are left
        out, and counted in the result's ``report["unseen"]``. `missing` and `loss` are as for `decompose`, and by
        default are those of the fit. `cell_weights` are those of `x`. Only CP and Tucker models can transform.
        """
        return cast(Self, on_demand.transform.transform(self, x, mode, missing, loss, cell_weights))

    def plot(self, *, overlay: bool = False) -> Any:
        """Return a matplotlib figure of the factors and of how the fit went. This needs the ``plot`` extra.

        The figure has a column of panels for each mode, and a row for each component. With `overlay`, the components
        of a mode share one panel, which suits spectra.
        """
        return on_demand.explain.plot(self, overlay)

    def to_pandas(self, mode: int | str) -> Any:
        """Return a copy of one factor as a pandas DataFrame. `mode` is a name, or a number from 0.

        The index has the mode's labels, as numbers or dates if all of them are. The columns count from 1.
        """
        return on_demand.labelled.to_pandas(self, mode)

    def to_xarray(self) -> Any:
        """Return copies of the model's arrays as an xarray Dataset, with the labels as coordinates.

        A factor is named after its mode, as in ``factor_date``. The attributes have the main figures of the fit.
        """
        return on_demand.labelled.to_xarray(self)

    def with_factors(self, factors: Sequence[Matrix]) -> Self:
        """Return a model with other `factors`, whose numbers of rows may differ.

        It keeps the report, the `mean`, and arrays such as the weights or the core. It has no labels, variances,
        noise by slice, gaps, offsets or state of a stream, since those belong to the old rows.
        """
        # Each family has its own names for its factors, so they are found among its arrays by identity.
        replacements = {id(old): new for old, new in zip(self.factors, factors, strict=True)}
        arrays = {}
        for name, array in self.arrays().items():
            if not name.startswith(("variance", "noise", "gaps", "stream", "offsets")):
                arrays[name] = replacements.get(id(array), array)
        model = self.from_arrays(arrays, self.report)
        model.mean = self.mean
        return model

    def report_json(self) -> str:
        """Return the report as JSON. numpy's values become lists and numbers, and other foreign values become text."""
        return json.dumps(self.report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))

    def check_shape(self, shape: Shape, role: str) -> None:
        """Raise an InputError unless the model has a tensor's `shape`. The message calls the model by its `role`."""
        if self.shape != shape:
            raise InputError(f"{role} has shape {format_shape(self.shape)}, but the tensor has {format_shape(shape)}")

    def _repr_html_(self) -> str | None:
        """Return the summary that a notebook shows."""
        return on_demand.summary.as_html(self)

    def _outcome(self) -> str:
        """Return the end of a repr, such as ", fit 0.93, converged", or nothing if the fit's outcome is unknown."""
        if not self.is_ours or (self.fit is None and self.loss is None):
            return ""
        figure = f"loss {self.loss:.8g}" if self.fit is None else f"fit {self.fit:.6g}"
        ending = "stopped at max_iters" if self.stop_reason == "max_iters" else self.stop_reason
        return f", {figure}, {ending}"


def evaluate_cells(
    coords: NDArray[np.int64],
    matrices: Sequence[Matrix],
    row_for_new_label: Callable[[int], Matrix],
    from_rows: Callable[[Sequence[Matrix]], Matrix],
) -> Matrix:
    """Return a number for each cell, which `from_rows` computes from the cell's row in each mode's matrix.

    `from_rows` gets the rows of a batch of cells at a time. An index just past the end of a matrix picks
    ``row_for_new_label(mode)``.
    """
    indices_by_mode = coords.reshape(len(coords), -1)
    extended = list(matrices)
    for mode, (matrix, indices) in enumerate(zip(matrices, indices_by_mode, strict=True)):
        if indices.max(initial=0) == len(matrix):
            extended[mode] = np.vstack([matrix, row_for_new_label(mode)])

    widest = max(matrix.shape[1] for matrix in matrices)
    batch_cells = max(_GATHERED_ENTRIES // widest, 1)
    values = np.empty(coords.shape[1:])
    for start in range(0, values.size, batch_cells):
        batch = slice(start, start + batch_cells)
        rows = [matrix.take(indices[batch], axis=0) for matrix, indices in zip(extended, indices_by_mode, strict=True)]
        values.reshape(-1)[batch] = from_rows(rows)
    return values


def finite_array(values: ArrayLike, name: str) -> Matrix:
    """Return `values` as a read-only array of float64. Refuse them, under their `name`, unless all are finite reals."""
    array = np.asarray(values)
    is_real = array.dtype.kind in "biuf"
    rows = np.atleast_1d(array)
    shape = len(rows), math.prod(rows.shape[1:])
    if not (is_real and all(by_chunks(lambda chunk: np.isfinite(rows[chunk]).all(), shape))):
        raise InputError(f"a model's {name} must be finite real numbers")
    return read_only(array.astype(np.float64, copy=False))


def held_elsewhere() -> ShmBridgeError:
    """Return the error for a proc that asks for arrays which only proc 0 holds."""
    return ShmBridgeError("only proc 0 holds the factors; call x.broadcast(model) on every proc to copy them")


def numbered(arrays: Mapping[str, ArrayLike], prefix: str) -> list[ArrayLike]:
    """Return the arrays named ``prefix_0``, ``prefix_1`` and so on, up to the first number that is absent."""
    found: list[ArrayLike] = []
    while f"{prefix}_{len(found)}" in arrays:
        found.append(arrays[f"{prefix}_{len(found)}"])
    return found


def _float_if_scalar(values: Matrix) -> Matrix | float:
    return values if values.ndim else float(values)


def _is_integer_or_slice(index: object) -> bool:
    return isinstance(index, int | np.integer | slice) and not isinstance(index, bool)
