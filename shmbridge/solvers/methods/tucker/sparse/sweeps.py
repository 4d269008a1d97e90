"""HOOI for a sparse tensor, with one step of a block eigensolver in place of each mode's SVD.

With Y as in `chains`, a factor U has the core G = Uᵀ Y, and its gradient is R = Y Gᵀ - U G Gᵀ. The new factor is the
best within the span of U and R (Rayleigh-Ritz). So the error never rises, and the fixed points are HOOI's.
"""

from collections.abc import Callable

import numpy as np

from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST
from shmbridge.solvers.core.budget import speed_budget
from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.methods.tucker.method import TuckerOptions
from shmbridge.solvers.methods.tucker.sparse.bases import Bases, exchange_for, require_room
from shmbridge.solvers.methods.tucker.sparse.chains import Chains
from shmbridge.solvers.methods.tucker.sparse.start import first_rows
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import GAUSSIAN
from shmbridge.tensor.models.tucker import folded, unfolded

INDEPENDENT = 1e-7  # the least eigenvalue of unit columns' Gram matrix whose direction is used
NOISE = 1e-14  # a column of the gradient, over the core's norm
RESOLVED = 1e-6  # the least eigenvalue of a Gram matrix, over the largest, whose vector is trusted
_CHUNK = 1 << 14  # entries of a factor at a time


