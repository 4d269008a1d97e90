"""This module does the sweeps of HOOI for a sparse tensor, with one step of a block eigensolver in place of each SVD.

For one mode, let Y be as in `chains`, and let U be the factor. The unfolded core is G = Uᵀ Y. HOOI would replace U by
the leading eigenvectors of Y Yᵀ. Here the new U is only the best within the span of U and the residual

    R = Y Yᵀ U - U (Uᵀ Y Yᵀ U) = Y Gᵀ - U G Gᵀ.

This is a Rayleigh-Ritz step. So the error never rises, and the fixed points are HOOI's.
"""

from collections.abc import Callable

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.device import HOST
from shmbridge.solvers.core.budget import SpeedBudget
from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.tucker.method import TuckerOptions
from shmbridge.solvers.methods.tucker.sparse.bases import Bases, exchange_for, require_room
from shmbridge.solvers.methods.tucker.sparse.chains import Chains
from shmbridge.solvers.methods.tucker.sparse.ritz import best_combination, whitening
from shmbridge.solvers.methods.tucker.sparse.start import first_rows
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import GAUSSIAN
from shmbridge.tensor.models.tucker import folded, unfolded

WHITENING_PASSES = 3  # to make the first columns orthonormal; a Gram matrix keeps only half of the digits
_CHUNK = 1 << 14  # entries of a factor at a time, so that temporaries stay in the cache


