"""This module does the sweeps of HOOI for a dense tensor.

Without a guess, the first sweep is the sequentially truncated HOSVD (Vannieuwenhoven, Vandebril and Meerbergen 2012).
"""

from collections.abc import Sequence

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.tucker.dense.shrinking import ShrinkingTensor
from shmbridge.solvers.methods.tucker.dense.truncation import (
    TRUSTED_MULTIPLE,
    Truncation,
    truncation_order,
    whole_tensor,
)
from shmbridge.solvers.methods.tucker.dense.unfolded import Unfolded, by_gram
from shmbridge.solvers.methods.tucker.method import TuckerOptions
from shmbridge.tensor import Fitted, Matrix


class DenseSweeps:
    """DenseSweeps are the `Sweeps` of a dense tensor. Only proc 0's factors are valid."""

    def __init__(self, task: Task[TuckerOptions]) -> None:
        shape = task.tensor.shape
        options = task.options
        self._tol = options.error_bound
        has_ranks = options.caps_ranks or not self._tol
        self._ranks: Sequence[int | None] = options.ranks_within(shape) if has_ranks else [None] * len(shape)
        modes = truncation_order(shape, self._ranks)
        # A mode of full rank keeps the identity as its factor. One mode is truncated in any case, to give the figures.
        self._modes = [mode for mode in modes if self._tol or self._ranks[mode] != shape[mode]] or modes[:1]
        self._tensor = whole_tensor(task)
        self._core = self._tensor
        self._factors: dict[int, Matrix] = {}
        self._total = 0.0  # the tensor's sum of squares
        # The least share of that total which can be trusted as a difference.
        self._resolution = TRUSTED_MULTIPLE[options.dtype] * float(np.finfo(options.dtype).eps)
        self.scale = self._tensor.scale
        self.is_exact = False
        self.start = "hosvd"
        self.plan: list[str] = []
        if task.guess and not self._tol:
            self.start = "given"
            self._factors = self._factors_from(task.guess, task.tensor.team, options.seed)
            self._total = self._tensor.sum_of_squares()

    def sweep(self) -> tuple[float, float]:
        """Improve each factor once, and return the sums of squares that the model keeps and loses.

        HOOI knows its error only as the difference ‖X‖² - ‖G‖². If that is lost in rounding, the HOSVD takes over.
        """
        if self._factors:
            self._core = self._improve(self._tensor, self._modes)
            kept = self._core.sum_of_squares()
            lost = self._total - kept
            if lost > self._resolution * self._total:
                return kept, lost
        return self._hosvd()

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        core = self._core.gathered()
        factors = [self._factors[k] if k in self._factors else np.eye(rank) for k, rank in enumerate(core.shape)]
        return core, factors

    def _hosvd(self) -> tuple[float, float]:
        """Find all factors afresh, by truncating one mode after another. Return the same as `sweep`."""
        truncation = Truncation(self._tensor, len(self._modes), self._tol)
        for mode in self._modes:
            truncated = truncation.truncate(mode, self._ranks[mode])
            self._factors[mode] = truncated.basis
            self.plan.append(f"mode {mode}: rank {truncated.rank} by a {truncated.algorithm}")
        self._core = truncation.core
        self._total = truncation.total
        self.is_exact = truncation.lost <= 2 * len(self._modes) * self._resolution * truncation.total
        return truncation.total - truncation.lost, truncation.lost

    def _improve(self, tensor: ShrinkingTensor, modes: Sequence[int]) -> ShrinkingTensor:
        """Update the factors of the `modes` in turn, and return the new core.

        The `tensor` is the data times the factors of all other modes. With one mode left, its new factor is the leading
        left singular vectors of that tensor's unfolding. With more, each half of the modes shares one product with the
        other half's factors. So a sweep reads the whole tensor only twice.
        """
        if len(modes) == 1:
            [mode] = modes
            unfolded = Unfolded(tensor, mode)
            [spectrum] = by_gram([unfolded])
            projection = unfolded.projected(spectrum.vectors[:, : self._ranks[mode]], measure=False)
            self._factors[mode] = projection.basis
            return projection.core
        first_half = modes[: len(modes) // 2]
        second_half = modes[len(modes) // 2 :]
        self._improve(self._times_factors(tensor, second_half), first_half)
        return self._improve(self._times_factors(tensor, first_half), second_half)

    def _times_factors(self, tensor: ShrinkingTensor, modes: Sequence[int]) -> ShrinkingTensor:
        """Return the tensor times the transposed factors of the `modes`. Those that shrink it most go first."""
        for mode in sorted(modes, key=lambda mode: (self._ranks[mode] or 0) / tensor.shape[mode]):
            tensor = tensor.times(mode, self._factors[mode])
        return tensor

    def _factors_from(self, guess: Fitted, team: Team, seed: int) -> dict[int, Matrix]:
        """Return orthonormal factors that span the guess's first columns, and random ones where it has too few."""
        if team.proc != 0:
            return dict.fromkeys(self._modes, np.empty((0, 0)))
        random = np.random.default_rng(seed)
        factors = {}
        for mode in self._modes:
            factor = guess.factors[mode]
            rank = self._ranks[mode]
            given = factor[:, factor.any(axis=0)][:, :rank]
            more = random.standard_normal((len(factor), (rank or 0) - given.shape[1]))
            factors[mode] = np.linalg.qr(np.hstack([given, more])).Q
        return factors