class SparseSweeps:
    is_exact = False

    def __init__(self, task: "Task[TuckerOptions]") -> None:
        tensor, options, self._threads, self._team = task.tensor, task.options, task.engine.threads, task.tensor.team
        require_room(tensor, most := options.ranks_within(tensor.shape))
        data = survey(tensor, layout := Layout(tensor.occupied), GAUSSIAN, self._threads)
        self._exchanges = [exchange_for(tensor, k, data.used[layout.span(k)], rank) for k, rank in enumerate(most)]
        filled = self._team.sum(np.array([exchange.owned.size for exchange in self._exchanges], float))
        self._bases = bases = Bases(tensor, options.ranks_within(tuple(map(int, filled))))
        budget = speed_budget(self._team, options.memory, bases.flat.nbytes // self._team.node.size)
        self._chains = Chains(tensor, bases, data.scale, self._threads, budget)
        self.scale, self._energy = data.scale, self._team.broadcast(data.sum_of_squares)
        self.start, self.plan = "given" if task.guess else "largest", self._chains.plan
        for mode, (exchange, rank) in enumerate(zip(self._exchanges, bases.ranks, strict=True)):
            rows = first_rows(task, data, mode, exchange, rank)
            for _ in range(3):  # each keeps half of the digits
                gram = self._team.sum(rows.T @ rows)
                rows = rows @ self._team.broadcast(_whitening(gram, np.sqrt(gram.diagonal())))
            bases.of(mode)[exchange.owned, :rank] = rows
            self._share(mode)
        self._core = self._team.sum(self._chains.core())

    def sweep(self) -> tuple[float, float]:
        for mode in range(self._core.ndim):
            self._improve(mode)
        kept = self._team.broadcast(float(np.square(self._core).sum()))
        return kept, max(self._energy - kept, 0)

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        return self._core.copy(), [self._bases.gathered(*each) for each in enumerate(self._exchanges)]

    def _improve(self, mode: int) -> None:
        """The gradient takes the factor's place for one walk, which gives Rᵀ Y."""
        team, exchange, factor, shape = self._team, self._exchanges[mode], self._bases.of(mode), self._core.shape
        slices, rank = unfolded(self._core, mode), shape[mode]
        norms = np.linalg.norm(slices, axis=1, keepdims=True)
        directions = slices / np.where(norms > 0, norms, 1)
        sums, inner = self._chains.rows(mode, folded(directions, mode, shape)), slices @ directions.T
        exchange.sum_at_owners(sums)
        old = np.empty((exchange.owned.size, factor.shape[1]))

        def to_gradient(rows: Indices, some: slice) -> Matrix:
            HOST.take_rows(old[some], factor[None], rows, False)
            HOST.take_rows(gradient := np.empty_like(old[some]), sums, rows, True)
            gradient[:, :rank] -= old[some, :rank] @ inner
            HOST.put_rows(factor, gradient, rows, False)
            both = np.hstack([old[some, :rank], gradient[:, :rank]])
            return both.T @ both

        gram = self._over_owned(mode, to_gradient, (2 * rank, 2 * rank))
        self._share(mode)
        totals = team.sum(np.append(gram, unfolded(self._chains.core(), mode)))  # after it, no proc reads the factor
        gram, stacked = (
            totals[: gram.size].reshape(gram.shape),
            np.vstack([slices, totals[gram.size :].reshape(rank, -1)]),
        )
        weights = team.broadcast(_best_combination(gram, stacked, rank) if team.proc == 0 else gram)

        def combine(rows: Indices, some: slice) -> None:
            HOST.take_rows(new := np.empty_like(old[some]), factor[None], rows, False)
            new[:, :rank] = old[some, :rank] @ weights[:rank] + new[:, :rank] @ weights[rank:]
            HOST.put_rows(factor, new, rows, False)

        self._over_owned(mode, combine)
        self._share(mode)
        self._core = folded(weights.T @ stacked, mode, shape)

    def _share(self, mode: int) -> None:
        self._exchanges[mode].fetch(self._bases.of(mode))
        self._chains.note_change(mode)

    def _over_owned(
        self, mode: int, task: Callable[[Indices, slice], Matrix | None], shape: tuple[int, ...] = ()
    ) -> Matrix:
        """A few rows at a time, with their places among the owned. Returns the sum of any results."""
        owned, width = self._exchanges[mode].owned, self._bases.widths[mode]

        def over(span: tuple[int, int]) -> Matrix:
            total, step = np.zeros(shape), max(_CHUNK // width, 4 * width)
            for some in (slice(start, min(start + step, span[1])) for start in range(*span, step)):
                total += 0 if (result := task(owned[some], some)) is None else result
            return total

        return np.asarray(sum(self._threads.map(over, self._threads.spans(0, owned.size, 2 * width**2))))


def _whitening(gram: Matrix, lengths: Matrix, least: float = 0.0) -> Matrix:
    """What makes columns with this Gram matrix orthonormal. It drops directions that are short beside the `lengths`."""
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    values = np.maximum(values, 1e-15)
    return np.asarray((vectors / np.sqrt(values) / lengths[:, None])[:, values > least])


def _best_combination(gram: Matrix, stacked: Matrix, rank: int) -> Matrix:
    """Of the columns B = [U R], given Bᵀ B and Bᵀ Y: the orthonormal ones that keep most of Y."""
    lengths, unit = np.sqrt(gram.diagonal()), np.eye(2 * rank)
    old = unit[:, :rank] @ _whitening(gram[:rank, :rank], lengths[:rank])
    used = rank + np.flatnonzero(lengths[rank:] > NOISE * np.linalg.norm(stacked[:rank]))
    overlap = old.T @ gram[:, used]
    new = unit[:, used] - old @ overlap
    whitening = _whitening(new.T @ gram @ new, lengths[used], INDEPENDENT)
    # Only rounding leaves R an overlap with U. A direction that is mostly that would magnify it.
    basis = np.hstack([old, new @ whitening[:, np.linalg.norm(overlap @ whitening, axis=0) < 0.1]])
    within = basis.T @ stacked
    values, vectors = (each[..., ::-1] for each in np.linalg.eigh(within @ within.T))
    if values[rank - 1] < RESOLVED * values[0]:
        vectors = np.linalg.svd(np.transpose(np.linalg.qr(within.T, mode="r")))[0]
    return np.asarray(basis @ vectors[:, :rank])
