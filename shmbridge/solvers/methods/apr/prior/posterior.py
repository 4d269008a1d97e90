"""This module holds what APR with the learned prior knows beside the factors: Gamma priors, and the noise.

Here an entry is the count that it puts on its whole slice, hidden cells included.
"""

import math

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.priors.gamma import GammaPrior, PseudoCounts
from shmbridge.solvers.core.priors.strength import prior_strengths
from shmbridge.solvers.core.task.solver import Figures
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr.prior.hidden_peaks import HiddenPeaks
from shmbridge.tensor import Matrix, Model

COPIES = 0.9999  # the cosine between two components as tensors, from which they count as one
FEW_COUNTS = 6  # in units of the noise: a component with fewer has faded
FADED = 0.01  # of the largest component's counts, at most
LEAST_NOISE = 1e-14  # of the mean count


class CountPosterior:
    """A CountPosterior learns each mode's prior while it changes that mode's update. Every call is collective."""

    def __init__(self, work: Workspace, tensor: DistributedTensor, threads: Threads) -> None:
        assert work.variances is not None
        self._work = work
        self._nnz = tensor.count_nonzeros()
        self._mean_weight = tensor.mean_weight
        self._peaks = HiddenPeaks(work, tensor, threads)
        self._mean_count = work.data.sum_of_magnitudes / self._nnz
        self._noise = self._mean_count
        self._deviance = math.inf
        self._strengths = prior_strengths(tensor, work.factors.window)
        self._priors = [
            GammaPrior(work.factors, mode, work.owned[mode], self._strengths.by_row[mode], threads)
            for mode in work.modes
        ]

    def adjust_ratios(
        self, mode: int, unit_masses: Matrix, masses: Matrix, exposures: Matrix, learns_shapes: bool
    ) -> None:
        """Change the mode's MTTKRP so that the plain update follows the prior, and counts the hidden cells too.

        An entry of 1 stands for its component's unit mass, of which the share in `exposures` is in observed cells.
        """
        work = self._work
        prior = self._priors[mode]
        rows = work.rows_of(mode)
        if not prior.has_begun:
            prior.begin(rows @ unit_masses, masses)
        prior.follow(masses)
        # A hidden component gets as many pseudo-counts as the noise that its observed cells have.
        observed_sums = work.team.sum(np.einsum("ir,ir->r", rows, exposures))
        noise_in_its_cells = self._noise * observed_sums * unit_masses / self._mean_count
        counts = noise_in_its_cells * self._peaks.unseen
        made_up = PseudoCounts(counts / (observed_sums + MASS_GUARD), counts / masses)
        variances = work.variances[work.factors.span(mode)]
        statistics = prior.update(work.mttkrp.sums[mode], variances, exposures, unit_masses, made_up, self._noise)
        prior.learn(statistics, learns_shapes)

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
        work = self._work
        rank = weights.size
        products = work.team.sum(np.array([rows.T @ rows for rows in map(work.rows_of, work.modes)])).prod(axis=0)
        lengths = np.sqrt(products.diagonal())
        originals = work.team.broadcast((products / lengths / lengths[:, None] > COPIES).argmax(axis=0))
        norms = weights * lengths / weights.max()
        merged_norms = np.bincount(originals, norms, rank)
        merged_masses = np.bincount(originals, self._mean_weight * self._priors[-1].masses, rank)
        least_mass = self._strengths.mean * min(FEW_COUNTS * self._noise, FADED * merged_masses.max())
        merged_norms[merged_masses < least_mass] = 0
        # The priors give relative variances. Those of a sum of independent copies are smaller by this factor.
        squares = np.bincount(originals, norms**2, rank)
        averaging = np.divide(squares, merged_norms**2, out=np.zeros(rank), where=merged_norms > 0)
        variances = (work.rows_of(mode) ** 2 * own * averaging for mode, own in enumerate(work.own_variances()))
        return work.model(merged_norms / lengths * weights.max(), variances)

    def figures(self) -> Figures:
        """Return the log evidence, and how many parameters the data decide."""
        misfit = (self._nnz * math.log(self._noise) + self._deviance / self._noise) / 2
        cost = misfit + self._strengths.mean * sum(prior.cost for prior in self._priors)
        return {"evidence": -float(cost), "parameters": self._parameters()}

    def _parameters(self) -> float:
        return sum(prior.parameters for prior in self._priors)
