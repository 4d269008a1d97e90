"""Hold a CP model of which no proc has the whole. Each has a *stripe* of every factor: an equal run of its rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.models.families import family_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Labels, Matrix, Model, Shape
from shmbridge.tensor.models.cp import column_moments, standard_form
from shmbridge.tensor.models.fitted import finite_array
from shmbridge.tensor.part import read_only
from shmbridge.tensor.passes import by_chunks, inner_products, mapped_by_chunks, summed_by_chunks

AnyFitted = TypeVar("AnyFitted", bound=Fitted)
Span = tuple[int, int]  # a half-open range of rows


def stripe_of(length: int, team: Team, proc: int | None = None) -> Span:
    """Return which of `length` rows are in the stripe of `proc`, or by default in this proc's."""
    if proc is None:
        proc = team.proc
    return length * proc // team.size, length * (proc + 1) // team.size


def _all_stripes(length: int, team: Team) -> list[Span]:
    return [stripe_of(length, team, proc) for proc in range(team.size)]


def own_stripe(matrix: Matrix | None, team: Team) -> Matrix:
    """Return this proc's stripe of proc 0's `matrix`. The other procs pass None. This is collective."""
    if matrix is None:
        return team.scatter([])
    return team.scatter([matrix[start:stop] for start, stop in _all_stripes(len(matrix), team)])


def summed_in_stripes(team: Team, length: int, indices: NDArray[np.int64], rows: Matrix) -> Matrix:
    """Sum the `rows` of all procs into a matrix with `length` rows, and return this proc's stripe of it.

    ``rows[j]`` is added to row ``indices[j]``, and the indices must ascend. The result may be `rows` itself. This is
    collective.
    """
    if team.size == 1 and indices.size == length and rows.flags.c_contiguous:
        return rows
    starts = [start for start, _ in _all_stripes(length, team)]
    cuts = np.searchsorted(indices, starts[1:])
    sent = {}
    for proc, (its_indices, its_rows) in enumerate(zip(np.split(indices, cuts), np.split(rows, cuts), strict=True)):
        if its_indices.size:
            sent[proc] = its_indices, its_rows
    start, stop = stripe_of(length, team)
    stripe = np.zeros((stop - start, *rows.shape[1:]))
    for received_indices, received_rows in team.swap(sent).values():
        _add_rows(stripe, received_indices - start, received_rows)
    return stripe


def _add_rows(matrix: Matrix, indices: NDArray[np.int64], rows: Matrix) -> None:
    """Add the `rows` to those of the `matrix` at these distinct `indices`."""

    def add(chunk: slice) -> None:
        matrix[indices[chunk]] += rows[chunk]

    by_chunks(add, (len(rows), math.prod(rows.shape[1:])))


def rows_from_stripes(team: Team, length: int, stripe: Matrix, spans: Sequence[Span]) -> list[Matrix]:
    """Return the rows in each of this proc's `spans` of a matrix with `length` rows, of which each proc has a `stripe`.

    This is collective, and the procs may ask for different spans.
    """
    if team.size == 1:
        return [stripe[start:stop] for start, stop in spans]
    stripe_spans = _all_stripes(length, team)
    sent = []
    for proc, its_spans in enumerate(team.gather_all(spans)):
        for span in its_spans:
            if rows := _overlap(stripe_spans[team.proc], span):
                sent.append((proc, np.ascontiguousarray(stripe[rows])))
    results = [np.empty((stop - start, *stripe.shape[1:])) for start, stop in spans]
    received = []
    for result, span in zip(results, spans, strict=True):
        for proc, its_stripe in enumerate(stripe_spans):
            if rows := _overlap(span, its_stripe):
                received.append((proc, result[rows]))
    team.trade(sent, received)
    return results


def rows_at(team: Team, length: int, stripe: Matrix, indices: NDArray[np.int64]) -> Matrix:
    """Return the rows at these `indices` of a matrix with `length` rows, of which each proc has a `stripe`.

    This is collective, and all procs must ask for the same indices.
    """
    start, stop = stripe_of(length, team)
    is_own = (start <= indices) & (indices < stop)
    own = np.zeros((indices.size, *stripe.shape[1:]))
    own[is_own] = stripe[indices[is_own] - start]
    return team.sum(own)


def _overlap(span: Span, other: Span) -> slice | None:
    """Return the rows that two spans have in common, counted from the start of the first, or None if they have none."""
    origin, end = span
    other_start, other_stop = other
    start = max(origin, other_start)
    stop = min(end, other_stop)
    return slice(start - origin, stop - origin) if start < stop else None


