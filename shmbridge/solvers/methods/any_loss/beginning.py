"""This module holds what a fit under any loss may begin with: a check of the data's units, and a short Poisson fit.

Only a loss whose model is positive begins at that fit. Least squares is no such start for Huber's loss, since it would
spend components on outliers.
"""

from collections.abc import Generator
from itertools import islice
from typing import cast

from shmbridge.errors import InputError
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Figures, Task, solver_for
from shmbridge.solvers.methods.apr.method import APR, MAX_RANK, AprOptions
from shmbridge.tensor.losses import EPS

POISSON_ITERATIONS = 150  # including those of its wide start
_SHARED_SETTINGS = "rank", "seed", "dtype", "memory", "max_iters", "prior"


def check_scale(typical: float, options: Options) -> None:
    """Refuse values so large or small that squared gradients leave the factors' type, or that the loss's ε matters."""
    loss = options.loss
    highest = 1e40 if options.dtype == "float64" else 1e6
    lowest = max(1 / highest, 100 * EPS if loss.has_positive_model else 0)
    if not lowest <= typical <= highest:
        raise InputError(
            f"{options.method.name} with the {loss.name} loss in {options.dtype} needs values of a size "
            f"from {lowest:g} to {highest:g}, and these average {typical:.3g}; rescale the data"
        )


def suits_poisson_start(task: Task[Options]) -> bool:
    return task.options.loss.has_positive_model and not task.has_guess and task.options.rank <= MAX_RANK


def fit_poisson(task: Task[Options]) -> Generator[Figures, None, Striped]:
    """Return a model of the data's means, and yield an empty entry at each step on the way."""
    shared = {name: getattr(task.options, name) for name in _SHARED_SETTINGS}
    options = AprOptions(APR, is_named=False, loss=APR.default_loss, **shared)
    solver = solver_for(Task(task.tensor, options, task.engine))
    for _ in islice(solver.iterations(), min(POISSON_ITERATIONS, 2 * task.options.max_iters)):
        yield {}
    return cast(Striped, solver.model())
