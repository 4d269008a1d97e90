"""Define the model that stands in for a stream's past steps, and the result of refitting it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.tensor import Coords, Matrix


class KeptSteps(NamedTuple):
    """KeptSteps are a bounded sample of the past steps, with weights that make it stand for all of them."""

    rows: Matrix
    weights: Matrix
    credibilities: Matrix  # from 0 to 1. A step has a low one if it was fitted far worse than those just before it

    def at(self, positions: Coords, weights: Matrix) -> "KeptSteps":
        """Return the steps at these `positions`, with new `weights`."""
        return KeptSteps(self.rows[positions], weights, self.credibilities[positions])


class Summary(NamedTuple):
    """A Summary is a CP model of the past steps, usually with more components than were asked for.

    Its size does not depend on the number of steps. With s_t as the row of step t, and w_t as the weight that
    forgetting has left that step, it holds sums over t, and perhaps a sample of the steps.
    """

    factors: Sequence[Matrix]  # of all modes but the steps'
    step_gram: Matrix  # Σ w_t s_t s_tᵀ. For counts, each term is divided by the sum of s_t
    masses: Matrix  # Σ w_t s_t for counts, whose factors' columns add up to 1. Otherwise it is empty
    kept: KeptSteps | None = None  # if the last refit replayed dense steps

    @classmethod
    def empty(cls, order: int) -> "Summary":
        """Return the summary of no steps, which has no components."""
        return cls([np.zeros((0, 0))] * order, np.zeros((0, 0)), np.zeros(0))

    @property
    def width(self) -> int:
        """Return the number of components."""
        return len(self.step_gram)

    def weighted(self, weight: float) -> "Summary":
        """Return the summary in which every step counts `weight` times as much."""
        kept = self.kept._replace(weights=weight * self.kept.weights) if self.kept else None
        return Summary(self.factors, weight * self.step_gram, weight * self.masses, kept)


class Refit(NamedTuple):
    """A Refit is the result of fitting one model to a summary and some new steps."""

    summary: Summary  # of the earlier steps and the new ones
    rows: Matrix  # of the new steps
    change_of_basis: Matrix  # the earlier steps' rows are multiplied by this, to suit the new components
    loss: float  # that of the new steps, plus an estimate of how much that of the earlier ones rose
