"""This module has the CP model, and the standard form in which the solvers return one."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_shape, format_shape
from shmbridge.tensor.boxes.ranges import Ranges, are_inside
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.models.diagnostics import Diagnostics
from shmbridge.tensor.models.fitted import Fitted, Matrix, evaluate_cells, finite_array, held_elsewhere, numbered
from shmbridge.tensor.models.uneven_noise import column_sums, corrected_variances
from shmbridge.tensor.part import read_only

CP = "CP"  # The name of this family of models.

# These lists of a report follow the order of the components.
_LISTS_BY_COMPONENT = "component_explained", "component_agreement", "component_determined", "component_shares"

# Columns lean equally if their leanings agree to this many decimals, so that rounding does not decide a sign.
_LEANING_DECIMALS = 9
# This decides between equal leanings. It is smaller than their last decimal, so it reorders no others.
_TIE_BREAKER = 1e-10


class Model(Fitted):
    """A Model is a CP model: a weighted sum of outer products of vectors, each of which is called a component.

    With three modes, whose factors are A, B and C, its value at a cell is

        m[i, j, k] = sum over r of weights[r] * A[i, r] * B[j, r] * C[k, r]

    Its arrays are read-only. Beside what every `Fitted` has, it has these attributes:

    - `weights` has a number for each component.
    - `variances` has the variance of each entry of each factor, after a fit with the prior for missing cells.
      Otherwise it is empty.
    - `slice_noise` has a vector for each mode, with the variance of the noise in each slice over that in the whole
      tensor. It is empty if the fit did not measure that.
    - `gaps` are the boxes of missing cells in which intervals are widened, as boxes x modes x (start, stop), or None.
    - `offsets` are the means that a fit with `center` took from the data, or None. They are added to the model's
      values, and have the tensor's shape but for a length of 1 in the centred mode.
    - `stream_state` has the bytes from which the stream that made the model can go on, or is empty.
    """

    stream_state = b""
    offsets: Matrix | None = None
    slice_noise: tuple[Matrix, ...] = ()
    gaps: Ranges | None = None

    def __init__(
        self,
        weights: ArrayLike,
        factors: Iterable[ArrayLike] | None,
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
        variances: Iterable[ArrayLike] = (),
    ) -> None:
        """Make a model from R `weights`, and `factors` that have a row for each index of their mode and R columns.

        `labels` has a list of labels or None for each mode, or is a dict of those by the modes' names. `report` may
        hold any figures that JSON can. `variances`, if given, are shaped like the factors. `factors` is None only on
        a proc that does not hold them.

        Arrays of float64 are shared, and not copied. An InputError is raised if shapes disagree or a number is not
        finite.
        """
        self.weights = finite_array(weights, "weights")
        if self.weights.ndim != 1 or not self.weights.size:
            raise InputError(f"a model's weights must be a non-empty vector, found shape {self.weights.shape}")
        self._factors: tuple[Matrix, ...] | None = None
        if factors is not None:
            self._factors = tuple(finite_array(factor, "factors") for factor in factors)
            self._check_factors()
            self.labels = Labels.of(checked_shape(self.shape), labels)
        self.variances = tuple(finite_array(matrix, "variances") for matrix in variances)
        if self.variances:
            self._check_variances()
        self.report = dict(report or {})
        self._diagnosis: dict[str, Any] = {}  # Diagnostics that replace the report's. See `diagnosed`.

    def _check_factors(self) -> None:
        for mode, factor in enumerate(self.factors):
            if factor.ndim != 2 or factor.shape[1] != self.rank:
                raise InputError(f"factor {mode} needs one column per weight ({self.rank}), found {factor.shape}")

    def _check_variances(self) -> None:
        shapes = [matrix.shape for matrix in self.variances]
        factor_shapes = [factor.shape for factor in self._factors or ()]
        if shapes != factor_shapes or any(matrix.min() < 0 for matrix in self.variances):
            raise InputError("a model's variances have the shapes of its factors, and are not negative")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        """Return the model that has these arrays, which are named as `arrays` names them."""
        factors = numbered(arrays, "factor")
        if "weights" not in arrays or not factors:
            raise InputError(f"a model needs the arrays weights, factor_0, factor_1, ...; found {list(arrays)!r:.200}")
        model = cls(arrays["weights"], factors, report=report, variances=numbered(arrays, "variance"))
        model.stream_state = np.asarray(arrays["stream_state"]).tobytes() if "stream_state" in arrays else b""
        model.slice_noise = _checked_slice_noise(numbered(arrays, "noise"), model.shape)
        if "gaps" in arrays:
            model.gaps = _checked_gaps(arrays["gaps"], model.shape)
        if "offsets" in arrays:
            # A segment merges the axes of an array that has many, so the centred mode has to tell the shape.
            centred_mode = int(np.ravel(arrays.get("offsets_mode", 0))[0])
            shape = Box.whole(model.shape).with_range(centred_mode, 0, 1).lengths
            model.offsets = finite_array(np.reshape(arrays["offsets"], shape), "offsets")
        return model

    def arrays(self) -> dict[str, Matrix]:
        """Return the model's arrays by name: ``weights``, then ``factor_0``, ``factor_1`` and so on.

        A model may also have ``gaps``, ``variance_0`` and so on, ``noise_0`` and so on, ``offsets``, ``offsets_mode``
        and ``stream_state``.
        """
        arrays = self.small_arrays()
        arrays |= {f"factor_{mode}": factor for mode, factor in enumerate(self.factors)}
        arrays |= {f"variance_{mode}": matrix for mode, matrix in enumerate(self.variances)}
        arrays |= {f"noise_{mode}": vector for mode, vector in enumerate(self.slice_noise)}
        if self.offsets is not None:
            arrays["offsets"] = self.offsets
            arrays["offsets_mode"] = np.array([self.centred_mode])
        if self.stream_state:
            arrays["stream_state"] = np.frombuffer(self.stream_state, np.uint8)
        return arrays

    def small_arrays(self) -> dict[str, Any]:
        """Return those of the `arrays` that every proc holds whole: the weights, and any gaps."""
        arrays: dict[str, Any] = {"weights": self.weights}
        if self.gaps is not None:
            arrays["gaps"] = self.gaps
        return arrays

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """Return a matrix for each mode, with a row for each index and a column for each component."""
        if self._factors is None:
            raise held_elsewhere()
        return self._factors

    @property
    def rank(self) -> int:
        """Return the number of components."""
        return self.weights.size

    @property
    def centred_mode(self) -> int | None:
        """Return the number of the mode over which the `offsets` are means, or None if there are no offsets."""
        if self.offsets is None:
            return None
        return int(np.argmax(np.not_equal(self.offsets.shape, self.shape)))

    @property
    def diagnostics(self) -> Diagnostics | None:
        """Return how well the model describes its data, or None if its fit did not measure that.

        `shmbridge.diagnose` measures the same for any CP model and its data.
        """
        figures = self._diagnosis or (self.report if self.is_ours else {})
        return Diagnostics(self, figures) if "explained" in figures else None

    def diagnosed(self, figures: Mapping[str, Any]) -> "Model":
        """Return a copy whose `diagnostics` come from these `figures`, and not from the report."""
        model = copy.copy(self)
        model._diagnosis = dict(figures)
        return model

    def rearranged(self, modes: Sequence[int], factors: Sequence[Matrix]) -> "Model":
        """Return a model with these weights and other `factors`. The order of the `modes` is nothing to the weights."""
        return Model(self.weights, factors)

    def products(self, other: "Model") -> Matrix:
        """Return the inner products of this model's columns with the `other`'s, as modes x rank x the other's rank."""
        return np.array([ours.T @ theirs for ours, theirs in zip(self.factors, other.factors, strict=True)])

    def normalized(self) -> "Model":
        """Return a model of the same tensor, in the form in which the solvers return one.

        Its columns have norm 1. Its weights are not negative, and the largest is first. Each column a leans positive,
        which means that the sum of a |a| is not negative. Signs flip in pairs, so the column of a component that
        leans least may stay negative.
        """
        # Each column is first divided by its largest entry, so that its squares neither overflow nor vanish.
        peaks = np.array([np.abs(factor).max(axis=0) for factor in self.factors])
        divisors = np.where(peaks > 0, peaks, 1)
        bounded = [factor / divisor for factor, divisor in zip(self.factors, divisors, strict=True)]
        moments = np.array([column_moments(factor) for factor in bounded])
        weights, order, scales = standard_form(moments, self.weights * peaks.prod(axis=0))

        factors = [(factor * scale)[:, order] for factor, scale in zip(bounded, scales, strict=True)]
        whole_scales = scales / divisors
        variances = [(matrix * whole_scales[mode] ** 2)[:, order] for mode, matrix in enumerate(self.variances)]
        report = reordered(self.report, order) if self.is_ours else self.report
        model = Model(weights[order], factors, report=report, labels=self.labels, variances=variances)
        model.mean = self.mean
        model.offsets = self.offsets
        model.slice_noise = self.slice_noise
        model.gaps = self.gaps
        model.stream_state = self.stream_state
        model._diagnosis = self._diagnosis
        return model

    def values_at(self, coords: NDArray[np.int64]) -> Matrix:
        """Return the model's own values, with any offsets, at the cells whose indices in mode k are ``coords[k]``.

        Indices count from 0. One that equals its mode's length stands for a new label, and gets the mean row.
        """
        values = super().values_at(coords)
        return values if self.offsets is None else np.asarray(values + self._by_fiber(self.offsets, coords))

    def _by_fiber(self, table: Matrix, coords: NDArray[np.int64]) -> Matrix:
        """Return each cell's entry of a `table` that is shaped like the offsets. A new index gets its mode's mean."""
        positions = []
        for mode, (indices, length) in enumerate(zip(coords, self.shape, strict=True)):
            if table.shape[mode] == 1:  # all indices share this one entry
                positions.append(np.zeros_like(indices))
                continue
            if indices.max(initial=0) == length:
                table = np.concatenate([table, table.mean(axis=mode, keepdims=True)], axis=mode)
            positions.append(indices)
        return np.asarray(table[tuple(positions)])

    def _offsets_in(self, key: Any) -> Any:
        return 0.0 if self.offsets is None else np.broadcast_to(self.offsets, self.shape)[key]

    def _values_from_rows(self, rows: Sequence[Matrix], /) -> Matrix:
        return np.asarray(math.prod(rows) @ self.weights)

    def _values_on_grid(self, rows: Sequence[Matrix], /) -> Matrix:
        # The values are L R', where L and R are the Khatri-Rao products of the first modes and of the others.
        # The modes are split where L and R together are smallest.
        lengths = list(map(len, rows))
        split = min(range(len(rows)), key=lambda mode: math.prod(lengths[:mode]) + math.prod(lengths[mode:]))
        # The result is allocated first, so that a grid too large for memory fails at once.
        values = np.empty((math.prod(lengths[:split]), math.prod(lengths[split:])))
        left = khatri_rao(rows[:split], self.weights)
        right = khatri_rao(rows[split:], np.ones(self.rank))
        return np.matmul(left, right.T, out=values)

    def _deviation_at(self, coords: NDArray[np.int64]) -> Matrix:
        """Return the standard deviation of the model's value at each cell, from its factors and its offsets.

        The factors' entries are taken to be independent. If a cell's entry in mode k and column r has the mean a_kr
        and the variance v_kr, and the weights are w_r, the factors give the cell the variance

            sum over r of w_r^2 (product over k of (a_kr^2 + v_kr) - product over k of a_kr^2)

        An entry for a new label varies as its whole column does.
        """
        variances = self.variances or [np.zeros_like(factor) for factor in self.factors]
        if self.variances and self.slice_noise:
            variances = corrected_variances(self.variances, self.slice_noise, self._noise_by_column())
        # In each of these matrices, the first R columns hold a^2, and the last R hold a^2 + v.
        moments = []
        for factor, variance in zip(self.factors, variances, strict=True):
            moments.append(np.hstack([factor * factor, factor * factor + variance]))
        largest_weight = np.abs(self.weights).max() or 1.0  # this is divided out, or the squares could overflow

        def row_for_new_label(mode: int) -> Matrix:
            squared_means = self.factors[mode].mean(axis=0) ** 2
            mean_squares = moments[mode][:, self.rank :].mean(axis=0)
            return np.append(squared_means, mean_squares)

        def cell_variances(rows: Sequence[Matrix]) -> Matrix:
            squared_means, mean_squares = np.hsplit(np.prod(rows, axis=0), 2)
            return np.asarray((mean_squares - squared_means).clip(0) @ (self.weights / largest_weight) ** 2)

        from_factors = largest_weight * np.sqrt(evaluate_cells(coords, moments, row_for_new_label, cell_variances))
        return np.asarray(np.hypot(from_factors, self._offset_deviation_at(coords)))

    def _noise_by_column(self) -> Matrix:
        """Return each mode's `column_sums`, for the factors as they were fitted."""
        factors = list(self.factors)
        if scale := self.scale:
            factors[scale.mode] = factors[scale.mode] * (scale.sizes.max() / scale.sizes[:, None])
        return np.array(list(map(column_sums, factors, self.slice_noise)))

    def _offset_deviation_at(self, coords: NDArray[np.int64]) -> Matrix | float:
        """Return, for each cell, the standard deviation of the offsets over the modes in which its label is new."""
        if self.offsets is None or not self._mark_new_labels(coords).any():
            return 0.0
        centred = self.offsets - self.offsets.mean()  # a large mean would cancel the digits of the variance
        variances = self._by_fiber(centred**2, coords) - self._by_fiber(centred, coords) ** 2
        return np.asarray(np.sqrt(np.maximum(variances, 0)))

    def _relative_noise_at(self, coords: NDArray[np.int64]) -> Matrix | float:
        """Return the root of the product of the `slice_noise` of each cell's slices. That of a new label is 1."""
        by_mode = (np.append(noise, 1.0)[indices] for noise, indices in zip(self.slice_noise, coords, strict=False))
        return np.asarray(np.sqrt(math.prod(by_mode)))

    def _widening_at(self, coords: NDArray[np.int64]) -> Matrix | float:
        if self.gaps is None:
            return 1.0
        is_in_gap = are_inside(self.gaps, coords.reshape(len(coords), -1)).reshape(coords.shape[1:])
        return np.where(is_in_gap, self.report.get("gap_widening", 1.0), 1.0)

    def __repr__(self) -> str:
        where = "held by proc 0" if self._factors is None else format_shape(self.shape)
        return f"<Model of rank {self.rank}, {where}{self._outcome()}>"


