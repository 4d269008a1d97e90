"""The prior of APR: an entry is a draw from a Gamma distribution, about its column's centre times its row's level.

Centres, levels and how closely entries keep to them are all learned (after Schein, Paisley, Blei and Wallach 2015).
Here an entry is the count that it puts on its whole slice, hidden cells included. docs/missing.md has the formulas.
"""

import numpy as np

from shmbridge.kernels.cpu.by_row.gamma_rows import terms_of, update_by_prior
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import TINY
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.workspace import Workspace
from shmbridge.solvers.method import Figures
from shmbridge.tensor import Box, Matrix, Model

SHAPES = 1e-3, 1e6  # the least and the most
GROWTH = 1.2  # of a shape in one sweep, at most. Components that are still alike would otherwise be held so
LEAST_ANCHOR, WELL_SEEN = 3, 0.75  # counts; and of the tensor's observed share, from which a component needs no more
COPIES = 0.9999  # the cosine between two components, as tensors
FADED = 0.01  # of the largest component's counts, at most
LEAST_NOISE = 1e-14  # of the mean count


class GammaPrior:
    """Every call is collective."""

    def __init__(self, work: Workspace, tensor: DistributedTensor, threads: Threads) -> None:
        assert work.variances is not None
        self._work, self._variances, self._threads, factors = work, work.variances, threads, work.factors
        self._nnz, self._observed_share = tensor.count_nonzeros(), tensor.cells / Box.whole(tensor.shape).cells
        self._noise = self._mean_count = work.data.sum_of_magnitudes / self._nnz
        self._lengths = work.lengths()
        self._shapes = np.ones((len(work.modes), factors.rank + 1))  # of each column's entries, and of the levels
        self._centres = np.ones((len(work.modes), factors.rank)) / np.array(self._lengths)[:, None]  # of the masses
        self._masses = np.full_like(self._centres, np.inf)  # after each mode's last update
        factors.reserve(factors.float64_bytes + 24 * sum(factors.window.lengths))
        self._roots = [np.zeros((owned.size, factors.columns)) for owned in work.owned]
        self._levels: dict[int, Matrix] = {}
        self._parameters, self._costs, self._gains = np.zeros((3, len(work.modes)))
        self._deviance = 0.0

    def __call__(self, mode: int, to_counts: Matrix, masses: Matrix, seen: Matrix, learns: bool) -> None:
        """Change the mode's MTTKRP so that the plain update follows the prior, and counts the hidden cells too.

        An entry times `to_counts` is its part of its component's mass. The share `seen` of that is in observed cells.
        """
        work, factors, owned, rows = self._work, self._work.factors, self._work.owned[mode], self._work.rows_of(mode)
        if mode not in self._levels:
            self._levels[mode] = np.tile((self._lengths[mode] * rows @ to_counts / masses.sum())[:, None], 3)
        in_sight = work.team.sum(np.einsum("ir,ir->r", rows, seen))
        anchor, strengths = self._anchor(in_sight * to_counts, masses), self._noise * self._shapes[mode]
        given, exposures = np.zeros((6, factors.columns)), factors.padded(seen)
        given[3] = 1  # a strength for the padding
        scales = to_counts, np.sqrt(masses / self._masses[mode]), self._centres[mode] * masses, strengths[:-1]
        given[:, : factors.rank] = *scales, anchor / (in_sight + TINY), anchor / masses

        def update(span: tuple[int, int]) -> Matrix:
            totals = np.zeros((8, factors.columns))
            own = (each[slice(*span)] for each in (owned, exposures, self._roots[mode], self._levels[mode]))
            matrices = factors.of(mode), work.mttkrp.sums[mode], self._variances[factors.span(mode)]
            update_by_prior(*matrices, *own, given, strengths[-1], self._noise, totals, COLUMNS=factors.columns)
            return totals[:, : factors.rank]

        totals = sum(self._threads.map(update, self._threads.spans(0, owned.size, 64 * factors.columns)))
        levels, counts, expected = self._levels[mode].T
        found, due, ratios, narrowing, sharpening = terms_of(counts, expected, strengths[-1], self._noise)
        terms = found, due, ratios - 1, narrowing, np.log(ratios), np.log(sharpening), 0 * levels, levels
        totals = work.team.sum(np.column_stack([totals, [term.sum() for term in terms]]))
        self._learn(mode, work.team.broadcast(totals), masses, learns)

    def _anchor(self, counts: Matrix, masses: Matrix) -> Matrix:
        """Made-up counts that tie each component to its observed cells, where it has these `counts`.

        One that grew in a hidden fiber could fit that fiber's row and its column at once. So the further it is hidden
        beyond the tensor's own share, the more it gets, up to the noise in its cells.
        """
        unseen = (1 - counts / masses / (WELL_SEEN * self._observed_share)).clip(0)
        return np.asarray(self._noise * (LEAST_ANCHOR + counts / self._mean_count * unseen**2))

    def _learn(self, mode: int, totals: Matrix, masses: Matrix, learns: bool) -> None:
        """From the `totals` of `update_by_prior`, with one more column for the levels."""
        found, due, excess, narrowing, logs, sharpening, gains, sizes = totals
        scatter, mean_level = (excess - logs).clip(0), sizes[-1] / self._lengths[mode]
        self._centres[mode] *= ((found + 1) / (due + 1))[:-1] * mean_level * masses / sizes[:-1]
        self._levels[mode][:, 0] /= mean_level
        self._masses[mode], self._parameters[mode], self._gains[mode] = sizes[:-1], due.sum(), gains.sum()
        self._costs[mode] = self._shapes[mode] @ scatter + sharpening.sum() / 2
        if learns:
            growth = np.sqrt((narrowing.clip(0) + TINY) / (scatter + TINY)).clip(1 / GROWTH, GROWTH)
            self._shapes[mode] = (self._shapes[mode] * growth).clip(*SHAPES)

    def has_gained(self, deviance: float) -> bool:
        """After a sweep: whether it went on the way that the momentum had taken."""
        self._deviance = deviance
        noise = (deviance + self._noise * self._parameters.sum()) / self._nnz
        self._noise = float(np.clip(noise, LEAST_NOISE * self._mean_count, self._mean_count))
        return bool(self._gains.sum() >= 0)

    def model(self, weights: Matrix) -> Model:
        """Components that the data do not tell apart have become copies, and the first stands for them all.

        One that holds little more than its made-up counts has faded, unless the others are hardly larger.
        """
        work, rank = self._work, weights.size
        grams = work.team.sum(np.array([rows.T @ rows for rows in map(work.rows_of, work.modes)])).prod(axis=0)
        lengths = np.sqrt(grams.diagonal())
        firsts = work.team.broadcast((grams / lengths / lengths[:, None] > COPIES).argmax(axis=0))
        sizes, squares = (np.bincount(firsts, (weights * lengths / weights.max()) ** power, rank) for power in (1, 2))
        masses = np.bincount(firsts, self._masses[-1], rank)
        sizes[masses < min(2 * LEAST_ANCHOR * self._noise, FADED * masses.max())] = 0
        merging = np.divide(squares, sizes**2, out=np.zeros(rank), where=sizes > 0)
        variances = (work.rows_of(mode) ** 2 * own * merging for mode, own in enumerate(work.own_variances()))
        return work.model(sizes / lengths * weights.max(), variances)

    def figures(self) -> Figures:
        cost = (self._nnz * np.log(self._noise) + self._deviance / self._noise) / 2 + self._costs.sum()
        return {"evidence": -float(cost), "parameters": float(self._parameters.sum())}
