"""This module centres a tensor across one mode: it subtracts an offset from each fiber along that mode.

If all cells count alike, a fiber's offset is its mean. With missing cells or weights, the weighted mean of the known
cells is biased. The offsets are then fitted in turn with the model.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import hidden_in
from shmbridge.tensor import Box, DensePart, Matrix, Model
from shmbridge.tensor.dense import in_pieces
from shmbridge.tensor.part import read_only

BYTES_PER_FIBER = 48  # six arrays with a number for each fiber
BYTES_PER_CELL = 9  # the centred value, and whether the cell is missing
ROUNDING = 4 * float(np.finfo(np.float64).eps)  # relative to an offset: a value that is no further from it equals it


class Centring:
    """A Centring holds the offsets of a dense tensor, whose missing cells must be zeros. Every call is collective.

    An array with a number for each fiber has the tensor's shape, but length 1 in the centred mode.
    """

    def __init__(self, tensor: DistributedTensor, mode: int, smooth_modes: Sequence[int]) -> None:
        """Begin with the means of the known cells. Along `smooth_modes`, offsets are interpolated if none is known."""
        self._tensor = tensor
        self._mode = mode
        self._smooth_modes = smooth_modes
        self._shape = Box.whole(tensor.shape).with_range(mode, 0, 1).lengths
        fibers = np.prod(self._shape, dtype=float)
        cells = sum(block.nnz for block in tensor.blocks)
        require_memory(tensor.team, BYTES_PER_FIBER * fibers + BYTES_PER_CELL * cells, "centring")
        self._weights = [self._weights_in(block) for block in tensor.blocks]
        self._known_counts = self._fiber_sums(self._weights)  # in which a cell counts by its weight
        self._divisors = np.where(self._known_counts > 0, self._known_counts, 1)
        # The rounding of a sum grows with its length. A second sum, of what the first leaves, takes that back.
        self._rough_means = self._fiber_sums(self._weighted(tensor.blocks)) / self._divisors
        self._remainders = self._fiber_sums(self._weighted(self._minus(self._rough_means)))
        self.offsets = self._offsets_from(self._remainders)

    @property
    def is_exact(self) -> bool:
        """Return whether the first offsets are final, which they are if each fiber is known whole or not at all."""
        tensor = self._tensor
        return not tensor.has_weights and bool(np.isin(self._known_counts, (0, tensor.shape[self._mode])).all())

    def centred(self) -> DistributedTensor:
        """Return the tensor minus its offsets. What is only their rounding is zero, or scaling would magnify it."""
        blocks = []
        for block in self._minus(self.offsets):
            rounding = ROUNDING * np.abs(self.offsets[self._fibers_of(block.box)])
            block.values[(-rounding <= block.values) & (block.values <= rounding)] = 0
            blocks.append(replace(block, values=read_only(block.values)))
        if not self._tensor.team.any(any(block.values.any() for block in blocks)):
            raise InputError("the tensor does not vary across the mode of `center`, so there is nothing left to fit")
        return replace(self._tensor, blocks=blocks)

    def refine(self, model: Model) -> float:
        """Fit the offsets again, given a `model` of the centred data. Return how far they moved.

        The model is centred first, so that each of its fibers m sums to zero. For a fiber x with the weights w,
        which are 0 in its missing cells,

            offset = Σ w (x - m) / Σ w

        The move is the norm of the change over the known cells, divided by the model's largest weight.
        """
        factors = list(model.factors)
        factors[self._mode] = factors[self._mode] - factors[self._mode].mean(axis=0)
        centred_model = Model(model.weights, factors)
        weighted_model = (
            DensePart(centred_model[piece.box.slices()] * piece.values, piece.box) for piece in in_pieces(self._weights)
        )
        before = self.offsets
        self.offsets = self._offsets_from(self._remainders - self._fiber_sums(weighted_model))
        largest_weight = float(np.abs(model.weights).max()) or 1.0
        counts = self._known_counts / self._tensor.mean_weight
        return float(np.linalg.norm(np.sqrt(counts) * ((self.offsets - before) / largest_weight)))

    def _minus(self, offsets: Matrix) -> Iterator[DensePart]:
        """Yield a copy of each block minus the `offsets`, with zeros in its missing cells."""
        for block, weights in zip(self._tensor.blocks, self._weights, strict=True):
            values = np.subtract(block.values, offsets[self._fibers_of(block.box)], order=block.order)
            values[weights.values == 0] = 0
            yield replace(block, values=values)

    def _weighted(self, blocks: Iterable[DensePart]) -> Iterator[DensePart]:
        """Yield the values of the `blocks` times any weights that they have."""
        for piece in in_pieces(blocks):
            yield piece if piece.cell_weights is None else DensePart(piece.values * piece.cell_weights, piece.box)

    def _weights_in(self, block: DensePart) -> DensePart:
        """Return a block like this one with each cell's weight, or if there are none, whether the cell is known."""
        if block.cell_weights is not None:
            return DensePart(block.cell_weights, block.box)
        mask = self._tensor.mask
        return DensePart(~hidden_in(block, mask) if mask else np.ones(block.box.lengths, bool, block.order), block.box)

    def _fibers_of(self, box: Box) -> tuple[slice, ...]:
        """Return the index that picks the box's fibers from an array with a number for each fiber."""
        return box.with_range(self._mode, 0, 1).slices()

    def _fiber_sums(self, blocks: Iterable[DensePart]) -> Matrix:
        """Return each fiber's sum over these blocks of all procs, with the same rounding on every proc."""
        sums = np.zeros(self._shape)
        for block in blocks:
            sums[self._fibers_of(block.box)] += block.values.sum(self._mode, float, keepdims=True)
        return self._tensor.team.broadcast(self._tensor.team.sum(sums))

    def _offsets_from(self, remainders: Matrix) -> Matrix:
        """Return each fiber's offset: its rough mean, plus its remainder divided by its number of known cells.

        A fiber with no known cell is interpolated between its neighbours in a smooth mode, or gets the mean of all.
        """
        counts = self._known_counts
        means = self._rough_means + remainders / self._divisors
        mean_of_all = np.average(means, weights=counts)
        if not counts.all():
            means[counts == 0] = np.nan
            for mode in self._smooth_modes:
                means = np.apply_along_axis(_interpolated, mode, means)
        return np.asarray(np.where(np.isnan(means), mean_of_all, means))


def _interpolated(line: Matrix) -> Matrix:
    """Return the line with each NaN filled in linearly from its neighbours. A line of only NaN stays as it is."""
    known = np.flatnonzero(~np.isnan(line))
    return np.interp(np.arange(line.size), known, line[known]) if known.size else line
