"""What every kind of model has: labels, the report of the fit that made it, and predictions."""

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
from shmbridge.tensor.losses import Mean, loss_in_report
from shmbridge.tensor.part import read_only

log = logging.getLogger(__name__)

MAX_SUMMED_CELLS = 10**9  # where they must be visited one by one
_TILE_CELLS = 1 << 20
_ENDINGS = {"max_iters": "stopped at max_iters"}

Matrix = NDArray[np.float64]


class Prediction(NamedTuple):
    value: Any
    lower: Any
    upper: Any


class Scale(NamedTuple):
    mode: int
    sizes: Matrix  # of its slices

    def as_data(self) -> dict[str, Any]:
        return {"mode": self.mode, "sizes": self.sizes.tolist()}

    def at(self, coords: NDArray[np.int64]) -> Matrix:
        """Of cells as `Fitted.values_at` takes them."""
        return np.asarray(np.append(self.sizes, self.sizes.mean())[coords[self.mode]])


class Fitted:
    """`report` holds what ``--json`` prints. After a fit on several procs, only proc 0 has the arrays and labels."""

    report: dict[str, Any]
    labels: Labels
    mean: Callable[[Matrix], Any] | None = None  # of a loss of the user's own, which no file can hold

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """A matrix for each mode, with a row for each index."""
        raise NotImplementedError

    def arrays(self) -> dict[str, Matrix]:
        """Under the names that files and segments give them."""
        raise NotImplementedError

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        """The inverse of `arrays`."""
        raise NotImplementedError

    def rearranged(self, modes: Sequence[int], factors: Sequence[Matrix]) -> "Fitted":
        """Return a model whose mode k is this one's ``modes[k]``, with ``factors[k]`` as its factor.

        The result has no labels and no report. Only a family that can be a fit's guess needs this.
        """
        raise NotImplementedError

    def _combined(self, rows: Sequence[Matrix], /) -> Matrix:
        """The value at the first of these rows of each factor, at the second of each, and so on."""
        raise NotImplementedError

    def _deviation_at(self, coords: NDArray[np.int64]) -> Matrix:
        """The standard deviations of the model's values, at cells as `values_at` takes them."""
        return np.zeros(coords.shape[1:])

    def _expanded(self, rows: Sequence[Matrix], /) -> Matrix:
        """The values at every combination of these rows of the factors, in C order."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return tuple(len(factor) for factor in self.factors)

    @property
    def fit(self) -> float | None:
        """One minus the relative error, if its method reports that."""
        return self.report.get("fit")

    @property
    def loss(self) -> float | None:
        """The loss summed over every observed cell, if its method reports that."""
        return self.report.get("loss")

    @property
    def scores(self) -> Matrix | None:
        """How badly each step of a stream, or each slice that `transform` fitted, was explained. NaN if unknown."""
        return np.array(self.report["scores"], float) if self.is_ours and "scores" in self.report else None

    @property
    def scale(self) -> Scale | None:
        """By which the fit divided the slices of a mode. The factors have it multiplied in again."""
        found = self.report.get("scale") if self.is_ours else None
        return Scale(found["mode"], np.array(found["sizes"], float)) if found else None

    @property
    def history(self) -> list[dict[str, Any]]:
        return list(self.report.get("history", ()))

    @property
    def is_ours(self) -> bool:
        """Whether shmbridge wrote the report. Another consumer's may hold anything."""
        return "shmbridge" in self.report

    @property
    def stop_reason(self) -> str | None:
        return self.report.get("stop_reason")

    def predict(self, cells: Any = None, /, *, interval: Any = None, **by_name: Any) -> Any:
        """The data's expected values at `cells`: an index, a label or an array of them for each mode.

        Keywords, or a table with a column for each mode, always give labels. One that the model has not seen counts
        as its mode's typical row. The mode ``start:day`` also takes times under the name ``start``. With an `interval`
        such as 0.9, this returns a `Prediction`, whose bounds hold that share of the data.
        """
        if cells is None and interval is not None and "interval" in map(loosely, self.labels.names):
            by_name, interval = by_name | {"interval": interval}, None
        coords = on_demand.mode_columns.cells_asked(self.labels, cells, by_name)
        mean = self.to_mean()
        self._tell_of_new_labels(coords)
        means = mean(values := self.values_at(coords))
        if interval is None:
            return means if means.ndim else float(means)
        if not (isinstance(interval, Real) and 0 < float(interval) < 1):
            raise InputError(f"an interval is a share between 0 and 1, such as 0.9; found {interval!r:.80}")
        if not self.is_ours or self.report.get("noise") is None:
            raise InputError("an interval needs the noise, which a CP fit measures with its diagnostics; fit again")
        noise, doubt = loss_in_report(self.report["settings"].get("loss", "")).noise, self._deviation_at(coords)
        level = self.report["noise"] * (scale.at(coords) if (scale := self.scale) else 1)
        deviations = np.hypot(level * noise.shape(means), mean(values + doubt) - means)
        bounds = np.array(noise.bounds(means, deviations, float(interval)))
        bounds = bounds.round() if self.report.get("whole_numbers") else bounds
        return Prediction(*(each if each.ndim else float(each) for each in (means, *bounds)))

    def transform(self, x: Any, mode: int | str, *, missing: Any = None, loss: Any = None) -> Self:
        """A model of the new data `x`, with only the rows of `mode` fitted. Its `scores` rate those slices.

        The other modes are paired by name and by label, and labels that this model lacks are left out. `x` may also
        be one slice, without that mode. The loss and the kind of missing cells are by default those of the fit.
        """
        return cast(Self, on_demand.transform.transform(self, x, mode, missing, loss))

    def plot(self, *, overlay: bool = False) -> Any:
        """A matplotlib figure of the factors and the fit. With `overlay`, each mode's components share one panel."""
        return on_demand.explain.plot(self, overlay)

    def to_pandas(self, mode: int | str) -> Any:
        """That mode's factor as a DataFrame, with its labels as the index and a column for each component."""
        return on_demand.labelled.to_pandas(self, mode)

    def to_xarray(self) -> Any:
        """A Dataset of all its arrays, with the labels as coordinates."""
        return on_demand.labelled.to_xarray(self)

    def _repr_html_(self) -> str | None:
        return on_demand.summary.as_html(self)

    def _outcome(self) -> str:
        """For a repr."""
        if not self.is_ours or (self.fit is None and self.loss is None):
            return ""
        figure = f"loss {self.loss:.8g}" if self.fit is None else f"fit {self.fit:.6g}"
        return f", {figure}, {_ENDINGS.get(self.stop_reason or '', self.stop_reason)}"

    def _tell_of_new_labels(self, coords: NDArray[np.int64]) -> None:
        is_new = coords.reshape(len(coords), -1) == np.array(self.shape)[:, None]
        if count := np.count_nonzero(is_new.any(axis=0)):
            names = " or ".join(printable(self.labels.names[mode]) for mode in np.flatnonzero(is_new.any(axis=1)))
            log.warning(
                "%s of %s rows have a label of %s that the model has not seen, and get the value for a typical one",
                *(f"{count:,}", f"{is_new.shape[1]:,}", names),
            )

    def values_at(self, coords: NDArray[np.int64]) -> Matrix:
        """The model's own values, at 0-based cells whose modes come first. One past a mode's end is its mean row."""
        return over_cells(coords, self.factors, lambda mode: self.factors[mode].mean(axis=0), self._combined)

    def total(self, box: Iterable[Iterable[int]] | None = None, /, **by_name: Any) -> float:
        """The sum of the predictions over a box: by default everything, narrowed by keywords as for `Labels.box`."""
        check_boxes([cells := Box.whole(self.shape) if box is None else Box(box)], self.shape)
        cells, mean = cells.meet(self.labels.box(by_name)), self.to_mean()
        if not mean.curve:
            own = self._expanded([rows.sum(axis=0)[None] for rows in self._rows_in(cells)]).item()
            return mean.scale * (own + float(np.sum(self._baseline(cells.slices()))))
        if cells.cells > MAX_SUMMED_CELLS:
            raise InputError(
                f"under this model's loss a total visits every cell, up to {MAX_SUMMED_CELLS:,}, "
                f"and this box has {cells.cells:,}; narrow it"
            )
        return math.fsum(mean(self._expanded(self._rows_in(tile))).sum() for tile in tiles(cells, _TILE_CELLS))

    def to_mean(self) -> Mean:
        if self.mean or not self.is_ours:
            return Mean(self.mean)
        if self.report.get("needs_mean"):
            log.warning(
                "these are the model's own values, and not the data's means: it was fitted with a loss of your own, "
                "so set model.mean to the function from one to the other"
            )
        return loss_in_report(self.report.get("settings", {}).get("loss", "")).to_mean

    def _rows_in(self, box: Box) -> list[Matrix]:
        return [factor[rows] for factor, rows in zip(self.factors, box.slices(), strict=True)]

    def __getitem__(self, key: Any) -> Any:
        """The model's own values, by numpy's basic indexing. It needs room for the slice, not the tensor."""
        rows = [factor[index] for factor, index in zip(self.factors, self._for_each_mode(key), strict=True)]
        values = self._expanded([np.atleast_2d(some) for some in rows]).reshape([len(r) for r in rows if r.ndim == 2])
        if np.any(baseline := self._baseline(key)):
            values = values + baseline
        return values if values.ndim else float(values)

    def _baseline(self, key: Any) -> Any:
        """What is added to the values that the factors give at ``model[key]``."""
        return 0.0

    def indices_in(self, key: Any) -> tuple[range | int, ...]:
        """Those of each mode that ``model[key]`` has."""
        return tuple(range(length)[index] for length, index in zip(self.shape, self._for_each_mode(key), strict=True))

    def _for_each_mode(self, key: Any) -> list[Any]:
        given = list(key) if isinstance(key, tuple) else [key]
        gap = next((place for place, index in enumerate(given) if index is Ellipsis), len(given))
        given[gap : gap + 1] = [slice(None)] * (len(self.shape) - len(given) + (gap < len(given)))
        if len(given) != len(self.shape) or not all(map(_is_basic, given)):
            raise BadIndexError(
                f"expected an integer or a slice for up to {len(self.shape)} modes; predict takes arrays"
            )
        for mode, (length, index) in enumerate(zip(self.shape, given, strict=True)):
            try:
                range(length)[index]
            except (IndexError, TypeError, ValueError):
                raise BadIndexError(f"cannot take {index} of mode {mode}, whose length is {length:,}") from None
        return given

    def with_factors(self, factors: Sequence[Matrix]) -> Self:
        """With its report and its `mean`, but with no labels, variances, offsets or state of a stream."""
        new = {id(old): factor for old, factor in zip(self.factors, factors, strict=True)}
        kept = {
            name: array
            for name, array in self.arrays().items()
            if not name.startswith(("variance", "stream", "offsets"))
        }
        model = self.from_arrays({name: new.get(id(array), array) for name, array in kept.items()}, self.report)
        model.mean = self.mean
        return model

    __iter__ = None  # or Python would iterate by `__getitem__`

    def report_json(self) -> str:
        """A consumer's own figures may be numpy's."""
        return json.dumps(self.report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))

    def check_shape(self, shape: Shape, role: str) -> None:
        if self.shape != shape:
            raise InputError(f"{role} has shape {format_shape(self.shape)}, but the tensor has {format_shape(shape)}")


