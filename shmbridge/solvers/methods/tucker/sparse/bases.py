"""The factors of a sparse Tucker fit, in the memory that a node's procs share."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import padded, zeros
from shmbridge.parallel.exchange import BUFFER_BYTES, RowExchange
from shmbridge.parallel.node_memory import shared_zeros
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import rows_from_stripes, summed_in_stripes
from shmbridge.solvers.core.factors.factors import ROW_LIST_BYTES
from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.boxes.box import format_shape


def require_room(tensor: DistributedTensor, ranks: list[int]) -> None:
    """For the factors, the work on the largest, and the model, which proc 0 gathers. Collective."""
    lengths = tensor.occupied.lengths
    own = [8 * length * padded(rank) for length, rank in zip(lengths, ranks, strict=True)]
    model = 16 * sum(length * rank for length, rank in zip(tensor.shape, ranks, strict=True))
    size = sum(own) / tensor.team.node.size + 3 * max(own) + ROW_LIST_BYTES * sum(lengths) + 2 * BUFFER_BYTES
    purpose = f"a model of ranks {format_shape(ranks)} for a {format_shape(tensor.shape)} tensor"
    require_memory(tensor.team, size + model * (tensor.team.proc == 0), purpose)


class Bases:
    """A matrix for each mode, as wide as its rank needs, all in one `flat` array. Making it is collective."""

    def __init__(self, tensor: DistributedTensor, ranks: list[int]) -> None:
        self.team, self.ranks, self.window, self._shape = tensor.team, ranks, tensor.occupied, tensor.shape
        layouts = [Layout(Box([span]), self.team.node) for span in self.window]
        self.widths = list(map(padded, ranks))
        sizes = (-(-layout.count * width // 8) * 8 for layout, width in zip(layouts, self.widths, strict=True))
        *starts, size = accumulate(sizes, initial=0)
        with self.team.together():
            self.flat = zeros((size,)) if self.team.node.size == 1 else shared_zeros(self.team.node, (size,), float)
        self.firsts = [s + each.offsets[0] * w for s, each, w in zip(starts, layouts, self.widths, strict=True)]

    def of(self, mode: int) -> Matrix:
        """The rows of this proc's window."""
        length, width = self.window.lengths[mode], self.widths[mode]
        return self.flat[self.firsts[mode] :][: length * width].reshape(length, width)

    def gathered(self, mode: int, exchange: RowExchange) -> Matrix:
        """On proc 0. Empty slices have zero rows."""
        team, length, owned = self.team, self._shape[mode], exchange.owned
        stripe = summed_in_stripes(team, length, owned + self.window[mode][0], self.of(mode)[owned, : self.ranks[mode]])
        return rows_from_stripes(team, length, stripe, [(0, length * (team.proc == 0))])[0]


def exchange_for(tensor: DistributedTensor, mode: int, used: NDArray[np.bool_], rank: int) -> RowExchange:
    """For the rows of the proc's window that are `used`."""
    rows, team = np.flatnonzero(used), tensor.team
    return RowExchange(team, team.node, rows + tensor.occupied[mode][0], rows, tensor.shape[mode], 8 * padded(rank))
