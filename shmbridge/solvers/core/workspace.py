"""This module holds what the CP methods that pass over all data share: factors, survey, products and exchanges."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.missing.weights import times_weights
from shmbridge.solvers.core.mttkrp.product import Mttkrp
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.losses.definitions import PoissonForm
from shmbridge.tensor.passes import summed_by_chunks, times_matrix


class Point(NamedTuple):
    """A Point is a set of factors with weights of 1, with the loss and the gradient there."""

    rows: Sequence[Matrix]  # each mode's owned ones
    moments: Matrix  # as `Workspace.moments` returns them
    value: float  # Σ (m - x)², or Σ m - x log m, over the cells that count
    gradient: list[Matrix]  # by the `rows`


class Workspace:
    """A Workspace holds the factors of a fit, and multiplies them with the data. Every call is collective.

    The fused kernels serve two kinds of loss. For least squares the MTTKRP is of the data x, and for the Poisson losses
    it is of the ratios x / m. The factors fit the data times `data.scale`. A proc updates the rows that it has `owned`,
    and then shares them.
    """

    def __init__(self, task: Task[Options]) -> None:
        tensor = task.tensor
        options = task.options
        engine = task.engine
        assert options.loss.is_one_of("gaussian", "poisson", "zero-truncated-poisson")
        self._of_squares = options.loss.is_least_squares
        self._is_truncated = options.loss.needs_listed_cells
        self.team = tensor.team
        self.modes = range(len(tensor.shape))
        self.factors = Factors(tensor, tensor.reach(), options.rank, options.dtype, options.memory, engine)
        take_survey = partial(survey, tensor, self.factors.layout, options.loss, engine.threads)
        self.data = tensor.remembered((survey, options.loss.name), take_survey)
        self.mttkrp = self._mttkrp_for(task)
        self._exchanges = [self.factors.exchange(mode, self.data.solved, self.mttkrp.dtype) for mode in self.modes]
        self.owned = [exchange.owned for exchange in self._exchanges]  # by mode, as rows of the window
        self.remote_rows = [exchange.remote_rows for exchange in self._exchanges]  # those that this proc fetches
        # With the learned prior, these are like the stack. Each proc has those of the rows that it owns.
        self.variances: Any = self.factors.variances() if task.learns_prior else None
        self.observed: Observed | None = None
        if tensor.is_uneven:
            self.observed = Observed(
                tensor, self.factors, self.data.solved, self._of_squares, engine.threads, self.variances
            )

    def _mttkrp_for(self, task: Task[Options]) -> Mttkrp:
        """Both kinds of MTTKRP are linear in the data, so with weights they are those of the values w x."""
        tensor = task.tensor
        data = self.data
        if tensor.has_weights:
            tensor = times_weights(tensor)
            data = replace(data, largest=data.sum_of_magnitudes)  # which no weighted value exceeds
        return task.engine.mttkrp(tensor, self.factors, data, not self._of_squares)

    def multiply(self, mode: int, weights: Matrix | None = None) -> Matrix:
        """Take the mode's MTTKRP, and add it up at the rows' owners. Return the sums of logarithms as `Mttkrp` does."""
        logs = self.mttkrp(mode, weights)
        self._exchanges[mode].sum_at_owners(self.mttkrp.sums[mode])
        return logs

    def take_mttkrp(self, mode: int) -> Matrix:
        """Return the owned rows of the last `multiply`, and clear its sums for the next."""
        return self.factors.rows_on_host(self.mttkrp.sums[mode], self.owned[mode], drain=True)

    def share(self, mode: int) -> None:
        """Hand the mode's updated rows to the procs that use them, and renew the sums over the observed cells."""
        if self.observed:
            self.observed.note(mode)
        self._exchanges[mode].fetch(self.factors.of(mode))

    def share_variances(self, mode: int) -> None:
        """Hand out the mode's variances if there are listed cells, which alone read those of other procs' rows."""
        if self.observed and self.observed.listed.exist and self.variances is not None:
            self.observed.exchanges[mode].fetch(self.variances[self.factors.span(mode)])

    def refresh(self) -> None:
        """Renew all that is derived from the factors, after they were set other than by updating each mode in turn."""
        self.mttkrp.refresh()
        if self.observed:
            self.observed.note_all()

    def indices_of(self, mode: int) -> Indices:
        """Return the indices in the tensor of the mode's owned rows."""
        return self.owned[mode] + self.factors.window[mode][0]

    def lengths(self) -> list[int]:
        """Return how many rows of each mode all procs solve for. Those of empty slices may stay zero."""
        by_proc = self.team.gather_all([owned.size for owned in self.owned])
        return [sum(counts) for counts in zip(*by_proc, strict=True)]

    def rows_of(self, mode: int) -> Matrix:
        """Return a copy of the mode's owned rows, on the host and in float64."""
        return self.factors.rows_on_host(self.factors.of(mode)[None], self.owned[mode])

    def rows(self) -> list[Matrix]:
        """Return a copy of each mode's owned rows."""
        return [self.rows_of(mode) for mode in self.modes]

    def set_rows(self, rows: Sequence[Matrix]) -> None:
        """Set each mode's owned rows, and share them."""
        self.factors.node.barrier()
        for mode, own in enumerate(rows):
            self.factors.put_rows(self.factors.of(mode), own, self.owned[mode])
            self._exchanges[mode].fetch(self.factors.of(mode))
        self.refresh()

    def own_variances(self) -> Iterator[Matrix]:
        """Yield a copy of the variances of each mode's owned rows."""
        for mode, owned in enumerate(self.owned):
            yield self.factors.rows_on_host(self.variances[self.factors.span(mode)][None], owned)

    def model(self, weights: ArrayLike = 1.0, variances: Iterable[Matrix] = ()) -> Model:
        """Return the model in the data's units. `variances` are those of each mode's owned rows."""
        rows = map(self.rows_of, self.modes)
        return self.factors.model(self.owned, rows, np.divide(weights, self.data.scale), variances)

    def moments(self, rows: Sequence[Matrix]) -> Matrix:
        """Return each mode's Gram matrix, or for the Poisson losses its column sums, from the owned `rows`."""
        return self.team.sum(np.array([summed_by_chunks(self._moments_of, own) for own in rows]))

    def _moments_of(self, rows: Matrix) -> Matrix:
        return np.asarray(rows.T @ rows if self._of_squares else np.einsum("ir->r", rows))

    def poisson_loss(self, scaled: float) -> float:
        """Return the Poisson loss in the data's units, given that of the scaled data."""
        return PoissonForm().unscaled(scaled, self.data.sum_of_magnitudes, self.data.scale)

    def rates(self, weights: Matrix) -> Matrix:
        """Return the `weights` in the data's units if the counts are zero-truncated, and otherwise an empty array."""
        return weights / self.data.scale if self._is_truncated else np.empty(0)

    def squared_error(self) -> float:
        """Return ‖X‖² - 2 ⟨X, M⟩ + ‖M‖² over the observed cells of an uneven tensor."""
        assert self.observed
        self.multiply(0)
        own_inner = np.vdot(self.rows_of(0), self.take_mttkrp(0))
        self.refresh()
        squares = self.observed.total()
        inner = float(self.team.sum(np.array([own_inner]))[0])
        return self.team.broadcast(self.data.sum_of_squares - 2 * inner + squares)

    def visit(self, rows: Sequence[Matrix]) -> Point:
        """Set the factors to these owned `rows`, and find the exact loss and its gradient.

        A mode's gradient is 2 (MTTKRP(M) - MTTKRP(X)) for least squares, and MTTKRP(1) - MTTKRP(X / M) for Poisson.
        """
        self.set_rows(rows)
        ones = np.ones(self.factors.rank)
        moments = self.moments(rows)
        gradient = []
        own_value = 0.0
        for mode, own in enumerate(rows):
            logs = self.multiply(mode, None if self._of_squares else ones)
            from_data = self.take_mttkrp(mode)
            if self.observed:
                from_model = self.observed(mode, self.rates(ones))
            else:
                others = all_but(mode, moments)
                from_model = times_matrix(own, others) if self._of_squares else others
            gradient.append(2 * (from_model - from_data) if self._of_squares else from_model - from_data)
            if mode == 0:
                own_value = self._own_value(own, from_model, from_data, logs[0])
        value = self.team.broadcast(float(self.team.sum(np.array([own_value]))[0]))
        return Point(rows, moments, value, gradient)

    def _own_value(self, rows: Matrix, from_model: Matrix, from_data: Matrix, logs: float) -> float:
        """Return this proc's share of the loss, from the two terms of mode 0's gradient."""
        if self._of_squares:
            of_data = self.data.sum_of_squares if self.team.proc == 0 else 0.0
            return float(np.vdot(rows, from_model - 2 * from_data)) + of_data
        if self.observed and self._is_truncated:
            return self.data.scale * self.observed.truncated - logs
        return float((rows * from_model).sum()) - logs
