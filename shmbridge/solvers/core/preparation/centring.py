"""This module centres a tensor across one mode: it subtracts an offset from each fiber along that mode.

If all cells are known, a fiber's offset is its mean. With missing cells, the mean of the known ones is biased. The
offsets are then fitted in turn with the model, which stands in for the missing cells.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Box, DensePart, Matrix, Missing, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.dense import in_pieces
from shmbridge.tensor.missing import all_missing
from shmbridge.tensor.part import read_only, runs_of

MOST_CELLS_TO_FILL = 1 << 24  # of a sparse tensor that is made dense, which every proc then holds whole for a moment
BYTES_TO_FILL_CELL = 32  # its value and its flag, before and after they are summed over the procs
BYTES_PER_FIBER = 48  # six arrays with a number for each fiber
BYTES_PER_CELL = 9  # the centred value, and whether the cell is missing
ROUNDING = 4 * float(np.finfo(np.float64).eps)  # relative to an offset: a value that is no further from it equals it


def as_dense(tensor: DistributedTensor, asked: Any) -> tuple[DistributedTensor, Any]:
    """Return the tensor as a dense one, and the setting `missing` that means for it what `asked` did. Collective.

    Each proc gets one slab of a sparse tensor. Its unlisted cells become zeros, or NaN if they are missing.
    """
    if tensor.is_dense:
        return tensor, asked
    whole = Box.whole(tensor.shape)
    if whole.cells > MOST_CELLS_TO_FILL:
        raise InputError(
            f"`center` fills in a sparse tensor's zeros, so it takes up to {MOST_CELLS_TO_FILL:,} cells; "
            f"this one is {format_shape(tensor.shape)}"
        )
    team = tensor.team
    missing = all_missing(asked, tensor)
    require_memory(team, BYTES_TO_FILL_CELL * whole.cells, "the centred tensor")
    own = np.zeros((2, *tensor.shape))  # one array, so that one sum serves both
    own_values, own_listed = own[0], own[1]
    for run in tensor.runs():
        cells = tuple(run.coords.astype(np.int64) - run.base)
        own_values[cells] = run.values
        own_listed[cells] = 1
    values, listed = team.sum(own)
    if missing.unlisted:
        values = np.where(listed > 0, values, np.nan)
    box = whole.slab(team.proc, team.proc + 1, team.size)
    blocks = [DensePart(read_only(values[box.slices()].copy()), box)] if box.cells else []
    dense = DistributedTensor(team, tensor.shape, whole.cells, boxes=[whole], shares=[], blocks=blocks, is_dense=True)
    return dense, Missing(missing.cells, missing.boxes, nan=missing.unlisted)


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
        self._missing = [self._missing_in(block) for block in tensor.blocks]
        self._known_counts = tensor.shape[mode] - self._fiber_sums(self._missing)
        # The rounding of a sum grows with its length. A second sum, of what the first leaves, takes that back.
        self._rough_means = self._fiber_sums(tensor.blocks) / self._known_counts.clip(1)
        self._remainders = self._fiber_sums(self._minus(self._rough_means))
        self.offsets = self._offsets_from(self._remainders)

    @property
    def is_exact(self) -> bool:
        """Return whether the first offsets are final, which they are if each fiber is known whole or not at all."""
        return bool(np.isin(self._known_counts, (0, self._tensor.shape[self._mode])).all())

    def centred(self) -> DistributedTensor:
        """Return the tensor minus its offsets. What is only their rounding is zero, or scaling would magnify it."""
        blocks = []
        for block in self._minus(self.offsets):
            rounding = ROUNDING * np.abs(self.offsets[self._fibers_of(block.box)])
            block.values[(-rounding <= block.values) & (block.values <= rounding)] = 0
            blocks.append(DensePart(read_only(block.values), block.box))
        if not self._tensor.team.any(any(block.values.any() for block in blocks)):
            raise InputError("the tensor does not vary across the mode of `center`, so there is nothing left to fit")
        return replace(self._tensor, blocks=blocks)

    def refine(self, model: Model) -> float:
        """Fit the offsets again, given a `model` of the centred data. Return how far they moved.

        The model is centred first, so that each of its fibers m sums to zero. For a fiber x with n known cells,

            offset = Σ_known (x - m) / n = (Σ_known x + Σ_missing m) / n.

        The move is the norm of the change over the known cells, divided by the model's largest weight.
        """
        factors = list(model.factors)
        factors[self._mode] = factors[self._mode] - factors[self._mode].mean(axis=0)
        centred_model = Model(model.weights, factors)
        model_where_missing = (
            DensePart(centred_model[piece.box.slices()] * piece.values, piece.box) for piece in in_pieces(self._missing)
        )
        before = self.offsets
        self.offsets = self._offsets_from(self._remainders + self._fiber_sums(model_where_missing))
        largest_weight = float(np.abs(model.weights).max()) or 1.0
        return float(np.linalg.norm(np.sqrt(self._known_counts) * ((self.offsets - before) / largest_weight)))

    def _minus(self, offsets: Matrix) -> Iterator[DensePart]:
        """Yield a copy of each block minus the `offsets`, with zeros in its missing cells."""
        for block, missing in zip(self._tensor.blocks, self._missing, strict=True):
            values = np.subtract(block.values, offsets[self._fibers_of(block.box)], order=block.order)
            values[missing.values] = 0
            yield DensePart(values, block.box)

    def _missing_in(self, block: DensePart) -> DensePart:
        """Return a block like this one that is true in the missing cells."""
        missing = DensePart(np.zeros(block.box.lengths, bool, block.order), block.box)
        mask = self._tensor.mask
        if mask:
            for run in runs_of(block):
                missing.flat[run.start : run.stop] = mask.hides(run.coords)
        return missing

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
        means = self._rough_means + remainders / counts.clip(1)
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
