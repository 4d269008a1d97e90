"""Poisson CP by multiplicative updates (CP-APR; Chi and Kolda 2012), sped up by momentum with restarts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shmbridge.errors import InputError
from shmbridge.solvers.cp import guess
from shmbridge.solvers.method import Figures, Method, Solver, Task
from shmbridge.solvers.missing.priors import WORKING_COPIES, as_if_all_seen
from shmbridge.solvers.options import MOST_CELLS_TO_DIVIDE, CpOptions
from shmbridge.tensor import Matrix, Model

MAX_MOMENTUM = 0.9
MAX_RANK = 1024  # its kernels hold a whole row at once


@dataclass(frozen=True)
class AprOptions(CpOptions):
    def __post_init__(self) -> None:
        if self.rank > MAX_RANK:
            raise InputError(f"the method apr takes ranks up to {MAX_RANK:,}; a higher one needs the method gcp")


class Apr(Solver):
    """Columns sum to about 1, and the weights hold the rest of each component's mass."""

    def __init__(self, task: Task[AprOptions]) -> None:
        from shmbridge.solvers.cp.workspace import Workspace

        self._task = task
        self.work = work = Workspace(task)
        self._previous = work.factors.zeros()  # each entry before its extrapolation
        if work.observed:
            work.factors.reserve(WORKING_COPIES * work.factors.longest_bytes)
        self._weights = guess.for_counts(work, task)
        self._column_sums = np.ones((len(work.modes), work.factors.rank))
        self._mass = 0.0  # of the model, in the cells that count
        self.plan = work.mttkrp.words

    def iterations(self) -> Iterator[Figures | None]:
        """Ends when the conditions for a minimum hold to within `tol`."""
        work, objective, age = self.work, math.inf, 0
        work.multiply(0, self._weights)
        while True:
            momentum, violation = min(age / (age + 3), MAX_MOMENTUM), 0.0
            for mode in work.modes:
                if mode:
                    work.multiply(mode, self._weights)
                violation = max(violation, self._update(mode, momentum))
                work.share(mode)
            logs = work.multiply(0, self._weights)  # the next iteration's first step also evaluates the model
            previous, (objective, loss, violation) = objective, work.team.broadcast((*self._losses(logs), violation))
            age = age + 1 if objective <= previous else 0
            self.figures = {"loss": loss, "loss_is_exact": True, "kkt_violation": violation}
            yield {"loss": loss, "kkt_violation": violation}
            if violation < self._task.options.tol:
                return

    def model(self) -> Model:
        return self.work.model(self._weights)

    def _update(self, mode: int, momentum: float) -> float:
        """Of the owned rows. Returns how far they were from optimal, as a mean over entries weighted by the data."""
        work, factors, rank, sums = self.work, self.work.factors, self.work.factors.rank, self._column_sums
        others = np.delete(sums, mode, axis=0).prod(axis=0)
        masses = self._weights * others * sums[mode]
        exposures = work.observed(mode, work.rates(self._weights)) if work.observed else None
        if exposures:
            as_if_all_seen(work, self._task.tensor, mode, exposures, others, sums[mode], masses)
        self._weights, before = masses / others, self._weights * others
        scales = np.zeros((3, factors.columns))
        scales[:, :rank] = 1 / before, 1 / (self._weights * others), np.ones(rank)
        matrices = factors.of(mode), work.mttkrp.sums[mode], self._previous[factors.span(mode)], scales
        totals = work.team.sum(self._task.engine.update_rows(*matrices, work.owned[mode], momentum, rank))
        sums[mode] = totals[:rank]
        self._mass = whole = float(self._weights @ sums.prod(axis=0))
        if work.observed and exposures:
            work.observed.note(mode)
            self._mass = work.observed.total(mode, exposures._replace(sums=exposures.sums * self._weights))
        return float(totals[-1]) / (rank * whole)

    def _losses(self, own_logs: Matrix) -> tuple[float, float]:
        """What the updates minimise, and the loss as reported: with its ε, and in the data's units."""
        work, data, mass = self.work, self.work.data, self._mass
        if work.observed and (rates := work.rates(self._weights)).size:
            work.observed(0, rates)
            mass = data.scale * float(work.team.sum(np.array([work.observed.truncated]))[0])
        logs, padded_logs = work.team.sum(own_logs).tolist()
        return mass - logs, work.poisson_loss(mass - padded_logs)


APR = Method(
    "apr",
    "CP of counts",
    AprOptions,
    Apr,
    losses=("poisson", "zero-truncated-poisson"),
    gpu_tensors=("sparse",),
    takes_missing=True,
    takes_guess=True,
    most_cells=MOST_CELLS_TO_DIVIDE,
    implied=("nonneg",),
    walks_nonzeros=True,
)
