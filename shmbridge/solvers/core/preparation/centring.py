"""Taking out of each fiber along one mode its mean. With missing cells, those offsets are fitted with the model."""

from collections.abc import Iterator, Sequence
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

MOST_CELLS = 1 << 24  # of a sparse tensor, whose zeros centring fills in
ROUNDING = 4 * float(np.finfo(np.float64).eps)  # of an offset: a value that is no further from it is the same


def as_dense(tensor: DistributedTensor, asked: Any) -> tuple[DistributedTensor, Any]:
    """A sparse one in slabs, with the setting for missing cells that means the same. Collective."""
    if tensor.is_dense:
        return tensor, asked
    if (whole := Box.whole(tensor.shape)).cells > MOST_CELLS:
        raise InputError(
            f"`center` fills in a sparse tensor's zeros, so it takes up to {MOST_CELLS:,} cells; "
            f"this one is {format_shape(tensor.shape)}"
        )
    team, missing = tensor.team, all_missing(asked, tensor)
    require_memory(team, 32 * whole.cells, "the centred tensor")
    own = np.zeros((2, *tensor.shape))
    for run in tensor.runs():
        cells = tuple(run.coords.astype(np.int64) - run.base)
        own[0][cells], own[1][cells] = run.values, 1
    (values, is_listed), box = team.sum(own), whole.slab(team.proc, team.proc + 1, team.size)
    values = np.where((is_listed > 0) | (not missing.unlisted), values, np.nan)[box.slices()]
    blocks = [DensePart(read_only(values.copy()), box)] if box.cells else []
    dense = DistributedTensor(team, tensor.shape, whole.cells, [whole], [], blocks, True)
    return dense, Missing(missing.cells, missing.boxes, nan=missing.unlisted)


class Centring:
    """Of a dense tensor that has zeros in its hidden cells. Every call is collective."""

    def __init__(self, tensor: DistributedTensor, mode: int, smooth_modes: Sequence[int]) -> None:
        self._smooth_modes = smooth_modes
        self._tensor, self._mode, self._shape = tensor, mode, Box.whole(tensor.shape).narrowed(mode, 0, 1).lengths
        require_memory(
            tensor.team, 48 * np.prod(self._shape, dtype=float) + 9 * sum(b.nnz for b in tensor.blocks), "centring"
        )
        self._hidden = list(map(self._hidden_in, tensor.blocks))
        self._counts = tensor.shape[mode] - self._across(self._hidden)
        # The rounding of a sum grows with its length. A second sum, of what the first leaves, takes that back.
        self._rough_means = self._across(tensor.blocks) / self._counts.clip(1)
        self._sums = self._across(self._less(self._rough_means))
        self.offsets = self._means(self._sums)

    @property
    def is_exact(self) -> bool:
        """Whether every fiber is known whole, or not at all."""
        return bool(np.isin(self._counts, (0, self._tensor.shape[self._mode])).all())

    def centred(self) -> DistributedTensor:
        """Return the tensor less its offsets. What is only their rounding is zero, or scaling would magnify it."""
        blocks = []
        for block in self._less(self.offsets):
            rounding = ROUNDING * np.abs(self.offsets[self._fibers(block.box)])
            block.values[(-rounding <= block.values) & (block.values <= rounding)] = 0
            blocks.append(DensePart(read_only(block.values), block.box))
        if not self._tensor.team.any(any(block.values.any() for block in blocks)):
            raise InputError("the tensor does not vary across the mode of `center`, so there is nothing left to fit")
        return replace(self._tensor, blocks=blocks)

    def _less(self, offsets: Matrix) -> Iterator[DensePart]:
        """Yield a copy of each block less the `offsets`, with zeros in its hidden cells."""
        for block, hidden in zip(self._tensor.blocks, self._hidden, strict=True):
            values = np.subtract(block.values, offsets[self._fibers(block.box)], order=block.order)
            values[hidden.values] = 0
            yield DensePart(values, block.box)

    def refine(self, model: Model) -> float:
        """The hidden cells count as the centred `model` has them. Returns the move, over the size of the model."""
        factors = [f - f.mean(axis=0) * (mode == self._mode) for mode, f in enumerate(model.factors)]
        centred, pieces = Model(model.weights, factors), in_pieces(self._hidden)
        unseen = self._across(DensePart(centred[piece.box.slices()] * piece.values, piece.box) for piece in pieces)
        before, self.offsets = self.offsets, self._means(self._sums + unseen)
        size = float(np.abs(model.weights).max()) or 1.0
        return float(np.linalg.norm(np.sqrt(self._counts) * ((self.offsets - before) / size)))

    def _hidden_in(self, block: DensePart) -> DensePart:
        hidden, mask = DensePart(np.zeros(block.box.lengths, bool, block.order), block.box), self._tensor.mask
        for run in runs_of(block) if mask else ():
            hidden.flat[run.start : run.stop] = mask and mask.hides(run.coords)
        return hidden

    def _fibers(self, box: Box) -> tuple[slice, ...]:
        return box.narrowed(self._mode, 0, 1).slices()

    def _across(self, blocks: Any) -> Matrix:
        sums = np.zeros(self._shape)
        for block in blocks:
            sums[self._fibers(block.box)] += block.values.sum(self._mode, float, keepdims=True)
        return self._tensor.team.broadcast(self._tensor.team.sum(sums))

    def _means(self, sums: Matrix) -> Matrix:
        """Return each fiber's mean, from the `sums` of its values less its rough mean.

        A fiber with no known cell gets a line between its neighbours in a smooth mode, or else the mean of all.
        """
        means = self._rough_means + sums / self._counts.clip(1)
        mean_of_all = np.average(means, weights=self._counts)
        means[self._counts == 0] = np.nan
        for mode in self._smooth_modes if not self._counts.all() else ():
            means = np.apply_along_axis(_bridged, mode, means)
        return np.asarray(np.where(np.isnan(means), mean_of_all, means))


def _bridged(line: Matrix) -> Matrix:
    known = np.flatnonzero(~np.isnan(line))
    return np.interp(np.arange(line.size), known, line[known]) if known.size else line
