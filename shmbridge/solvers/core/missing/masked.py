"""A tensor without the entries that a mask hides."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.core.missing.marked import marked_in
from shmbridge.tensor import DensePart, Mask
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.missing import FOLDS, all_missing
from shmbridge.tensor.part import read_only, runs_of

_CHUNK = 1 << 16


def as_observed(tensor: DistributedTensor, asked: Any, loss: Loss) -> tuple[DistributedTensor, Mask]:
    """Without its own missing cells, those that were `asked` for, and those that the loss implies."""
    missing = all_missing(asked, tensor)
    mask = Mask(marked_in(tensor, missing), missing.unlisted or loss.needs_listed_cells)
    if tensor.is_dense and mask.only_listed:
        raise InputError("a dense tensor lists every cell; for unknown ones, write NaN and use `missing='nan'`")
    return masked(tensor, mask) if mask.has_missing else tensor, mask


def masked(tensor: DistributedTensor, mask: Mask) -> DistributedTensor:
    """A share with entries to hide is copied without them, and a block with zeros for them.

    What they hold, even NaN, has no effect.
    """
    team, kept = tensor.team, [_kept(share, mask) for share in tensor.shares]
    copied = sum(share.nbytes for share, keep in zip(tensor.shares, kept, strict=True) if keep is not None)
    copied += sum(block.values.nbytes for block in tensor.blocks)
    require_memory(team, copied, "a copy of the tensor without its missing or held-out entries")
    shares = [share if keep is None else _copy(share, keep) for share, keep in zip(tensor.shares, kept, strict=True)]
    cleared = [_cleared(block, mask) for block in tensor.blocks]
    if not (nnz := sum(team.gather_all(sum(share.nnz for share in shares) + sum(count for _, count in cleared)))):
        raise InputError("there are too few entries to hold some out" if mask.fold else "every stored entry is missing")
    if mask.fold:  # exact counts of its zeros are never needed, only whether there are any
        zeros = -(-tensor.zeros * len(mask.fold.totals) // FOLDS)
    else:
        zeros = 0 if mask.only_listed else tensor.cells - mask.marked.count - nnz
    return replace(
        tensor, nnz=nnz, shares=shares, blocks=[block for block, _ in cleared], mask=mask, observed=nnz + zeros
    )


def _cleared(block: DensePart, mask: Mask) -> tuple[DensePart, int]:
    """And how many of its cells are not hidden."""
    result, count = block, block.nnz
    for run in runs_of(block):
        if (hidden := mask.hides(run.coords)).any():
            result = replace(block, values=block.values.copy(block.order)) if result is block else result
            result.flat[run.start : run.stop][hidden] = 0
            count -= int(hidden.sum())
    return result, count


def _kept(share: Share, mask: Mask) -> NDArray[np.bool_] | None:
    """Of the part's entries, or None for all. Besides its own, a proc needs those in its cells, and one to compare."""
    part, (first, last) = share.part, share.entries
    keep, hides_any = np.zeros(part.nnz, bool), False
    corners = np.array(share.cells)[:, :, None]
    for start in range(0, part.nnz if mask.fold or mask.marked.count else 0, _CHUNK):
        coords = part.coords[:, start : start + _CHUNK].astype(np.int64) - part.base
        hidden = mask.hides(coords)
        hides_any |= bool(hidden.any())
        positions = np.arange(start, start + hidden.size)
        is_needed = (first - 1 <= positions) & (positions < last)
        if share.nnz < part.nnz:
            is_needed |= ((corners[:, 0] <= coords) & (coords < corners[:, 1])).all(axis=0)
        keep[start : start + _CHUNK] = is_needed & ~hidden
    return keep if hides_any else None


def _copy(share: Share, keep: NDArray[np.bool_]) -> Share:
    part, (first, last) = share.part, (int(np.count_nonzero(keep[:end])) for end in share.entries)
    arrays = read_only(np.ascontiguousarray(part.coords.compress(keep, axis=1))), read_only(part.values[keep])
    return replace(share, part=replace(part, coords=arrays[0], values=arrays[1]), entries=(first, last))
