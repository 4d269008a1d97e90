"""A thin parallel driver over serial kernels. Each task has its own output, so results never depend on timing."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MIN_TASK_WORK = 3_000_000  # vector lanes touched; below this, waking a thread costs more than it saves


class Threads:
    """Plain threads over kernels that release the GIL: unlike OpenMP's, they are safe with fork and with MPI."""

    def __init__(self, count: int) -> None:
        self.count = self._pool_size = count
        self._tasks: SimpleQueue[tuple[int, Callable[[], Any], SimpleQueue[Any]] | None] = SimpleQueue()
        self._workers: list[Thread] = []

    def some(self, count: int) -> Self:
        """Fewer of the same threads, for a task of `run` to use while others are busy."""
        fewer = copy.copy(self)
        fewer.count = count
        return fewer

    def worth(self, work: int) -> int:
        """How many tasks to cut this much work into."""
        return max(1, min(self.count, work // MIN_TASK_WORK))

    def spans(self, start: int, stop: int, work_each: int) -> list[tuple[int, int]]:
        return even_spans(start, stop, self.worth((stop - start) * work_each))

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.run([partial(task, item) for item in items])

    def run(self, tasks: Sequence[Callable[[], R]]) -> list[R]:
        """The caller does the first itself. Futures would double the cost of a hand-over, which short steps feel."""
        if len(tasks) < 2:
            return [task() for task in tasks]
        while len(self._workers) < self._pool_size - 1:
            self._workers.append(Thread(target=self._work, name="shmbridge", daemon=True))
            self._workers[-1].start()
        outcomes: SimpleQueue[Any] = SimpleQueue()
        for number in range(1, len(tasks)):
            self._tasks.put((number, tasks[number], outcomes))
        results = [tasks[0]()] * len(tasks)
        for _ in tasks[1:]:
            number, results[number], error = outcomes.get()
            if error:
                raise error
        return results

    def _work(self) -> None:
        for number, task, outcomes in iter(self._tasks.get, None):
            try:
                outcomes.put((number, task(), None))
            except BaseException as error:
                outcomes.put((number, None, error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for any task that an error left running."""
        for _worker in self._workers:
            self._tasks.put(None)
        for worker in self._workers:
            if worker.is_alive():
                worker.join()


def even_spans(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(start + (stop - start) * i // count for i in range(count + 1)))
