"""The factor rows that a node's procs share, stacked in one matrix for the kernels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.matrices import CACHED_BYTES, Rows, in_blocks, lookahead, padded
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST, Array, Device
from shmbridge.limits import available_address_space, available_memory
from shmbridge.parallel.exchange import BUFFER_BYTES, RowExchange
from shmbridge.parallel.node_memory import shared_zeros
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, summed_in_stripes
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.budget import speed_budget
from shmbridge.solvers.core.factors.layout import Layout, Stretch
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.boxes.box import format_shape

MAX_FLOAT32_CELLS = 1e24  # a model's values are near 1 / cells, and float32 ends at 1e-38
ROW_LIST_BYTES = 48  # for each row, in the lists of those that are used, owned and exchanged


def model_bytes(entries: int, procs: int) -> int:
    """Return each proc's bytes for a model with so many factor entries. It is held in stripes, and then handed back."""
    return 2 * 8 * entries // procs


class Placement(Protocol):
    """A Placement is what `Factors` need of an engine: the device that is to hold them, and its consent."""

    @property
    def device(self) -> Device: ...

    def admit(self, factors: "Factors") -> None:
        """Refuse factors that the device cannot hold."""


class Factors:
    """Every row in the ranges of `window`, so that kernels index them directly.

    A row is written by its owner between an exchange's `sum_at_owners` and its `fetch`, or else while `editing`.
    Whatever else a fit needs is reserved here by the code that allocates it, so that what cannot fit is refused.
    """

    def __init__(
        self,
        tensor: DistributedTensor,
        window: Box,
        rank: int,
        dtype: str = "float64",
        memory: int | None = None,
        engine: Placement | None = None,
        is_private: bool = False,
    ) -> None:
        """On the `engine`'s device, or else on the host, and there shared unless `is_private`.

        `memory` is what the user allows for speed.
        """
        self.team, self.shape, self.window, self.rank, self.memory = tensor.team, tensor.shape, window, rank, memory
        self.groups = groups = tensor.groups  # of another node's rows, only this group's columns are kept up to date
        self.columns = groups.pieces * padded(-(-rank // groups.pieces))
        self.dtype, self.device = np.dtype(dtype), engine.device if engine else HOST
        if self.dtype == np.float32 and Box.whole(self.shape).cells > MAX_FLOAT32_CELLS:
            raise InputError(f"float32 has no range for a tensor of over {MAX_FLOAT32_CELLS:g} cells; use float64")
        self.node = Team() if is_private or self.device is not HOST else self.team.node
        self.layout = layout = Layout(window, self.node)
        self.offsets, self.span, self.shifts = layout.offsets, layout.span, layout.shifts
        # In float64: this proc's share of the stack and of its longest factor, and a Gram matrix.
        self.float64_bytes, self.longest_bytes, self.gram_bytes = (
            8 * self.columns * rows
            for rows in (layout.count // self.node.size, layout.longest // self.node.size, self.columns)
        )
        # Pages count as available until they are touched, so the total is judged against what there was at first.
        self.reserved = 0.0
        self._available = available_memory()
        self._mappable = available_address_space()
        self._model_bytes = model_bytes(sum(self.shape) * rank, self.team.size)
        self.reserve(self._model_bytes + ROW_LIST_BYTES * sum(window.lengths) + 2 * BUFFER_BYTES)
        if engine:
            engine.admit(self)
        self.stack = self.zeros()
        wanted = max(sum(share.nbytes for share in tensor.shares) // 2, self.stack.nbytes // self.node.size)
        self.budget = speed_budget(self.team, memory, wanted)
        row_bytes = len(self.shape) * self.columns * self.dtype.itemsize
        ahead = lookahead(row_bytes) if self.stack.nbytes > CACHED_BYTES else 0
        self.constants = in_blocks(self.stack) | {"LOOKAHEAD": ahead}  # for kernels that read a row of every mode

    def reserve(self, size: float) -> None:
        """Collective, as are `allocate` and `zeros`."""
        self.reserved += size
        purpose = f"a rank-{self.rank} model of a {format_shape(self.shape)} tensor"
        require_memory(self.team, self.reserved, purpose, self._available, self._mappable)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
        """Zeros of this proc's own, on the factors' device."""
        self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return self.device.zeros(shape, np.dtype(dtype))

    def shared(self, rows: int, dtype: DTypeLike) -> Rows:
        """Zeros as wide as the stack, which the node's procs share."""
        if self.node.size == 1:
            array = self.allocate((rows, self.columns), dtype)
        else:
            self.reserve(rows * self.columns * np.dtype(dtype).itemsize / self.node.size)
        with self.team.together():  # what fails here fails on a whole node
            return cast(Rows, array if self.node.size == 1 else shared_zeros(self.node, (rows, self.columns), dtype))

    def variances(self, dtype: DTypeLike = np.float64) -> Array:
        """Zeros like the stack, which a model will hold too."""
        self.reserve(self._model_bytes)
        return self.shared(self.layout.count, dtype)

    def zeros(self) -> Rows:
        """Like the stack, and shared as it is."""
        return self.shared(self.layout.count, self.dtype)

    def own_zeros(self) -> Rows:
        """Like the stack, for sums over this proc's window. The other rows take no memory until they are touched."""
        self.reserve(sum(self.window.lengths) * self.columns * self.dtype.itemsize)
        return cast(Rows, self.device.zeros(self.stack.shape, self.dtype))

    @contextmanager
    def editing(self) -> Iterator[list[Stretch]]:
        """The node's procs each change the stretches that they get, and no other rows. Nothing is exchanged."""
        self.node.barrier()
        yield self.layout.tended
        self.node.barrier()

    def rescale(self, scales: Matrix) -> None:
        """Multiply each mode's columns."""
        with self.editing() as stretches:
            for mode, _, rows in stretches:
                on_host = isinstance(self.stack, np.ndarray)
                self.stack[rows, : self.rank] *= scales[mode] if on_host else self.device.upload(scales[mode])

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

    def of(self, mode: int) -> Rows:
        return self.stack[self.span(mode)]

    def exchange(self, mode: int, used: NDArray[np.bool_], dtype: DTypeLike) -> RowExchange:
        """For those of the mode's rows that are `used` in the stack; empty slices take no further part."""
        rows = np.flatnonzero(used[self.span(mode)])
        names = rows + self.window[mode][0]
        row_bytes = self.columns * np.dtype(dtype).itemsize
        return RowExchange(self.team, self.node, names, rows, self.shape[mode], row_bytes, self.device, self.groups)

    def model(
        self, owned: Sequence[Indices], rows: Iterable[Matrix], scale: ArrayLike = 1.0, variances: Iterable[Matrix] = ()
    ) -> Striped:
        """In the standard form, from copies of each mode's `owned` rows. Other rows are zero."""
        stripes, doubts = (
            [
                summed_in_stripes(self.team, length, own + start, np.ascontiguousarray(values))
                for length, start, own, values in zip(self.shape, self.window.starts, owned, each, strict=False)
            ]
            for each in (rows, variances)
        )
        return Striped.standard(self.team, self.shape, scale, stripes, doubts)
