"""This module holds the factor rows that a node's procs share, stacked in one matrix for the kernels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.matrices import CACHED_BYTES, Rows, in_blocks, lookahead, padded
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.device import HOST, Array, Device
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.limits import NEGLIGIBLE_BYTES, available_address_space, available_memory
from shmbridge.parallel.exchange import BUFFER_BYTES, RowExchange
from shmbridge.parallel.node_memory import shared_zeros
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, summed_in_stripes
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.budget import BUDGET_PER_THREAD, SpeedBudget
from shmbridge.solvers.core.factors.layout import Layout, Stretch
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.passes import mapped_by_chunks

MAX_FLOAT32_CELLS = 1e24  # a model's values are near 1 / cells, and float32 ends at 1e-38
ROW_LIST_BYTES = 48  # for each row, in the lists of those that are used, owned and exchanged


def model_bytes(entries: int, procs: int) -> int:
    """Return each proc's bytes for a model with so many factor entries. It is held in stripes, and then handed back."""
    return 2 * 8 * entries // procs


class Placement(Protocol):
    """A Placement is what `Factors` need of an engine: the device that is to hold them, its threads and its consent."""

    @property
    def device(self) -> Device: ...

    @property
    def threads(self) -> Threads: ...

    def admit(self, factors: "Factors") -> None:
        """Refuse factors that the device cannot hold."""


