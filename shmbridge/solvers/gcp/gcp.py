"""Generalised CP by Adam on sampled gradients (Kolda and Hong 2020, algorithm 5.1)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.losses import EPS, Loss
from shmbridge.solvers.cp import guess
from shmbridge.solvers.method import Figures, Method, Solver, Task
from shmbridge.solvers.options import MOST_CELLS_TO_DIVIDE, CpOptions, Nonneg
from shmbridge.solvers.settings import ABOVE_ZERO, Setting, choice, whole_number
from shmbridge.tensor import Model

if TYPE_CHECKING:
    from shmbridge.solvers.gcp.workspace import GcpWorkspace

DECAY = 0.1  # of the rate, after an epoch that fails or stalls
MAX_STALLS = 3
RELATIVE_RATE = 0.01  # of a typical factor entry
SAMPLERS = ("weighted", "stratified", "semi-stratified")

_COUNT = whole_number(1, 2**31 - 1)
_SAMPLES = "Per stratum and step, over all procs. Default: 0.3% of the nonzeros, at least 1000."


@dataclass(frozen=True)
class GcpOptions(CpOptions):
    nonneg: Nonneg = False
    sampler: Annotated[str, Setting(choice(*SAMPLERS), "NAME", f"One of {', '.join(SAMPLERS)}.")] = "weighted"
    samples: Annotated[int | None, Setting(_COUNT, "N", _SAMPLES)] = None
    epoch_iters: Annotated[int, Setting(_COUNT, "N", "Steps per epoch.")] = 1000
    rate: Annotated[float | None, Setting(ABOVE_ZERO, "X", "Adam's first rate. Default: scaled to the data.")] = None

    @property
    def bounds(self) -> tuple[float, float]:
        lower, upper = self.loss.bounds
        return (max(lower, 0.0) if self.nonneg else lower), upper


class Gcp(Solver):
    def __init__(self, task: Task[GcpOptions]) -> None:
        from shmbridge.solvers.gcp.objective import Objective
        from shmbridge.solvers.gcp.workspace import GcpWorkspace

        self._options, self._device, options = task.options, task.engine.device, task.options
        self.work = work = GcpWorkspace(task)
        self._rate = _start(work, task)
        self.epochs = task.engine.epochs(work, self._rate)
        work.factors.reserve(sum(matrix.nbytes for matrix in self.epochs.state))
        self._accepted = [matrix.copy() for matrix in self.epochs.state]
        estimate = work.regions, options.loss, max(100_000, 10 * work.samples), options.seed, task.engine.threads
        self._loss = Objective(task.tensor, work.magnitudes, work.owned, self.epochs.over_entries, *estimate)

        self.plan, self.resolved = self.epochs.words, {"samples": work.samples, "rate": self._rate}
        self.figures = {"loss": (loss := self._loss()), "loss_is_exact": self._loss.is_exact}
        self.figures |= {"needs_mean": True} if options.loss.hides_its_mean else {}
        if not math.isfinite(loss):
            raise InputError(f"the {options.loss.name} loss of the initial guess is {loss}; rescale the data")

    def iterations(self) -> Iterator[Figures | None]:
        """One entry per epoch, with None between its batches. Ends when the loss has converged."""
        options, rate, steps, stalls, gain = self._options, self._rate, 0, 0, 0.0
        while stalls < MAX_STALLS or not options.tol:
            yield from self.epochs.run(rate, steps)
            loss, best = self._loss(), self.figures["loss"]
            accepted = math.isfinite(loss) and loss <= best
            for current, saved in zip(self.epochs.state, self._accepted, strict=True):
                np.copyto(*((saved, current) if accepted else (current, saved)))
            if accepted:
                self.figures["loss"], steps = loss, steps + options.epoch_iters
            yield {"loss": self.figures["loss"], "rate": rate, "rolled_back": not accepted}
            last_gain, gain = gain, best - self.figures["loss"]
            # A very sparse fit starts with tiny gains that grow, which is not a stall.
            if not accepted or (gain < options.tol * abs(loss) and gain <= last_gain):
                rate *= DECAY
                stalls += steps > 0  # until an epoch has been accepted, the rate is merely too high

    def model(self) -> Model:
        """Of the last accepted epoch."""
        return self.work.factors.model(self._device.download(self._accepted[0]), self.work.owned)


def _start(work: "GcpWorkspace", task: Task[GcpOptions]) -> float:
    """Fill in the guess, and return the rate to start at."""
    factors, tensor, options, order = work.factors, task.tensor, task.options, len(task.tensor.shape)
    # Match the data's mean. Matching its norm would start a very sparse fit orders of magnitude too high.
    total = work.data.sum_of_magnitudes / work.data.scale
    _check_scale(total / tensor.nnz, options.loss, options.dtype)
    level = options.loss.link(total / tensor.cells)
    entry = (abs(level) / options.rank) ** (1 / order)
    if task.has_guess:
        guess.fill_with_weights(factors, task.guess, upright=options.bounds[0] >= 0)
    else:
        guess.fill_random(factors, options.seed)
        factors.stack *= 2 * entry
        if level < 0 and options.bounds[0] < 0:
            factors.of(0)[:] *= -1
    guess.clip(factors, options.bounds, task.has_guess)
    # In a sparse tensor, entries must grow from fitting the mean cell to fitting a stored one: aim between.
    stored_entry = (abs(options.loss.link(total / tensor.nnz)) / options.rank) ** (1 / order)
    return options.rate or RELATIVE_RATE * math.sqrt(entry * stored_entry)


def _check_scale(typical: float, loss: Loss, dtype: str) -> None:
    """Adam squares the gradient, and the bounded losses add ε to the model."""
    highest = 1e40 if dtype == "float64" else 1e6
    lowest = max(1 / highest, 100 * EPS if loss.built_in and loss.bounds[0] == 0 else 0)
    if not lowest <= typical <= highest:
        raise InputError(
            f"gcp with the {loss.name} loss in {dtype} needs values of a size from {lowest:g} to {highest:g}, "
            f"and these average {typical:.3g}; rescale the data"
        )


GCP = Method(
    "gcp",
    "CP with any loss, by sampling",
    GcpOptions,
    Gcp,
    squares_as="loss",
    unit="epoch",
    losses=None,
    gpu_tensors=("sparse",),
    takes_missing=True,
    takes_guess=True,
    least_iters=0,
    most_cells=MOST_CELLS_TO_DIVIDE,
)
