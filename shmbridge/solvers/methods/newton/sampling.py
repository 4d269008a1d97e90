"""This module renews a Newton fit's sample of the zeros, and lets it grow until its noise no longer matters.

A sample serves for a *stage* of a few sweeps, which gain partly by fitting its noise. So the stage is judged again on
the next sample. Rows that have fitted one sample are above the minimum by some *noise*, and under it on that sample by
as much. A stage therefore seems to gain twice the noise more than it does.

Where the model is far above 1, the sample takes back nearly all of the linear term. If it takes back more by chance,
the model gains without end by growing there. Such a stage *runs away*, and is taken back.
"""

from contextlib import suppress

from shmbridge.errors import NoRoomError
from shmbridge.solvers.core.cells.passes import LISTED_WORK
from shmbridge.solvers.methods.newton.sweeps import Sweeps

STAGE_SWEEPS = 4
TOLERATED_NOISE = 30  # times `tol`, as a share of the deviance
GROWTH = 3  # of the sample
MOST_GROWTH = 27  # in all
RUNAWAY = 2  # times the model's sum at the start of a stage


class SampleOutgrownError(Exception):
    """The sample is too noisy, and can grow no further. The sweeps are left at their last sound rows."""


class Stages:
    """Stages drive the `sweeps` of a workspace that samples its zeros. Every call is collective."""

    def __init__(self, sweeps: Sweeps) -> None:
        self._sweeps = sweeps
        self._work = sweeps.work
        self._begin()

    def sweep(self) -> bool:
        """Take one sweep, and say whether no further stage would gain anything of note."""
        while True:
            self._gain += self._sweeps.sweep() or 0.0
            self._count += 1
            if self._work.model_sum() <= self._highest_sum:
                if self._count < STAGE_SWEEPS:
                    return False
                noise = self._noise_on_new_sample()
                if self._gain - 2 * noise >= -abs(noise) / 2:
                    return self._is_last(noise)
            self._sweeps.go_back(self._first_rows)
            if not self._grow():
                raise SampleOutgrownError
            self._begin()

    def _noise_on_new_sample(self) -> float:
        sweeps = self._sweeps
        apparent_fall = self._first_loss - sweeps.loss
        sweeps.draw_anew()
        true_fall = sweeps.loss_of(self._first_rows) - sweeps.loss
        return (apparent_fall - true_fall) / 2

    def _is_last(self, noise: float) -> bool:
        """Begin the next stage, with a larger sample if the `noise` is in the way. Say whether that is needless."""
        problem = self._work.problem
        tol = problem.options.tol
        is_last = self._gain - 2 * noise < noise
        if is_last and noise > TOLERATED_NOISE * tol * problem.excess(self._sweeps.loss):
            if self._grow():
                is_last = False
            elif problem.can_visit_zeros:
                raise SampleOutgrownError
        self._begin()
        return is_last and tol > 0

    def _grow(self) -> bool:
        """Draw a larger sample if that has room and is quicker than a visit to every zero. Say whether it was."""
        work = self._work
        samples = GROWTH * work.samples
        if samples > min(MOST_GROWTH * work.problem.first_samples, work.tensor.unstored_count / LISTED_WORK):
            return False
        with suppress(NoRoomError):
            work.resize_sample(samples)
            self._sweeps.draw_anew()
            return True
        return False

    def _begin(self) -> None:
        work = self._work
        self._first_rows = self._sweeps.rows
        self._first_loss = self._sweeps.loss
        self._highest_sum = RUNAWAY * max(work.model_sum(), work.problem.level * work.tensor.total_weight)
        self._count = 0
        self._gain = 0.0
