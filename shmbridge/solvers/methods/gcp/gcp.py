"""Fit a CP model under any loss, by Adam on sampled gradients (Kolda and Hong 2020, algorithm 5.1).

The steps come in epochs. After each epoch the loss is measured, and the best epoch so far is kept. When a rate has done
what it can, the fit returns to that epoch and goes on with a smaller rate.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import NamedTuple

from shmbridge import on_demand
from shmbridge.errors import InputError, NoRoomError
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.cells.data_sums import least_loss
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.any_loss.priors.choice import posterior_for
from shmbridge.solvers.methods.any_loss.priors.posterior import SampledPosterior
from shmbridge.solvers.methods.gcp.cpu.epochs import CpuEpochs
from shmbridge.solvers.methods.gcp.first_guess import fill_first_guess, fill_from_means
from shmbridge.solvers.methods.gcp.method import GcpOptions
from shmbridge.solvers.methods.gcp.snapshot import Snapshot
from shmbridge.solvers.methods.gcp.workspace import Epochs, GcpWorkspace
from shmbridge.solvers.methods.recipes.settling import Settling
from shmbridge.tensor import Matrix, Model

RELATIVE_RATE = 0.01  # the first rate, as a share of a typical factor entry
DECAY = 0.1  # the ratio of each rate to the one before, as in the paper
RATES = 3  # that are used up before the fit has converged

# A rate is given up after so many epochs without a gain: this share of all its epochs, and at least this number.
PATIENCE = 0.5
LEAST_PATIENCE = 5
# After a start, a rate is also given up once the last few epochs have gained too little of the deviance on average.
# Among many rows of few entries, there is always some such gain to be had.
CREEPING_EPOCHS = 2
CREEPING_SHARE = 0.01  # of `tol`

WARM_STEPS = 3000  # that are taken from a random guess with a weak prior
LEAST_EVIDENCE = 0.1  # A smaller gain in the log evidence is none, since a fading component gains a little for ever.
LEAST_LOSS_SAMPLES = 100_000  # of the zeros, for a loss that is steady enough to compare epochs by


class Start(NamedTuple):
    """A Start is a cheaper fit, whose model of the data's means replaces the random guess. It runs on the CPU."""

    name: str  # for the report
    fit: Callable[[Task[GcpOptions]], Generator[Figures, None, Striped]]  # yields an empty entry at each of its steps


