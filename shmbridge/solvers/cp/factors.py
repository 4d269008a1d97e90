"""The factor rows that one proc holds, stacked in one matrix for the kernels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.matrices import CACHED_BYTES, Rows, in_blocks, lookahead, padded
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST, Array
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.resources import available_memory, require_memory, spare_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.mttkrp.plan import LEAST_BUDGET
from shmbridge.tensor import Box, Matrix, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.cp import column_moments, standard_form

if TYPE_CHECKING:
    from shmbridge.solvers.engines.cpu import Engine

MAX_FLOAT32_CELLS = 1e24  # a model's values are near 1 / cells, and float32 ends at 1e-38
ROW_LIST_BYTES = 32  # for each row, in the lists of those that are used, owned and exchanged


def stack_shifts(window: Box, base: int) -> tuple[int, ...]:
    offsets = accumulate(window.lengths, initial=0)
    return tuple(offset - start - base for offset, start in zip(offsets, window.starts, strict=False))


class Factors:
    """Every row in the ranges of `window`, so that kernels index them directly.

    Whatever else a fit needs is reserved here by the code that allocates it, so that what cannot fit is refused.
    """

    def __init__(
        self,
        tensor: DistributedTensor,
        window: Box,
        rank: int,
        dtype: str = "float64",
        memory: int | None = None,
        engine: "Engine | None" = None,
    ) -> None:
        """On the `engine`'s device, or else on the host. `memory` is what the user allows for speed."""
        self.team, self.shape, self.window, self.rank, self.memory = tensor.team, tensor.shape, window, rank, memory
        self.columns, self.dtype, self.device = padded(rank), np.dtype(dtype), engine.device if engine else HOST
        if self.dtype == np.float32 and Box.whole(self.shape).cells > MAX_FLOAT32_CELLS:
            raise InputError(f"float32 has no range for a tensor of over {MAX_FLOAT32_CELLS:g} cells; use float64")
        self.offsets = [0, *accumulate(window.lengths)]
        # The sizes in float64 of the stack, of its longest factor, and of a Gram matrix.
        self.float64_bytes, self.longest_bytes, self.gram_bytes = (
            8 * self.columns * rows for rows in (self.offsets[-1], max(window.lengths), self.columns)
        )
        # Pages count as available until they are touched, so the total is judged against what there was at first.
        self.reserved, self._available = 0.0, available_memory()
        self._whole_model = 2 * sum(self.shape) * rank * 8 * (self.team.proc == 0)  # gathered, then handed back
        self.reserve(self._whole_model + ROW_LIST_BYTES * self.offsets[-1])
        if engine:
            engine.admit(self)
        self.stack = self.zeros()
        wanted = max(sum(share.nbytes for share in tensor.shares) // 2, self.stack.nbytes, LEAST_BUDGET)
        self.budget = int(min(wanted if memory is None else memory, spare_memory(self.team)))  # to spend on speed
        row_bytes = len(self.shape) * self.columns * self.dtype.itemsize
        ahead = lookahead(row_bytes) if self.stack.nbytes > CACHED_BYTES else 0
        self.constants = in_blocks(self.stack) | {"LOOKAHEAD": ahead}  # for kernels that read a row of every mode

    def reserve(self, size: float) -> None:
        """Collective, as are `allocate` and `zeros`."""
        self.reserved += size
        purpose = f"a rank-{self.rank} model of a {format_shape(self.shape)} tensor"
        require_memory(self.team, self.reserved, purpose, self._available)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
        """Zeros, on the factors' device."""
        self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return self.device.zeros(shape, np.dtype(dtype))

    def variances(self, dtype: DTypeLike = np.float64) -> Array:
        """Zeros like the stack, which a model will hold too."""
        self.reserve(self._whole_model)
        return self.allocate(self.stack.shape, dtype)

    def zeros(self) -> Rows:
        """Like the stack."""
        return cast(Rows, self.allocate((self.offsets[-1], self.columns), self.dtype))

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """To fill in a guess."""
        self.stack = self.device.download(self.stack)
        yield
        self.stack = self.device.upload(self.stack)

    def rows_on_host(self, copies: Rows, listed: Indices, drain: bool = False) -> Matrix:
        """The `listed` rows of a factor, or with `drain` of an MTTKRP's sums. Both are copies x rows x columns."""
        rows = np.empty((listed.size, self.columns), copies.dtype)
        self.device.take_rows(rows, copies, listed, drain)
        return rows[:, : self.rank].astype(float, copy=False)

    def put_rows(self, matrix: Rows, rows: Matrix, listed: Indices) -> None:
        """From the host into the `listed` rows of a factor."""
        self.device.put_rows(matrix, self.padded(rows).astype(matrix.dtype, copy=False), listed, False)

    def padded(self, rows: Matrix) -> Matrix:
        """Contiguous, and as wide as the stack."""
        spare = self.columns - rows.shape[1]
        return np.ascontiguousarray(np.hstack([rows, np.zeros((len(rows), spare))]) if spare else rows)

    def span(self, mode: int) -> slice:
        """The mode's rows within the stack."""
        return slice(self.offsets[mode], self.offsets[mode + 1])

    def of(self, mode: int) -> Rows:
        return self.stack[self.span(mode)]

    def shifts(self, base: int = 0) -> tuple[int, ...]:
        """What to add to each mode's indices, counted from `base`, to get rows of the stack."""
        return stack_shifts(self.window, base)

    def exchange(self, mode: int, used: NDArray[np.bool_], dtype: DTypeLike) -> RowExchange:
        """For those of the mode's rows that are `used` in the stack; empty slices take no further part."""
        rows = np.flatnonzero(used[self.span(mode)])
        names = rows + self.window[mode][0]
        return RowExchange(self.team, names, rows, self.shape[mode], self.columns, dtype, self.device)

    def model(
        self, stack: Rows, owned: Sequence[Indices], scale: ArrayLike = 1.0, variances: Rows | None = None
    ) -> Model:
        """Gather each mode's `owned` rows on proc 0, in the standard form. Other rows are zero."""
        stack = self.device.download(stack)
        pieces = (stack[self.span(mode)][rows, : self.rank] for mode, rows in enumerate(owned))
        moments = self.team.sum(np.array([column_moments(piece.astype(float, copy=False)) for piece in pieces]))
        weights, order, scales = self.team.broadcast(standard_form(moments, scale))

        def gathered(source: Rows, power: int) -> Iterator[Matrix]:
            for mode, rows in enumerate(owned):
                piece = source[self.span(mode)][rows].take(order, axis=1).astype(float, copy=False)
                piece *= scales[mode, order] ** power
                whole = np.zeros((self.shape[mode] if self.team.proc == 0 else 0, self.rank))
                for indices, values in self.team.gather((rows + self.window.starts[mode], piece)):
                    whole[indices] = values
                yield whole

        factors, doubts = list(gathered(stack, 1)), [] if variances is None else list(gathered(variances, 2))
        return Model(weights[order], factors, variances=doubts) if self.team.proc == 0 else Model(weights[order], None)
