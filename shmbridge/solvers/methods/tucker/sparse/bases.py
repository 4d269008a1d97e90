"""This module stores the factors of a sparse Tucker fit, in memory that a node's procs share."""

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import padded, zeros
from shmbridge.parallel.exchange import BUFFER_BYTES, RowExchange
from shmbridge.parallel.node_memory import shared_zeros
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import rows_from_stripes, summed_in_stripes
from shmbridge.solvers.core.factors.factors import ROW_LIST_BYTES
from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.boxes.box import format_shape

ALIGNMENT = 8  # numbers in a cache line; each factor starts at a multiple of this
WORKING_COPIES = 3  # of the largest factor, that a proc may need at once while it starts or improves one


def require_room(tensor: DistributedTensor, ranks: list[int]) -> None:
    """Refuse a fit without memory for its factors, the work on them, and the model that proc 0 gathers. Collective."""
    lengths = tensor.occupied.lengths
    factor_bytes = [8 * length * padded(rank) for length, rank in zip(lengths, ranks, strict=True)]
    size = sum(factor_bytes) / tensor.team.node.size + WORKING_COPIES * max(factor_bytes)
    size += ROW_LIST_BYTES * sum(lengths) + 2 * BUFFER_BYTES  # for the exchange of rows
    if tensor.team.proc == 0:  # it holds the whole factors twice: as gathered, and in the standard form
        size += 2 * 8 * sum(length * rank for length, rank in zip(tensor.shape, ranks, strict=True))
    purpose = f"a model of ranks {format_shape(ranks)} for a {format_shape(tensor.shape)} tensor"
    require_memory(tensor.team, size, purpose)


class Bases:
    """Bases are the factor matrices, one after another in one `flat` array. Making them is collective.

    Unlike CP's factors, each has its own width: its rank, padded with columns of zeros.
    """

    def __init__(self, tensor: DistributedTensor, ranks: list[int]) -> None:
        self.team = tensor.team
        self.ranks = ranks
        self.widths = [padded(rank) for rank in ranks]
        self.window = tensor.occupied  # the indices whose rows this proc uses
        self.offsets: list[int] = []  # where each mode's first row of the window begins in `flat`
        self._shape = tensor.shape
        node = self.team.node
        size = 0
        for index_range, width in zip(self.window, self.widths, strict=True):
            layout = Layout(Box([index_range]), node)  # of this mode's rows, for all procs of the node
            self.offsets.append(size + layout.offsets[0] * width)
            size += -(-layout.count * width // ALIGNMENT) * ALIGNMENT
        with self.team.together():
            self.flat = zeros((size,)) if node.size == 1 else shared_zeros(node, (size,), float)

    def of(self, mode: int) -> Matrix:
        """Return a view of the mode's rows within this proc's window."""
        length = self.window.lengths[mode]
        width = self.widths[mode]
        start = self.offsets[mode]
        return self.flat[start : start + length * width].reshape(length, width)

    def gathered(self, mode: int, exchange: RowExchange) -> Matrix:
        """Return the mode's whole factor on proc 0, and no rows on the others. Empty slices have rows of zeros."""
        length = self._shape[mode]
        owned_indices = exchange.owned + self.window[mode][0]
        owned_rows = self.of(mode)[exchange.owned, : self.ranks[mode]]
        stripe = summed_in_stripes(self.team, length, owned_indices, owned_rows)
        wanted = (0, length) if self.team.proc == 0 else (0, 0)
        return rows_from_stripes(self.team, length, stripe, [wanted])[0]


def exchange_for(tensor: DistributedTensor, mode: int, used: NDArray[np.bool_], rank: int) -> RowExchange:
    """Return the exchange for those rows of the mode's window that are marked as `used`. Collective."""
    rows = np.flatnonzero(used)
    indices = rows + tensor.occupied[mode][0]
    return RowExchange(tensor.team, tensor.team.node, indices, rows, tensor.shape[mode], 8 * padded(rank))
