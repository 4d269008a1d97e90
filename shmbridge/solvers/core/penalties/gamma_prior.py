"""The prior of losses with non-negative factors: each entry is a draw from a Gamma distribution, which is learned.

The distribution's mean is the centre of the entry's column times the level of its row. Its shape says how closely the
column keeps to that (after Schein, Paisley, Blei and Wallach 2015). docs/missing.md has the formulas.
"""

from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.by_row.gamma_rows import terms_of, update_by_prior
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import TINY
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix

# The columns begin at the least shape, which is next to no prior. A strong one would hold the components of a random
# guess alike, and then learn from their likeness that they should be.
LEAST_SHAPE, MOST_SHAPE = 1e-4, 1e6
GROWTH = 1.2  # of a shape in one step. A leap would make copies of components that differ only a little


class Anchor(NamedTuple):
    """Made-up counts for each component, for each unit of an entry that is seen, and the exposure that they add."""

    counts: Matrix
    exposures: Matrix


class GammaPrior:
    """This is the prior of one mode. Every call is collective.

    Its entries are the factor's, times a scale for each column that the caller chooses.
    """

    def __init__(self, factors: Factors, mode: int, owned: Indices, strengths: Matrix, threads: Threads) -> None:
        """The prior acts on each row of the window with one of the `strengths`."""
        self._factors = factors
        self._mode = mode
        self._owned = owned
        self._threads = threads
        self._length = sum(factors.team.gather_all(owned.size))
        factors.reserve(8 * (factors.columns + 4) * factors.window.lengths[mode] // factors.node.size)
        self.strengths = strengths[owned]
        self._shapes = np.append(np.full(factors.rank, LEAST_SHAPE), 1)  # of each column's entries, and of the levels
        self._centres = np.empty(0)
        self._levels = np.empty((0, 3))  # each owned row's, with its counts and their expectation
        self._roots = np.zeros((owned.size, factors.columns))  # of the entries after the last update
        self.masses = np.full(factors.rank, np.inf)  # the columns' sums after the last update
        self.is_strengthening = True  # until the first step in which no shape grows as fast as it may
        self.parameters = 0.0  # the entries that the data decide
        self.cost = 0.0  # what the mode takes from the logarithm of the evidence
        self.onward = 0.0  # how far the last update went on the way that the entries had come

    @property
    def has_begun(self) -> bool:
        return self._centres.size > 0

    def begin(self, row_sums: Matrix, masses: Matrix) -> None:
        """Take the levels from the sums of the owned rows, and the centres from the sums of the columns."""
        self._centres = masses / self._length
        self._levels = np.tile((self._length * row_sums / masses.sum())[:, None], 3)

    def means(self) -> Matrix:
        """Return the prior's mean for each owned entry."""
        return np.asarray(self._levels[:, :1] * self._centres)

    def weights(self, noise: float) -> Matrix:
        """Return as how many counts the prior weighs in each column."""
        return np.asarray(noise * self._shapes[:-1])

    def follow(self, masses: Matrix) -> None:
        """Scale the columns to these sums, which the other modes' updates have given their components."""
        ratios = masses / self.masses
        if np.isfinite(self.masses).all():
            self._centres *= ratios
            self._roots[:, : ratios.size] *= np.sqrt(ratios)

    def update(
        self, sums: Rows, variances: Matrix, exposures: Matrix, scales: Matrix, anchor: Anchor, noise: float
    ) -> Matrix:
        """Replace the MTTKRP `sums` by what takes each entry to its mean under the prior, and set the `variances`.

        The data give an entry its product with `sums` as counts, and it expects its product with its `exposures`.
        Returns the totals that `learn` takes.
        """
        factors, rank = self._factors, self._factors.rank
        level_weight = noise * self._shapes[-1]
        given = np.zeros((5, factors.columns))
        given[2] = 1  # a weight for the padding
        given[:, :rank] = scales, self._centres, self.weights(noise), *anchor
        by_row = self._owned, factors.padded(exposures), self._roots, self._levels, self.strengths

        def update(span: tuple[int, int]) -> Matrix:
            totals = np.zeros((8, factors.columns))
            own = (each[slice(*span)] for each in by_row)
            matrices = factors.of(self._mode), sums, variances
            update_by_prior(*matrices, *own, given, level_weight, noise, totals, COLUMNS=factors.columns)
            return totals[:, :rank]

        totals = sum(self._threads.map(update, self._threads.spans(0, self._owned.size, 64 * factors.columns)))
        levels, counts, expected = self._levels.T
        found, due, ratios, narrowing, sharpening = terms_of(counts, expected, level_weight, noise)
        of_levels = found, due, ratios - 1, narrowing, np.log(ratios), np.log(sharpening), 0 * levels, levels
        totals = np.column_stack([totals, [term.sum() for term in of_levels]])
        return factors.team.broadcast(factors.team.sum(totals))

    def learn(self, totals: Matrix, learns_shapes: bool) -> None:
        """Take one step towards the centres and shapes of most evidence.

        The `totals` are those of `update_by_prior`, with one more column for the levels.
        """
        found, due, excess, narrowing, logs, sharpening, onward, sizes = totals
        scatter = (excess - logs).clip(0)
        mean_level = sizes[-1] / self._length
        self._centres *= ((found + 1) / (due + 1))[:-1] * mean_level
        self._levels[:, 0] /= mean_level
        self.masses = sizes[:-1]
        self.parameters = float(due.sum())
        self.onward = float(onward.sum())
        self.cost = float(self._shapes @ scatter + sharpening.sum() / 2)
        if learns_shapes:
            growth = np.sqrt((narrowing.clip(0) + TINY) / (scatter + TINY)).clip(1 / GROWTH, GROWTH)
            self._shapes = (self._shapes * growth).clip(LEAST_SHAPE, MOST_SHAPE)
            self.is_strengthening &= bool(((growth == GROWTH) & (self._shapes < MOST_SHAPE)).any())