def _checked_slice_noise(given: Sequence[ArrayLike], shape: Shape) -> tuple[Matrix, ...]:
    """Return the vectors of `Model.slice_noise`, or refuse them unless they suit a model of this `shape`."""
    vectors = tuple(finite_array(vector, "noise") for vector in given)
    has_shape = [vector.shape for vector in vectors] == [(length,) for length in shape]
    if vectors and not (has_shape and all(vector.min() >= 0 for vector in vectors)):
        raise InputError("a model's noise has a number for each index of each mode, and is not negative")
    return vectors


def _checked_gaps(given: ArrayLike, shape: Shape) -> Ranges:
    """Return the ranges of `Model.gaps`, or refuse them unless they suit a model of this `shape`."""
    gaps = np.asarray(given)
    if gaps.dtype.kind not in "iu" or gaps.shape[1:] != (len(shape), 2):
        raise InputError(f"a model's gaps are boxes x {len(shape)} x 2 integers, found {gaps.dtype} of {gaps.shape}")
    return read_only(gaps.astype(np.int64, copy=False))


def khatri_rao(factors: Iterable[NDArray[Any]], weights: Matrix) -> Matrix:
    """Return the Khatri-Rao product of the factors, with its columns multiplied by the `weights`.

    For factors A and B, the row for (i, j) is ``weights * A[i] * B[j]``. The last factor's index varies fastest.
    """
    product = weights[None]
    for factor in factors:
        product = (product[:, None] * factor).reshape(-1, weights.size)
    return product


