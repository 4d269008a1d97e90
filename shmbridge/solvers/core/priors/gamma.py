"""This module holds the prior of losses with non-negative factors: each entry is a draw from a Gamma distribution.

The distribution's mean is the centre c of the entry's column times the level l of its row. Its shape k says how closely
the column keeps to that (after Schein, Paisley, Blei and Wallach 2015). If the data give an entry n counts at the
exposure e, and the noise is φ, its mean under the prior is

    (k φ + n) / (k φ / (c l) + e)

The levels have a Gamma prior too, with a mean of 1. docs/missing.md describes how all of these are learned.
"""

from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.by_row.gamma_rows import terms_of, update_by_prior
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix

# The columns begin at the least shape, which is next to no prior. A strong one would hold the components of a random
# guess alike, and then learn from their likeness that they should be.
LEAST_SHAPE = 1e-4
MOST_SHAPE = 1e6
GROWTH = 1.2  # of a shape in one step. A leap would make copies of components that differ only a little


class PseudoCounts(NamedTuple):
    """PseudoCounts are made-up data for each component, which join those that an entry has."""

    counts: Matrix  # for each unit of the entry that is observed
    exposures: Matrix


class Statistics(NamedTuple):
    """Statistics are the sums over a mode's rows from which its prior is learned.

    Each has an entry for every column, and a last one for the levels. Counts are shares of the prior's weight plus the
    counts that it expects, and a ratio is a new entry over the prior's mean.
    """

    counts: Matrix
    expected_counts: Matrix
    ratios_less_one: Matrix
    narrowing: Matrix  # how far the counts narrow the entries' distributions down
    log_ratios: Matrix
    log_precision_gains: Matrix  # of the factors by which the counts raise the entries' precisions
    onward: Matrix  # how far the entries went on the way that they had come
    entries: Matrix


class GammaPrior:
    """A GammaPrior is the prior of one mode. Every call is collective.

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
        """Return the prior's mean c l for each owned entry."""
        return np.asarray(self._levels[:, :1] * self._centres)

    def weights(self, noise: float) -> Matrix:
        """Return k φ, which is as how many counts the prior weighs in each column."""
        return np.asarray(noise * self._shapes[:-1])

    def follow(self, masses: Matrix) -> None:
        """Scale the columns to these sums, which the other modes' updates have given their components."""
        ratios = masses / self.masses
        if np.isfinite(self.masses).all():
            self._centres *= ratios
            self._roots[:, : ratios.size] *= np.sqrt(ratios)

    def update(
        self, sums: Rows, variances: Matrix, exposures: Matrix, scales: Matrix, made_up: PseudoCounts, noise: float
    ) -> Statistics:
        """Replace the MTTKRP `sums` by what takes each entry to its mean under the prior, and set the `variances`.

        The data give an entry its product with `sums` as counts, and it expects its product with its `exposures`.
        """
        factors = self._factors
        level_weight = noise * self._shapes[-1]
        by_column = np.zeros((5, factors.columns))
        by_column[2] = 1  # a weight for the padding
        by_column[:, : factors.rank] = scales, self._centres, self.weights(noise), *made_up
        by_row = self._owned, factors.padded(exposures), self._roots, self._levels, self.strengths

        def update(span: tuple[int, int]) -> Matrix:
            totals = np.zeros((len(Statistics._fields), factors.columns))
            own = (each[slice(*span)] for each in by_row)
            matrices = factors.of(self._mode), sums, variances
            update_by_prior(*matrices, *own, by_column, level_weight, noise, totals, COLUMNS=factors.columns)
            return totals[:, : factors.rank]

        of_columns = sum(self._threads.map(update, self._threads.spans(0, self._owned.size, 64 * factors.columns)))
        of_levels = [terms.sum() for terms in self._terms_of_levels(level_weight, noise)]
        totals = factors.team.sum(np.column_stack([of_columns, of_levels]))
        return Statistics(*factors.team.broadcast(totals))

    def learn(self, statistics: Statistics, learns_shapes: bool) -> None:
        """Take one step towards the centres and shapes of most evidence.

        A shape is at its best where the ratios scatter, by Σ r - 1 - log r, as much as the counts have narrowed them.
        """
        scatter = (statistics.ratios_less_one - statistics.log_ratios).clip(0)
        mean_level = statistics.entries[-1] / self._length
        self._centres *= ((statistics.counts + 1) / (statistics.expected_counts + 1))[:-1] * mean_level
        self._levels[:, 0] /= mean_level
        self.masses = statistics.entries[:-1]
        self.parameters = float(statistics.expected_counts.sum())
        self.onward = float(statistics.onward.sum())
        self.cost = float(self._shapes @ scatter + statistics.log_precision_gains.sum() / 2)
        if learns_shapes:
            growth = np.sqrt((statistics.narrowing.clip(0) + MASS_GUARD) / (scatter + MASS_GUARD))
            growth = growth.clip(1 / GROWTH, GROWTH)
            self._shapes = (self._shapes * growth).clip(LEAST_SHAPE, MOST_SHAPE)
            self.is_strengthening &= bool(((growth == GROWTH) & (self._shapes < MOST_SHAPE)).any())

    def _terms_of_levels(self, weight: float, noise: float) -> Statistics:
        """Return the terms of the statistics for each owned row's level."""
        levels, counts, expected = self._levels.T
        counts, expected, ratios, narrowing, precision_gains = terms_of(counts, expected, weight, noise)
        logs = np.log(ratios), np.log(precision_gains)
        return Statistics(counts, expected, ratios - 1, narrowing, *logs, np.zeros(levels.size), levels)
