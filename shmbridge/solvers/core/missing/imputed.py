"""Keep a private copy of a dense tensor in which each missing cell holds an imputed value."""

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
from shmbridge.solvers.core.preparation.scaling import cells_by_slice
from shmbridge.solvers.core.survey import sums_of
from shmbridge.tensor import Box, DensePart, Fitted, Matrix
from shmbridge.tensor.dense import WORK_PER_PIECE, pieces_of
from shmbridge.tensor.losses import GAUSSIAN

LEAST_VARIATION = 1e-14  # Beside a large baseline, a smaller share of the sum of squares is lost in rounding.


class _Piece(NamedTuple):
    """A _Piece is a box of the copy that has missing cells."""

    box: Box
    values: NDArray[np.floating]  # a view of the copy
    is_missing: NDArray[np.bool_]


class Imputed:
    """An Imputed has the copy as its `tensor`, which has no mask. Every call is collective.

    Every sum of squares here is divided by that of the observed cells.
    """

    def __init__(self, masked: DistributedTensor, threads: Threads) -> None:
        assert masked.mask
        team = masked.team
        self._threads = threads
        self._data = data = sums_of(masked, GAUSSIAN, threads)
        size = sum(block.values.nbytes + block.nnz for block in masked.blocks)  # with a byte to mark each cell
        require_memory(team, size, "a copy of the tensor with values in its missing cells")

        self._pieces: list[_Piece] = []
        blocks = []
        for block in masked.blocks:
            is_missing = hidden_in(block, masked.mask)
            blocks.append(self._copied(block, is_missing) if is_missing.any() else block)
        own_count = sum(int(np.count_nonzero(piece.is_missing)) for piece in self._pieces)
        self._count = sum(team.gather_all(own_count))
        if self._count != Box.whole(masked.shape).cells - masked.cells:
            raise InputError(
                "some missing cells lie outside the tensor's parts; a Tucker fit needs parts that hold them"
            )
        self.tensor = replace(masked, blocks=blocks, nnz=masked.nnz + self._count, mask=None, observed=None)
        self._is_seen = [cells_by_slice(masked, mode) > 0 for mode in range(len(masked.shape))]  # of each slice

        # The variation is the observed cells' sum of squares about their mean.
        self.variation = team.broadcast(max(1 - data.sum**2 / masked.cells / data.sum_of_squares, LEAST_VARIATION))
        epsilon = max((float(np.finfo(piece.values.dtype).eps) for piece in self._pieces), default=0.0)
        self._epsilon = max(team.gather_all(epsilon))
        self._mean = data.sum / masked.cells  # times the scale
        self.begin_at_mean()

    @property
    def rounding(self) -> float:
        """Return the squared move that the imputed values can have from their rounding alone."""
        return self._epsilon**2 * self.sum_of_squares

    def begin_at_mean(self) -> None:
        """Set every imputed value to the mean of the observed cells."""
        for piece in self._pieces:
            np.copyto(piece.values, self._mean / self._data.scale, where=piece.is_missing)
        of_imputed = self._count * self._mean**2 / self._data.sum_of_squares
        self.sum_of_squares: float = self.tensor.team.broadcast(1 + of_imputed)  # of the whole copy

    def move_to(self, model: Fitted) -> float:
        """Impute the values of a `model` that proc 0 holds, and return its `distance_to` the old ones."""
        distance, of_imputed = self._compared_with(model, takes_values=True)
        self.sum_of_squares = 1 + of_imputed
        return distance

    def distance_to(self, model: Fitted) -> float:
        """Return Σ (model - imputed)² over the missing cells, and leave those as they are."""
        return self._compared_with(model, takes_values=False)[0]

    def _copied(self, block: DensePart, is_missing: NDArray[np.bool_]) -> DensePart:
        """Return a copy of the block, and note those of its pieces that have missing cells."""
        values = block.values.copy(block.order)
        for box in pieces_of(block.box, block.order):
            within = box.slices(block.box.starts)
            if is_missing[within].any():
                self._pieces.append(_Piece(box, values[within], is_missing[within]))
        return replace(block, values=values)

    def _compared_with(self, model: Fitted, takes_values: bool) -> list[float]:
        """Return two sums of squares over the missing cells: of the model less the old values, and of any new ones."""
        team = self.tensor.team
        model = on_every_proc(model, team)
        task = partial(self._compare_pieces, model, self._with_mean_slices(model) if takes_values else None)
        spans = self._threads.spans(0, len(self._pieces), WORK_PER_PIECE)
        own = sum(self._threads.map(task, [self._pieces[start:stop] for start, stop in spans]), np.zeros(2))
        return list(team.broadcast((team.sum(own) / self._data.sum_of_squares).tolist()))

    def _with_mean_slices(self, model: Fitted) -> Fitted:
        """Return the model with the mean slice in place of each that is wholly missing. No datum could move those."""
        if all(is_seen.all() for is_seen in self._is_seen):
            return model
        pairs = zip(model.factors, self._is_seen, strict=True)
        return model.with_factors([np.where(seen[:, None], rows, rows[seen].mean(axis=0)) for rows, seen in pairs])

    def _compare_pieces(self, model: Fitted, source: Fitted | None, pieces: list[_Piece]) -> Matrix:
        """Return the sums of `_compared_with` for some `pieces`, and impute the values of any `source`."""
        scale = self._data.scale
        sums = np.zeros(2)
        for box, values, is_missing in pieces:
            fitted = model[box.slices()][is_missing]
            differences = fitted * scale - np.multiply(values[is_missing], scale, dtype=float)
            sums[0] += differences @ differences
            if source:
                values[is_missing] = imputed = fitted if source is model else source[box.slices()][is_missing]
                imputed *= scale
                sums[1] += imputed @ imputed
        return sums
