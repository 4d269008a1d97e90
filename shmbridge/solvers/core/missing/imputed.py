"""Keep a private copy of a dense tensor in which each missing cell holds a guess."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import on_every_proc, require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import hidden_in
from shmbridge.solvers.core.survey import sums_of
from shmbridge.tensor import Box, DensePart, Fitted, Matrix
from shmbridge.tensor.dense import WORK_PER_PIECE, pieces_of
from shmbridge.tensor.losses import GAUSSIAN

ROUNDING = 1e-14  # of a sum of squares


class _Piece(NamedTuple):
    """A _Piece is a box of the copy that has missing cells."""

    box: Box
    values: NDArray[np.floating]  # a view of the copy
    is_missing: NDArray[np.bool_]


class Imputed:
    """An Imputed has the copy as its `tensor`, which has no mask. Every call is collective.

    The first guess is the mean of the observed cells. Sums of squares are shares of that of the observed cells.
    """

    def __init__(self, masked: DistributedTensor, threads: Threads) -> None:
        assert masked.mask
        team = masked.team
        self._threads = threads
        self._data = data = sums_of(masked, GAUSSIAN, threads)
        size = sum(block.values.nbytes + block.nnz for block in masked.blocks)
        require_memory(team, size, "a copy of the tensor with guesses in its missing cells")

        mean = data.sum / masked.cells
        self._pieces: list[_Piece] = []
        blocks = []
        for block in masked.blocks:
            is_missing = hidden_in(block, masked.mask)
            blocks.append(self._copied(block, is_missing, mean / data.scale) if is_missing.any() else block)
        count = sum(team.gather_all(sum(int(np.count_nonzero(piece.is_missing)) for piece in self._pieces)))
        if count != Box.whole(masked.shape).cells - masked.cells:
            raise InputError("a Tucker form needs the missing cells of a dense tensor to lie within its parts")
        self.tensor = replace(masked, blocks=blocks, nnz=masked.nnz + count, mask=None, observed=None)

        # Of the observed cells about their mean. Beside a large baseline, that is known no better than its rounding.
        self.variation = team.broadcast(max(1 - mean * data.sum / data.sum_of_squares, ROUNDING))
        self.sum_of_squares = team.broadcast(1 + count * mean**2 / data.sum_of_squares)  # of the whole copy

    def move_to(self, model: Fitted) -> float:
        """Take the guesses from a `model` that proc 0 holds, and return their squared move."""
        move, of_guesses = self._compared_with(model, takes_values=True)
        self.sum_of_squares = 1 + of_guesses
        return move

    def distance_to(self, model: Fitted) -> float:
        """Return what `move_to` would, but leave the guesses as they are."""
        return self._compared_with(model, takes_values=False)[0]

    def _copied(self, block: DensePart, is_missing: NDArray[np.bool_], guess: float) -> DensePart:
        """Return a copy of the block with the `guess` in its missing cells, and note the pieces that have any."""
        values = block.values.copy(block.order)
        np.copyto(values, guess, where=is_missing)
        for box in pieces_of(block.box, block.order):
            within = box.slices(block.box.starts)
            if is_missing[within].any():
                self._pieces.append(_Piece(box, values[within], is_missing[within]))
        return replace(block, values=values)

    def _compared_with(self, model: Fitted, takes_values: bool) -> list[float]:
        """Return two sums of squares over the missing cells: of the model less the guesses, and of the model."""
        team = self.tensor.team
        task = partial(self._compare_pieces, on_every_proc(model, team), takes_values)
        spans = self._threads.spans(0, len(self._pieces), WORK_PER_PIECE)
        own = sum(self._threads.map(task, [self._pieces[start:stop] for start, stop in spans]), np.zeros(2))
        return list(team.broadcast((team.sum(own) / self._data.sum_of_squares).tolist()))

    def _compare_pieces(self, model: Fitted, takes_values: bool, pieces: list[_Piece]) -> Matrix:
        scale = self._data.scale
        sums = np.zeros(2)
        for box, values, is_missing in pieces:
            guesses = model[box.slices()][is_missing]
            moves = np.multiply(values[is_missing], scale, dtype=float)
            if takes_values:
                values[is_missing] = guesses
            guesses *= scale
            moves -= guesses
            sums += moves @ moves, guesses @ guesses
        return sums
