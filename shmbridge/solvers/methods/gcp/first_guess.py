"""Fill GCP's factors with the guess that its steps begin at."""

import math

import numpy as np

from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import in_first_mode
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.any_loss.beginning import check_scale
from shmbridge.solvers.methods.gcp.method import GcpOptions
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace


def fill_first_guess(work: GcpWorkspace, task: Task[GcpOptions]) -> None:
    """Fill in the caller's guess or a random one, and set the workspace's `typical_entry`.

    A random guess matches the data's mean. Matching its norm would start a very sparse fit far too high.
    """
    factors = work.factors
    options = task.options
    order = len(task.tensor.shape)
    mean_of_stored = _sum_of_magnitudes(work) / task.tensor.stored_weight
    check_scale(mean_of_stored, options)
    level = options.loss.link(_sum_of_magnitudes(work) / task.tensor.total_weight)
    entry = (abs(level) / options.rank) ** (1 / order)  # which gives the model that level, if all entries are equal
    may_be_negative = options.bounds[0] < 0
    if task.cp_guess:
        guess.fill_with_weights(factors, task.cp_guess, upright=not may_be_negative)
    else:
        guess.fill_random(factors, options.seed)  # with the mean 1/2
        signs = np.full(options.rank, -1.0 if level < 0 and may_be_negative else 1.0)
        factors.rescale(2 * entry * in_first_mode(signs, order))
    guess.clip(factors, options.bounds, task.has_guess)
    # In a sparse tensor, entries must grow from fitting the mean cell to fitting a stored one, so aim between.
    stored_entry = (abs(options.loss.link(mean_of_stored)) / options.rank) ** (1 / order)
    work.typical_entry = math.sqrt(entry * stored_entry)


def fill_from_means(work: GcpWorkspace, model: Striped) -> None:
    """Fill in a `model` of the data's means, scaled so that its average is the loss's model value for their mean."""
    options = work.options
    mean = _sum_of_magnitudes(work) / work.tensor.total_weight
    guess.fill_with_weights(work.factors, model, options.bounds[0] >= 0, options.loss.link(mean) / mean)
    guess.clip(work.factors, options.bounds, False)


def _sum_of_magnitudes(work: GcpWorkspace) -> float:
    """Return Σ |x| in the data's own units, which are those that GCP fits in."""
    return work.data.sum_of_magnitudes / work.data.scale
