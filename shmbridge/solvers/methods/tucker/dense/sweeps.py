"""HOOI for a dense tensor, from its sequentially truncated HOSVD (Vannieuwenhoven, Vandebril and Meerbergen 2012)."""

from collections.abc import Sequence

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.methods.tucker.dense.shrinking import ShrinkingTensor
from shmbridge.solvers.methods.tucker.dense.truncation import RESOLVED, Truncation, modes_in_order, whole_tensor
from shmbridge.solvers.methods.tucker.dense.unfolded import Unfolded, by_gram
from shmbridge.solvers.methods.tucker.method import TuckerOptions
from shmbridge.tensor import Fitted, Matrix


class DenseSweeps:
    """The factors are on proc 0."""

    def __init__(self, task: "Task[TuckerOptions]") -> None:
        shape, self._tol = task.tensor.shape, task.options.error_bound
        self._ranks: Sequence[int | None] = [None] * len(shape) if self._tol else task.options.ranks_within(shape)
        modes = modes_in_order(shape, self._ranks)
        self._modes = [mode for mode in modes if self._ranks[mode] != shape[mode]] or modes[:1]  # others stay whole
        self._whole = self._core = whole_tensor(task)
        self._factors: dict[int, Matrix] = {}
        self._energy, self._rounding = 0.0, RESOLVED[task.options.dtype] * float(np.finfo(task.options.dtype).eps)
        self.scale, self.is_exact, self.start, self.plan = self._whole.scale, False, "hosvd", list[str]()
        if task.guess and not self._tol:
            self._factors, self.start = self._orthonormal(task.guess, task.tensor.team, task.options.seed), "given"
            self._energy = self._whole.sum_of_squares()

    def sweep(self) -> tuple[float, float]:
        """HOOI knows its error only as a difference. So where that is lost in rounding, the HOSVD takes over."""
        if self._factors:
            self._core = self._improved(self._whole, self._modes)
            kept = self._core.sum_of_squares()
            if self._energy - kept > self._rounding * self._energy:
                return kept, self._energy - kept
        left = Truncation(self._whole, len(self._modes), self._tol)
        for mode in self._modes:
            cut = left.cut(mode, self._ranks[mode])
            self._factors[mode] = cut.basis
            self.plan.append(f"mode {mode}: rank {cut.rank} by a {cut.way}")
        self._core, self._energy = left.core, left.energy
        self.is_exact = left.lost <= 2 * len(self._modes) * self._rounding * left.energy
        return left.energy - left.lost, left.lost

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        core = self._core.gathered()
        return core, [self._factors[k] if k in self._factors else np.eye(rank) for k, rank in enumerate(core.shape)]

    def _improved(self, tensor: ShrinkingTensor, modes: Sequence[int]) -> ShrinkingTensor:
        """The core, from a `tensor` that has been multiplied by the factors of all other modes.

        Each half of the `modes` shares its product with the other half, so a sweep reads the whole tensor only twice.
        """
        if len(modes) == 1:
            vectors = by_gram([unfolding := Unfolded(tensor, modes[0])])[0].vectors[:, : self._ranks[modes[0]]]
            self._factors[modes[0]], core, _ = unfolding.truncated(vectors, measure=False)
            return core
        first, second = modes[: len(modes) // 2], modes[len(modes) // 2 :]
        self._improved(self._times(tensor, second), first)
        return self._improved(self._times(tensor, first), second)

    def _times(self, tensor: ShrinkingTensor, modes: Sequence[int]) -> ShrinkingTensor:
        for mode in sorted(modes, key=lambda mode: (self._ranks[mode] or 0) / tensor.shape[mode]):
            tensor = tensor.times(mode, self._factors[mode])
        return tensor

    def _orthonormal(self, guess: Fitted, team: Team, seed: int) -> dict[int, Matrix]:
        """With random vectors where the guess has too few."""
        random = np.random.default_rng(seed)
        if team.proc:
            return dict.fromkeys(self._modes, np.empty((0, 0)))
        factors = {}
        for mode in self._modes:
            factor, rank = guess.factors[mode], self._ranks[mode]
            given = factor[:, factor.any(axis=0)][:, :rank]
            more = random.standard_normal((len(factor), (rank or 0) - given.shape[1]))
            factors[mode] = np.linalg.qr(np.hstack([given, more]))[0]
        return factors
