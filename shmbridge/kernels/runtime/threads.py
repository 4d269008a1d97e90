"""Run serial kernels on several threads. Each task has its own output, so results never depend on timing."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, pairwise
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Work is counted in the vector lanes that a task touches. Below this much, waking a thread costs more than it saves.
MIN_TASK_WORK = 3_000_000
HAND_OVERS_PER_TASK = 30  # that take as long as that much work. Python makes them one after another

_Outcome = tuple[int, Any, BaseException | None]  # a task's number, its result, and its error
_Assignment = tuple[int, Callable[[], Any], SimpleQueue[_Outcome]]  # a task's number, the task, and where to report


class Threads:
    """This is a pool of plain threads, for kernels that release the GIL. Unlike OpenMP's, it is safe with fork and MPI.

    `count` includes the calling thread. The others start when they are first needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool_size = count
        self._assignments: SimpleQueue[_Assignment | None] = SimpleQueue()  # None tells a worker to end
        self._workers: list[Thread] = []

    def some(self, count: int) -> Self:
        """Return the same pool with a smaller `count`, for one task of `run` to use while other threads are busy."""
        fewer = copy.copy(self)
        fewer.count = count
        return fewer

    def worth(self, work: int) -> int:
        """Return how many tasks this much work is worth cutting into.

        With n tasks, and a hand-over that costs h, the time is work / n + n h. That is least at n = √(work / h).
        """
        if work < 2 * MIN_TASK_WORK:
            return 1
        return min(self.count, math.isqrt(work * HAND_OVERS_PER_TASK // MIN_TASK_WORK))

    def spans(self, start: int, stop: int, work_each: int) -> list[tuple[int, int]]:
        """Cut the items from `start` up to `stop` into as many spans as their work is worth."""
        return even_spans(start, stop, self.worth((stop - start) * work_each))

    def map_in_runs(self, task: Callable[[T], R], items: Sequence[T], work_each: int) -> list[R]:
        """Do as `map` does, but give each thread that is worth waking a run of neighbouring items."""
        by_run = self.map(lambda span: list(map(task, items[slice(*span)])), self.spans(0, len(items), work_each))
        return list(chain.from_iterable(by_run))

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call `task` on all items in parallel, and return the results in order."""
        return self.run([partial(task, item) for item in items])

    def run(self, tasks: Sequence[Callable[[], R]]) -> list[R]:
        """Run the tasks in parallel, and return their results in order. The calling thread does the first itself.

        Futures would double the cost of handing a task over, which short steps feel.
        """
        if len(tasks) < 2:
            return [task() for task in tasks]
        while len(self._workers) < self._pool_size - 1:
            worker = Thread(target=self._work, name="shmbridge", daemon=True)
            self._workers.append(worker)
            worker.start()
        outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        for number in range(1, len(tasks)):
            self._assignments.put((number, tasks[number], outcomes))
        results: list[Any] = [None] * len(tasks)
        results[0] = tasks[0]()
        for _ in range(1, len(tasks)):
            number, result, error = outcomes.get()
            if error:
                raise error
            results[number] = result
        return results

    def _work(self) -> None:
        for number, task, outcomes in iter(self._assignments.get, None):
            try:
                outcomes.put((number, task(), None))
            except BaseException as error:
                outcomes.put((number, None, error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End the workers, and wait for any task that an error left running."""
        for _worker in self._workers:
            self._assignments.put(None)
        for worker in self._workers:
            if worker.is_alive():
                worker.join()


def even_spans(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    """Cut the range from `start` up to `stop` into `count` spans whose lengths differ by at most 1."""
    edges = (start + (stop - start) * i // count for i in range(count + 1))
    return list(pairwise(edges))
