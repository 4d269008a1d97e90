"""What the CP methods that pass over all of the data share: factors, survey, products and exchanges."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.survey import Survey, survey
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Matrix, Model


class Point(NamedTuple):
    """Factors with weights of 1, by each mode's owned rows, and what one pass over the data says of them."""

    rows: Sequence[Matrix]
    moments: Matrix
    value: float  # Σ (m - x)², or Σ m - x log m, over the cells that count
    gradient: list[Matrix]


class Workspace:
    """For least squares or the Poisson losses, whose products are of the data over the model. Every call is collective.

    The factors fit the data times `data.scale`. A proc updates the rows that it has `owned`, and then shares them.
    """

    def __init__(self, task: Task[Options], data: Survey | None = None) -> None:
        """`data` is from another workspace of the same tensor."""
        tensor, options, engine = task.tensor, task.options, task.engine
        self.team, self.modes, self._loss = tensor.team, range(len(tensor.shape)), options.loss
        self._is_poisson = not options.loss.is_least_squares
        assert options.loss.built_in and options.loss.name in ("gaussian", "poisson", "zero-truncated-poisson")
        self.factors = factors = Factors(tensor, tensor.reach(), options.rank, options.dtype, options.memory, engine)
        self.data = data = data or survey(tensor, factors.layout, options.loss, engine.threads)
        self.mttkrp = engine.mttkrp(tensor, factors, data, self._is_poisson)
        self._routes = [factors.exchange(mode, data.solved, self.mttkrp.dtype) for mode in self.modes]
        self.owned, self.guests = [each.owned for each in self._routes], [each.guests for each in self._routes]
        # Of the entries in the stack, with the learned prior. Each proc has those of the rows that it owns.
        self.variances: Any = factors.variances() if task.learns_prior else None
        self.observed = None
        if tensor.mask:
            self.observed = Observed(tensor, factors, data.solved, not self._is_poisson, engine.threads, self.variances)

    def multiply(self, mode: int, weights: Matrix | None = None) -> Matrix:
        """The MTTKRP, with its totals at the rows' owners. Returns as `Mttkrp` does."""
        logs = self.mttkrp(mode, weights)
        self._routes[mode].sum_at_owners(self.mttkrp.sums[mode])
        return logs

    def take_mttkrp(self, mode: int) -> Matrix:
        """Return the owned rows of the last `multiply`, and clear its sums for the next."""
        return self.factors.rows_on_host(self.mttkrp.sums[mode], self.owned[mode], drain=True)

    def share(self, mode: int) -> None:
        """Hand the mode's updated rows to the procs that use them, and renew the sums over the observed cells."""
        if self.observed:
            self.observed.note(mode)
        self._routes[mode].fetch(self.factors.of(mode))

    def indices_of(self, mode: int) -> Indices:
        """Return the indices in the tensor of the mode's owned rows."""
        return self.owned[mode] + self.factors.window[mode][0]

    def share_variances(self, mode: int) -> None:
        """Only listed cells read those of other procs' rows."""
        if self.observed and self.observed.listed.exist and self.variances is not None:
            self.observed.exchanges[mode].fetch(self.variances[self.factors.span(mode)])

    def lengths(self) -> list[int]:
        """How many rows of each mode are solved for. Those of empty slices may stay zero."""
        return list(map(sum, zip(*self.team.gather_all([own.size for own in self.owned]), strict=True)))

    def rows(self) -> list[Matrix]:
        """A copy of each mode's owned rows."""
        return list(map(self.rows_of, self.modes))

    def rows_of(self, mode: int) -> Matrix:
        return self.factors.rows_on_host(self.factors.of(mode)[None], self.owned[mode])

    def set_rows(self, rows: Sequence[Matrix]) -> None:
        """The inverse of `rows`. They are shared too."""
        self.factors.node.barrier()
        for mode, own in enumerate(rows):
            self.factors.put_rows(self.factors.of(mode), own, self.owned[mode])
            self._routes[mode].fetch(self.factors.of(mode))
        self.refresh()

    def poisson_loss(self, scaled: float) -> float:
        """In the data's units, from that of the scaled data."""
        return (scaled + self.data.sum_of_magnitudes * math.log(self.data.scale)) / self.data.scale

    def refresh(self) -> None:
        """After the factors were set, other than by an update of each mode in turn."""
        self.mttkrp.refresh()
        if self.observed:
            self.observed.note_all()

    def model(self, weights: ArrayLike = 1.0, variances: Iterable[Matrix] = ()) -> Model:
        """`variances` are those of each mode's owned rows."""
        return self.factors.model(
            self.owned, map(self.rows_of, self.modes), np.divide(weights, self.data.scale), variances
        )

    def own_variances(self) -> Iterator[Matrix]:
        for mode, owned in enumerate(self.owned) if self.variances is not None else ():
            yield self.factors.rows_on_host(self.variances[self.factors.span(mode)][None], owned)

    def rates(self, weights: Matrix) -> Matrix:
        """The weights in the data's units if the counts are zero-truncated, and otherwise nothing."""
        return weights / self.data.scale if self._loss.needs_listed_cells else np.empty(0)

    def moments(self, rows: Sequence[Matrix]) -> Matrix:
        """Each mode's Gram matrix, or for the Poisson losses its column sums, from the owned `rows`."""
        return self.team.sum(np.array([own.sum(axis=0) if self._is_poisson else own.T @ own for own in rows]))

    def squared_error(self) -> float:
        """Over the observed cells of a tensor that has missing ones."""
        assert self.observed
        self.multiply(0)
        inner = np.vdot(self.rows_of(0), self.take_mttkrp(0))
        self.refresh()
        squares = self.observed.total()
        return self.team.broadcast(self.data.sum_of_squares - 2 * float(self.team.sum(np.array([inner]))[0]) + squares)

    def visit(self, rows: Sequence[Matrix]) -> Point:
        """Set the factors to these owned `rows`, and find the exact loss and its gradient."""
        self.set_rows(rows)
        ones, is_poisson = np.ones(self.factors.rank), self._is_poisson
        moments = self.moments(rows)
        gradient, value = [], 0.0
        for mode, own in enumerate(rows):
            logs = self.multiply(mode, ones if is_poisson else None)
            from_data = self.take_mttkrp(mode)
            others = all_but(mode, moments)
            if self.observed:
                from_model = self.observed(mode, self.rates(ones))
            else:
                from_model = others if is_poisson else own @ others
            gradient.append(from_model - from_data if is_poisson else 2 * (from_model - from_data))
            if mode == 0:
                value = self._own_value(own, from_model, from_data, logs[0])
        return Point(rows, moments, self.team.broadcast(float(self.team.sum(np.array([value]))[0])), gradient)

    def _own_value(self, rows: Matrix, from_model: Matrix, from_data: Matrix, logs: float) -> float:
        """This proc's share of the loss, from the two terms of mode 0's gradient."""
        if not self._is_poisson:
            return float(np.vdot(rows, from_model - 2 * from_data)) + self.data.sum_of_squares * (self.team.proc == 0)
        if self.observed and self._loss.needs_listed_cells:
            return self.data.scale * self.observed.truncated - logs
        return float((rows * from_model).sum()) - logs
