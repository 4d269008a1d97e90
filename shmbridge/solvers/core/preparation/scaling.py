"""This module gives each slice of one mode equal weight in a fit.

The solver sees a copy of the tensor in which each slice is divided by its size, which is its root mean square. The
rows of that mode's factor are multiplied by the sizes afterwards, so the result is a model of the data as they are.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, Fitted, Matrix, Shape
from shmbridge.tensor.boxes.tiling import tiles
from shmbridge.tensor.models.cp import reordered
from shmbridge.tensor.models.fitted import Scale
from shmbridge.tensor.part import read_only, runs_of

BYTES_PER_SLICE = 64  # eight arrays with a number for each slice
SUM_HEADROOM = 2**32  # magnitudes are divided by this before they are summed, so that the sum cannot overflow
MOST_COUNTED_CELLS = 1e300  # of a slice; a huge sparse tensor can have more than a float holds
_TILE_CELLS = 1 << 16  # of a dense block at a time, so that temporaries stay small


def scale_of(tensor: DistributedTensor, mode: int) -> Scale:
    """Return each slice's root mean square over the cells that count. Collective, for a tensor that has been checked.

    A slice without a size of its own borrows one, so that the model does not depend on the data's units. A slice of
    zeros gets the least size, which keeps its predictions near zero. A slice that is wholly missing gets the mean size.
    """
    require_memory(tensor.team, BYTES_PER_SLICE * tensor.shape[mode], "the sizes of the slices")
    # The values are squared in a unit that suits their slice, so that no square overflows or vanishes.
    units = sums_by_slice(tensor, mode, lambda values, _: np.abs(values) / SUM_HEADROOM)
    units = np.where(units > 0, units, 1)
    squares = sums_by_slice(tensor, mode, lambda values, indices: np.square(values / units[indices]))
    cells = cells_by_slice(tensor, mode)
    sizes = units * np.sqrt(squares / cells.clip(1))
    known = sizes[sizes > 0] if sizes.any() else np.ones(1)
    borrowed = np.where(cells > 0, known.min(), known.mean())
    return tensor.team.broadcast(Scale(mode, np.where(sizes > 0, sizes, borrowed)))


def sums_by_slice(tensor: DistributedTensor, mode: int, term: Callable[[Matrix, NDArray[Any]], Matrix]) -> Matrix:
    """Return the sum of ``term(values, indices)`` over the stored entries of each slice of the mode. Collective.

    `term` gets an array of values, and their indices in the mode as an array that broadcasts against it.
    """
    sums = np.zeros(tensor.shape[mode])
    other_modes = tuple(other for other in range(len(tensor.shape)) if other != mode)
    for block in tensor.blocks:
        for tile in tiles(block.box, _TILE_CELLS):
            terms = term(block.within(tile).values.astype(float, copy=False), _indices_along(tile, mode))
            sums[tile.slices()[mode]] += terms.sum(axis=other_modes)
    for share in tensor.shares:
        for run in runs_of(share.part, share.entries):
            indices = run.coords[mode].astype(np.int64) - run.base
            np.add.at(sums, indices, term(run.values.astype(float, copy=False), indices))
    return tensor.team.sum(sums)


def _indices_along(box: Box, mode: int) -> NDArray[np.int64]:
    """Return the box's indices in one mode, shaped to broadcast against an array of the box's cells."""
    shape = [-1 if axis == mode else 1 for axis in range(len(box))]
    return np.arange(*box[mode]).reshape(shape)


def counted_cells_in_slice(shape: Shape, mode: int) -> float:
    """Return how many cells a whole slice has, as far as they are counted."""
    return float(min(Box.whole(shape).cells // shape[mode], MOST_COUNTED_CELLS))


def cells_by_slice(tensor: DistributedTensor, mode: int) -> Matrix:
    """Return how many cells of each slice are not missing. Collective."""
    length = tensor.shape[mode]
    mask = tensor.mask
    if mask and mask.only_listed:
        return sums_by_slice(tensor, mode, lambda values, _: np.ones_like(values))
    cells = np.full(length, counted_cells_in_slice(tensor.shape, mode))
    if mask:
        marked = mask.marked
        cells -= tensor.team.sum(np.bincount(marked.own_cells[mode], minlength=length).astype(float))
        cells -= np.bincount(marked.cells[mode], minlength=length)  # every proc knows these, and the boxes
        for box in marked.boxes:
            cells[slice(*box[mode])] -= box.cells / max(box.lengths[mode], 1)
    return cells


def weights_by_slice(tensor: DistributedTensor, mode: int, cells: Matrix) -> Matrix:
    """Return how many times the cells of each slice count together. `cells` is from `cells_by_slice`. Collective."""
    if not tensor.has_weights:
        return cells
    stored = np.zeros((2, tensor.shape[mode]))  # the number of the entries that count, and their weight
    for run in tensor.runs():
        assert run.weights is not None
        indices = run.coords[mode].astype(np.int64) - run.base
        np.add.at(stored[0], indices, run.weights > 0)
        np.add.at(stored[1], indices, run.weights)
    entries, weights = tensor.team.sum(stored)
    return np.asarray(weights + (cells - entries if tensor.unstored_count else 0))


def divided(tensor: DistributedTensor, scale: Scale, dtype: str = "float64") -> DistributedTensor:
    """Return the tensor with each slice divided by its size, in a private copy of the values. Collective.

    Dense blocks are copied as `dtype`, and nonzeros as float64.
    """
    sparse_bytes = 8 * sum(share.nnz for share in tensor.shares)
    dense_bytes = np.dtype(dtype).itemsize * sum(block.nnz for block in tensor.blocks)
    require_memory(tensor.team, sparse_bytes + dense_bytes, "a scaled copy of the tensor's values")
    blocks = [_block_divided(block, scale, dtype) for block in tensor.blocks]
    shares = [_share_divided(share, scale) for share in tensor.shares]
    return replace(tensor, shares=shares, blocks=blocks, scale=scale)


def _block_divided(block: DensePart, scale: Scale, dtype: str) -> DensePart:
    values = np.empty(block.box.lengths, dtype, block.order)
    np.divide(block.values, scale.sizes[_indices_along(block.box, scale.mode)], out=values, casting="same_kind")
    return replace(block, values=read_only(values))


def _share_divided(share: Share, scale: Scale) -> Share:
    # The array is as long as the whole part. Other procs' entries in it are never touched, and so take no memory.
    values = np.zeros(share.part.nnz)
    for run in runs_of(share.part, share.entries):
        indices = run.coords[scale.mode].astype(np.int64) - run.base
        values[run.start : run.stop] = run.values / scale.sizes[indices]
    return replace(share, part=replace(share.part, values=read_only(values)))


def guess_divided(guess: Fitted, scale: Scale, team: Team) -> Fitted:
    """Turn a guess for the data into one for the tensor whose slices have been divided by `scale`."""
    if isinstance(guess, Striped):
        stripes = list(guess.stripes)
        stripes[scale.mode] = stripes[scale.mode] / _sizes_of_stripe(scale, guess.team)
        return Striped(guess.team, guess.shape, guess.weights, stripes)
    if team.proc != 0:  # only proc 0 holds the factors
        return guess
    factors = list(guess.factors)
    factors[scale.mode] = factors[scale.mode] / scale.sizes[:, None]
    return guess.with_factors(factors)


def multiplied_back(model: Fitted, scale: Scale, team: Team) -> Fitted:
    """Turn a model of the scaled tensor into one of the data, with the `scale` in its report. Collective."""
    report = model.report | {"scale": scale.as_data()}
    if isinstance(model, Striped):
        model = _cp_multiplied_back(model, scale)
        report = reordered(report, model.origins)
    elif team.proc == 0:
        factors = list(model.factors)
        factors[scale.mode] = factors[scale.mode] * scale.sizes[:, None]
        model = model.with_factors(factors)
    model.report = report
    return model


def _cp_multiplied_back(model: Striped, scale: Scale) -> Striped:
    """Return the CP model of the data in the standard form.

    The weights change, and so the order of the components may too.
    """
    mode = scale.mode
    largest = float(scale.sizes.max())  # this goes into the weights, so that the rows can still be squared
    sizes = _sizes_of_stripe(scale, model.team) / largest
    stripes = [stripe.copy() for stripe in model.stripes]
    variances = [stripe.copy() for stripe in model.variance_stripes]
    stripes[mode] *= sizes
    if variances:
        variances[mode] *= sizes**2
    result = Striped.standard(model.team, model.shape, model.weights * largest, stripes, variances)
    result.noise_stripes = model.noise_stripes  # these are ratios, on top of which a prediction applies the sizes
    result.gaps = model.gaps
    return result


def _sizes_of_stripe(scale: Scale, team: Team) -> Matrix:
    """Return the sizes of the slices in this proc's stripe, as a column."""
    start, stop = stripe_of(scale.sizes.size, team)
    return scale.sizes[start:stop, None]
