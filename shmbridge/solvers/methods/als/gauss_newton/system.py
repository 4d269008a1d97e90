"""The system of a step, (JᵀJ + damping) step = descent, solved from Gram matrices without the data."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from shmbridge.kernels.cpu.normal_equations import WORKING_STACKS, solve_step
from shmbridge.kernels.cpu.tiles import tile_width
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

ROUNDS, GOAL = 60, 1e-4  # of conjugate gradients: at most so many, or until the residual's square has this share left


class System:
    """Vectors stack the owned rows of all modes. Only R x R matrices travel. Every call is collective."""

    diagonal: Matrix  # of JᵀJ, as a vector

    def __init__(self, work: Workspace) -> None:
        factors, order, columns = work.factors, len(work.modes), work.factors.columns
        self._team, self._rank, self._lengths = work.team, factors.rank, [own.size for own in work.owned]
        self._spans = [slice(*ends) for ends in pairwise(accumulate(self._lengths, initial=0))]
        factors.reserve((2 * order + 8) * order * factors.gram_bytes)
        stacks = [factors.allocate((count, order, columns, columns)) for count in (WORKING_STACKS, 4, order)]
        self._work, self._size = stacks[0], np.zeros(1)
        self._mixes, self._given, self._couplings = (stack[..., : self._rank, : self._rank] for stack in stacks)
        flat = (stack.reshape(len(stack), order, -1) for stack in stacks)
        self._kernel = solve_step.bind(*flat, self._size, ROUNDS, GOAL, COLUMNS=columns, WIDTH=tile_width(columns))
        is_same = np.eye(order, dtype=bool)
        self._is_other = ~is_same[..., None, None]
        self._is_neither = ~(is_same[:, None] | is_same)[..., None, None]  # whether a third mode is neither n nor k

    def prepare(self, rows: Sequence[Matrix], grams: Matrix, stiffness: Matrix | float, damping: float) -> None:
        """At these factors. A component's own terms in JᵀJ count 1 + its `stiffness` times.

        The damping is a share of the diagonal, so that it does not matter which mode holds a component's size.
        """
        products = np.where(self._is_neither, grams, 1).prod(axis=2)
        self._rows, self._grams, self._within = rows, grams, np.einsum("nnrs->nrs", products)
        self._between, diagonals = products * self._is_other, self._within.diagonal(0, 1, 2)
        self.diagonal = np.repeat(diagonals, self._lengths, axis=0)
        lengths = np.sqrt(np.where(diagonals > LEAST_SQUARE, diagonals, np.inf))  # a dead column stays so
        scales = 1 / lengths[:, None] / lengths[..., None]
        cosines = self._within * scales
        np.einsum("nrr->nr", cosines)[:] = 1 + stiffness + damping
        self._inverses = np.linalg.inv(cosines) * scales
        self._given[0], self._given[1], self._couplings[:] = grams, self._inverses, self._between
        np.einsum("nkrr->nkr", self._couplings)[:] *= 1 + stiffness

    def solve(self, descent: Matrix) -> Matrix:
        step, projected = np.empty_like(descent), np.empty_like(self._grams)
        for mode, span in enumerate(self._spans):
            np.matmul(descent[span], self._inverses[mode], out=step[span])
            np.matmul(self._rows[mode].T, descent[span], out=projected[mode])
        sums = self._team.sum(np.append(projected, np.vdot(descent, step)))
        self._given[2], self._size[0] = sums[:-1].reshape(projected.shape), sums[-1]
        np.matmul(self._given[2], self._inverses, out=self._given[3])
        self._work.fill(0)
        share, mixes = self._team.broadcast((self._kernel(), self._mixes[0]))
        step *= share
        for span, own, mix in zip(self._spans, self._rows, mixes, strict=True):
            step[span] += own @ mix
        return step

    def moved(self, step: Matrix) -> list[Matrix]:
        """Each mode's rows after the step, bent so that the model changes as the linear system foresaw.

        A straight step soon leaves a curved valley. The bend is the step that undoes the products of two or more modes'
        moves, and needs no data either (Transtrum and Sethna's geodesic acceleration, 2012).
        """
        pieces = [(own, step[span]) for own, span in zip(self._rows, self._spans, strict=True)]
        crossed = self._team.sum(np.array([move.T @ own for own, move in pieces]))
        beyond = self._within - np.where(self._is_other, self._grams + crossed, 1).prod(axis=1)
        linear = (self._between * crossed).sum(axis=1)
        straight = [own + move for own, move in pieces]
        bend = self.solve(
            np.concatenate([new @ beyond[n] + self._rows[n] @ linear[n] for n, new in enumerate(straight)])
        )
        return [new + bend[span] for new, span in zip(straight, self._spans, strict=True)]

    def dots(self, *pairs: tuple[Matrix, Matrix]) -> list[float]:
        """Their inner products, the same on every proc."""
        return list(self._team.broadcast(self._team.sum(np.array([np.vdot(a, b) for a, b in pairs])).tolist()))
