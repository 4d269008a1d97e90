"""This module refuses to guess whether the cells for which a table has no row are zeros or unknown."""

import logging
from typing import Any

import numpy as np

from shmbridge.errors import InputError, as_keyword
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Box
from shmbridge.tensor.losses import REAL, Loss
from shmbridge.tensor.missing import Marked, Unlisted, all_missing

log = logging.getLogger(__name__)


def refuse_doubtful_zeros(tensor: DistributedTensor, asked: Any, loss: Loss, can_leave_out: bool = True) -> None:
    """Refuse to fit unlisted cells as zeros if zero lies far outside the listed values. Collective.

    There is no doubt if the setting `missing`, which is `asked`, says what is meant. A loss for counts expects zeros,
    so it gets only a warning. `can_leave_out` says whether the method could leave the cells out, for the message.
    """
    if tensor.own_missing.unlisted != Unlisted.IN_DOUBT or asked == "none":
        return
    missing = all_missing(asked, tensor)
    if missing.unlisted or loss.needs_listed_cells:
        return
    marked = Marked(missing, tensor.shape)
    observed = tensor.nnz - _count_marked_entries(tensor, marked)
    cells = Box.whole(tensor.shape).cells
    zeros = cells - marked.count - observed
    if not zeros:
        return
    if marked.count:  # the setting "none" would turn the marked cells into zeros too
        if_unknown = f"Read it with {as_keyword('aggregate', 'mean')}"
        if_zeros = as_keyword("aggregate", "sum")
    else:
        if_unknown = f"Use {as_keyword('missing', 'unlisted')}"
        if_zeros = as_keyword("missing", "none")
    limit = "" if can_leave_out else " (only a whole fit can leave them out)"
    message = (
        f"the table has no row for {zeros:,} of its {cells:,} cells, and zero lies far outside its values. "
        f"{if_unknown} if those cells are unknown{limit}, or {if_zeros} if they are zeros"
    )
    if loss.domain == REAL:
        raise InputError(message)
    if tensor.team.proc == 0:
        log.warning("%s, as this fit takes them to be", message)


def _count_marked_entries(tensor: DistributedTensor, marked: Marked) -> int:
    """Count the stored entries of all procs that lie in marked cells. Collective."""
    own = 0
    if marked.count:
        for run in tensor.runs():
            own += int(np.count_nonzero(marked.contains(run.coords.astype(np.int64) - run.base)))
    return sum(tensor.team.gather_all(own))
