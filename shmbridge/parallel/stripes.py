"""A CP model that no proc holds whole. Each has a stripe of every factor: an equal run of its rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Labels, Matrix, Model, Shape
from shmbridge.tensor.models.cp import column_moments, standard_form
from shmbridge.tensor.models.fitted import finite_array

F = TypeVar("F", bound=Fitted)
Span = tuple[int, int]

_CHUNK = 1 << 16  # entries


def stripe_of(length: int, team: Team, proc: int | None = None) -> Span:
    proc = team.proc if proc is None else proc
    return length * proc // team.size, length * (proc + 1) // team.size


def summed_in_stripes(team: Team, length: int, indices: NDArray[np.int64], rows: Matrix) -> Matrix:
    """This proc's stripe of the sum of the `rows` that each has for its ascending `indices`; perhaps `rows` itself."""
    if team.size == 1 and indices.size == length:
        return rows
    edges = np.searchsorted(indices, [stripe_of(length, team, proc)[0] for proc in range(1, team.size)])
    pieces = enumerate(zip(np.split(indices, edges), np.split(rows, edges), strict=True))
    start, stop = stripe_of(length, team)
    stripe = np.zeros((stop - start, *rows.shape[1:]))
    for where, values in team.swap({proc: piece for proc, piece in pieces if piece[0].size}).values():
        for first in range(0, where.size, _CHUNK):
            stripe[where[first : first + _CHUNK] - start] += values[first : first + _CHUNK]
    return stripe


def rows_from_stripes(team: Team, length: int, stripe: Matrix, spans: Sequence[Span]) -> list[Matrix]:
    """The rows in each of this proc's `spans`."""
    start, stop = stripe_of(length, team)
    if team.size == 1:
        return [stripe[slice(*span)] for span in spans]
    sent = [
        (proc, np.ascontiguousarray(stripe[max(first, start) - start : min(last, stop) - start]))
        for proc, theirs in enumerate(team.gather_all(spans))
        for first, last in theirs
        if max(first, start) < min(last, stop)
    ]
    results = [np.empty((last - first, *stripe.shape[1:])) for first, last in spans]
    received = [
        (proc, result[max(low - first, 0) : min(high, last) - first])
        for result, (first, last) in zip(results, spans, strict=True)
        for proc, (low, high) in enumerate(stripe_of(length, team, proc) for proc in range(team.size))
        if max(first, low) < min(last, high)
    ]
    team.trade(sent, received)
    return results


class Striped(Model):
    """Whatever involves its factors is collective. Only proc 0 has any labels and `stream_state`."""

    def __init__(
        self, team: Team, shape: Shape, weights: Matrix, stripes: Iterable[Matrix], variances: Iterable[Matrix] = ()
    ) -> None:
        super().__init__(weights, None)
        self.team, self._shape, self.labels = team, shape, Labels(shape)
        with team.together():
            self.stripes = [finite_array(stripe, "factors") for stripe in stripes]
            self.variance_stripes = [finite_array(stripe, "variances") for stripe in variances]

    @classmethod
    def of(cls, model: Model | None, team: Team) -> "Striped | None":
        """Of proc 0's `model`, if it has one."""
        if isinstance(model, Striped) or not (head := team.broadcast(model and (model.shape, model.weights))):
            return cast(Striped | None, model)
        shape, weights = head
        stripes = []
        for mode, length in enumerate(shape):
            spans = (stripe_of(length, team, proc) for proc in range(team.size))
            stripes.append(team.scatter([model.factors[mode][slice(*span)] for span in spans] if model else []))
        striped = cls(team, shape, weights, stripes)
        return _described_as(striped, model) if model else striped

    @classmethod
    def standard(
        cls, team: Team, shape: Shape, scale: Any, stripes: list[Matrix], variances: list[Matrix]
    ) -> "Striped":
        """With unit columns, fixed signs, and the largest weight first. It takes the arrays over."""
        moments = team.sum(np.array(list(map(column_moments, stripes))))
        weights, order, scales = team.broadcast(standard_form(moments, scale))
        step = max(_CHUNK // order.size, 1)
        for stripe, by in [*zip(stripes, scales, strict=True), *zip(variances, scales**2, strict=False)]:
            for rows in (stripe[first : first + step] for first in range(0, len(stripe), step)):
                rows[:] = (rows * by).take(order, axis=1)
        return cls(team, shape, weights[order], stripes, variances)

    @property
    def shape(self) -> Shape:
        return self._shape

    def normalized(self) -> Model:
        """Those that a solver makes are so already."""
        return self

    def products(self, other: Model) -> Matrix:
        return self.summed(lambda mode, stripe: stripe.T @ cast(Striped, other).stripes[mode])

    def summed(self, of_stripe: Callable[[int, Matrix], Any]) -> Matrix:
        """For each mode, over all of its rows. Every proc gets the very same numbers."""
        own = np.array([of_stripe(mode, stripe) for mode, stripe in enumerate(self.stripes)], float)
        return self.team.broadcast(self.team.sum(own))

    def peaks(self) -> Matrix:
        """The largest magnitude in each column, by mode."""
        own = [np.maximum(s.max(axis=0, initial=0), -s.min(axis=0, initial=0)) for s in self.stripes]
        return np.asarray(np.max(self.team.gather_all(own), axis=0))

    def first(self, rank: int) -> "Striped":
        return Striped(self.team, self.shape, self.weights[:rank], [stripe[:, :rank] for stripe in self.stripes])

    def by_name(self) -> dict[str, tuple[int, Matrix]]:
        """The arrays that are striped, under the names that files and segments give them, with their lengths."""
        both = {"factor": self.stripes, "variance": self.variance_stripes}
        return {f"{name}_{k}": (self.shape[k], each) for name, some in both.items() for k, each in enumerate(some)}

    def gathered(self) -> Model:
        """With its arrays on proc 0."""
        team = self.team
        factors, variances = (
            [
                rows_from_stripes(team, length, stripe, [(0, length * (team.proc == 0))])[0]
                for length, stripe in zip(self.shape, some, strict=False)
            ]
            for some in (self.stripes, self.variance_stripes)
        )
        if team.proc:
            return _described_as(Model(self.weights, None), self, has_labels=False)
        return _described_as(Model(self.weights, factors, variances=variances), self)


def gathered(model: F) -> F:
    """Collective. Any model, with its arrays on proc 0."""
    return cast(F, model.gathered()) if isinstance(model, Striped) else model


M = TypeVar("M", bound=Model)


def _described_as(model: M, source: Model, has_labels: bool = True) -> M:
    model.report, model.mean, model.stream_state = source.report, source.mean, source.stream_state
    if has_labels:
        model.labels = source.labels
    return model
