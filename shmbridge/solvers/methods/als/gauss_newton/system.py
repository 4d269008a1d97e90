"""This module solves the system of a Gauss-Newton step, from Gram matrices and without the data:

    (JᵀJ + damping D) step = descent

J is the Jacobian of the model's cells by all factor entries, and D is the diagonal of JᵀJ. The descent is minus half
the objective's gradient. The block of JᵀJ within a mode is the elementwise product of the other modes' Gram matrices.
The block between two modes has that product over all but those two. The guard adds its curvature to both.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from shmbridge.kernels.cpu.basics.tiles import tile_width
from shmbridge.kernels.cpu.updates.normal_equations import WORKING_STACKS, solve_step
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.core.rows.algebra import damped_inverse
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

ROUNDS = 60  # of conjugate gradients, at most
GOAL = 1e-4  # They stop sooner once the system's own squared residual has fallen to this share of the first.


class System:
    """A System is solved by conjugate gradients, with the blocks within modes as the preconditioner.

    Its vectors stack the owned rows of all modes. Only R x R matrices travel. Every call is collective.
    """

    diagonal: Matrix  # D, as such a vector

    def __init__(self, work: Workspace) -> None:
        factors = work.factors
        order = len(work.modes)
        rank, columns = factors.rank, factors.columns
        self._team = work.team
        self._lengths = [owned.size for owned in work.owned]
        self._spans = [slice(*ends) for ends in pairwise(accumulate(self._lengths, initial=0))]
        factors.reserve((2 * order + 8) * order * factors.gram_bytes)

        # The kernel's arguments are padded and flat. It is bound to them once, and they are filled through these views.
        scratch, given, couplings = (
            factors.allocate((count, order, columns, columns)) for count in (WORKING_STACKS, 4, order)
        )
        self._scratch = scratch
        self._solution = scratch[0, :, :rank, :rank]
        self._given = given[..., :rank, :rank]
        self._couplings = couplings[..., :rank, :rank]
        self._descent_size = np.zeros(1)
        flat = [each.reshape(len(each), order, -1) for each in (scratch, given, couplings)]
        constants = {"WIDTH": tile_width(columns)}
        self._kernel = solve_step.bind(*flat, self._descent_size, ROUNDS, GOAL, **constants)

        is_same = np.eye(order, dtype=bool)
        self._is_other = ~is_same[..., None, None]  # at [n, k], whether mode k is not n
        self._is_neither = ~(is_same[:, None] | is_same)[..., None, None]  # at [n, k, j], whether j is neither

    def prepare(self, rows: Sequence[Matrix], grams: Matrix, curvatures: Matrix | float, damping: float) -> None:
        """Set up the system at these factors. A component's own terms in JᵀJ count 1 + its `curvatures` times.

        The damping is a share of the diagonal, so that it does not matter which mode holds a component's size.
        """
        products = np.where(self._is_neither, grams, 1).prod(axis=2)
        self._rows = rows
        self._grams = grams
        self._within = np.einsum("nnrs->nrs", products)
        self._between = products * self._is_other
        diagonals = self._within.diagonal(0, 1, 2)
        self.diagonal = np.repeat(diagonals, self._lengths, axis=0)
        lengths = np.sqrt(np.where(diagonals > LEAST_SQUARE, diagonals, np.inf))  # a dead column stays so
        self._inverses = damped_inverse(self._within, lengths, curvatures + damping)
        self._couplings[:] = self._between
        np.einsum("nkrr->nkr", self._couplings)[:] *= 1 + curvatures

    def solve(self, descent: Matrix) -> Matrix:
        """Return the step. In each mode it is c g P + A X, for the descent g, the preconditioner P and the factor A.

        So conjugate gradients need only find the number c, and an R x R matrix X for each mode.
        """
        step = np.empty_like(descent)
        projected = np.empty_like(self._grams)  # Aᵀg
        for mode, span in enumerate(self._spans):
            np.matmul(descent[span], self._inverses[mode], out=step[span])
            np.matmul(self._rows[mode].T, descent[span], out=projected[mode])
        sums = self._team.sum(np.append(projected, np.vdot(descent, step)))
        projected = sums[:-1].reshape(projected.shape)
        self._given[:] = self._grams, self._inverses, projected, projected @ self._inverses
        self._descent_size[0] = sums[-1]
        self._scratch.fill(0)
        multiple, mixes = self._team.broadcast((self._kernel(), self._solution))
        step *= multiple
        for span, own, mix in zip(self._spans, self._rows, mixes, strict=True):
            step[span] += own @ mix
        return step

    def moved(self, step: Matrix) -> list[Matrix]:
        """Return each mode's rows after the `step`, corrected so that the model changes as the linear system foresaw.

        A straight step soon leaves a curved valley. The correction is the step that undoes the products of two or more
        modes' moves, and needs no data either (Transtrum and Sethna's geodesic acceleration, 2012).
        """
        moves = [step[span] for span in self._spans]
        straight = [own + move for own, move in zip(self._rows, moves, strict=True)]
        crossed = self._team.sum(np.array([move.T @ own for own, move in zip(self._rows, moves, strict=True)]))
        # The descent is Jᵀ times what the model at the straight step lacks of the linear forecast.
        lacking = self._within - np.where(self._is_other, self._grams + crossed, 1).prod(axis=1)
        foreseen = (self._between * crossed).sum(axis=1)
        descent = [new @ lacking[mode] + self._rows[mode] @ foreseen[mode] for mode, new in enumerate(straight)]
        correction = self.solve(np.concatenate(descent))
        return [new + correction[span] for new, span in zip(straight, self._spans, strict=True)]

    def dots(self, *pairs: tuple[Matrix, Matrix]) -> list[float]:
        """Return the inner product of each pair of vectors, the same on every proc."""
        totals = self._team.sum(np.array([np.vdot(a, b) for a, b in pairs]))
        return list(self._team.broadcast(totals.tolist()))
