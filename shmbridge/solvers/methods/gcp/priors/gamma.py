"""The Gamma prior for any loss with non-negative factors.

The loss's slope at a cell is f'(0, m) less the pull of the datum, f'(0, m) - f'(x, m). Under the Poisson loss those
are 1 and x / m, and their MTTKRPs give an entry its exposure and its counts. Here they do so for any loss.
"""

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import TINY
from shmbridge.solvers.core.cells import fused
from shmbridge.solvers.core.priors.gamma import GammaPrior, PseudoCounts
from shmbridge.solvers.methods.gcp.priors.posterior import SampledPosterior
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor import Matrix

ROUNDS = 5  # of learning after each epoch, which cost little beside it


class GammaPosterior(SampledPosterior):
    def __init__(self, work: GcpWorkspace, samples: int, threads: Threads) -> None:
        super().__init__(work, samples)
        factors = work.factors
        self._exposures = factors.own_zeros()
        self._pulls = factors.own_zeros()
        self._priors = [
            GammaPrior(factors, mode, owned, self._strengths.by_row[mode], threads)
            for mode, owned in enumerate(work.owned)
        ]
        # The kernel takes one mode's sums and variances, in float64.
        self._scratch = factors.allocate((2, max(factors.window.lengths), factors.columns))
        self.figures["parameters"] = 0.0

    def _learn(self, deviance: float, is_warming_up: bool) -> float:
        self._sum_slopes()
        self._noise = self._noise_for(deviance + self._noise * self.figures["parameters"])
        for mode in range(len(self._priors)):
            self._learn_mode(mode, learns_shapes=not is_warming_up)
        self._work.exchange.fetch(self.variances)
        self.figures["parameters"] = sum(prior.parameters for prior in self._priors)
        return self._misfit(deviance, self._noise) + sum(prior.cost for prior in self._priors)

    def _learn_mode(self, mode: int, learns_shapes: bool) -> None:
        factors = self._factors
        rank = factors.rank
        prior = self._priors[mode]
        rows, owned = self._owned[mode], self._work.owned[mode]
        entries = self._take(factors.stack, rows)
        if not prior.has_begun:
            prior.begin(entries.sum(axis=1), factors.team.sum(entries.sum(axis=0)))
        sums, relative_variances = self._scratch
        exposures = self._take(self._exposures, rows)
        no_anchor = PseudoCounts(np.zeros(rank), np.zeros(rank))
        for _ in range(ROUNDS):
            sums[owned] = self._pulls[rows]
            totals = prior.update(sums[None], relative_variances, exposures, np.ones(rank), no_anchor, self._noise)
            prior.learn(totals, learns_shapes)
        self.variances[rows, :rank] = entries**2 * relative_variances[owned, :rank]

    def _slopes(self, mode: int, entries: Matrix, column_sums: Matrix) -> Matrix:
        """An entry a with the prior mean μ costs a / μ - log a, times the prior's weight. One that is zero stays so."""
        prior = self._priors[mode]
        means = prior.means()
        slopes = prior.weights(self._noise) * (1 / (means + TINY) - 1 / (entries + TINY))
        return np.where(entries > 0, slopes, 0)

    def _sum_slopes(self) -> None:
        factors = self._factors
        for span in map(factors.span, range(len(factors.shape))):
            self._exposures[span] = self._pulls[span] = 0
        for cells, model in self._lists():
            at_zero = self._array_loss.slope(np.zeros(model.size), model)
            pulls = at_zero - self._array_loss.slope(cells.values, model)
            fused.add_mttkrps(self._exposures, factors.stack, cells, at_zero, factors)
            fused.add_mttkrps(self._pulls, factors.stack, cells, pulls, factors)
        for sums in self._exposures, self._pulls:
            self._work.exchange.sum_at_owners(sums[None])
