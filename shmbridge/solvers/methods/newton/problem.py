"""This module holds what a Newton fit knows of its data, whatever the rank and the factors."""

import math
from functools import cached_property

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.thresholds import FLOOR
from shmbridge.solvers.core.cells.data_sums import least_loss, sums_over_data
from shmbridge.solvers.core.cells.passes import Visited
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.penalties.by_mode import DataSize
from shmbridge.solvers.core.preparation.scaling import cells_by_slice
from shmbridge.solvers.core.regions import regions_of
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.any_loss.beginning import check_scale
from shmbridge.solvers.methods.newton.method import MOST_ZEROS, NewtonOptions, are_many
from shmbridge.tensor import Matrix

LEAST_SAMPLES = 10_000  # of the zeros


class Problem:
    """A Problem is a task's checked cells with their loss, in the data's units. Every call is collective."""

    def __init__(self, task: Task[NewtonOptions]) -> None:
        self.tensor = tensor = task.tensor
        self.options = options = task.options
        self.threads = task.engine.threads
        self.learns_prior = task.learns_prior
        order = len(tensor.shape)
        self.can_visit_zeros = tensor.unstored_count <= MOST_ZEROS
        linear = _linear_part(task)
        if not linear:
            self._check_can_visit_zeros()
        self.first_samples = max(tensor.nnz, LEAST_SAMPLES)
        self.regions, self.window = regions_of(tensor)
        # Making factors refuses a shape that has no room, before the survey would fill memory for every index.
        layout = Factors(tensor, self.window, options.rank, options.dtype).layout
        self.data = data = survey(tensor, layout, options.loss, self.threads)
        magnitudes = data.sum_of_magnitudes / data.scale
        check_scale(magnitudes / tensor.stored_weight, options)
        self.cells = Visited(tensor, self.regions, linear, self.threads)

        self.mean_magnitude = magnitudes / tensor.total_weight
        self._mean = data.sum / data.scale / tensor.total_weight
        self.loss = ArrayLoss(options.loss, self._mean or self.mean_magnitude)
        self.level = float(options.loss.link(self.mean_magnitude)) or 1.0  # a typical value of the model
        self.typical_entry = (abs(self.level) / options.rank) ** (1 / order)
        self.bounds = options.bounds_by_mode(order)
        if task.learns_prior and options.loss.has_positive_model:  # the Gamma prior takes the entries' logarithms
            self.bounds = [(FLOOR * self.typical_entry, math.inf)] * order
        self.is_unseen = [np.zeros(length, bool) for length in tensor.shape]  # the slices that are wholly missing
        if tensor.mask:
            self.is_unseen = [cells_by_slice(tensor, mode) == 0 for mode in range(order)]
        least = least_loss(tensor, self.loss)
        self._least_loss = least if math.isfinite(least) else 0.0

    @property
    def samples_zeros(self) -> bool:
        return bool(self.cells.linear) and self.options.loss.degree != 1

    def stop_sampling(self) -> None:
        """Let the workspaces that are made from now on visit every zero."""
        self._check_can_visit_zeros()
        self.cells = Visited(self.tensor, self.regions, 0.0, self.threads)

    def _check_can_visit_zeros(self) -> None:
        if not self.can_visit_zeros:
            raise InputError(
                f"for these data under the {self.options.loss.name} loss, `ridge`, `constraints` and the method newton "
                f"must visit every zero, and they take up to {MOST_ZEROS:.0e}; this tensor has "
                f"{self.tensor.unstored_count:.2g}. Leave them out, or use `loss='poisson'`"
            )

    @property
    def is_scale_free(self) -> bool:
        """Say whether the bounds let a component's size move freely from one mode to another."""
        return all(bound in (0, -math.inf, math.inf) for bounds in self.bounds for bound in bounds)

    def excess(self, loss: float) -> float:
        """Return how far a `loss` is from the least that any model could have. That is half of the deviance."""
        return abs(loss - self._least_loss)

    @cached_property
    def size(self) -> DataSize:
        """Return the size that gives a constraint the effect that it has under least squares.

        Near the best constant c, the loss is taken for κ (m - z)². A datum's z is twice as far from c as the best value
        for a datum halfway to the mean, which is finite even for a logit. κ makes the sums agree at m = c.
        """
        loss = self.loss
        constant = float(loss.best_for(np.array([self._mean]))[0])

        def terms_at(x: Matrix) -> list[Matrix]:
            distances = 2 * (loss.best_for((x + self._mean) / 2) - constant)
            return [loss.value(x, np.array(constant)), distances**2, (constant + distances) ** 2]

        at_constant, variation, sum_of_squares = sums_over_data(self.tensor, terms_at).tolist()
        curvature = self.excess(at_constant) / variation if variation > FLOOR * sum_of_squares else 1.0
        return DataSize(self.tensor.observed_share, sum_of_squares, curvature)


def _linear_part(task: Task[NewtonOptions]) -> float:
    """Return the c for which the zeros' losses are taken for c m plus a remainder, or 0 if the zeros are all visited.

    Poisson leaves no remainder. Another loss needs so many zeros that a sample pays, and must be nearly linear for a
    small m, as are the negative binomial and the Bernoulli loss of odds.
    """
    zeros = task.tensor.unstored_count
    loss = task.options.loss
    if zeros and loss.degree == 1:
        return 1.0
    return loss.slope_at_zero if are_many(zeros, task.tensor.nnz) else 0.0
