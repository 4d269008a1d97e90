"""This module fits CP under any loss by sweeps of Newton steps, with momentum from one sweep to the next.

After a sweep has led to the factors A, and the one before it to A₀, the next begins at A + β (A - A₀). A sweep that
ends higher than A is taken back, and β begins again at 0.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.factors.balance import even_scales
from shmbridge.solvers.methods.newton.objective import Objective
from shmbridge.solvers.methods.newton.update import ModeUpdate, lowest_after
from shmbridge.solvers.methods.newton.workspace import Measurement, NewtonWorkspace
from shmbridge.solvers.methods.recipes.momentum import momentum_after
from shmbridge.tensor import Matrix

MOST_OVERSHOOT = 1.5  # A sweep is not worth beginning where the deviance is more than so many times that of A.


class Sweeps:
    """Sweeps improve the `rows`, which the workspace holds between calls. Every call is collective."""

    def __init__(self, work: NewtonWorkspace, rows: Sequence[Matrix], is_final: bool = False) -> None:
        """Begin at each mode's owned `rows`. `is_final` is as for an `Objective`."""
        self.work = work
        self.objective = Objective(work, is_final)
        fixed = work.options.fixed_modes
        self._updates = [ModeUpdate(work, self.objective, mode) for mode in work.modes if mode not in fixed]
        self._gains = 0  # sweeps in a row that gained
        self._set(rows)
        self.rows = list(work.rows)
        self._previous = self.rows
        self.draw_anew()
        self.misfit = 1.0  # the deviance over Σ h m², which for least squares is ‖X - M‖² / ‖M‖²

    def draw_anew(self) -> None:
        """Measure the `rows`, on a new sample if the zeros are sampled."""
        self.work.draw_zeros()
        self._measurement: Measurement | None = self.work.measure(self._updates[0].mode)  # of the `rows`, if known
        self.loss = self._measurement.loss
        self.cost = self.loss + self.objective.value()  # what the sweeps lower, as far as it never changes

    def go_back(self, rows: Sequence[Matrix]) -> None:
        """Go on from these earlier `rows`, without momentum."""
        self._set(rows)
        self.rows = list(self.work.rows)
        self._gains = 0
        self.draw_anew()

    def loss_of(self, rows: Sequence[Matrix]) -> float:
        """Return the loss of other owned `rows`."""
        self.work.set_rows(rows)
        loss = self.work.measure(None).loss
        self.work.set_rows(self.rows)
        return loss

    @np.errstate(all="ignore")  # a step that overflows is taken back
    def sweep(self) -> float | None:
        """Update every mode once. Return how much the objective has fallen, or None if the sweep was taken back."""
        work = self.work
        measurement, has_momentum = self._begin()
        self._note_fit(measurement)
        next_modes = [*(update.mode for update in self._updates[1:]), None]
        for update, next_mode in zip(self._updates, next_modes, strict=True):
            measurement = update(measurement, next_mode)
        cost = measurement.loss + self.objective.value()
        gain = self.cost - cost - self.objective.rise_since(self.rows)
        if has_momentum and not gain >= 0:
            self._set(self.rows)
            self._gains = 0
            return None
        self._previous = self.rows
        if work.problem.is_scale_free and not self.objective.posterior:  # a prior is learned for the present scales
            self._set(own * scales for own, scales in zip(work.rows, even_scales(work.grams()), strict=True))
        self.rows = list(work.rows)
        self.loss = measurement.loss
        self.cost = cost
        self._gains += 1
        return gain if math.isfinite(gain) else math.inf

    def _begin(self) -> tuple[Measurement, bool]:
        """Move to where the next sweep begins. Return the measurement there, and whether that is beyond the `rows`."""
        work = self.work
        problem = work.problem
        first_mode = self._updates[0].mode
        known, self._measurement = self._measurement, None
        if self._gains > 1:  # the rows before the first sweep were not even in their scales
            self._set(map(self._extrapolated, work.modes))
            measurement = work.measure(first_mode)
            if problem.excess(measurement.loss) < MOST_OVERSHOOT * problem.excess(self.loss):
                return measurement, True
            self._set(self.rows)
            self._gains = 0
        return known or work.measure(first_mode), False

    def _extrapolated(self, mode: int) -> Matrix:
        problem = self.work.problem
        rows = self.rows[mode]
        lower, upper = problem.bounds[mode]
        further = rows + momentum_after(self._gains - 1) * (rows - self._previous[mode])
        return further.clip(lowest_after(rows, lower, problem.typical_entry), upper)

    def _note_fit(self, measurement: Measurement) -> None:
        work = self.work
        curved_squares = work.total(measurement.curved_squares(work.rows[self._updates[0].mode]).sum())
        self.misfit = min(2 * work.problem.excess(self.loss) / (curved_squares + ZERO_GUARD), 1)
        self.objective.note_fit(self.loss, curved_squares)

    def _set(self, rows: Iterable[Matrix]) -> None:
        self.work.set_rows(list(rows))
        for mode in self.work.modes:
            self.objective.note_change(mode)
