"""What runs when no method is named: a wide start, narrowed down, and then the fastest way to a finished model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from shmbridge.errors import NoRoomError
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import in_first_mode
from shmbridge.solvers.core.mttkrp.plan import FEW_NONZEROS
from shmbridge.solvers.core.task.method import Figures, Solver, Task
from shmbridge.solvers.core.task.options import CpOptions
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.gauss_newton.steps import WORKING_COPIES, GaussNewton
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.apr.method import MAX_RANK, AprOptions
from shmbridge.solvers.methods.recipes import wide
from shmbridge.solvers.methods.recipes.extrapolated import ExtrapolatedAls, ExtrapolatedApr
from shmbridge.solvers.methods.recipes.narrowing import by_dropping, by_merging
from shmbridge.tensor import Fitted, Matrix

OptionsT = TypeVar("OptionsT", bound=CpOptions)
Sweeps = ExtrapolatedAls | ExtrapolatedApr

FEWEST_EXTRA, MOST_EXTRA = 4, 32  # components; within these, as many again as the rank
ENTRIES_PER_ROW = 40  # of the factors, and of Gram matrices squared: from which Gauss-Newton pays
DENSE_CELLS = 4  # that cost as much as one nonzero


class FromWideStart(Solver, Generic[OptionsT]):
    """A caller's guess is continued instead, and without the memory for a wide model the guess is the plain one."""

    WIDE_ITERATIONS: int
    MOST_WIDTH = np.inf

    def __init__(self, task: Task[OptionsT]) -> None:
        self._task, options = task, task.options
        self._wide: Sweeps | None = None
        width = int(min(options.rank + np.clip(options.rank, FEWEST_EXTRA, MOST_EXTRA), self.MOST_WIDTH))
        if not task.has_guess and width > options.rank:
            wide_task = replace(task, options=self._loosened(replace(options, rank=width, tol=0)))
            with suppress(NoRoomError):
                sweeps = self._sweeps(wide_task, work := Workspace(wide_task))
                work.factors.reserve(2 * work.factors.float64_bytes)  # to narrow down, as a checkpoint does too
                self._wide, self.work = sweeps, work
        self._start: Mapping[str, Any] = {"start": "wide"} if self._wide else {}
        if not self._wide:
            self.work = Workspace(task)
            self._take_up(self._finisher(self.work))
            self._fill_plainly(self.work)

    def iterations(self) -> Iterator[Figures | None]:
        if self._wide:
            self._fill_widely(self.work)
            for _ in islice(self._wide.iterations(), min(self.WIDE_ITERATIONS, self._task.options.max_iters)):
                yield {}
            rows, data = self._narrowed(self._wide.rows()), self.work.data
            self._wide = None
            del self.work  # its memory is free for the next
            self.work = Workspace(self._task, data)
            self._take_up(self._finisher(self.work))
            self.work.set_rows(rows)
            del rows
        for entry in self._solver.iterations():
            self.figures = self._solver.figures
            yield entry

    def objective(self) -> float | None:
        return self._solver.objective()

    def model(self) -> Fitted:
        """During the start, that is what its next iteration would be if it ended now."""
        if not self._wide:
            return self._solver.model()
        solver = self._finisher(work := Workspace(self._task, self.work.data))
        work.set_rows(self._narrowed(self._wide.rows()))
        next(solver.iterations())
        self.figures, self.plan, self.ran = solver.figures, solver.plan, {**solver.ran, **self._start}
        return solver.model()

    def _take_up(self, solver: Solver) -> None:
        self._solver, self.plan, self.ran = solver, solver.plan, {**solver.ran, **self._start}

    def _loosened(self, options: OptionsT) -> OptionsT:
        """For the wide model."""
        return options

    def _sweeps(self, task: Task[OptionsT], work: Workspace) -> Sweeps:
        raise NotImplementedError

    def _finisher(self, work: Workspace) -> Solver:
        raise NotImplementedError

    def _fill_plainly(self, work: Workspace) -> None:
        raise NotImplementedError

    def _fill_widely(self, work: Workspace) -> None:
        raise NotImplementedError

    def _narrowed(self, rows: Sequence[Matrix]) -> list[Matrix]:
        raise NotImplementedError


