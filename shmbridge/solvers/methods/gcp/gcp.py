"""Generalised CP by Adam on sampled gradients (Kolda and Hong 2020, algorithm 5.1)."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import numpy as np

from shmbridge import on_demand
from shmbridge.errors import InputError, NoRoomError
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import in_first_mode
from shmbridge.solvers.core.task.method import Figures, Solver, Task
from shmbridge.solvers.methods.gcp.cpu.epochs import CpuEpochs
from shmbridge.solvers.methods.gcp.method import GcpOptions
from shmbridge.solvers.methods.gcp.priors.gamma import GammaPosterior
from shmbridge.solvers.methods.gcp.priors.normal import NormalPosterior
from shmbridge.solvers.methods.gcp.priors.posterior import SampledPosterior
from shmbridge.solvers.methods.gcp.snapshot import Snapshot
from shmbridge.solvers.methods.gcp.workspace import Epochs, GcpWorkspace
from shmbridge.solvers.methods.recipes.settling import Settling
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.losses import EPS, Loss

DECAY = 0.1  # of the rate, when it has done what it can
PATIENCE, LEAST_PATIENCE = 0.5, 5  # epochs without a lower loss: as a share of those at this rate, and at least
MAX_STALLS = 3
WARM_STEPS = 3000  # from a random guess, with a weak prior
LEAST_EVIDENCE = 0.1  # a smaller gain in its logarithm is none: a component that fades gains a little for ever
RELATIVE_RATE = 0.01  # of a typical factor entry


class Start(NamedTuple):
    """A Start is a cheaper fit, whose model of the data's means replaces the random guess. It runs on the CPU."""

    name: str  # for the report
    fit: Callable[[Task[GcpOptions]], Generator[Figures, None, Striped]]  # yields an empty entry at each of its steps


