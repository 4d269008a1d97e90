"""Giving each slice of a mode equal weight: the fit sees a copy in which their root mean squares are 1."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, Fitted, Matrix
from shmbridge.tensor.boxes.tiling import tiles
from shmbridge.tensor.models.fitted import Scale
from shmbridge.tensor.part import read_only, runs_of

BY_COMPONENT = "component_explained", "component_agreement"  # in a report
_TILE_CELLS = 1 << 16


def scale_of(tensor: DistributedTensor, mode: int) -> Scale:
    """Return each slice's root mean square over the cells that count. Collective, for a tensor that has been checked.

    A slice that has none takes its size from the others, so that the model does not depend on the data's units. One of
    zeros gets the least, which keeps its predictions near zero. One that is wholly missing gets the mean.
    """
    require_memory(tensor.team, 64 * tensor.shape[mode], "the sizes of the slices")
    rough = sums_by_slice(tensor, mode, lambda values, _: np.abs(values) / 2**32)  # so that any values can be squared
    rough = np.where(rough > 0, rough, 1)
    squares = sums_by_slice(tensor, mode, lambda values, indices: np.square(values / rough[indices]))
    cells = cells_by_slice(tensor, mode)
    sizes = rough * np.sqrt(squares / cells.clip(1))
    known = sizes[sizes > 0] if sizes.any() else np.ones(1)
    borrowed = np.where(cells > 0, known.min(), known.mean())
    return tensor.team.broadcast(Scale(mode, np.where(sizes > 0, sizes, borrowed)))


def sums_by_slice(tensor: DistributedTensor, mode: int, term: Callable[[Matrix, NDArray[Any]], Matrix]) -> Matrix:
    """Of a `term` of the stored values and their indices in the mode. Collective."""
    sums, others = np.zeros(tensor.shape[mode]), tuple(k for k in range(len(tensor.shape)) if k != mode)
    for piece in _pieces(tensor):
        terms = term(piece.values.astype(float, copy=False), _indices(piece.box, mode))
        sums[piece.box.slices()[mode]] += terms.sum(axis=others)
    for run in (run for share in tensor.shares for run in runs_of(share.part, share.entries)):
        indices = run.coords[mode].astype(np.int64) - run.base
        np.add.at(sums, indices, term(run.values.astype(float, copy=False), indices))
    return tensor.team.sum(sums)


def _pieces(tensor: DistributedTensor) -> Iterator[DensePart]:
    return (block.within(tile) for block in tensor.blocks for tile in tiles(block.box, _TILE_CELLS))


def _indices(box: Box, mode: int) -> NDArray[np.int64]:
    """Along that axis of an array."""
    return np.arange(*box[mode]).reshape([-1 if k == mode else 1 for k in range(len(box))])


def cells_by_slice(tensor: DistributedTensor, mode: int) -> Matrix:
    """Return how many cells of each slice are not missing. Collective."""
    length, mask = tensor.shape[mode], tensor.mask
    if mask and mask.only_listed:
        return sums_by_slice(tensor, mode, lambda values, _: np.ones_like(values))
    cells = np.full(length, float(min(Box.whole(tensor.shape).cells // length, 1e300)))
    if mask:
        cells -= tensor.team.sum(np.bincount(mask.marked.own_cells[mode], minlength=length).astype(float))
        cells -= np.bincount(mask.marked.cells[mode], minlength=length)
        for box in mask.marked.boxes:
            cells[slice(*box[mode])] -= box.cells / max(box.lengths[mode], 1)
    return cells


def divided(tensor: DistributedTensor, scale: Scale, dtype: str = "float64") -> DistributedTensor:
    """With a private copy of its values. Collective."""
    size = sum(8 * share.nnz for share in tensor.shares) + sum(b.nnz * np.dtype(dtype).itemsize for b in tensor.blocks)
    require_memory(tensor.team, size, "a scaled copy of the tensor's values")
    blocks = [DensePart(np.empty(block.box.lengths, dtype, block.order), block.box) for block in tensor.blocks]
    for block, copy in zip(tensor.blocks, blocks, strict=True):
        np.divide(block.values, scale.sizes[_indices(block.box, scale.mode)], out=copy.values, casting="same_kind")
    blocks = [replace(block, values=read_only(block.values)) for block in blocks]
    return replace(tensor, shares=[_divided(share, scale) for share in tensor.shares], blocks=blocks, scale=scale)


def _divided(share: Share, scale: Scale) -> Share:
    """The values of the part's other entries are never read, and take no memory."""
    values = np.zeros(share.part.nnz)
    for run in runs_of(share.part, share.entries):
        values[run.start : run.stop] = run.values / scale.sizes[run.coords[scale.mode].astype(np.int64) - run.base]
    return replace(share, part=replace(share.part, values=read_only(values)))


def guess_divided(guess: Fitted, scale: Scale, team: Team) -> Fitted:
    """Return the guess for the tensor whose slices have been divided by `scale`."""
    if not isinstance(guess, Striped):
        if team.proc != 0:  # which alone holds the factors
            return guess
        factors = list(guess.factors)
        factors[scale.mode] = factors[scale.mode] / scale.sizes[:, None]
        return guess.with_factors(factors)
    stripes = list(guess.stripes)
    stripes[scale.mode] = stripes[scale.mode] / _own_sizes(scale, guess.team)
    return Striped(guess.team, guess.shape, guess.weights, stripes)


def multiplied_back(model: Fitted, scale: Scale, team: Team) -> Fitted:
    """The model of the data as they are, with the `scale` in its report. Collective."""
    report = model.report | {"scale": scale.as_data()}
    if isinstance(model, Striped):
        model, order = _cp_multiplied_back(model, scale)
        report |= {key: np.array(report[key])[order].tolist() for key in BY_COMPONENT if key in report}
    elif team.proc == 0:
        sizes = scale.sizes[:, None]
        model = model.with_factors([f * sizes if k == scale.mode else f for k, f in enumerate(model.factors)])
    model.report = report
    return model


def _cp_multiplied_back(model: Striped, scale: Scale) -> tuple[Fitted, NDArray[np.intp]]:
    """In the standard form, and the new order of its components."""
    largest, mode = float(scale.sizes.max()), scale.mode
    sizes = _own_sizes(scale, model.team) / largest
    stripes, variances = ([each.copy() for each in some] for some in (model.stripes, model.variance_stripes))
    stripes[mode] *= sizes
    for variance in variances[mode : mode + 1]:
        variance *= sizes**2
    squares = model.team.broadcast(model.team.sum(np.square(stripes[mode]).sum(axis=0)))
    order = np.argsort(-model.weights * np.sqrt(squares), kind="stable")
    return Striped.standard(model.team, model.shape, model.weights * largest, stripes, variances), order


def _own_sizes(scale: Scale, team: Team) -> Matrix:
    return scale.sizes[slice(*stripe_of(scale.sizes.size, team)), None]
