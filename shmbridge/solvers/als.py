"""CP by alternating least squares (Kolda and Bader 2009, figure 3.3)."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.least_squares import CHUNK, new_panels, solve_rows
from shmbridge.kernels.cpu.matrices import padded, zeros
from shmbridge.kernels.cpu.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers import guess
from shmbridge.solvers.factors import Factors
from shmbridge.solvers.mttkrp import Mttkrp
from shmbridge.solvers.options import GAUSSIAN, Options
from shmbridge.solvers.survey import survey
from shmbridge.tensor.model import Matrix, Model

# Eigenvalues below this share of the largest would only magnify the rounding of the MTTKRP.
SINGULAR = {"float64": 1e-12, "float32": 1e-7}


class Als:
    """Columns are normalised only in the model: each solve absorbs the other modes' scales, so they do not drift."""

    def __init__(
        self, tensor: DistributedTensor, options: Options, init: Model | None, has_init: bool, threads: Threads
    ) -> None:
        self._team, self._options, self._threads = tensor.team, options, threads
        self._modes = range(len(tensor.shape))
        small_matrices = (2 * len(tensor.shape) + threads.count + 8) * padded(options.rank) ** 2 * 8
        self._factors = factors = Factors(tensor, tensor.occupied, options, 2, small_matrices)
        self._data = survey(tensor, factors.window, GAUSSIAN, threads)
        self._grams = self._start(init, has_init)
        self._mttkrp = Mttkrp(tensor.shares, factors, self._data, options.memory is not None, False, threads)
        self._exchanges = [factors.exchange(mode, self._data.used, factors.dtype) for mode in self._modes]

        self._inverse = new_panels(factors.columns)
        self._partial_grams = zeros((threads.count, factors.columns, factors.columns))
        self._is_upper = np.tri(options.rank, dtype=bool).T
        work = zeros((threads.count, 2, CHUNK, factors.columns))
        self._solves = [self._bind_solves(mode, work) for mode in self._modes]
        self.figures: dict[str, Any] = {}
        self.resolved: dict[str, Any] = {}
        self.plan = self._mttkrp.plan.describe()

    def iterations(self) -> Iterator[dict[str, Any] | None]:
        """Ends when the fit has converged."""
        fit, last_gain = 0.0, 0.0
        while True:
            for mode in self._modes:
                route = self._exchanges[mode].whole
                route.sum_at_owners(self._mttkrp(mode))
                others = self._grams[:mode].prod(axis=0) * self._grams[mode + 1 :].prod(axis=0)
                inverse = pseudo_inverse(others, SINGULAR[self._options.dtype])
                self._grams[mode], inner = self._solve(mode, inverse)
                route.fetch(self._factors.of(mode))
            residual = self._data.sum_of_squares - 2 * inner + self._grams.prod(axis=0).sum()
            previous, fit = fit, self._team.broadcast(1 - math.sqrt(max(residual, 0) / self._data.sum_of_squares))
            self.figures = {"fit": fit}
            yield self.figures
            # A very sparse fit starts with tiny gains that grow, which is not convergence.
            gain = abs(fit - previous)
            if gain < self._options.tol and gain <= last_gain:
                return
            last_gain = gain

    def model(self) -> Model:
        owned = [exchange.owned for exchange in self._exchanges]
        return self._factors.model(self._factors.stack, owned, 1 / self._data.scale)

    def _start(self, init: Model | None, has_init: bool) -> Matrix:
        """Fill in a guess with unit columns, and return its Gram matrices."""
        factors = self._factors
        if has_init:
            grams = guess.fill_from_model(factors, init, with_weights=False)
        else:
            guess.fill_random(factors, self._options.seed)
            grams = guess.random_grams(factors, self._options.seed)
        for mode, gram in enumerate(grams):
            lengths = _column_lengths(gram)
            factors.of(mode)[:, : factors.rank] /= lengths
            gram /= np.outer(lengths, lengths)
        return grams

    def _bind_solves(self, mode: int, work: Matrix) -> list[Callable[[], float]]:
        factors, owned = self._factors, self._exchanges[mode].owned
        matrices = factors.of(mode), self._mttkrp.sums[mode], self._inverse
        constants = {"COLUMNS": factors.columns, "WIDTH": self._inverse.shape[2]}
        return [
            solve_rows.bind(*matrices, self._partial_grams[i], work[i], owned[slice(*span)], factors.rank, **constants)
            for i, span in enumerate(self._threads.spans(0, owned.size, factors.columns**2 // 2))
        ]

    def _solve(self, mode: int, inverse: Matrix) -> tuple[Matrix, float]:
        """Update the owned rows. Returns the factor's Gram matrix, and the model's inner product with the data."""
        rank, width = self._factors.rank, self._inverse.shape[2]
        for panel, first in zip(self._inverse, range(0, rank, width), strict=False):
            panel[:rank, : rank - first] = inverse[:, first : first + width]
        inners = self._threads.run(self._solves[mode])
        totals = self._team.sum(np.append(self._partial_grams[: len(inners), :rank, :rank].sum(axis=0), sum(inners)))
        upper = totals[:-1].reshape(rank, rank)
        return np.where(self._is_upper, upper, upper.T), float(totals[-1])


def pseudo_inverse(gram: Matrix, singular: float) -> Matrix:
    """Scaled to a unit diagonal first, so that a small component is not mistaken for a dependent one."""
    lengths = _column_lengths(gram)
    scales = lengths * lengths[:, None]
    with suppress(np.linalg.LinAlgError):  # several times faster than the eigenvalues, where they would drop nothing
        if np.abs(inverse := np.linalg.inv(gram / scales)).max() * len(gram) ** 2 * singular < 1:
            return np.asarray(inverse / scales)
    values, vectors = np.linalg.eigh(gram / scales)
    kept = values > singular * values[-1]
    return np.asarray(vectors[:, kept] / values[kept] @ vectors[:, kept].T / scales)


def _column_lengths(gram: Matrix) -> Matrix:
    """With 1 for a zero column, so that it can divide."""
    squares = gram.diagonal()
    return np.sqrt(np.where(squares > 0, squares, 1))
