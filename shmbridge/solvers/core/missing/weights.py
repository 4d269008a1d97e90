"""This module checks a distributed tensor's cell weights, and makes the forms of the tensor that leave them aside."""

from dataclasses import replace

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.tensor import DensePart
from shmbridge.tensor.cell_weights import WIDEST_WEIGHT, check_cell_weights
from shmbridge.tensor.part import read_only


def check_weights(tensor: DistributedTensor) -> None:
    """Refuse weights that are not valid, since a producer may have written anything. Collective."""
    if not tensor.has_weights:
        return
    with tensor.team.together():
        for run in tensor.runs():
            assert run.weights is not None
            check_cell_weights(run.weights)


def with_weights_summed(tensor: DistributedTensor) -> DistributedTensor:
    """Return the tensor with its `sum_of_weights`. Hidden cells must have lost their weights already. Collective."""
    if not tensor.has_weights:
        return tensor
    own = sum(float(run.weights.sum()) for run in tensor.runs() if run.weights is not None)
    tensor = replace(tensor, sum_of_weights=sum(tensor.team.gather_all(own)))
    if tensor.mean_weight < 1 / WIDEST_WEIGHT:
        raise InputError(f"the cell weights must average {1 / WIDEST_WEIGHT:g} or more, found {tensor.mean_weight:g}")
    return tensor


def without_weights(tensor: DistributedTensor) -> DistributedTensor:
    """Return the tensor in which each cell that is not hidden counts once. It shares the arrays."""
    shares = [replace(share, part=replace(share.part, cell_weights=None)) for share in tensor.shares]
    blocks = [replace(block, cell_weights=None) for block in tensor.blocks]
    return replace(tensor, shares=shares, blocks=blocks, has_weights=False, sum_of_weights=None)


def times_weights(tensor: DistributedTensor) -> DistributedTensor:
    """Return a tensor without weights whose values are w x, in a private copy. Collective."""
    entries = sum(share.nnz for share in tensor.shares) + sum(block.nnz for block in tensor.blocks)
    require_memory(tensor.team, 8 * entries, "the tensor's values times their weights")
    shares = [_share_times_weights(share) for share in tensor.shares]
    blocks = [_block_times_weights(block) for block in tensor.blocks]
    return without_weights(replace(tensor, shares=shares, blocks=blocks))


def _share_times_weights(share: Share) -> Share:
    part = share.part
    assert part.cell_weights is not None
    own = slice(*share.entries)
    values = np.zeros(part.nnz)  # Other procs' entries in it are never touched, and so take no memory.
    np.multiply(part.values[own], part.cell_weights[own], out=values[own], dtype=float)
    return replace(share, part=replace(part, values=read_only(values)))


def _block_times_weights(block: DensePart) -> DensePart:
    assert block.cell_weights is not None
    values = np.multiply(block.values, block.cell_weights, dtype=float, order=block.order)
    return DensePart(read_only(values), block.box)
