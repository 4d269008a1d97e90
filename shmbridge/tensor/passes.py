"""Pass over the rows of a long matrix with numpy: a cacheful at a time, and during a fit on that fit's threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.chunks import chunks

R = TypeVar("R")

CACHED_ENTRIES = 1 << 16  # which stay in a core's own cache from one call of numpy to the next
WORK_PER_ENTRY = 12  # of a few such calls, in the vector lanes by which a pool counts work


class Pool(Protocol):
    """A Pool is what a pass needs of a fit's threads."""

    def map_in_runs(self, task: Callable[[slice], R], items: Sequence[slice], work_each: int) -> list[R]: ...


_pool = ContextVar[Pool | None]("pool", default=None)


@contextmanager
def passes_on(pool: Pool) -> Iterator[None]:
    """Let the passes that this thread begins meanwhile use the `pool`."""
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


def by_chunks(task: Callable[[slice], R], shape: Sequence[int]) -> list[R]:
    """Call `task` on each chunk of the rows of a matrix of this `shape`, and return the results in order.

    There is at least one chunk. The chunks do not depend on the threads, and so neither does a sum of the results.
    """
    rows, columns = shape
    if rows * columns <= CACHED_ENTRIES:
        return [task(slice(0, rows))]
    pieces = [slice(*chunk.indices(rows)[:2]) for chunk in chunks(rows, max(CACHED_ENTRIES // columns, 1))]
    pool = _pool.get()
    return pool.map_in_runs(task, pieces, WORK_PER_ENTRY * CACHED_ENTRIES) if pool else list(map(task, pieces))


def summed_by_chunks(of_rows: Callable[..., Any], *matrices: NDArray[Any]) -> Any:
    """Return the sum over the chunks of `of_rows`, which takes the same rows of each of the `matrices`."""
    first, *others = by_chunks(lambda chunk: of_rows(*(matrix[chunk] for matrix in matrices)), matrices[0].shape)
    return sum(others, first)


def mapped_by_chunks(of_rows: Callable[[NDArray[Any]], Any], matrix: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    """Set each chunk of `out` to `of_rows` of the same rows of `matrix`, and return `out`. It may be that matrix."""
    by_chunks(lambda chunk: np.copyto(out[chunk], of_rows(matrix[chunk])), matrix.shape)
    return out


def inner_products(left: NDArray[Any], right: NDArray[Any]) -> Any:
    """Return the inner product of each column of `left` with each column of `right`."""
    if left.size <= CACHED_ENTRIES:  # A small fit makes so many of these calls that each microsecond counts.
        return left.T @ right
    return summed_by_chunks(lambda ours, theirs: ours.T @ theirs, left, right)


def times_matrix(rows: NDArray[Any], matrix: NDArray[Any]) -> NDArray[np.float64]:
    """Return the product of many `rows` with a small `matrix`."""
    if rows.size <= CACHED_ENTRIES:
        return np.asarray(rows @ matrix)
    out = np.empty((len(rows), matrix.shape[1]))
    by_chunks(lambda chunk: np.matmul(rows[chunk], matrix, out=out[chunk]), rows.shape)
    return out
