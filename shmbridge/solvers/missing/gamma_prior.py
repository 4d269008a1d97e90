"""The prior of APR: an entry is a draw from a Gamma distribution, about its column's centre times its row's level.

Centres, levels and how closely entries keep to them are all learned (after Schein, Paisley, Blei and Wallach 2015).
Here an entry is the count that it puts on its whole slice, hidden cells included. docs/missing.md has the formulas.
"""

import numpy as np

from shmbridge.kernels.thresholds import TINY
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.workspace import Workspace
from shmbridge.solvers.method import Figures
from shmbridge.tensor import Matrix, Model

SHAPES = 1e-3, 1e6  # the least and the most
GROWTH = 1.2  # of a shape in one sweep, at most. Components that are still alike would otherwise be held so
ANCHOR = 3  # made-up counts that tie a component to its observed cells, or a small one could grow in a hidden cell
COPIES = 0.9999  # the cosine between two components, as tensors
LEAST_NOISE = 1e-14  # of the mean count
_CHUNK = 1 << 14  # entries that stay in the cache


class GammaPrior:
    """Every call is collective."""

    def __init__(self, work: Workspace, tensor: DistributedTensor) -> None:
        assert work.variances is not None
        self._work, self._variances, self._nnz, rank = work, work.variances, tensor.count_nonzeros(), work.factors.rank
        self._noise = self._mean_count = work.data.sum_of_magnitudes / self._nnz
        self._shapes = np.ones((len(work.modes), rank + 1))  # of each column's entries, and of the levels
        self._centres: dict[int, Matrix] = {}  # as shares of the components' masses
        self._levels: dict[int, Matrix] = {}
        work.factors.reserve(work.factors.float64_bytes + 2 * work.factors.longest_bytes)
        self._roots = [np.zeros((owned.size, rank)) for owned in work.owned]  # of the shares, as they were solved
        self._parameters, self._costs, self._gains = np.zeros((3, len(work.modes)))
        self._deviance = 0.0

    def __call__(self, mode: int, shares: Matrix, masses: Matrix, counts: Matrix, seen: Matrix, learns: bool) -> None:
        """Replace the `counts` that the data put on the owned entries by the entries' new values.

        `shares` are their present ones, over the `masses`, and `seen` is how much of each lies in observed cells.
        """
        work, length, rank = self._work, self._work.factors.shape[mode], masses.size
        if mode not in self._levels:
            self._centres[mode], self._levels[mode] = np.full(rank, 1 / length), length * shares @ masses / masses.sum()
        centres, levels, strengths = self._centres[mode] * masses, self._levels[mode], self._noise * self._shapes[mode]
        seen_masses = work.team.sum(np.einsum("ir,ir->r", shares, seen)) + TINY
        counts += ANCHOR * self._noise * shares * seen / seen_masses
        seen = seen + ANCHOR * self._noise / masses
        sums, step = np.zeros((8, rank + 1)), max(_CHUNK // rank, 1)
        for rows in (slice(first, first + step) for first in range(0, len(shares), step)):
            own, exposures = counts[rows], seen[rows] * centres
            trust = strengths[:-1] / (strengths[:-1] + exposures * levels[rows, None])  # in the prior
            of_row, row_exposures = np.einsum("ir,ir->i", trust, own), np.einsum("ir,ir->i", trust, exposures)
            levels[rows] = level = (strengths[-1] + of_row) / (strengths[-1] + row_exposures)
            sums[:6, -1:] += self._tally(of_row[:, None], row_exposures[:, None], strengths[-1:])
            sums[:6, :-1] += self._tally(own, exposures := exposures * level[:, None], strengths[:-1])
            unsure = self._noise / (strengths[:-1] + own)
            own[:] = (strengths[:-1] + own) / (strengths[:-1] + exposures) * centres * level[:, None]
            unsure += trust**2 * (self._noise * own.sum(axis=1) / (strengths[-1] + of_row))[:, None] / own
            self._variances[work.factors.offsets[mode] + work.owned[mode][rows], :rank] = unsure
            before, after = np.sqrt(shares[rows]), np.sqrt(own / masses)
            change = after - before
            sums[6, :-1] += np.einsum("ir,ir->r", change, before - self._roots[mode][rows] + change / 100) * masses
            sums[7, :-1] += own.sum(axis=0)
            self._roots[mode][rows] = after
        self._learn(mode, work.team.broadcast(work.team.sum(sums)), masses, learns)

    def _tally(self, counts: Matrix, expected: Matrix, strengths: Matrix) -> Matrix:
        """By column, what `_learn` needs to know of counts beside those that the prior expects."""
        weights = 1 / (strengths + expected)
        found, due = weights * counts, weights * expected
        ratios = found + weights * strengths
        scatter, shapes = ratios - 1 - np.log(ratios), strengths / self._noise
        narrowing = _log_gap(shapes) - _log_gap(shapes + counts / self._noise)
        costs = shapes * scatter + np.log1p(counts / strengths) / 2
        return np.array([np.einsum("ir->r", term) for term in (found, due, scatter, narrowing, costs, due)])

    def _learn(self, mode: int, sums: Matrix, masses: Matrix, learns: bool) -> None:
        found, due, scatter, narrowing, costs, _, gains, new_masses = sums
        ratios = (found + 1) / (due + 1)
        self._centres[mode] *= ratios[:-1] * masses / new_masses[:-1]
        team, length = self._work.team, self._work.factors.shape[mode]
        mean_level = team.broadcast(float(team.sum(self._levels[mode].sum(keepdims=True))[0]) / length)
        self._levels[mode] /= mean_level
        self._centres[mode] *= mean_level
        self._roots[mode] *= np.sqrt(masses / new_masses[:-1])
        self._parameters[mode], self._costs[mode], self._gains[mode] = due.sum(), costs.sum(), gains.sum()
        if learns:
            growth = np.sqrt((narrowing.clip(0) + TINY) / (scatter.clip(0) + TINY)).clip(1 / GROWTH, GROWTH)
            self._shapes[mode] = (self._shapes[mode] * growth).clip(*SHAPES)

    def has_gained(self, deviance: float) -> bool:
        """After a sweep: whether it went on the way that the momentum had taken."""
        self._deviance = deviance
        noise = (deviance + self._noise * self._parameters.sum()) / self._nnz
        self._noise = float(np.clip(noise, LEAST_NOISE * self._mean_count, self._mean_count))
        return bool(self._gains.sum() >= 0)

    def model(self, weights: Matrix) -> Model:
        """Components that the data do not tell apart have become copies, and the first stands for them all."""
        work, rank = self._work, weights.size
        grams = work.team.sum(np.array([rows.T @ rows for rows in map(work.rows_of, work.modes)])).prod(axis=0)
        lengths = np.sqrt(grams.diagonal())
        firsts = work.team.broadcast((grams / lengths / lengths[:, None] > COPIES).argmax(axis=0))
        sizes, squares = (np.bincount(firsts, (weights * lengths / weights.max()) ** power, rank) for power in (1, 2))
        variances = np.square(work.factors.stack, dtype=float) * self._variances
        variances[:, :rank] *= squares / (sizes**2 + TINY)
        return work.model(sizes / lengths * weights.max(), variances)

    def figures(self) -> Figures:
        cost = (self._nnz * np.log(self._noise) + self._deviance / self._noise) / 2 + self._costs.sum()
        return {"evidence": -float(cost), "parameters": float(self._parameters.sum())}


def _log_gap(shapes: Matrix) -> Matrix:
    """The logarithm of a Gamma variable's mean less the mean of its logarithm, to within 1.5% (Minka 2002)."""
    return (1 + 3 * shapes) / (shapes * (1 + 6 * shapes))
