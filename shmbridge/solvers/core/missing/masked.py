"""This module removes the entries that a mask hides from a tensor: the missing ones, and any that are held out."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.core.missing.marked import marked_in
from shmbridge.solvers.core.missing.weights import check_weights, with_weights_summed
from shmbridge.tensor import DensePart, Mask
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.missing import FOLDS, all_missing
from shmbridge.tensor.part import runs_of

_CHUNK = 1 << 16  # entries at a time, so that temporaries stay small


def as_observed(tensor: DistributedTensor, asked: Any, loss: Loss) -> tuple[DistributedTensor, Mask]:
    """Return the tensor without its missing cells, and the mask that hides them. Collective.

    A cell is missing if the tensor itself says so, if the setting `missing` that was `asked` for does, if its
    weight is 0, or if it is unlisted and the loss takes only listed cells.
    """
    check_weights(tensor)
    missing = all_missing(asked, tensor)
    mask = Mask(marked_in(tensor, missing), only_listed=missing.unlisted or loss.needs_listed_cells)
    if tensor.is_dense and mask.only_listed:
        raise InputError("a dense tensor lists every cell; for unknown ones, write NaN and use `missing='nan'`")
    observed = masked(tensor, mask) if mask.has_missing else with_weights_summed(tensor)
    return observed, mask


def masked(tensor: DistributedTensor, mask: Mask) -> DistributedTensor:
    """Return the tensor as a fit under this mask sees it. Collective.

    A sparse share with entries to hide is copied without them, and a dense block is copied with zeros in their place,
    as values and as weights. So what the hidden cells hold has no effect, even if it is NaN.
    """
    team = tensor.team
    selections = [(share, _entries_to_keep(share, mask)) for share in tensor.shares]
    copied_bytes = sum(share.nbytes for share, keep in selections if keep is not None)
    copied_bytes += sum(array.nbytes for block in tensor.blocks for array in _arrays_of(block).values())
    copied_bytes += max((block.nnz for block in tensor.blocks), default=0)  # for the marks of one block at a time
    require_memory(team, copied_bytes, "a copy of the tensor without its missing or held-out entries")

    shares = [share if keep is None else _with_only(share, keep) for share, keep in selections]
    own_nnz = sum(share.nnz for share in shares)
    blocks = []
    for block in tensor.blocks:
        cleared, visible_cells = _with_hidden_cleared(block, mask)
        blocks.append(cleared)
        own_nnz += visible_cells
    nnz = sum(team.gather_all(own_nnz))
    if not nnz:
        raise InputError("there are too few entries to hold some out" if mask.fold else "every stored entry is missing")

    if mask.fold:  # the fold's share of the zeros, rounded up: only whether there are any must be exact
        zeros = -(-tensor.unstored_count * len(mask.fold.totals) // FOLDS)
    elif mask.only_listed:
        zeros = 0
    else:
        zeros = tensor.cells - mask.marked.count - nnz
    return with_weights_summed(replace(tensor, nnz=nnz, shares=shares, blocks=blocks, mask=mask, observed=nnz + zeros))


def hidden_in(block: DensePart, mask: Mask) -> NDArray[np.bool_]:
    """Mark the cells of a contiguous block that the mask hides, in an array like its values."""
    hidden = np.empty(block.nnz, bool)
    for run in runs_of(block):
        hidden[run.start : run.stop] = mask.hides(run.coords)
    return hidden.reshape(block.box.lengths, order=block.order)


def _with_hidden_cleared(block: DensePart, mask: Mask) -> tuple[DensePart, int]:
    """Return the block with zeros in its hidden cells, copied only if it has any, and how many are not hidden."""
    hidden = hidden_in(block, mask)
    count = int(np.count_nonzero(hidden))
    if count:
        copies: dict[str, Any] = {name: array.copy(block.order) for name, array in _arrays_of(block).items()}
        for copy in copies.values():
            np.copyto(copy, 0, where=hidden)
        block = replace(block, **copies)
    return block, block.nnz - count


def _arrays_of(block: DensePart) -> dict[str, NDArray[Any]]:
    """Return the block's values and any weights, by the names of their fields."""
    return {"values": block.values} | ({} if block.cell_weights is None else {"cell_weights": block.cell_weights})


def _entries_to_keep(share: Share, mask: Mask) -> NDArray[np.bool_] | None:
    """Mark the entries of the share's part that this proc's copy needs. Return None if the mask hides none of the part.

    Besides its own entries, a proc needs those within the share's `cells`, to tell them from zeros. It also needs the
    entry just before its own, to check the order and to find a duplicate there.
    """
    if not (mask.fold or mask.marked.count):
        return None
    part = share.part
    first, last = share.entries
    lowest = np.array(share.cells.starts)[:, None]
    limits = np.array(share.cells.stops)[:, None]
    keep = np.zeros(part.nnz, bool)
    hides_any = False
    for start in range(0, part.nnz, _CHUNK):
        coords = part.coords[:, start : start + _CHUNK].astype(np.int64) - part.base
        hidden = mask.hides(coords)
        hides_any |= bool(hidden.any())
        positions = np.arange(start, start + hidden.size)
        is_needed = (first - 1 <= positions) & (positions < last)
        if share.nnz < part.nnz:
            is_needed |= ((lowest <= coords) & (coords < limits)).all(axis=0)
        keep[start : start + _CHUNK] = is_needed & ~hidden
    return keep if hides_any else None


def _with_only(share: Share, keep: NDArray[np.bool_]) -> Share:
    """Return the share on a copy of its part that has only the entries marked in `keep`."""
    first, last = share.entries
    entries = int(np.count_nonzero(keep[:first])), int(np.count_nonzero(keep[:last]))
    return replace(share, part=share.part.copy_of(np.flatnonzero(keep)), entries=entries)
