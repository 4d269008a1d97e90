"""This module truncates a tensor's axes one after another, each to its leading singular vectors.

The tensor shrinks at each step, which makes later steps cheaper. What the steps drop is orthogonal, so their squared
errors add up.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.tucker.dense.shrinking import ShrinkingTensor
from shmbridge.solvers.methods.tucker.dense.unfolded import Spectrum, Unfolded, by_gram
from shmbridge.solvers.methods.tucker.options import LEAST_TOL
from shmbridge.tensor import Matrix, Shape
from shmbridge.tensor.losses import GAUSSIAN

# A sum of squares is trusted if it is this many times its rounding error, and so has four digits, or in float32 two.
TRUSTED_MULTIPLE = {"float64": 1e4, "float32": 1e2}
NEGLIGIBLE_ERROR = {"float64": 1e-13, "float32": 1e-4}  # a relative error too near rounding to be worth a QR
ROUNDING_MARGIN = 4  # rounding errors of the eigenvalues, by which a chosen rank stays within what it may lose
TOL_MARGIN = 1e-6  # the share of `tol` that is held back, so that rounding cannot carry the error above it
SAFE_SUMS_OF_SQUARES = 1e-12, 1e24  # between these, products of the data stay well within the range of float32


class TruncatedAxis(NamedTuple):
    """A TruncatedAxis is the result of one step. Its figures are relative to the norm of the whole tensor."""

    basis: Matrix  # only proc 0's is valid
    singular_values: Matrix  # those that were kept
    error: float  # of this step alone
    algorithm: str  # what the singular vectors came from, for the report

    @property
    def rank(self) -> int:
        return self.singular_values.size


class Truncation:
    """A Truncation is a tensor in the course of being truncated. Every call is collective."""

    def __init__(self, core: ShrinkingTensor, steps: int = 1, tol: float = 0.0) -> None:
        """Prepare for so many `steps`. They share any relative error `tol`, and their ranks are then upper limits."""
        self.core = core  # what is left of the tensor
        self.total = 0.0  # the sum of squares of the whole tensor, which the first step finds
        self.lost = 0.0  # the sum of squares that the steps so far have dropped
        self._steps_left = steps
        self._tol = tol
        self._dtype = core.dtype.name

    @property
    def error(self) -> float:
        """Return the relative error so far."""
        return math.sqrt(self.lost / self.total)

    def truncate(self, axis: int, wanted_rank: int | None, early_spectrum: Spectrum | None = None) -> TruncatedAxis:
        """Truncate an axis to the least rank that keeps to the tolerance, if any, and at most the `wanted_rank`.

        The Gram matrix is tried first. If the eigenvalues that it drops are lost in rounding, the error is measured
        instead. If that is too large, the step is done again by a QR factorisation, which keeps all digits.

        An `early_spectrum` is one that was found before other axes were truncated. It gives only an upper bound of
        what this step drops, so the error is then measured too.
        """
        unfolded = Unfolded(self.core, axis)
        if unfolded.is_tall:  # it has become so since, and the early spectrum is of the other side
            early_spectrum = None
        squares, vectors = by_gram([unfolded])[0] if early_spectrum is None else early_spectrum
        if not self.total:
            self.total = float(squares.sum())

        algorithm = "Gram matrix"
        allowance = self._allowance()
        rounding = float(np.finfo(self._dtype).eps * squares[0] * math.sqrt(unfolded.size))
        margin = ROUNDING_MARGIN * rounding
        rank, lost = self._choose_rank(wanted_rank, squares, max(allowance - margin, margin))
        is_trusted = lost > TRUSTED_MULTIPLE[self._dtype] * rounding or rank == unfolded.size
        must_measure = early_spectrum is not None or not is_trusted
        projection = unfolded.projected(vectors[:, :rank], measure=must_measure)
        if must_measure:
            lost = projection.lost

        acceptable = allowance or NEGLIGIBLE_ERROR[self._dtype] ** 2 * self.total
        if not is_trusted and lost > acceptable:
            del projection  # to make room for the next
            algorithm = "QR factorisation"
            squares, vectors = unfolded.by_qr()
            rank, lost = self._choose_rank(wanted_rank, squares, allowance)
            projection = unfolded.projected(vectors[:, :rank], measure=False)

        self.core = projection.core
        self.lost += lost
        self._steps_left -= 1
        total = self.total or 1.0
        singular_values = np.sqrt(np.maximum(squares[:rank], 0) / total)
        return TruncatedAxis(projection.basis, singular_values, math.sqrt(lost / total), algorithm)

    def _allowance(self) -> float:
        """Return the sum of squares that the next step may drop: (tol² ‖X‖² - lost so far) / steps left.

        A little of `tol` is held back for rounding.
        """
        tol = max(self._tol * (1 - TOL_MARGIN) - LEAST_TOL[self._dtype] / 10, 0)
        return max(tol**2 * self.total - self.lost, 0) / max(self._steps_left, 1)

    def _choose_rank(self, wanted_rank: int | None, squares: Matrix, allowance: float) -> tuple[int, float]:
        """Return a rank, and the sum of the `squares` beyond it. A tolerance takes the least within `allowance`."""
        from_each_on = np.cumsum(squares[::-1])[::-1]
        beyond = np.append(from_each_on[1:], 0)  # beyond[r - 1] is what rank r drops
        rank = 1 + int(np.argmax(beyond <= allowance)) if self._tol or not wanted_rank else squares.size
        rank = min(rank, wanted_rank or rank)
        return rank, max(float(beyond[rank - 1]), 0)


def truncation_order(shape: Shape, ranks: Sequence[int | None]) -> list[int]:
    """Return the modes, with those first that shrink the tensor most for their work.

    A mode of length n and rank r removes the share 1 - r / n of the cells, and its Gram matrix takes n products for
    each cell. A rank that is not known yet counts as 0.
    """

    def shrinking_for_work(mode: int) -> float:
        share_kept = min((ranks[mode] or 0) / shape[mode], 1)
        return (1 - share_kept) / shape[mode]

    return sorted(range(len(shape)), key=shrinking_for_work, reverse=True)


def whole_tensor(task: Task[Options]) -> ShrinkingTensor:
    """Return the task's tensor, checked and on the engine's device. Collective."""
    blocks = task.engine.blocks(task.tensor)
    return ShrinkingTensor(task.engine, task.tensor.shape, blocks, _safe_scale(task), np.dtype(task.options.dtype))


def _safe_scale(task: Task[Options]) -> float:
    """Return what to multiply the data by, so that their squares neither overflow nor underflow.

    For most data, one quick pass shows that they are finite and need no scaling. The others get the whole survey,
    which also refuses values that are not finite.
    """
    tensor = task.tensor
    with np.errstate(all="ignore"):
        own = sum(float(np.vdot(block.flat, block.flat)) for block in tensor.blocks)
    sum_of_squares = tensor.team.sum(np.array([own], float))[0]
    least, most = SAFE_SUMS_OF_SQUARES
    if tensor.team.broadcast(bool(least < sum_of_squares < most)):
        return 1.0
    return survey(tensor, Layout(tensor.occupied), GAUSSIAN, task.engine.threads).scale
