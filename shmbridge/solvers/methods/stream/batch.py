"""Steps that are fitted together. Proc 0 does the fitting, and calls on the others for passes over their shares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.methods.stream.pieces import Block, Listed, Stack
from shmbridge.tensor import Matrix


class Batch:
    def __init__(self, pieces: Sequence[Listed | Block], squares: float = 0.0, team: Team | None = None) -> None:
        """`squares` is the sum of the data's. Without a `team`, proc 0 has all of it."""
        self._pieces, self.squares, self._team = pieces, squares, team or Team()

    @property
    def sample(self) -> Listed | None:
        """Weighted cells that stand for all, if that is how it is given."""
        return next((p for p in self._pieces if isinstance(p, Listed) and p.is_sample), None)

    @property
    def cells(self) -> Listed:
        """The one list that holds all of the steps, if they have waited on proc 0."""
        (cells,) = self._pieces
        assert isinstance(cells, Listed)
        return cells

    def products(self, stack: Stack, mode: int) -> Matrix:
        """The MTTKRP."""
        return self._call("products", stack, mode, stack.offsets[mode + 1])[0][stack.offsets[mode] :]

    def allocation(self, stack: Stack, modes: int) -> tuple[Matrix, float]:
        """As `Listed.allocation`."""
        return self._call("allocation", stack, modes, stack.offsets[modes])

    def squared_error(self, stack: Stack) -> float:
        """Return the sum of the stored cells' squared residuals, which keeps its digits on a baseline."""
        return self._call("squared_error", stack, 0, 0)[1]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On proc 0, while the others `serve`."""
        try:
            yield
        finally:
            self._team.broadcast(None)

    def serve(self) -> None:
        call: Any
        while call := self._team.broadcast(None):
            self._run(*call)

    def _call(self, *call: Any) -> tuple[Matrix, float]:
        self._team.broadcast(call)
        return self._run(*call)

    def _run(self, name: str, stack: Stack, argument: int, rows: int) -> tuple[Matrix, float]:
        sums = np.zeros((rows + 1, stack.matrix.shape[1]))
        sums[-1, 0] = sum(getattr(piece, name)(sums[:-1], stack, argument) for piece in self._pieces)
        sums = self._team.sum(sums)
        return sums[:-1], float(sums[-1, 0])
