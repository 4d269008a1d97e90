"""The factor rows that one proc holds, stacked in one matrix for the kernels."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.matrices import CACHED_BYTES, Rows, in_blocks, lookahead, padded
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.resources import require_memory, spare_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.devices import own_device, room_on
from shmbridge.solvers.mttkrp.plan import LEAST_BUDGET
from shmbridge.solvers.options import Options
from shmbridge.tensor.boxes.box import Box, format_shape
from shmbridge.tensor.models.cp import Model, column_moments, standard_form

# A model's values are near 1 / cells. APR and GCP divide by them, and float32 ends at 1e-38.
MAX_CELLS, MAX_FLOAT32_CELLS = 1e150, 1e24


def stack_shifts(window: Box, base: int) -> tuple[int, ...]:
    offsets = accumulate(window.lengths, initial=0)
    return tuple(offset - start - base for offset, start in zip(offsets, window.starts, strict=False))


class Factors:
    """Every row in the ranges of `window`, so that kernels index them directly."""

    def __init__(self, tensor: DistributedTensor, window: Box, options: Options, copies: int, extra_bytes: int) -> None:
        """The solver will keep `copies` such matrices and `extra_bytes` more; what cannot fit is refused here."""
        self.team, self.shape, self.window, self.rank = tensor.team, tensor.shape, window, options.rank
        self.columns, self.dtype = padded(self.rank), np.dtype(options.dtype)
        if options.method != "als" and Box.whole(self.shape).cells > MAX_CELLS:
            raise InputError(f"{options.method} takes tensors of up to {MAX_CELLS:g} cells")
        if self.dtype == np.float32 and Box.whole(self.shape).cells > MAX_FLOAT32_CELLS:
            raise InputError(f"float32 has no range for a tensor of over {MAX_FLOAT32_CELLS:g} cells; use float64")
        self.row_bytes = self.columns * self.dtype.itemsize
        self.offsets = [0, *accumulate(window.lengths)]
        held = self.offsets[-1] * (self.row_bytes * copies + 32)  # the rest is lists of rows
        whole_model = 2 * sum(self.shape) * self.rank * 8 * (self.team.proc == 0)  # gathered, then handed back
        purpose = f"a rank-{self.rank} model of a {format_shape(self.shape)} tensor"
        require_memory(self.team, held + whole_model + extra_bytes, purpose)
        self.device, self._home = own_device(self.team, options.device), HOST
        self.stack = self.zeros()
        wanted = max(sum(share.nbytes for share in tensor.shares) // 2, self.stack.nbytes, LEAST_BUDGET)
        # Bytes that the kernels may spend on speed.
        self.budget = int(min(wanted if options.memory is None else options.memory, spare_memory(self.team)))
        if isinstance(self.device, Gpu):
            self.budget = self._room_on(self.device, copies, options.memory)
        ahead = lookahead(len(self.shape) * self.row_bytes) if self.stack.nbytes > CACHED_BYTES else 0
        self.constants = in_blocks(self.stack) | {"LOOKAHEAD": ahead}  # for kernels that read a row of every mode

    def zeros(self) -> Rows:
        """Beside the stack."""
        return cast(Rows, self._home.zeros((self.offsets[-1], self.columns), self.dtype))

    def move_to_device(self) -> None:
        """Once the guess has been filled in."""
        self.stack, self._home = self.device.upload(self.stack), self.device

    def _room_on(self, gpu: Gpu, copies: int, memory: int | None) -> int:
        """For nonzeros, once the factors and their temporaries have theirs."""
        with self.team.together():
            if self.offsets[-1] >= 2**31:
                raise InputError(f"on a GPU, a proc holds under 2^31 factor rows; this one has {self.offsets[-1]:,}")
        room = room_on(gpu, self.team, (copies + 8) * self.offsets[-1] * self.columns * 8, "the factors")
        return int(min(0.7 * room, math.inf if memory is None else memory))

    def span(self, mode: int) -> slice:
        """The mode's rows within the stack."""
        return slice(self.offsets[mode], self.offsets[mode + 1])

    def of(self, mode: int) -> Rows:
        return self.stack[self.span(mode)]

    def shifts(self, base: int = 0) -> tuple[int, ...]:
        """What to add to each mode's indices, counted from `base`, to get rows of the stack."""
        return stack_shifts(self.window, base)

    def exchange(self, mode: int, used: NDArray[np.bool_], dtype: DTypeLike, columns: int | None = None) -> RowExchange:
        """For those of the mode's rows that are `used` in the stack; empty slices take no further part."""
        rows, width = np.flatnonzero(used[self.span(mode)]), self.columns if columns is None else columns
        exchange = RowExchange(self.team, rows + self.window[mode][0], rows, self.shape[mode], width, dtype)
        exchange.whole = exchange.whole._replace(device=self._home)
        return exchange

    def model(self, stack: Rows, owned: Sequence[Indices], scale: ArrayLike = 1.0) -> Model:
        """Gather each mode's `owned` rows on proc 0, in the standard form. Other rows are zero."""
        stack = self.device.download(stack)
        pieces = [
            stack[self.span(mode)][rows, : self.rank].astype(float, copy=False) for mode, rows in enumerate(owned)
        ]
        moments = self.team.sum(np.array([column_moments(piece) for piece in pieces]))
        weights, order, scales = self.team.broadcast(standard_form(moments, scale))
        factors = []
        for length, start, rows, column_scales in zip(self.shape, self.window.starts, owned, scales, strict=True):
            piece = pieces.pop(0).take(order, axis=1)
            piece *= column_scales[order]
            factors.append(np.zeros((length if self.team.proc == 0 else 0, self.rank)))
            for indices, values in self.team.gather((rows + start, piece)):
                factors[-1][indices] = values
        return Model(weights[order], factors if self.team.proc == 0 else None)