class Striped(Model):
    """A Striped is a CP model of whose arrays with a row for each index each proc holds only its own stripes.

    Making one is collective, and so is whatever involves its factors. Only proc 0 has any labels and `stream_state`.
    """

    def __init__(
        self, team: Team, shape: Shape, weights: Matrix, stripes: Iterable[Matrix], variances: Iterable[Matrix] = ()
    ) -> None:
        super().__init__(weights, None)
        self.team = team
        self._shape = shape
        self.labels = Labels(shape)
        self.noise_stripes: list[Matrix] = []  # of `slice_noise`
        self.origins = np.arange(self.rank)  # the column that each component had before it was put in the standard form
        with team.together():
            self.stripes = [finite_array(stripe, "factors") for stripe in stripes]
            self.variance_stripes = [finite_array(stripe, "variances") for stripe in variances]

    @classmethod
    def of(cls, model: Model | None, team: Team) -> "Striped | None":
        """Scatter proc 0's `model` in stripes, or return None if proc 0 has none. The other procs pass None.

        A model that is in stripes already is returned as it is, and must be given on every proc.
        """
        if isinstance(model, Striped):
            return model
        outline = team.broadcast(None if model is None else (model.shape, model.weights))
        if outline is None:
            return cast(Striped | None, model)
        shape, weights = outline
        stripes = [own_stripe(None if model is None else model.factors[mode], team) for mode in range(len(shape))]
        striped = cls(team, shape, weights, stripes)
        if model is not None:
            _copy_description(model, striped)
            striped.labels = model.labels
        return striped

    @classmethod
    def standard(
        cls, team: Team, shape: Shape, scale: Any, stripes: list[Matrix], variances: list[Matrix]
    ) -> "Striped":
        """Return the model with the weights `scale` and these factors, in the standard form.

        That has unit columns, fixed signs, and the largest weight first. The arrays are changed in place, and kept.
        """
        moments = team.sum(np.array([summed_by_chunks(column_moments, stripe) for stripe in stripes]))
        weights, order, column_scales = team.broadcast(standard_form(moments, scale))
        for stripe, scales in zip(stripes, column_scales, strict=True):
            _scale_and_reorder(stripe, scales, order)
        for stripe, scales in zip(variances, column_scales, strict=False):  # there may be none
            _scale_and_reorder(stripe, scales**2, order)
        model = cls(team, shape, weights[order], stripes, variances)
        model.origins = order
        return model

    @property
    def shape(self) -> Shape:
        return self._shape

    def normalized(self) -> Model:
        """Return the model itself, since a solver makes its striped models in the standard form."""
        return self

    def products(self, other: Model) -> Matrix:
        """Return, for each mode, the inner products of this model's columns with those of another striped model."""
        other_stripes = cast(Striped, other).stripes
        return self.summed(lambda mode, stripe: inner_products(stripe, other_stripes[mode]))

    def summed(self, of_stripe: Callable[[int, Matrix], Any]) -> Matrix:
        """Return, for each mode, the sum over the procs of ``of_stripe(mode, stripe)``."""
        own = np.array([of_stripe(mode, stripe) for mode, stripe in enumerate(self.stripes)], float)
        return self.team.broadcast(self.team.sum(own))  # so that all procs have the very same numbers

    def peaks(self) -> Matrix:
        """Return the largest magnitude in each column of each factor (modes x rank)."""
        own = [np.maximum(stripe.max(axis=0, initial=0), -stripe.min(axis=0, initial=0)) for stripe in self.stripes]
        return np.asarray(np.max(self.team.gather_all(own), axis=0))

    def first(self, rank: int) -> "Striped":
        """Return the model of the first `rank` components, without variances, labels or a report."""
        return Striped(self.team, self.shape, self.weights[:rank], [stripe[:, :rank] for stripe in self.stripes])

    def by_name(self) -> dict[str, tuple[int, Matrix]]:
        """Return each striped array's whole length and this proc's stripe, under its name in files and segments."""
        arrays = {}
        for kind, stripes in (
            ("factor", self.stripes),
            ("variance", self.variance_stripes),
            ("noise", self.noise_stripes),
        ):
            for mode, stripe in enumerate(stripes):
                arrays[f"{kind}_{mode}"] = self.shape[mode], stripe
        return arrays

    def whole_shapes(self) -> dict[str, Shape]:
        """Return the shape that each array of `by_name` has as a whole."""
        return {name: (length, *stripe.shape[1:]) for name, (length, stripe) in self.by_name().items()}

    def gathered(self) -> Model:
        """Return the whole model on proc 0, and on the other procs a model without factors or labels."""
        factors = self._gathered_matrices(self.stripes)
        variances = self._gathered_matrices(self.variance_stripes)
        slice_noise = self._gathered_matrices(self.noise_stripes)
        if self.team.proc == 0:
            model = Model(self.weights, factors, variances=variances)
            model.slice_noise = tuple(map(read_only, slice_noise))
            model.gaps = self.gaps
            model.labels = self.labels
        else:
            model = Model(self.weights, None)
        _copy_description(self, model)
        return model

    def _gathered_matrices(self, stripes: list[Matrix]) -> list[Matrix]:
        """Return the whole matrix of each mode's stripe on proc 0, and matrices without rows on the other procs."""
        matrices = []
        for mode, stripe in enumerate(stripes):
            length = self.shape[mode]
            wanted = (0, length) if self.team.proc == 0 else (0, 0)
            matrices += rows_from_stripes(self.team, length, stripe, [wanted])
        return matrices


def distributed(model: Fitted | None, team: Team) -> Fitted | None:
    """Return proc 0's `model`, if it has one, as a fit on `team` would have left it. This is collective.

    A CP model is in stripes. Any other keeps its arrays on proc 0, and the other procs get an empty one of its family.
    """
    if isinstance(model, Striped):
        return model
    model_type = team.broadcast(None if model is None else family_of(model).model_type)
    if model_type is None:
        return None
    if issubclass(model_type, Model):
        return Striped.of(cast(Model | None, model), team)
    return model if team.proc == 0 else cast(Fitted, model_type(None))


def gathered(model: AnyFitted) -> AnyFitted:
    """Return any model with its arrays on proc 0, where only a striped one does not have them. This is collective."""
    return cast(AnyFitted, model.gathered()) if isinstance(model, Striped) else model


def _scale_and_reorder(stripe: Matrix, scales: Matrix, order: NDArray[np.intp]) -> None:
    """Multiply the columns by `scales` and then put them in `order`, in place and a few rows at a time."""
    mapped_by_chunks(lambda rows: (rows * scales).take(order, axis=1), stripe, stripe)


def _copy_description(source: Model, target: Model) -> None:
    """Give `target` what `source` has apart from its arrays and its labels."""
    target.report = source.report
    target.mean = source.mean
    target.stream_state = source.stream_state
