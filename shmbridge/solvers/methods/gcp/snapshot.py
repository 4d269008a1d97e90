"""Keep GCP's best epoch so far, to go back to."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.device import HOST, Array
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor import Matrix, Model


class Snapshot:
    """A Snapshot is a copy of the factors, their variances and the epochs' state. Every call is collective.

    Of the rows that procs share, each proc copies those that it owns.
    """

    def __init__(self, work: GcpWorkspace, state: Sequence[Array], variances: Rows | None) -> None:
        """The arrays of the `state` belong to this proc alone, and are copied whole."""
        factors = work.factors
        self._work = work
        self._shared = [factors.stack] if variances is None else [factors.stack, variances]
        owned_shape = work.exchange.owned.size, factors.columns
        self._saved_rows = [factors.allocate(owned_shape, factors.dtype) for _ in self._shared]
        factors.reserve(sum(array.nbytes for array in state))
        self._state = state
        self._saved_state = [array.copy() for array in state]
        self.save()

    def save(self) -> None:
        for array, saved in zip(self._state, self._saved_state, strict=True):
            np.copyto(saved, array)
        for matrix, saved in zip(self._shared, self._saved_rows, strict=True):
            HOST.take_rows(saved, matrix[None], self._work.exchange.owned, False)

    def restore(self) -> None:
        for array, saved in zip(self._state, self._saved_state, strict=True):
            np.copyto(array, saved)
        self._work.factors.node.barrier()
        for matrix, saved in zip(self._shared, self._saved_rows, strict=True):
            HOST.put_rows(matrix, saved, self._work.exchange.owned, False)
            self._work.exchange.fetch(matrix)

    def model(self) -> Model:
        """Return the saved model, with its variances if it has any."""
        rows, *variances = map(self._by_mode, self._saved_rows)
        return self._work.factors.model(self._work.owned, rows, 1.0, *variances)

    def _by_mode(self, saved: Rows) -> Iterator[Matrix]:
        for rows in self._work.split_by_mode(saved):
            yield np.array(rows[:, : self._work.factors.rank], float, order="C")
