"""This module declares the method gcp and its settings."""

from dataclasses import dataclass
from typing import Annotated

from shmbridge.solvers.core.task.options import MOST_CELLS_TO_DIVIDE, CpOptions, MaxIters, Nonneg, Tol
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import ABOVE_ZERO, Setting, choice, whole_number

SAMPLERS = ("weighted", "stratified", "semi-stratified")

_COUNT = whole_number(1, 2**31 - 1)
_SAMPLES_HELP = "Per stratum and step, over all procs. Default: 0.3% of the nonzeros, at least 1000."


@dataclass(frozen=True)
class GcpOptions(CpOptions):
    """GcpOptions are the settings of generalised CP, which runs Adam on sampled gradients (Kolda and Hong 2020)."""

    max_iters: MaxIters = 2000
    tol: Tol = 1e-2
    nonneg: Nonneg = False
    sampler: Annotated[str, Setting(choice(*SAMPLERS), "NAME", f"One of {', '.join(SAMPLERS)}.")] = "weighted"
    samples: Annotated[int | None, Setting(_COUNT, "N", _SAMPLES_HELP)] = None
    epoch_iters: Annotated[int, Setting(_COUNT, "N", "Steps per epoch.")] = 1000
    rate: Annotated[float | None, Setting(ABOVE_ZERO, "X", "Adam's first rate. Default: scaled to the data.")] = None

    @property
    def bounds(self) -> tuple[float, float]:
        """Return the lowest and the highest value that an entry of a factor may take."""
        return self.loss.bounds_if(self.nonneg)


GCP = Method(
    "gcp",
    "CP with any loss, by sampling",
    GcpOptions,
    "shmbridge.solvers.methods.gcp.gcp:Gcp",
    "shmbridge.solvers.methods.gcp.poisson_start:best_gcp",
    squares_as="loss",
    unit="epoch",
    losses=None,
    gpu_tensors=("sparse",),
    missing_in=("sparse", "dense"),
    takes_weights=True,
    takes_guess=True,
    least_iters=0,
    most_cells=MOST_CELLS_TO_DIVIDE,
)