def reordered(report: Mapping[str, Any], order: NDArray[np.intp]) -> dict[str, Any]:
    """Return a model's report for its components in this `order`."""
    lists = {key: report[key] for key in _LISTS_BY_COMPONENT if np.shape(report.get(key, ())) == order.shape}
    return {**report, **{key: [items[old] for old in order] for key, items in lists.items()}}


def column_moments(rows: Matrix) -> Matrix:
    """Return two rows, with the sums of a^2 and of a |a| down each column a. Both add up over pieces of a factor."""
    squares = np.einsum("ir,ir->r", rows, rows)
    signed_squares = np.einsum("ir,ir->r", rows, np.abs(rows))
    return np.array([squares, signed_squares])


def standard_form(moments: Matrix, weights: ArrayLike) -> tuple[Matrix, NDArray[np.intp], Matrix]:
    """Return how to bring a model to the form of `Model.normalized`, given each mode's `column_moments`.

    The results are the new weights, the order of the components by falling weight, and the number by which to
    multiply each column of each mode. The weights and those numbers are still in the components' old order.

    A column's leaning is sum(a |a|) / sum(a^2), from -1 to 1. Every column is given the sign that makes it positive.
    If the weight is then negative, the column that leans least is flipped. Among equals, one that was negative is
    chosen, so that a factor without negative entries gets none.
    """
    squares = moments[:, 0]
    signed_squares = moments[:, 1]
    divisors = np.where(squares > 0, squares, 1)
    leanings = signed_squares / divisors
    signs = np.where(leanings < 0, -1, 1)
    signed_weights = np.sqrt(squares).prod(axis=0) * weights * signs.prod(axis=0)

    strengths = np.abs(leanings).round(_LEANING_DECIMALS) - np.where(leanings < 0, _TIE_BREAKER, 0)
    weakest_modes = strengths.argmin(axis=0)
    negative = np.flatnonzero(signed_weights < 0)
    signs[weakest_modes[negative], negative] *= -1

    new_weights = np.abs(signed_weights)
    return new_weights, np.argsort(-new_weights, kind="stable"), signs / np.sqrt(divisors)