class Gcp(Solver):
    """Gcp judges epochs by their *cost*: the loss, or with a learned prior, minus the logarithm of the evidence."""

    def __init__(self, task: Task[GcpOptions], start: Start | None = None) -> None:
        self._task = task
        self._start = start
        self._options = options = task.options
        self.work = work = GcpWorkspace(task)
        fill_first_guess(work, task)
        self._is_guess_random = not task.has_guess
        self._first_rate = options.rate or RELATIVE_RATE * work.typical_entry
        self.epochs = _epochs_on(task.engine, work)

        loss_samples = max(LEAST_LOSS_SAMPLES, 10 * work.samples)
        self._posterior = posterior_for(work, loss_samples, task.engine.threads) if task.learns_prior else None
        if self._posterior:
            work.add_prior_gradient = self._posterior.add_gradient
        self._best = Snapshot(work, self.epochs.state, self._posterior.variances if self._posterior else None)
        self._best_steps = 0  # that led to the best epoch
        self._best_cost = math.inf
        self._settling = Settling(work.factors, options.tol)
        self._cells = work.cells(loss_samples)

        self.plan = self.epochs.words
        self.resolved = {"samples": work.samples, "rate": self._first_rate}
        loss = self._loss()
        if not math.isfinite(loss):
            raise InputError(f"the {options.loss.name} loss of the initial guess is {loss}; rescale the data")
        self.figures = {"loss": loss, "loss_is_exact": self._cells.is_exact}
        if options.loss.hides_its_mean:
            self.figures["needs_mean"] = True

    def iterations(self) -> Iterator[Figures | None]:
        """Yield an entry for each epoch, and None between the batches of steps within one."""
        if self._start:
            with suppress(NoRoomError):  # then the random guess will do
                yield from self._begin_with(self._start)
        if self.work.is_relative:
            self.work.keep_from_zero()
        if self._posterior and self._is_guess_random:
            yield from self._warm_up(self._posterior)
        self._best_cost = self._cost(self.figures["loss"])
        self._best.save()
        rate = self._first_rate
        rates_used = 0
        while rates_used < RATES or not self._options.tol:
            yield from self._run_at(rate)
            rate *= DECAY
            if self._best_steps:  # until an epoch has gained, the rate was merely too high
                rates_used += 1

    def model(self) -> Model:
        """Return the model of the best epoch."""
        return self._best.model()

    def _begin_with(self, start: Start) -> Iterator[Figures]:
        """Replace the guess by the start's model."""
        model = yield from start.fit(self._task)
        fill_from_means(self.work, model)
        self._best.save()
        self._is_guess_random = False
        self.figures["loss"] = self._loss()
        self.report_entries = {"start": start.name}

    def _warm_up(self, posterior: SampledPosterior) -> Iterator[Figures | None]:
        """Run some epochs with a weak prior. A full one would take all that a random guess leaves for noise."""
        options = self._options
        for _ in range(min(math.ceil(WARM_STEPS / options.epoch_iters), options.max_iters)):
            posterior.learn(self.figures["loss"], is_warming_up=True)
            yield from self.epochs.run(self._first_rate, self._best_steps)
            loss = self._loss()
            if not -math.inf < loss <= self.figures["loss"]:
                self._best.restore()
                return
            self.figures["loss"] = loss
            self._best_steps += options.epoch_iters
            self._best.save()
            yield {}

    def _run_at(self, rate: float) -> Iterator[Figures | None]:
        """Run epochs at one rate, until the components stop drifting or the cost stops falling.

        A small rise of the cost is the samples' noise. Going back for it would end the fit in the first flat valley.
        """
        first_cost = self._best_cost
        steps = self._best_steps
        epochs_since_best = 0
        best_costs = [first_cost]
        for epoch in count(1):
            yield from self.epochs.run(rate, steps)
            steps += self._options.epoch_iters
            loss = self._loss()
            cost = self._cost(loss)
            least_gain = LEAST_EVIDENCE if self._posterior and self._best_steps else 0
            if -math.inf < cost <= self._best_cost - least_gain:
                self._keep_as_best(loss, cost, steps)
                epochs_since_best = 0
            else:
                epochs_since_best += 1

            has_diverged = not -math.inf < cost <= first_cost
            best_costs.append(self._best_cost)
            has_stalled = epochs_since_best > max(LEAST_PATIENCE, PATIENCE * epoch) or self._creeps(best_costs)
            is_over = has_diverged or has_stalled or self._settling.is_finished(self._misfit(), self._owned_rows)
            rolls_back = is_over and epochs_since_best > 0
            if rolls_back:
                self._best.restore()
                self._cost(self.figures["loss"])  # so that any prior suits the restored factors
            yield {"loss": self.figures["loss"], "rate": rate, "rolled_back": rolls_back}
            if is_over:
                return

    def _creeps(self, best_costs: list[float]) -> bool:
        """Say whether a fit among sampled zeros has all but stopped, by the best cost after each epoch at this rate."""
        if not self._start or self._posterior or self._cells.is_exact or len(best_costs) <= CREEPING_EPOCHS:
            return False
        gain = (best_costs[-1 - CREEPING_EPOCHS] - best_costs[-1]) / CREEPING_EPOCHS
        return gain < CREEPING_SHARE * self._options.tol * abs(best_costs[-1] - self._least_loss)

    @cached_property
    def _least_loss(self) -> float:
        return least_loss(self.work.tensor, self._cells.loss)

    def _keep_as_best(self, loss: float, cost: float, steps: int) -> None:
        self.figures["loss"] = loss
        if self._posterior:
            self.figures |= self._posterior.figures
        self._best_cost = cost
        self._best_steps = steps
        self._best.save()

    def _loss(self) -> float:
        """Return the loss of the present factors."""
        return self._cells.total_loss(self.epochs.over_entries)

    def _cost(self, loss: float) -> float:
        """Return the cost of the present factors, whose `loss` this is. Any prior learns from them first."""
        return self._posterior.learn(loss) if self._posterior and math.isfinite(loss) else loss

    def _misfit(self) -> float:
        """Return ‖X - M‖² / ‖X‖² of the best epoch. Other losses have no residual to judge by, and give 1."""
        if not self._options.loss.is_least_squares:
            return 1
        data = self.work.data
        return float(max(self.figures["loss"] * data.scale**2 / data.sum_of_squares, 0))

    def _owned_rows(self) -> list[Matrix]:
        factors = self.work.factors
        return [factors.rows_on_host(factors.of(mode)[None], rows) for mode, rows in enumerate(self.work.owned)]


def _epochs_on(engine: Engine, work: GcpWorkspace) -> Epochs:
    """Return the epochs for the engine's device. They go on from the guess in the workspace."""
    if not isinstance(engine, GpuEngine):
        return CpuEpochs(work, engine.threads)
    engine.admit(work.factors)
    return on_demand.gpu_epochs.GpuEpochs(engine, work)
