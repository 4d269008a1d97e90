"""A stack is one matrix that holds the rows of all of a CP model's factors, so that a kernel takes one argument."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Box, Matrix


class Stack:
    """A Stack is a private copy of some whole factors. Indexing by a mode gives a view of that factor."""

    def __init__(self, factors: Sequence[Matrix]) -> None:
        self.matrix = np.ascontiguousarray(np.concatenate(factors))
        self.offsets = [0, *accumulate(map(len, factors))]  # each factor's first row, and the end of the last
        self.shifts = tuple(self.offsets[:-1])  # as in a StackView

    def __getitem__(self, mode: int) -> Matrix:
        return self.matrix[self.offsets[mode] : self.offsets[mode + 1]]

    def __setitem__(self, mode: int, factor: Matrix) -> None:
        self[mode][:] = factor

    @property
    def rank(self) -> int:
        return int(self.matrix.shape[1])

    @property
    def factors(self) -> list[Matrix]:
        return self.split(self.matrix)

    def split(self, like: Matrix) -> list[Matrix]:
        """Return a view of each mode's rows of a matrix that is laid out `like` the stack."""
        return [like[start:stop] for start, stop in pairwise(self.offsets)]


class StackView(NamedTuple):
    """A StackView reads a stack that lies elsewhere, and that may lack some rows and have columns of padding."""

    matrix: NDArray[Any]  # of float32 or float64
    shifts: tuple[int, ...]  # what to add to each mode's 0-based indices to get their rows
    rank: int

    @classmethod
    def of(cls, factors: Factors) -> "StackView":
        return cls(factors.stack, factors.shifts(), factors.rank)


AnyStack = Stack | StackView


def spans_in(stack: AnyStack, box: Box) -> list[slice]:
    """Return, for each mode, the rows of the stack that the box's indices have."""
    return [slice(start + shift, stop + shift) for (start, stop), shift in zip(box, stack.shifts, strict=True)]


def rows_in(stack: AnyStack, box: Box) -> list[Matrix]:
    """Return a view of each factor's rows within the box."""
    return [stack.matrix[span, : stack.rank] for span in spans_in(stack, box)]
