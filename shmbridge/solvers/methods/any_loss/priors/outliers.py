"""This module finds how much of a fit's deviance is due to outliers, without sorting or keeping the cells' losses."""

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.tensor import Matrix

# The cap is so many times the mean of the capped excesses. Normal noise exceeds it in one cell of 600, and up to a
# tenth of the cells may be outliers.
CAP = 10
EXPONENTS = 1100  # of two, to either side of 1, which covers every float64


class Excesses:
    """Excesses are cells' losses above their least. They are counted and summed by their powers of two."""

    def __init__(self) -> None:
        self._counts_and_sums = np.zeros((2, 2 * EXPONENTS))

    def add(self, excesses: Matrix) -> None:
        excesses = excesses[excesses > 0]
        bins = np.frexp(excesses)[1] + EXPONENTS
        self._counts_and_sums += [np.bincount(bins, weights, 2 * EXPONENTS) for weights in (None, excesses)]

    def above_cap(self, team: Team) -> float:
        """Return the sum of what all procs' excesses have above the cap. Collective.

        The cap c solves c = CAP mean(min(excess, c)), with each excess taken as the mean of its bin.
        """
        counts, sums = team.broadcast(team.sum(self._counts_and_sums))
        sums, counts = sums[counts > 0], counts[counts > 0]
        capped = counts.sum() - counts.cumsum()  # if the cap lies just above each bin
        with np.errstate(divide="ignore"):
            caps = CAP * sums.cumsum() / (counts.sum() - CAP * capped).clip(0)
        return float((sums - counts * caps.min(initial=np.inf)).clip(0).sum())
