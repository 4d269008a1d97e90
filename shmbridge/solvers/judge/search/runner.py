"""This module runs independent fits: in turn, or side by side if each is too small to keep the threads busy."""

import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from threading import Event
from typing import NamedTuple

from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.judge.search.fit import Fit, Outcome, Pause, clock_without_compiling
from shmbridge.solvers.methods.als.gauss_newton.steps import DENSE_CELLS
from shmbridge.tensor.passes import passes_on

# A fit's work is its entries times its rank. With less, it is mostly Python, whose lock threads fight over.
LEAST_WORK = 2_000_000
OTHER_LOSS_WORK = 3  # times that of least squares, since each mode must first find the model's values
# Of all fits that run at once. They check the memory each for itself, so together they must need little.
MOST_ENTRIES = 1 << 24
MOST_FACTOR_ENTRIES = 1 << 21
TURN_SECONDS = 0.1  # between two pauses of the whole group


class Start(NamedTuple):
    """A Start is a fit that has not begun, with the words that begin its lines of progress."""

    task: Task[Options]
    stage: Sequence[str] = ()
    earlier: Outcome | None = None  # that it continues


class Runner:
    """A Runner runs fits, and knows how they stand at each pause. Every call is collective."""

    def __init__(self) -> None:
        self._running: list[Fit] = []
        self._finished: dict[int, Outcome] = {}  # by their positions among the starts

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._finished)

    def outcomes_so_far(self) -> list[Outcome]:
        """Return the outcomes of the present starts that have begun, as they stand."""
        return [*self._finished.values(), *(fit.outcome() for fit in self._running)]

    def run(self, starts: Sequence[Start]) -> Generator[Pause, None, list[Outcome]]:
        """Yield the pauses of all these fits, and return their outcomes in order."""
        width = fits_at_once(starts)
        yield from self._side_by_side(starts, width) if width > 1 else self._in_turn(starts)
        outcomes = [self._finished.pop(position) for position in range(len(starts))]
        self._running = []
        return outcomes

    def _in_turn(self, starts: Sequence[Start]) -> Generator[Pause, None, None]:
        for position, start in enumerate(starts):
            self._running = [Fit(*start)]
            yield from self._running[0].pauses()
            self._finished[position] = self._running.pop().outcome()

    def _side_by_side(self, starts: Sequence[Start], width: int) -> Generator[Pause, None, None]:
        """Each fit keeps its share of the threads to its end, so its model does not depend on the others' timing."""
        engine = starts[0].task.engine
        own_engine = Engine(engine.team, engine.threads.some(engine.threads.count // width))
        waiting = [_Lane(position, start, own_engine) for position, start in enumerate(starts)]
        while waiting:
            lanes = waiting[:width]
            began = clock_without_compiling()
            turn = _Turn(time.perf_counter() + TURN_SECONDS, Event())
            has_iterated = any(engine.threads.map(turn.advance, lanes))
            self._finished |= {lane.position: lane.outcome for lane in lanes if lane.outcome}
            self._running = [lane.fit for lane in lanes if lane.fit]
            waiting = [lane for lane in waiting if not lane.outcome]
            yield Pause(max(clock_without_compiling() - began, 0), has_iterated)
            if self._running:
                self._running[0].log_iteration()


def fits_at_once(starts: Sequence[Start]) -> int:
    """Return how many of these fits, of tensors of about one size, are to run side by side."""
    if len(starts) < 2:
        return 1
    task = starts[0].task
    tensor = task.tensor
    if tensor.team.size > 1 or task.options.device != "cpu":
        return 1
    ranks = [start.task.options.rank for start in starts]
    work = tensor.nnz * sum(ranks) / len(ranks)
    if tensor.is_dense:
        work /= DENSE_CELLS
    if not task.options.loss.is_least_squares:
        work *= OTHER_LOSS_WORK
    if work < LEAST_WORK:
        return 1
    with_room = min(MOST_ENTRIES // tensor.nnz, MOST_FACTOR_ENTRIES // (max(ranks) * sum(tensor.shape)))
    return max(min(len(starts), task.engine.threads.count, with_room), 1)


class _Lane:
    """A _Lane is one of the fits that run side by side. It has a `fit` while that runs, and then its `outcome`."""

    def __init__(self, position: int, start: Start, engine: Engine) -> None:
        self.position = position
        self.engine = engine
        self.fit: Fit | None = None
        self.outcome: Outcome | None = None
        self.pauses = self._pauses(start._replace(task=replace(start.task, engine=engine)))

    def _pauses(self, start: Start) -> Generator[Pause, None, None]:
        self.fit = Fit(*start, is_quiet=True)
        yield from self.fit.pauses()
        self.outcome = self.fit.outcome()
        self.fit = None


class _Turn(NamedTuple):
    """A _Turn lasts until its `deadline`, or until one fit has ended and so has left room for the next."""

    deadline: float
    has_room: Event

    def advance(self, lane: _Lane) -> bool:
        """Run the lane's fit to a pause at the end of the turn, and return whether an iteration ended meanwhile."""
        has_iterated = False
        with passes_on(lane.engine.threads):
            for pause in lane.pauses:
                has_iterated |= pause.ends_iteration
                if self.has_room.is_set() or time.perf_counter() > self.deadline:
                    return has_iterated
        self.has_room.set()
        return has_iterated