class SparseSweeps:
    """SparseSweeps are the `Sweeps` of a sparse tensor. Each proc updates the factor rows that it owns."""

    is_exact = False

    def __init__(self, task: Task[TuckerOptions]) -> None:
        tensor = task.tensor
        options = task.options
        self._team = team = tensor.team
        self._threads = task.engine.threads

        highest_ranks = options.ranks_within(tensor.shape)
        require_room(tensor, highest_ranks)
        layout = Layout(tensor.occupied)
        data = survey(tensor, layout, GAUSSIAN, self._threads)
        self.scale = data.scale
        self._total = team.broadcast(data.sum_of_squares)
        self._exchanges = [
            exchange_for(tensor, mode, data.used[layout.span(mode)], rank) for mode, rank in enumerate(highest_ranks)
        ]

        # A mode has no use for more vectors than it has slices with entries.
        used_slices = team.sum(np.array([exchange.owned.size for exchange in self._exchanges], float))
        self._bases = Bases(tensor, options.ranks_within(tuple(map(int, used_slices))))
        budget = SpeedBudget(team, options.memory, self._bases.flat.nbytes // team.node.size).size
        self._chains = Chains(tensor, self._bases, data.scale, self._threads, budget)
        self.plan = self._chains.plan

        self.start = "given" if task.guess else "largest"
        for mode, (exchange, rank) in enumerate(zip(self._exchanges, self._bases.ranks, strict=True)):
            rows = first_rows(task, data, mode, exchange, rank)
            for _ in range(WHITENING_PASSES):
                gram = team.sum(rows.T @ rows)
                rows = rows @ team.broadcast(whitening(gram, np.sqrt(gram.diagonal())))
            self._bases.of(mode)[exchange.owned, :rank] = rows
            self._share(mode)
        self._core = team.sum(self._chains.core())

    def sweep(self) -> tuple[float, float]:
        for mode in range(self._core.ndim):
            self._improve(mode)
        kept = self._team.broadcast(float(np.square(self._core).sum()))
        return kept, max(self._total - kept, 0)

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        factors = [self._bases.gathered(mode, exchange) for mode, exchange in enumerate(self._exchanges)]
        return self._core.copy(), factors

    def _improve(self, mode: int) -> None:
        """Do one Rayleigh-Ritz step for the mode's factor, in the span of B = [U R], and update the core.

        That takes two walks over the nonzeros. The first gives R. Then R takes the place of U in the bases, so that the
        second, which computes a core, gives Rᵀ Y.
        """
        team = self._team
        shape = self._core.shape
        rank = shape[mode]
        core = unfolded(self._core, mode)

        old_rows, own_gram = self._replace_by_residual(mode, core)
        self._share(mode)
        own_residual_core = unfolded(self._chains.core(), mode)
        # One sum serves both. It also makes sure that no proc still reads R when that is overwritten.
        totals = team.sum(np.append(own_gram, own_residual_core))
        gram = totals[: own_gram.size].reshape(own_gram.shape)  # Bᵀ B
        products = np.vstack([core, totals[own_gram.size :].reshape(rank, -1)])  # Bᵀ Y

        weights = team.broadcast(best_combination(gram, products, rank) if team.proc == 0 else np.empty(0))
        self._combine(mode, old_rows, weights)
        self._share(mode)
        self._core = folded(weights.T @ products, mode, shape)

    def _replace_by_residual(self, mode: int, core: Matrix) -> tuple[Matrix, Matrix]:
        """Overwrite the owned rows of the factor U by those of the residual R, given the unfolded `core` G.

        Return the old rows, and this proc's term of the Gram matrix of [U R]. Only the span of R matters, so its
        columns are divided by the norms of G's rows. That keeps those of weak directions from vanishing.
        """
        exchange = self._exchanges[mode]
        factor = self._bases.of(mode)
        rank = len(core)
        norms = np.linalg.norm(core, axis=1, keepdims=True)
        unit_core = core / np.where(norms > 0, norms, 1)
        core_gram = core @ unit_core.T  # G Gᵀ
        sums = self._chains.rows(mode, folded(unit_core, mode, self._core.shape))  # Y Gᵀ
        exchange.sum_at_owners(sums)
        old_rows = np.empty((exchange.owned.size, factor.shape[1]))

        def replace_chunk(rows: Indices, chunk: slice) -> Matrix:
            old = old_rows[chunk]
            residual = np.empty_like(old)
            HOST.take_rows(old, factor[None], rows, False)
            HOST.take_rows(residual, sums, rows, True)  # this adds up the copies, and clears them
            residual[:, :rank] -= old[:, :rank] @ core_gram
            HOST.put_rows(factor, residual, rows, False)
            both = np.hstack([old[:, :rank], residual[:, :rank]])
            return both.T @ both

        gram = self._over_owned_rows(mode, replace_chunk, (2 * rank, 2 * rank))
        return old_rows, gram

    def _combine(self, mode: int, old_rows: Matrix, weights: Matrix) -> None:
        """Set the factor's owned rows to [U R] @ `weights`, where U is in `old_rows` and R is in the factor."""
        factor = self._bases.of(mode)
        rank = weights.shape[1]

        def combine_chunk(rows: Indices, chunk: slice) -> None:
            old = old_rows[chunk]
            new = np.empty_like(old)
            HOST.take_rows(new, factor[None], rows, False)
            new[:, :rank] = old[:, :rank] @ weights[:rank] + new[:, :rank] @ weights[rank:]
            HOST.put_rows(factor, new, rows, False)

        self._over_owned_rows(mode, combine_chunk)

    def _share(self, mode: int) -> None:
        """Pass the changed rows of a factor from their owners to the procs that use them."""
        self._exchanges[mode].fetch(self._bases.of(mode))
        self._chains.note_change(mode)

    def _over_owned_rows(
        self, mode: int, task: Callable[[Indices, slice], Matrix | None], result_shape: tuple[int, ...] = ()
    ) -> Matrix:
        """Call `task` on the mode's owned rows, in chunks and on threads. Return the sum of any results.

        The task gets a chunk's rows of the window, and their positions among the owned rows.
        """
        owned = self._exchanges[mode].owned
        width = self._bases.widths[mode]
        chunk_rows = max(_CHUNK // width, 4 * width)  # a wide factor needs enough rows to outweigh its Gram matrix

        def over_span(span: tuple[int, int]) -> Matrix:
            first, end = span
            total = np.zeros(result_shape)
            for start in range(first, end, chunk_rows):
                chunk = slice(start, min(start + chunk_rows, end))
                result = task(owned[chunk], chunk)
                if result is not None:
                    total += result
            return total

        spans = self._threads.spans(0, owned.size, 2 * width**2)
        return np.asarray(sum(self._threads.map(over_span, spans)))
