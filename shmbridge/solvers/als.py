"""CP by alternating least squares (Kolda and Bader 2009, figure 3.3)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.dense import solve_rows
from shmbridge.kernels.cpu.matrices import padded, zero_rows
from shmbridge.kernels.cpu.threads import Threads
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers import guess
from shmbridge.solvers.factors import Factors
from shmbridge.solvers.mttkrp import Mttkrp
from shmbridge.solvers.options import GAUSSIAN, Options
from shmbridge.solvers.survey import survey
from shmbridge.tensor.model import Matrix, Model

SINGULAR = 1e-12  # eigenvalues below this share of the largest are rounding noise


class Als:
    """Columns are normalised only in the model: each solve absorbs the other modes' scales, so they do not drift."""

    def __init__(
        self, tensor: DistributedTensor, options: Options, init: Model | None, has_init: bool, threads: Threads
    ) -> None:
        self._team, self._options, self._threads = tensor.team, options, threads
        self._modes = range(len(tensor.shape))
        window = tensor.occupied
        small_matrices = (2 * len(tensor.shape) + threads.count + 8) * padded(options.rank) ** 2 * 8
        self._factors = factors = Factors(tensor, window, options.rank, 2, small_matrices)
        self._data = survey(tensor, window, GAUSSIAN, threads)
        self._grams = self._start(init, has_init)

        sums = zero_rows(max(window.lengths), factors.columns)  # the modes take turns; each solve clears it
        self._mttkrps, self._exchanges = [], []
        for mode, (start, stop) in enumerate(window):
            self._mttkrps.append(Mttkrp(tensor.shares, factors, mode, sums[: stop - start], self._data.scale, threads))
            used = np.flatnonzero(self._data.used[factors.span(mode)])  # empty slices take no further part
            self._exchanges.append(RowExchange(self._team, used + start, used, tensor.shape[mode], factors.columns))
        self.figures: dict[str, Any] = {}
        self.resolved: dict[str, Any] = {}

    def iterations(self) -> Iterator[dict[str, Any] | None]:
        """Ends when the fit has converged."""
        fit, last_gain = 0.0, 0.0
        while True:
            for mode in self._modes:
                sums = self._mttkrps[mode]()
                self._exchanges[mode].sum_at_owners(sums)
                inverse = pseudo_inverse(np.delete(self._grams, mode, axis=0).prod(axis=0))
                self._grams[mode], inner = self._solve(mode, sums, inverse)
                self._exchanges[mode].fetch(self._factors.of(mode))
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

    def _solve(self, mode: int, sums: Matrix, inverse: Matrix) -> tuple[Matrix, float]:
        """Update the owned rows. Returns the factor's Gram matrix, and the model's inner product with the data."""
        factors, owned, rank = self._factors, self._exchanges[mode].owned, self._factors.rank
        weights = np.zeros((factors.columns, factors.columns))
        weights[:rank, :rank] = inverse

        def solve_span(span: tuple[int, int]) -> Matrix:
            gram = np.zeros_like(weights)
            inner = solve_rows(factors.of(mode), sums, weights, gram, owned[slice(*span)], COLUMNS=factors.columns)
            return np.append(gram[:rank, :rank], inner)

        spans = self._threads.spans(0, owned.size, weights.size // 2)
        totals = self._team.sum(np.sum(self._threads.map(solve_span, spans), axis=0))
        return totals[:-1].reshape(rank, rank), float(totals[-1])


def pseudo_inverse(gram: Matrix) -> Matrix:
    """Scaled to a unit diagonal first, so that a small component is not mistaken for a dependent one."""
    lengths = _column_lengths(gram)
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    kept = values > SINGULAR * values[-1]
    vectors = vectors[:, kept] / lengths[:, None]
    inverse: Matrix = vectors / values[kept] @ vectors.T
    return inverse


def _column_lengths(gram: Matrix) -> Matrix:
    """With 1 for a zero column, so that it can divide."""
    squares = gram.diagonal()
    return np.sqrt(np.where(squares > 0, squares, 1))
