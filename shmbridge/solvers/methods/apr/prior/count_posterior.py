"""What APR with the learned prior knows beside the factors: each mode's Gamma prior, and the noise.

Here an entry is the count that it puts on its whole slice, hidden cells included.
"""

import math

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import TINY
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.penalties.gamma_prior import Anchor, GammaPrior
from shmbridge.solvers.core.penalties.strength import prior_strengths
from shmbridge.solvers.core.task.method import Figures
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr.prior.anchor import HiddenPeaks
from shmbridge.tensor import Matrix, Model

COPIES = 0.9999  # the cosine between two components, as tensors
FEW_COUNTS = 6  # in units of the noise
FADED = 0.01  # of the largest component's counts, at most
LEAST_NOISE = 1e-14  # of the mean count


class CountPosterior:
    """Every call is collective."""

    def __init__(self, work: Workspace, tensor: DistributedTensor, threads: Threads) -> None:
        assert work.variances is not None
        self._work = work
        self._nnz = tensor.count_nonzeros()
        self._peaks = HiddenPeaks(work, tensor, threads)
        self._mean_count = work.data.sum_of_magnitudes / self._nnz
        self._noise = self._mean_count
        self._deviance = math.inf
        self._strengths = prior_strengths(tensor, work.factors.window)
        self._priors = [
            GammaPrior(work.factors, mode, work.owned[mode], self._strengths.by_row[mode], threads)
            for mode in work.modes
        ]

    def __call__(self, mode: int, to_counts: Matrix, masses: Matrix, seen: Matrix, learns_shapes: bool) -> None:
        """Change the mode's MTTKRP so that the plain update follows the prior, and counts the hidden cells too.

        An entry times `to_counts` is its part of its component's mass. The share `seen` of that is in observed cells.
        """
        work, prior = self._work, self._priors[mode]
        rows = work.rows_of(mode)
        if not prior.has_begun:
            prior.begin(rows @ to_counts, masses)
        prior.follow(masses)
        in_sight = work.team.sum(np.einsum("ir,ir->r", rows, seen))
        noise_in_its_cells = self._noise * in_sight * to_counts / self._mean_count
        made_up = noise_in_its_cells * self._peaks.unseen
        anchor = Anchor(made_up / (in_sight + TINY), made_up / masses)
        variances = work.variances[work.factors.span(mode)]
        totals = prior.update(work.mttkrp.sums[mode], variances, seen, to_counts, anchor, self._noise)
        prior.learn(totals, learns_shapes)

    @property
    def is_strengthening(self) -> bool:
        """Whether the prior is still on its way up from nothing. The components may then stand still, for a while."""
        return any(prior.is_strengthening for prior in self._priors)

    def has_gained(self, deviance: float) -> bool:
        """Take up the `deviance` after a sweep, and return whether the momentum should go on.

        Without a prior, it does while the loss falls. A prior that is still being learned leaves no fixed objective, so
        with one it does while the sweeps go the way that it had taken.
        """
        loss_gain = min(self._deviance - deviance, deviance) / 2
        self._deviance = deviance
        self._peaks.follow()
        noise = (deviance + self._noise * self._parameters()) / self._nnz
        self._noise = float(np.clip(noise, LEAST_NOISE * self._mean_count, self._mean_count))
        onward = sum(prior.onward for prior in self._priors)
        strength = self._strengths.mean
        return strength * onward + (1 - strength) * loss_gain >= 0

    def model(self, weights: Matrix) -> Model:
        """Return the model. Components that the data do not tell apart are copies, and the first stands for them all.

        One that holds only a few counts has faded, unless the others are hardly larger. Only the prior makes a
        component fade, so that limit falls with its strength.
        """
        work, rank = self._work, weights.size
        grams = work.team.sum(np.array([rows.T @ rows for rows in map(work.rows_of, work.modes)])).prod(axis=0)
        lengths = np.sqrt(grams.diagonal())
        firsts = work.team.broadcast((grams / lengths / lengths[:, None] > COPIES).argmax(axis=0))
        norms = weights * lengths / weights.max()
        sizes = np.bincount(firsts, norms, rank)
        masses = np.bincount(firsts, self._priors[-1].masses, rank)
        sizes[masses < self._strengths.mean * min(FEW_COUNTS * self._noise, FADED * masses.max())] = 0
        merging = np.divide(np.bincount(firsts, norms**2, rank), sizes**2, out=np.zeros(rank), where=sizes > 0)
        variances = (work.rows_of(mode) ** 2 * own * merging for mode, own in enumerate(work.own_variances()))
        return work.model(sizes / lengths * weights.max(), variances)

    def figures(self) -> Figures:
        misfit = (self._nnz * math.log(self._noise) + self._deviance / self._noise) / 2
        cost = misfit + self._strengths.mean * sum(prior.cost for prior in self._priors)
        return {"evidence": -float(cost), "parameters": self._parameters()}

    def _parameters(self) -> float:
        return sum(prior.parameters for prior in self._priors)