def over_cells(
    coords: NDArray[np.int64],
    matrices: Sequence[Matrix],
    new_row: Callable[[int], Matrix],
    combined: Callable[[Sequence[Matrix]], Matrix],
) -> Matrix:
    """Of each cell's rows of the `matrices`, a few cells at a time. A matrix's `new_row` comes after its last."""
    step = max(2**16 // max(matrix.shape[1] for matrix in matrices), 1)
    flat, values = coords.reshape(len(coords), -1), np.empty(coords.shape[1:])
    whole = [
        np.vstack([matrix, new_row(k)]) if indices.max(initial=0) == len(matrix) else matrix
        for k, (matrix, indices) in enumerate(zip(matrices, flat, strict=True))
    ]
    for start in range(0, values.size, step):
        rows = [matrix.take(indices[start : start + step], axis=0) for matrix, indices in zip(whole, flat, strict=True)]
        values.reshape(-1)[start : start + step] = combined(rows)
    return values


def _is_basic(index: object) -> bool:
    return isinstance(index, int | np.integer | slice) and not isinstance(index, bool)


def finite_array(values: ArrayLike, name: str) -> Matrix:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        raise InputError(f"a model's {name} must be finite real numbers")
    return read_only(array.astype(np.float64, copy=False))


def leading(column: Matrix, count: int) -> list[int]:
    """The indices of the largest entries in size, without those under a hundredth of the first."""
    sizes = np.abs(column)
    return [index for index in np.argsort(-sizes, kind="stable")[:count].tolist() if sizes[index] > sizes.max() / 100]


def held_elsewhere() -> ShmBridgeError:
    return ShmBridgeError("only proc 0 holds the factors; call x.broadcast(model) on every proc to copy them")


def numbered(arrays: Mapping[str, ArrayLike], prefix: str) -> list[ArrayLike]:
    """``prefix_0``, ``prefix_1`` and so on."""
    found: list[ArrayLike] = []
    while (name := f"{prefix}_{len(found)}") in arrays:
        found.append(arrays[name])
    return found
