"""A thin parallel driver over serial kernels. Each task has its own output, so results never depend on timing."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MIN_TASK_WORK = 400_000  # vector lanes touched; below this, waking a thread costs more than it saves


class Threads:
    """Plain threads over kernels that release the GIL: unlike OpenMP's, they are safe with fork and with MPI."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), thread_name_prefix="shmbridge")

    def worth(self, work: int) -> int:
        """How many tasks to cut this much work into."""
        return max(1, min(self.count, work // MIN_TASK_WORK))

    def spans(self, start: int, stop: int, work_each: int) -> list[tuple[int, int]]:
        return even_spans(start, stop, self.worth((stop - start) * work_each))

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        first, *others = items
        if not others:
            return [task(first)]
        futures = [self._pool.submit(task, item) for item in others]
        try:
            return [task(first), *(future.result() for future in futures)]
        except BaseException:
            wait(futures)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()


def even_spans(start: int, stop: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(start + (stop - start) * i // count for i in range(count + 1)))
