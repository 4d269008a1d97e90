"""GCP's best epoch so far, to go back to. Of the rows that procs share, each keeps those that it owns."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.device import HOST, Array
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor import Matrix, Model


class Snapshot:
    """Every call is collective."""

    def __init__(self, work: GcpWorkspace, state: Sequence[Array], variances: Rows | None) -> None:
        """`state` is this proc's own."""
        self._work, self._state, factors = work, state, work.factors
        self._shared = [factors.stack, *([] if variances is None else [variances])]
        self._rows = [
            factors.allocate((work.exchange.owned.size, factors.columns), factors.dtype) for _ in self._shared
        ]
        factors.reserve(sum(array.nbytes for array in state))
        self._copies = [array.copy() for array in state]
        self.save()

    def save(self) -> None:
        for array, copy in zip(self._state, self._copies, strict=True):
            np.copyto(copy, array)
        for matrix, rows in zip(self._shared, self._rows, strict=True):
            HOST.take_rows(rows, matrix[None], self._work.exchange.owned, False)

    def restore(self) -> None:
        for array, copy in zip(self._state, self._copies, strict=True):
            np.copyto(array, copy)
        self._work.factors.node.barrier()
        for matrix, rows in zip(self._shared, self._rows, strict=True):
            HOST.put_rows(matrix, rows, self._work.exchange.owned, False)
            self._work.exchange.fetch(matrix)

    def model(self) -> Model:
        means, *variances = map(self._by_mode, self._rows)
        return self._work.factors.model(self._work.owned, means, 1.0, *variances)

    def _by_mode(self, rows: Rows) -> Iterator[Matrix]:
        for some in np.split(rows, np.cumsum([owned.size for owned in self._work.owned[:-1]], dtype=int)):
            yield np.array(some[:, : self._work.factors.rank], float, order="C")
