"""This module declares the method apr and its settings."""

from dataclasses import dataclass

from shmbridge.errors import InputError
from shmbridge.solvers.core.task.options import MOST_CELLS_TO_DIVIDE, CpOptions
from shmbridge.solvers.core.task.record import Method

MAX_RANK = 1024  # The kernels hold a whole row of a factor at once.


@dataclass(frozen=True)
class AprOptions(CpOptions):
    """AprOptions are the settings of CP by alternating Poisson regression (Chi and Kolda 2012)."""

    def __post_init__(self) -> None:
        if self.rank > MAX_RANK:
            raise InputError(f"the method apr takes ranks up to {MAX_RANK:,}; a higher one needs the method gcp")


APR = Method(
    "apr",
    "CP of counts",
    AprOptions,
    "shmbridge.solvers.methods.apr.recipes:published",
    "shmbridge.solvers.methods.apr.recipes:default",
    losses=("poisson", "zero-truncated-poisson"),
    gpu_tensors=("sparse",),
    missing_in=("sparse", "dense"),
    takes_weights=True,
    takes_guess=True,
    most_cells=MOST_CELLS_TO_DIVIDE,
    implied=("nonneg",),
    walks_nonzeros=True,
)