class BestSquares(FromWideStart[AlsOptions]):
    WIDE_ITERATIONS = 6

    def _loosened(self, options: AlsOptions) -> AlsOptions:
        """Only the bounds stay. Without them, columns could take both signs, which no later step mends."""
        bounds = options.bounds(len(self._task.tensor.shape))
        by_mode = {mode: "nonneg" for mode, is_bounded in enumerate(bounds) if is_bounded and not all(bounds)}
        return replace(options, constraints=by_mode, nonneg=all(bounds))

    def _sweeps(self, task: Task[AlsOptions], work: Workspace) -> Sweeps:
        return ExtrapolatedAls(task, work, is_guarded=False)

    def _finisher(self, work: Workspace) -> Solver:
        return (GaussNewton if suits_gauss_newton(self._task, work) else ExtrapolatedAls)(self._task, work)

    def _fill_plainly(self, work: Workspace) -> None:
        guess.for_least_squares(work, self._task, self._task.options.nonneg, with_sizes=True)

    def _fill_widely(self, work: Workspace) -> None:
        wide.for_least_squares(work, self._task)

    def _narrowed(self, rows: Sequence[Matrix]) -> list[Matrix]:
        options, grams = self._task.options, self.work.moments(rows)
        mixes = self.work.team.on_first(lambda: by_dropping(grams, options.rank))
        narrow = [own @ mix for own, mix in zip(rows, mixes, strict=True)]
        return [np.maximum(own, 0, out=own) for own in narrow] if options.nonneg else narrow


class BestCounts(FromWideStart[AprOptions]):
    WIDE_ITERATIONS = 40
    # Without smoothing, rare rows would go for good to the first component that suits them.
    WIDE_SMOOTHING, NARROW_SMOOTHING, LAST_SMOOTHING, SMOOTHED_NARROW_ITERATIONS = 0.2, 0.1, 0.01, 20
    MOST_WIDTH = MAX_RANK

    def _sweeps(self, task: Task[AprOptions], work: Workspace) -> Sweeps:
        count = min(self.WIDE_ITERATIONS, task.options.max_iters)
        return ExtrapolatedApr(task, work, np.geomspace(self.WIDE_SMOOTHING, self.LAST_SMOOTHING, count))

    def _fill_plainly(self, work: Workspace) -> None:
        weights = guess.for_counts(work, self._task)
        work.factors.rescale(in_first_mode(weights, len(work.modes)))

    def _fill_widely(self, work: Workspace) -> None:
        wide.for_counts(work, self._task)

    def _finisher(self, work: Workspace) -> Solver:
        count = min(self.SMOOTHED_NARROW_ITERATIONS, self._task.options.max_iters // 4) * bool(self._start)
        return ExtrapolatedApr(self._task, work, np.geomspace(self.NARROW_SMOOTHING, self.LAST_SMOOTHING, count))

    def _narrowed(self, rows: Sequence[Matrix]) -> list[Matrix]:
        team = self.work.team
        grams = team.sum(np.array([roots.T @ roots for roots in map(np.sqrt, rows)]))
        mixes = team.on_first(lambda: by_merging(grams, self._task.options.rank))
        return [own @ mix for own, mix in zip(rows, mixes, strict=True)]


def suits_gauss_newton(task: Task[AlsOptions], work: Workspace) -> bool:
    """Whether a step, with its many passes over the factors, costs no more than a few sweeps. Collective."""
    options, tensor = task.options, task.tensor
    if options.nonneg or options.constraints or options.ridge or tensor.mask or options.dtype != "float64":
        return False
    rows = work.team.sum(np.array([sum(own.size for own in work.owned)], float))[0]
    entries = max(tensor.cells / DENSE_CELLS if tensor.is_dense else tensor.nnz, FEW_NONZEROS)
    has_room = all(work.team.gather_all(WORKING_COPIES * work.factors.float64_bytes <= work.factors.budget))
    return has_room and bool(ENTRIES_PER_ROW * (rows + options.rank**2) <= entries)