class Factors:
    """Factors hold a row for every index in this proc's `window`, so that kernels index them directly.

    The rows of all modes lie in one `stack`, whose width is the rank padded to `columns`. A row is written by its owner
    between an exchange's `sum_at_owners` and its `fetch`, or else while `editing`. Whatever else a fit needs is
    reserved here by the code that allocates it, so that what cannot fit is refused.
    Calls that take memory are collective.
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
        """Allocate the stack on the `engine`'s device, or else on the host. A node shares it unless it `is_private`.

        `memory` is what the user allows to be spent on speed.
        """
        self.team = tensor.team
        self.shape = tensor.shape
        self.window = window
        self.rank = rank
        self.memory = memory
        self.groups = tensor.groups  # of another node's rows, only this group's columns are kept up to date
        self.columns = self.groups.column_runs * padded(math.ceil(rank / self.groups.column_runs))
        self.dtype = np.dtype(dtype)
        self.device = engine.device if engine else HOST
        if self.dtype == np.float32 and Box.whole(self.shape).cells > MAX_FLOAT32_CELLS:
            raise InputError(f"float32 has no range for a tensor of over {MAX_FLOAT32_CELLS:g} cells; use float64")
        self.node = Team() if is_private or self.device is not HOST else self.team.node  # the procs that share it
        self.layout = Layout(window, self.node)
        self.offsets = self.layout.offsets
        self.span = self.layout.span
        self.shifts = self.layout.shifts

        # Others reserve their working copies in these units, all in float64.
        self.float64_bytes = 8 * self.columns * (self.layout.count // self.node.size)  # this proc's share of the stack
        self.longest_bytes = 8 * self.columns * (self.layout.longest // self.node.size)  # and of the longest factor
        self.gram_bytes = 8 * self.columns**2

        # Pages count as available until they are touched, so the total is judged against what there was at first.
        self.reserved = 0.0
        self._limits: tuple[float, float] | tuple[()] = ()  # which are looked up once the total is worth a check
        self._model_bytes = model_bytes(sum(self.shape) * rank, self.team.size)
        self.reserve(self._model_bytes + ROW_LIST_BYTES * sum(window.lengths) + 2 * BUFFER_BYTES)
        if engine:
            engine.admit(self)
        self.stack = self.zeros()
        wanted = max(sum(share.nbytes for share in tensor.shares) // 2, self.stack.nbytes // self.node.size)
        wanted = max(wanted, BUDGET_PER_THREAD * engine.threads.count if engine else 0)
        self._budget = SpeedBudget(self.team, memory, wanted)
        row_bytes = len(self.shape) * self.columns * self.dtype.itemsize
        ahead = lookahead(row_bytes) if self.stack.nbytes > CACHED_BYTES else 0
        self.constants = in_blocks(self.stack) | {"LOOKAHEAD": ahead}  # for kernels that read a row of every mode

    @property
    def budget(self) -> int:
        """Return the bytes that this proc may spend on speed. This is not collective."""
        return self._budget.size

    def reserve(self, size: float) -> None:
        """Count so many more bytes for this fit, and raise a NoRoomError on all procs if any lacks the total."""
        self.reserved += size
        purpose = f"a rank-{self.rank} model of a {format_shape(self.shape)} tensor"
        if not self._limits and self.reserved * self.team.size > NEGLIGIBLE_BYTES:
            self._limits = available_memory(), available_address_space()
        require_memory(self.team, self.reserved, purpose, *self._limits)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
        """Return zeros of this proc's own, on the factors' device."""
        self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return self.device.zeros(shape, np.dtype(dtype))

    def shared(self, rows: int, dtype: DTypeLike) -> Rows:
        """Return zeros as wide as the stack, which the node's procs share."""
        # A proc that is alone on its node makes the same collective calls as those on other nodes.
        if self.node.size == 1:
            array = self.allocate((rows, self.columns), dtype)
        else:
            self.reserve(rows * self.columns * np.dtype(dtype).itemsize / self.node.size)
        with self.team.together():  # what fails here fails on a whole node
            return cast(Rows, array if self.node.size == 1 else shared_zeros(self.node, (rows, self.columns), dtype))

    def variances(self, dtype: DTypeLike = np.float64) -> Array:
        """Return shared zeros like the stack, for variances that the model will hold too."""
        self.reserve(self._model_bytes)
        return self.shared(self.layout.count, dtype)

    def zeros(self) -> Rows:
        """Return zeros like the stack, and shared as it is."""
        return self.shared(self.layout.count, self.dtype)

    def own_zeros(self) -> Rows:
        """Return private zeros like the stack, for sums over the window. Rows outside that take no memory."""
        self.reserve(sum(self.window.lengths) * self.columns * self.dtype.itemsize)
        return cast(Rows, self.device.zeros(self.stack.shape, self.dtype))

    @contextmanager
    def editing(self) -> Iterator[list[Stretch]]:
        """Yield this proc's stretches of the stack, which it alone may change meanwhile. Nothing is exchanged."""
        self.node.barrier()
        yield self.layout.own_stretches
        self.node.barrier()

    def rescale(self, scales: Matrix, like_stack: Rows | None = None) -> None:
        """Multiply each column of the stack, or of a matrix like it, by its entry in `scales` (modes x components)."""
        matrix = self.stack if like_stack is None else like_stack
        with self.editing() as stretches:
            for mode, _, rows in stretches:
                entries = matrix[rows, : self.rank]
                if isinstance(entries, np.ndarray):
                    mapped_by_chunks(partial(np.multiply, scales[mode]), entries, entries)
                else:
                    entries *= self.device.upload(scales[mode])

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Hold the stack on the host meanwhile, so that a guess can be filled in."""
        self.stack = self.device.download(self.stack)
        yield
        self.stack = self.device.upload(self.stack)

    def rows_on_host(self, copies: Rows, listed: Indices, drain: bool = False) -> Matrix:
        """Return the `listed` rows of a factor in float64, or with `drain` take them out of an MTTKRP's sums.

        `copies` is copies x rows x columns. Draining adds the copies up, and leaves zeros in them.
        """
        rows = np.empty((listed.size, self.columns), copies.dtype)
        self.device.take_rows(rows, copies, listed, drain)
        return rows[:, : self.rank].astype(float, copy=False)

    def put_rows(self, matrix: Rows, rows: Matrix, listed: Indices) -> None:
        """Write `rows` from the host into the `listed` rows of a `matrix` on the device."""
        self.device.put_rows(matrix, self.padded(rows).astype(matrix.dtype, copy=False), listed, False)

    def padded(self, rows: Matrix) -> Matrix:
        """Return the `rows` as a contiguous matrix that is as wide as the stack."""
        spare = self.columns - rows.shape[1]
        if not spare:
            return np.ascontiguousarray(rows)
        wider = np.zeros((len(rows), self.columns))
        mapped_by_chunks(np.asarray, rows, wider[:, :-spare])
        return wider

    def of(self, mode: int) -> Rows:
        """Return a view of the window's rows of one mode's factor."""
        return self.stack[self.span(mode)]

    def exchange(self, mode: int, used: NDArray[np.bool_], dtype: DTypeLike) -> RowExchange:
        """Return the exchange for the mode's rows that are `used` in the stack. The others take no further part."""
        rows = np.flatnonzero(used[self.span(mode)])
        names = rows + self.window[mode][0]
        row_bytes = self.columns * np.dtype(dtype).itemsize
        return RowExchange(self.team, self.node, names, rows, self.shape[mode], row_bytes, self.device, self.groups)

    def model(
        self, owned: Sequence[Indices], rows: Iterable[Matrix], scale: ArrayLike = 1.0, variances: Iterable[Matrix] = ()
    ) -> Striped:
        """Return the model in standard form, from copies of each mode's `owned` rows. Rows without owners are zero."""

        def in_stripes(by_mode: Iterable[Matrix]) -> list[Matrix]:
            modes = zip(self.shape, self.window.starts, owned, by_mode, strict=False)
            return [summed_in_stripes(self.team, length, own + start, values) for length, start, own, values in modes]

        return Striped.standard(self.team, self.shape, scale, in_stripes(rows), in_stripes(variances))
