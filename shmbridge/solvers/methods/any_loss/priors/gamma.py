"""Learn the Gamma prior under any loss with non-negative factors.

The prior needs each entry's exposure and its counts. Under the Poisson loss, they come from the MTTKRPs of 1 and of
x / m. Those are f'(0, m) and f'(0, m) - f'(x, m), with f' the loss's slope in m, and in that form they serve any loss.
"""

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import LEAST_SQUARE, MASS_GUARD
from shmbridge.solvers.core.cells import fused
from shmbridge.solvers.core.priors.gamma import GammaPrior, PseudoCounts
from shmbridge.solvers.core.rows.algebra import diagonal_matrices
from shmbridge.solvers.methods.any_loss.priors.posterior import FitState, SampledPosterior
from shmbridge.tensor import Matrix

ROUNDS = 5  # of learning from one pass over the cells, which cost little beside that pass


class GammaPosterior(SampledPosterior):
    """A GammaPosterior takes each mode's entries for draws from Gamma distributions."""

    def __init__(self, work: FitState, samples: int, threads: Threads) -> None:
        super().__init__(work, samples)
        factors = work.factors
        self._exposures = factors.own_zeros()  # the MTTKRP of f'(0, m)
        self._data_terms = factors.own_zeros()  # the MTTKRP of f'(0, m) - f'(x, m)
        self._priors = [
            GammaPrior(factors, mode, owned, self._strengths.by_row[mode], threads)
            for mode, owned in enumerate(work.owned)
        ]
        # The prior's kernel takes one mode's sums and variances, in float64.
        self._scratch = factors.allocate((2, max(factors.window.lengths), factors.columns))
        self.figures["parameters"] = 0.0

    @property
    def is_strengthening(self) -> bool:
        return any(prior.is_strengthening for prior in self._priors)

    def _learn(self, deviance: float, is_warming_up: bool) -> float:
        self._sum_slopes()
        self._noise = self._noise_for(deviance + self._noise * self.figures["parameters"])
        for mode in range(len(self._priors)):
            self._learn_mode(mode, learns_shapes=not is_warming_up)
        self._work.fetch(self.variances)
        self.figures["parameters"] = sum(prior.parameters for prior in self._priors)
        return self._minus_log_likelihood(deviance, self._noise) + sum(prior.cost for prior in self._priors)

    def _learn_mode(self, mode: int, learns_shapes: bool) -> None:
        """Learn one mode's prior and its entries' variances. The entries themselves stay as they are."""
        factors = self._factors
        rank = factors.rank
        prior = self._priors[mode]
        owned = self._work.owned[mode]
        in_stack = self._owned_in_stack[mode]
        entries = self._take_owned(factors.stack, mode)
        if not prior.has_begun:
            prior.begin(entries.sum(axis=1), factors.team.sum(entries.sum(axis=0)))
        sums, relative_variances = self._scratch
        exposures = self._take_owned(self._exposures, mode)
        no_extra = PseudoCounts(np.zeros(rank), np.zeros(rank))
        for _ in range(ROUNDS):
            sums[owned] = self._data_terms[in_stack]  # which each update drains
            totals = prior.update(sums[None], relative_variances, exposures, np.ones(rank), no_extra, self._noise)
            prior.learn(totals, learns_shapes)
        self.variances[in_stack, :rank] = entries**2 * relative_variances[owned, :rank]

    def _slopes(self, mode: int, entries: Matrix, column_sums: Matrix) -> Matrix:
        """Return the slope of w (a / μ - log a), for an entry a with the prior mean μ and weight w. Zeros stay zero."""
        prior = self._priors[mode]
        slopes = prior.weights(self._noise) * (1 / (prior.means() + MASS_GUARD) - 1 / (entries + MASS_GUARD))
        return np.where(entries > 0, slopes, 0)

    def _mean_slopes(self, mode: int, old: Matrix, new: Matrix, column_sums: Matrix) -> Matrix:
        """Return the slopes at the logarithmic means of the entries, which must be above zero."""
        growth = new / old - 1
        means = old * np.divide(growth, np.log1p(growth), out=np.ones_like(old), where=growth != 0)
        return self._slopes(mode, means, column_sums)

    def _hessians(self, mode: int, entries: Matrix) -> Matrix:
        return diagonal_matrices(self._priors[mode].weights(self._noise) / (entries**2 + LEAST_SQUARE))

    def _sum_slopes(self) -> None:
        """Compute the exposures and the data terms of the owned rows."""
        factors = self._factors
        self._clear(self._exposures, self._data_terms)
        for cells, model in self._cells_with_model():
            at_zero = self._loss.slope(np.zeros(model.size), model)
            from_data = at_zero - self._loss.slope(cells.values, model)
            fused.add_mttkrps(self._exposures, factors.stack, cells, at_zero, factors)
            fused.add_mttkrps(self._data_terms, factors.stack, cells, from_data, factors)
        for sums in self._exposures, self._data_terms:
            self._work.sum_at_owners(sums)
