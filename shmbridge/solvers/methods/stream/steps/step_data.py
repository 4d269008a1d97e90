"""Pass over the data of steps that may be spread over procs, on behalf of proc 0, which does the fitting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.cells.block import Block
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.tensor import Matrix

Result = TypeVar("Result")


class StepData:
    """StepData is the data of one or more steps that are fitted together.

    Proc 0 asks for passes over the data while it is `leading`. The other procs `serve`: they repeat each pass on their
    own parts, and the results are summed.
    """

    def __init__(self, parts: Sequence[CellList | Block], squares: float = 0.0, team: Team | None = None) -> None:
        """`squares` is the sum of the squares of all the data. Without a `team`, this proc's `parts` are all."""
        self.squares = squares
        self._parts = parts
        self._team = team or Team()
        # The weighted cells that stand for all cells, if the data are given in that way.
        self.sample = next((part for part in parts if isinstance(part, CellList) and part.is_weighted), None)

    @property
    def cells(self) -> CellList:
        """Return the one list that holds all the data, for steps that were gathered on proc 0."""
        (cells,) = self._parts
        assert isinstance(cells, CellList)
        return cells

    def mttkrp(self, stack: Stack, mode: int) -> Matrix:
        """Return the product of the data with the factors of all modes but `mode`."""
        return self._on_all_procs(StepData._mttkrp, stack, mode)

    def allocation(self, stack: Stack, modes: int) -> tuple[Matrix, float]:
        """Divide each value x among the components, in proportion to their parts m_r of the model's value m.

        Return Σ x m_r / m over each slice of the first `modes`, laid out like the top of the stack, and Σ x log m.
        """
        return self._on_all_procs(StepData._allocation, stack, modes)

    def squared_error(self, stack: Stack) -> float:
        """Return Σ (x - m)² over the stored cells. Unlike a difference of sums, it keeps its digits on a baseline."""
        return self._on_all_procs(StepData._squared_error, stack)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Let proc 0 ask for passes, and release the other procs at the end, even after an error."""
        try:
            yield
        finally:
            self._team.broadcast(None)

    def serve(self) -> None:
        """Take part in each pass that proc 0 asks for, until it stops `leading`."""
        request: Any
        while request := self._team.broadcast(None):
            method, arguments = request
            method(self, *arguments)

    def _on_all_procs(self, method: Callable[..., Result], *arguments: Any) -> Result:
        self._team.broadcast((method, arguments))
        return method(self, *arguments)

    def _mttkrp(self, stack: Stack, mode: int) -> Matrix:
        sums = np.zeros((stack.offsets[mode + 1], stack.rank))
        for part in self._parts:
            part.add_mttkrp(sums, stack, mode)
        return self._team.sum(sums[stack.offsets[mode] :])

    def _allocation(self, stack: Stack, modes: int) -> tuple[Matrix, float]:
        sums = np.zeros((stack.offsets[modes] + 1, stack.rank))  # Σ x log m travels in a row of its own
        sums[-1, 0] = sum(part.allocation(sums[:-1], stack, modes) for part in self._parts)
        sums = self._team.sum(sums)
        return sums[:-1], float(sums[-1, 0])

    def _squared_error(self, stack: Stack) -> float:
        own = sum(part.squared_error(stack) for part in self._parts)
        return float(self._team.sum(np.array([own], float))[0])
