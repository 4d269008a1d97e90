"""When no method is named, a loss whose model is positive begins GCP at a short Poisson fit.

Other losses begin at a random guess. Least squares is no start for Huber's loss: it would spend components on outliers.
"""

from collections.abc import Generator
from itertools import islice
from typing import cast

from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.solver import Figures, Task, solver_for
from shmbridge.solvers.methods.apr.method import APR, MAX_RANK, AprOptions
from shmbridge.solvers.methods.gcp.gcp import Gcp, Start
from shmbridge.solvers.methods.gcp.method import GcpOptions

START_ITERATIONS = 150  # including those of the wide start; together they cost about as much as a few epochs
_SHARED_SETTINGS = "rank", "seed", "dtype", "memory", "max_iters", "prior", "is_named"


def best_gcp(task: Task[GcpOptions]) -> Gcp:
    """Return GCP with the best start for the task."""
    loss = task.options.loss
    is_like_poisson = loss.has_positive_model and not APR.understands("loss", loss)
    if is_like_poisson and not task.has_guess and task.options.rank <= MAX_RANK:
        return Gcp(task, Start("poisson", _fit_poisson))
    return Gcp(task)


def _fit_poisson(task: Task[GcpOptions]) -> Generator[Figures, None, Striped]:
    shared = {name: getattr(task.options, name) for name in _SHARED_SETTINGS}
    solver = solver_for(Task(task.tensor, AprOptions(APR, loss=APR.default_loss, **shared), task.engine))
    for _ in islice(solver.iterations(), min(START_ITERATIONS, 2 * task.options.max_iters)):
        yield {}
    return cast(Striped, solver.model())
