"""The factor rows that one proc holds, stacked in one matrix for the kernels."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from shmbridge.kernels.cpu.matrices import lookahead, padded, zero_rows
from shmbridge.parallel.exchange import Indices
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor.box import Box, format_shape
from shmbridge.tensor.model import Matrix, Model


def stack_shifts(window: Box, base: int) -> tuple[int, ...]:
    offsets = accumulate(window.lengths, initial=0)
    return tuple(offset - start - base for offset, start in zip(offsets, window.starts, strict=False))


class Factors:
    """Every row in the ranges of `window`, so that kernels index them directly."""

    def __init__(self, tensor: DistributedTensor, window: Box, rank: int, copies: int, extra_bytes: int) -> None:
        """The solver will keep `copies` such matrices and `extra_bytes` more; what cannot fit is refused here."""
        self.team, self.shape, self.window, self.rank = tensor.team, tensor.shape, window, rank
        self.columns = padded(rank)
        self.offsets = [0, *accumulate(window.lengths)]
        held = self.offsets[-1] * 8 * (self.columns * copies + 4)  # the 4 are lists of rows
        whole_model = 2 * sum(self.shape) * rank * 8 * (self.team.proc == 0)  # gathered, then handed back
        purpose = f"a rank-{rank} model of a {format_shape(self.shape)} tensor"
        require_memory(self.team, held + whole_model + extra_bytes, purpose)
        self.stack = self.zeros()
        self.constants = {"COLUMNS": self.columns, "LOOKAHEAD": lookahead(self.stack)}  # for the sparse kernels

    def zeros(self) -> Matrix:
        return zero_rows(self.offsets[-1], self.columns)

    def span(self, mode: int) -> slice:
        """The mode's rows within the stack."""
        return slice(self.offsets[mode], self.offsets[mode + 1])

    def of(self, mode: int) -> Matrix:
        return self.stack[self.span(mode)]

    def shifts(self, base: int = 0) -> tuple[int, ...]:
        """What to add to each mode's indices, counted from `base`, to get rows of the stack."""
        return stack_shifts(self.window, base)

    def running_magnitudes(self) -> Matrix:
        """Row i is the sum of the magnitudes of the stack's rows before i. Valid until the next call."""
        running = self._running
        with np.errstate(all="ignore"):  # a diverged epoch is rolled back later
            np.abs(self.stack, out=running[1:])
            return np.cumsum(running, axis=0, out=running)

    @cached_property
    def _running(self) -> Matrix:
        return zero_rows(self.offsets[-1] + 1, self.columns)

    def model(self, stack: Matrix, owned: Sequence[Indices], scale: float = 1.0) -> Model:
        """Gather each mode's `owned` rows on proc 0, with unit columns, largest weight first. Other rows are zero."""
        pieces = [stack[self.span(mode)][rows, : self.rank] for mode, rows in enumerate(owned)]
        norms = np.sqrt(self.team.sum(np.array([np.einsum("ir,ir->r", piece, piece) for piece in pieces])))
        weights = self.team.broadcast(norms.prod(axis=0) * scale)
        order = np.argsort(-weights, kind="stable")
        factors = []
        for length, start, rows, lengths in zip(self.shape, self.window.starts, owned, norms, strict=True):
            piece = pieces.pop(0).take(order, axis=1)
            piece /= np.where(lengths > 0, lengths, 1)[order]
            factors.append(np.zeros((length if self.team.proc == 0 else 0, self.rank)))
            for indices, values in self.team.gather((rows + start, piece)):
                factors[-1][indices] = values
        return Model(weights[order], factors if self.team.proc == 0 else None)
