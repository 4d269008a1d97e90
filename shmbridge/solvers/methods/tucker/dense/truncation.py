"""Truncating a tensor's axes one after another, so that it shrinks as it goes and their squared errors add up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.methods.tucker.dense.shrinking import ShrinkingTensor
from shmbridge.solvers.methods.tucker.dense.unfolded import Spectrum, Unfolded, by_gram
from shmbridge.solvers.methods.tucker.options import LEAST_TOL
from shmbridge.tensor import Matrix, Shape
from shmbridge.tensor.losses import GAUSSIAN

RESOLVED = {"float64": 1e4, "float32": 1e2}  # times its rounding: a sum of a Gram matrix's eigenvalues that is trusted
NEGLIGIBLE = {"float64": 1e-13, "float32": 1e-4}  # a relative error that is not worth a QR factorisation


class Cut(NamedTuple):
    basis: Matrix  # on proc 0
    singular_values: Matrix  # those that were kept, over the tensor's norm, as is the `error`
    error: float
    way: str

    @property
    def rank(self) -> int:
        return self.singular_values.size


class Truncation:
    """So many `cuts` share the relative error `tol` between them, if they are given no rank. All is collective."""

    def __init__(self, core: ShrinkingTensor, cuts: int = 1, tol: float = 0.0) -> None:
        self.core, self._cuts, self._tol, self._dtype = core, cuts, tol, core.dtype.name
        self.energy = self.lost = 0.0  # sums of squares: the tensor's, and what the cuts so far have dropped

    @property
    def error(self) -> float:
        return math.sqrt(self.lost / self.energy)

    def cut(self, axis: int, wanted: int | None, ahead: Spectrum | None = None) -> Cut:
        """By the Gram matrix, if its spectrum resolves what is dropped or if that is measured to be small enough.

        A spectrum that was found `ahead`, before other cuts, bounds what this one drops.
        """
        unfolding, dtype = Unfolded(self.core, axis), self._dtype
        ahead = None if unfolding.is_tall else ahead
        spectrum, vectors = ahead or by_gram([unfolding])[0]
        self.energy = self.energy or float(spectrum.sum())
        rounding = float(np.finfo(dtype).eps * spectrum[0] * math.sqrt(unfolding.size))
        allowed, way = self._allowance(), "Gram matrix"
        rank, lost = _choose(wanted, spectrum, max(allowed - 4 * rounding, 4 * rounding))
        is_resolved = lost > RESOLVED[dtype] * rounding or rank == unfolding.size
        basis, core, measured = unfolding.truncated(vectors[:, :rank], measure=bool(ahead) or not is_resolved)
        lost = lost if is_resolved and not ahead else measured
        if not is_resolved and lost > (allowed or NEGLIGIBLE[dtype] ** 2 * self.energy):
            del core
            (spectrum, vectors), way = unfolding.by_qr(), "QR factorisation"
            rank, lost = _choose(wanted, spectrum, allowed)
            basis, core, _ = unfolding.truncated(vectors[:, :rank], measure=False)
        self.core, self.lost, self._cuts = core, self.lost + lost, self._cuts - 1
        energy = self.energy or 1.0
        return Cut(basis, np.sqrt(np.maximum(spectrum[:rank], 0) / energy), math.sqrt(lost / energy), way)

    def _allowance(self) -> float:
        """The next cut's equal share of what may still be lost. A little is kept back for rounding."""
        tol = max(self._tol * (1 - 1e-6) - LEAST_TOL[self._dtype] / 10, 0)
        return max(tol**2 * self.energy - self.lost, 0) / max(self._cuts, 1)


def _choose(wanted: int | None, spectrum: Matrix, allowed: float) -> tuple[int, float]:
    """The rank, and the sum of squares beyond it."""
    beyond = np.append(np.cumsum(spectrum[::-1])[::-1], 0)[1:]
    rank = min(wanted, spectrum.size) if wanted else 1 + int(np.argmax(beyond <= allowed))
    return rank, max(float(beyond[rank - 1]), 0)


def modes_in_order(shape: Shape, ranks: Sequence[int | None]) -> list[int]:
    """Those that shrink the tensor most for their work go first."""
    return sorted(range(len(shape)), key=lambda k: (min((ranks[k] or 0) / shape[k], 1) - 1) / shape[k])


def whole_tensor(task: Task[Options]) -> ShrinkingTensor:
    tensor, engine = task.tensor, task.engine
    return ShrinkingTensor(engine, tensor.shape, engine.blocks(tensor), _scale(task), np.dtype(task.options.dtype))


def _scale(task: Task[Options]) -> float:
    """One quick pass shows that most data are finite and of a size to square. Only the rest is surveyed."""

    tensor, threads = task.tensor, task.engine.threads
    with np.errstate(all="ignore"):
        own = sum(float(np.vdot(block.flat, block.flat)) for block in tensor.blocks)
    is_tame = tensor.team.broadcast(bool(1e-12 < tensor.team.sum(np.array([own], float))[0] < 1e24))
    return 1.0 if is_tame else survey(tensor, Layout(tensor.occupied), GAUSSIAN, threads).scale
