"""When no method is named, a loss whose model is positive begins GCP at a short Poisson fit."""

from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.any_loss.beginning import fit_poisson, suits_poisson_start
from shmbridge.solvers.methods.apr.method import APR
from shmbridge.solvers.methods.gcp.gcp import Gcp, Start
from shmbridge.solvers.methods.gcp.method import GcpOptions


def best_gcp(task: Task[GcpOptions]) -> Gcp:
    """Return GCP with the best start for the task."""
    if suits_poisson_start(task) and not APR.understands("loss", task.options.loss):
        return Gcp(task, Start("poisson", fit_poisson))
    return Gcp(task)
