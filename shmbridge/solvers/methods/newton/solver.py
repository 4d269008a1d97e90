"""This module is the solver of the method newton: it finds a start, and sweeps until the fit is finished."""

from collections import deque
from collections.abc import Iterator
from itertools import count

from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.any_loss.priors.choice import posterior_for
from shmbridge.solvers.methods.any_loss.priors.posterior import SampledPosterior
from shmbridge.solvers.methods.newton.method import NewtonOptions
from shmbridge.solvers.methods.newton.problem import Problem
from shmbridge.solvers.methods.newton.starts import Starts
from shmbridge.solvers.methods.newton.sweeps import Sweeps
from shmbridge.solvers.methods.recipes.settling import Settling
from shmbridge.solvers.methods.recipes.stopping import FEWEST_PARAMETERS
from shmbridge.tensor import Model

# A fit is also finished once so many sweeps have each gained next to nothing on average. Where a model has no minimum,
# or many that are equal, the components would move for ever.
PLATEAU_SWEEPS = 20
PLATEAU_SHARE = 0.1  # of `tol` times the deviance. With a prior, the evidence must gain `tol` for each parameter

LEARNING_INTERVAL = 4  # sweeps. Learning the prior costs several of them
WARM_SWEEPS = 12  # that are taken from a random guess with a weak prior
PRIOR_SAMPLES = 100_000  # of the zeros


class Newton(Solver):
    """Newton fits CP under any loss to all cells, and so ends at a minimum."""

    def __init__(self, task: Task[NewtonOptions]) -> None:
        task.options.check_guess(task.has_guess)
        self._task = task
        self._problem = Problem(task)
        self._starts = Starts(task, self._problem)
        self._final: Sweeps | None = None
        work = self._starts.best.work
        self._settling = Settling(work.factors, task.options.tol)
        self._least_costs = deque[float](maxlen=PLATEAU_SWEEPS + 1)  # up to each of the last sweeps
        self._posterior = posterior_for(work, PRIOR_SAMPLES, task.engine.threads) if task.learns_prior else None
        self.plan = [self._problem.cells.words]
        self._note_start()

    def iterations(self) -> Iterator[Figures | None]:
        for entry in self._starts.search():
            self._note_start()
            yield entry
        self._note_start()
        start = self._starts.best
        self._final = sweeps = Sweeps(start.work, start.rows, is_final=True)
        for number in count():
            if self._posterior and number % LEARNING_INTERVAL == 0:
                self._learn(self._posterior, sweeps, number)
            gain = sweeps.sweep()
            entry = self._note_figures(sweeps)
            yield entry
            if gain is not None and self._is_finished(sweeps):
                return

    def objective(self) -> float | None:
        return self._final.cost if self._final and not self._posterior else None

    def model(self) -> Model:
        sweeps = self._final or self._starts.best
        work = sweeps.work
        variances = self._posterior.own_variances() if self._posterior and self._final else ()
        return work.factors.model(work.owned, (own.copy() for own in sweeps.rows), 1.0, variances)

    def _learn(self, posterior: SampledPosterior, sweeps: Sweeps, number: int) -> None:
        """Learn the prior. At a random guess it stays weak, or it would take all that is not yet fitted for noise."""
        posterior.learn(sweeps.loss, is_warming_up=self._starts.name == "random" and number < WARM_SWEEPS)
        sweeps.objective.posterior = posterior

    def _is_finished(self, sweeps: Sweeps) -> bool:
        has_settled = self._settling.is_finished(sweeps.misfit, lambda: [own.copy() for own in sweeps.rows])
        if not self._posterior:
            return has_settled or self._is_on_plateau(sweeps.cost, PLATEAU_SHARE * self._problem.excess(sweeps.cost))
        if self._posterior.is_strengthening:
            return False
        figures = self._posterior.figures
        return has_settled or self._is_on_plateau(-figures["evidence"], max(figures["parameters"], FEWEST_PARAMETERS))

    def _is_on_plateau(self, cost: float, unit: float) -> bool:
        """Note one more `cost`, and say whether the least so far falls by under `tol` times the `unit` in a sweep."""
        least_costs = self._least_costs
        least_costs.append(min(cost, least_costs[-1]) if least_costs else cost)
        least_gain = PLATEAU_SWEEPS * self._task.options.tol * unit
        is_flat = len(least_costs) > PLATEAU_SWEEPS and least_costs[0] - least_costs[-1] < least_gain
        return self._problem.tensor.team.broadcast(is_flat)

    def _note_start(self) -> None:
        options = self._task.options
        self._note_figures(self._starts.best)
        self.report_entries = {"start": self._starts.name, "momentum": True}
        if any(combination_in(text).has_penalty for text in (options.constraints or {}).values()):
            # With this, `transform` gives new data the same strengths.
            self.report_entries["data_size"] = self._problem.size.as_data(1.0)

    def _note_figures(self, sweeps: Sweeps) -> Figures:
        """Set the `figures` from the `sweeps`, and return the entry for the history."""
        options = self._task.options
        entry = {"loss": sweeps.loss}
        penalty = sweeps.objective.stated_value()
        if penalty or options.ridge:
            entry["penalty"] = penalty
        self.figures = entry | {"loss_is_exact": True}
        if self._posterior and self._final:
            self.figures |= self._posterior.figures
        if options.loss.hides_its_mean:
            self.figures["needs_mean"] = True
        return entry
