"""This module takes a Newton fit from its start to its end: it sweeps, learns any prior, and tells when to stop."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.task.solver import Figures
from shmbridge.solvers.methods.any_loss.priors.choice import posterior_for
from shmbridge.solvers.methods.newton.sampling import Stages
from shmbridge.solvers.methods.newton.sweeps import Sweeps
from shmbridge.solvers.methods.newton.workspace import NewtonWorkspace
from shmbridge.solvers.methods.recipes.settling import Settling
from shmbridge.tensor import Matrix, Model

# A fit is also finished once so many sweeps have each gained next to nothing on average. Where a model has no minimum,
# or many that are equal, the components would move for ever.
PLATEAU_SWEEPS = 20
PLATEAU_SHARE = 0.1  # of `tol` times the deviance. With a prior, the evidence must gain `tol` for each parameter
FEWEST_PARAMETERS = 1000  # a model with fewer is judged as if it had so many

LEARNING_INTERVAL = 4  # sweeps. Learning the prior costs several of them
WARM_SWEEPS = 12  # with a weak prior, since a full one would take all that is not yet fitted for noise
PRIOR_SAMPLES = 100_000  # of the zeros


class Descent:
    """A Descent has all penalties, and begins at each mode's owned `rows`. Every call is collective."""

    figures: Figures  # as of the last step

    def __init__(self, work: NewtonWorkspace, rows: Sequence[Matrix], begins_weak: bool) -> None:
        """Any prior `begins_weak` if the rows were not fitted with one."""
        self._work = work
        self._sweeps = Sweeps(work, rows, is_final=True)
        self._posterior = (
            posterior_for(work, PRIOR_SAMPLES, work.problem.threads) if work.problem.learns_prior else None
        )
        self._sweeps.objective.posterior = self._posterior
        self._warm_sweeps = WARM_SWEEPS if begins_weak else 0
        self._count = 0  # of the sweeps so far
        self._settling = Settling(work.factors, work.options.tol)
        self._least_costs = deque[float](maxlen=PLATEAU_SWEEPS + 1)  # up to each of the last sweeps
        self._stages = Stages(self._sweeps) if work.samples else None
        self.is_finished = False

    @property
    def rows(self) -> list[Matrix]:
        return self._sweeps.rows

    def step(self) -> Figures:
        """Take one sweep, and return the entry for the history."""
        sweeps = self._sweeps
        options = self._work.options
        if self._posterior and self._count % LEARNING_INTERVAL == 0:
            self._posterior.learn(sweeps.loss, is_warming_up=self._count < self._warm_sweeps)
        self._count += 1
        if self._stages:
            self.is_finished = self._stages.sweep() and not self._is_prior_rising()
        else:
            was_kept = sweeps.sweep() is not None
            self.is_finished = was_kept and self._has_converged()

        entry = {"loss": sweeps.loss}
        penalty = sweeps.objective.stated_value()
        if penalty or options.ridge:
            entry["penalty"] = penalty
        self.figures = (
            entry | {"loss_is_exact": not self._stages} | (self._posterior.figures if self._posterior else {})
        )
        if options.loss.hides_its_mean:
            self.figures["needs_mean"] = True
        return entry

    def objective(self) -> float | None:
        """Do as `Solver.objective` does."""
        return None if self._posterior or self._stages else self._sweeps.cost

    def undetermined(self) -> NDArray[np.bool_] | None:
        """Do as `Solver.undetermined` does."""
        return self._settling.drifting if self.is_finished else None

    def model(self) -> Model:
        work = self._work
        variances = self._posterior.own_variances() if self._posterior else ()
        return work.factors.model(work.owned, self._copied_rows(), 1.0, variances)

    def _has_converged(self) -> bool:
        sweeps = self._sweeps
        has_settled = self._settling.is_finished(sweeps.misfit, self._copied_rows)
        if not self._posterior:
            unit = PLATEAU_SHARE * self._work.problem.excess(sweeps.cost)
            return has_settled or self._is_on_plateau(sweeps.cost, unit)
        if self._is_prior_rising():
            return False
        figures = self._posterior.figures
        return has_settled or self._is_on_plateau(-figures["evidence"], max(figures["parameters"], FEWEST_PARAMETERS))

    def _is_prior_rising(self) -> bool:
        return bool(self._posterior and (self._posterior.is_strengthening or self._count <= self._warm_sweeps))

    def _is_on_plateau(self, cost: float, unit: float) -> bool:
        """Note one more `cost`, and say whether the least so far falls by under `tol` times the `unit` in a sweep.

        Gains are as small near a saddle point, but there they grow.
        """
        least_costs = self._least_costs
        least_costs.append(min(cost, least_costs[-1]) if least_costs else cost)
        if len(least_costs) <= PLATEAU_SWEEPS:
            return False
        halfway = least_costs[PLATEAU_SWEEPS // 2]
        is_flat = least_costs[0] - least_costs[-1] < PLATEAU_SWEEPS * self._work.options.tol * unit
        is_slowing = halfway - least_costs[-1] <= least_costs[0] - halfway
        return self._work.team.broadcast(is_flat and is_slowing)

    def _copied_rows(self) -> list[Matrix]:
        return [own.copy() for own in self._sweeps.rows]