class Gcp(Solver):
    def __init__(self, task: Task[GcpOptions], start: Start | None = None) -> None:
        self._task = task
        self._start = start
        self._options = options = task.options
        self.work = work = GcpWorkspace(task)
        self._rate = _start(work, task)
        self.epochs = _epochs_on(task.engine, work)
        samples, self._is_random = max(100_000, 10 * work.samples), not task.has_guess
        self._posterior = _posterior_for(work, task, samples) if task.learns_prior else None
        work.pull = self._posterior.pull if self._posterior else None
        self._best = Snapshot(work, self.epochs.state, self._posterior.variances if self._posterior else None)
        self._best_steps, self._least_cost = 0, math.inf
        self._settling = Settling(work.factors, options.tol)
        self._cells = work.cells(samples)

        self.plan, self.resolved = self.epochs.words, {"samples": work.samples, "rate": self._rate}
        self.figures = {"loss": (loss := self._loss()), "loss_is_exact": self._cells.is_exact}
        self.figures |= {"needs_mean": True} if options.loss.hides_its_mean else {}
        if not math.isfinite(loss):
            raise InputError(f"the {options.loss.name} loss of the initial guess is {loss}; rescale the data")

    def _loss(self) -> float:
        return self._cells.total_loss(self.epochs.over_entries)

    def _begin_with(self, start: Start) -> Iterator[Figures]:
        """Replace the guess by the start's model, scaled from the data's means to the loss's own values."""
        model = yield from start.fit(self._task)
        data = self.work.data
        mean = data.sum_of_magnitudes / data.scale / self._task.tensor.cells
        scale = self._options.loss.link(mean) / mean
        guess.fill_with_weights(self.work.factors, model, self._options.bounds[0] >= 0, scale)
        guess.clip(self.work.factors, self._options.bounds, False)
        self._best.save()
        self.figures["loss"], self._is_random = self._loss(), False
        self.ran = {"start": start.name}

    def iterations(self) -> Iterator[Figures | None]:
        """One entry per epoch, with None between its batches. Each rate runs until the components stop drifting."""
        options, rate, stalls = self._options, self._rate, 0
        if self._start:
            with suppress(NoRoomError):  # then the random guess will do
                yield from self._begin_with(self._start)
        if self.work.is_relative:
            self.work.keep_from_zero()
        if self._posterior and self._is_random:
            yield from self._warm_up(self._posterior)
        self._least_cost = self._cost(self.figures["loss"])
        self._best.save()
        while stalls < MAX_STALLS or not options.tol:
            yield from self._at_rate(rate)
            rate *= DECAY
            stalls += self._best_steps > 0  # until an epoch has gained, the rate is merely too high

    def _warm_up(self, posterior: "SampledPosterior") -> Iterator[Figures | None]:
        """With a faint prior. At its full strength, it would take all that a random guess leaves for noise."""
        options = self._options
        for _ in range(min(-(-WARM_STEPS // options.epoch_iters), options.max_iters)):
            posterior.learn(self.figures["loss"], is_warming_up=True)
            yield from self.epochs.run(self._rate, self._best_steps)
            if not -math.inf < (loss := self._loss()) <= self.figures["loss"]:
                self._best.restore()
                return
            self.figures["loss"], self._best_steps = loss, self._best_steps + options.epoch_iters
            self._best.save()
            yield {}

    def _at_rate(self, rate: float) -> Iterator[Figures | None]:
        """A small rise is the samples' noise. Going back for it would end the fit in the first flat valley."""
        first, steps, idle = self._least_cost, self._best_steps, 0
        for epoch in count(1):
            yield from self.epochs.run(rate, steps)
            cost, steps, idle = self._cost(loss := self._loss()), steps + self._options.epoch_iters, idle + 1
            least_gain = LEAST_EVIDENCE if self._posterior and self._best_steps else 0
            if -math.inf < cost <= self._least_cost - least_gain:
                self.figures |= {"loss": loss} | (self._posterior.figures if self._posterior else {})
                self._least_cost, self._best_steps, idle = cost, steps, 0
                self._best.save()
            has_failed = not -math.inf < cost <= first or idle > max(LEAST_PATIENCE, PATIENCE * epoch)
            is_over = has_failed or self._settling.is_finished(self._misfit(), self._rows)
            if is_over and idle:
                self._best.restore()
                self._cost(self.figures["loss"])
            yield {"loss": self.figures["loss"], "rate": rate, "rolled_back": is_over and idle > 0}
            if is_over:
                return

    def _cost(self, loss: float) -> float:
        """What epochs are judged by. Any prior learns from the present factors, whose `loss` this is."""
        return self._posterior.learn(loss) if self._posterior and math.isfinite(loss) else loss

    def _misfit(self) -> float:
        """Other losses have no residual to judge by."""
        data = self.work.data
        return (
            max(self.figures["loss"] * data.scale**2 / data.sum_of_squares, 0)
            if self._options.loss.is_least_squares
            else 1
        )

    def _rows(self) -> list[Matrix]:
        factors = self.work.factors
        return [factors.rows_on_host(factors.of(mode)[None], rows) for mode, rows in enumerate(self.work.owned)]

    def model(self) -> Model:
        """Of the best epoch."""
        return self._best.model()


def _epochs_on(engine: Engine, work: GcpWorkspace) -> Epochs:
    """Return the epochs for the engine's device. They go on from the guess in the workspace."""
    if not isinstance(engine, GpuEngine):
        return CpuEpochs(work, engine.threads)
    engine.admit(work.factors)
    return on_demand.gpu_epochs.GpuEpochs(engine, work)


def _start(work: "GcpWorkspace", task: Task[GcpOptions]) -> float:
    """Fill in the guess, and return the rate to start at."""
    factors, tensor, options, order = work.factors, task.tensor, task.options, len(task.tensor.shape)
    # Match the data's mean. Matching its norm would start a very sparse fit orders of magnitude too high.
    total = work.data.sum_of_magnitudes / work.data.scale
    _check_scale(total / tensor.nnz, options.loss, options.dtype)
    level = options.loss.link(total / tensor.cells)
    entry = (abs(level) / options.rank) ** (1 / order)
    if task.cp_guess:
        guess.fill_with_weights(factors, task.cp_guess, upright=options.bounds[0] >= 0)
    else:
        guess.fill_random(factors, options.seed)
        signs = np.full(options.rank, -1.0 if level < 0 and options.bounds[0] < 0 else 1.0)
        factors.rescale(2 * entry * in_first_mode(signs, order))
    guess.clip(factors, options.bounds, task.has_guess)
    # In a sparse tensor, entries must grow from fitting the mean cell to fitting a stored one: aim between.
    stored_entry = (abs(options.loss.link(total / tensor.nnz)) / options.rank) ** (1 / order)
    work.typical_entry = math.sqrt(entry * stored_entry)
    return options.rate or RELATIVE_RATE * work.typical_entry


def _posterior_for(work: "GcpWorkspace", task: Task[GcpOptions], samples: int) -> "SampledPosterior":

    return GammaPosterior(work, samples, task.engine.threads) if work.is_relative else NormalPosterior(work, samples)


def _check_scale(typical: float, loss: Loss, dtype: str) -> None:
    """Adam squares the gradient, and the bounded losses add ε to the model."""
    highest = 1e40 if dtype == "float64" else 1e6
    lowest = max(1 / highest, 100 * EPS if loss.has_positive_model else 0)
    if not lowest <= typical <= highest:
        raise InputError(
            f"gcp with the {loss.name} loss in {dtype} needs values of a size from {lowest:g} to {highest:g}, "
            f"and these average {typical:.3g}; rescale the data"
        )
