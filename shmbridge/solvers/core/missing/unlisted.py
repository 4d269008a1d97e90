"""The refusal to guess whether a table's cells without rows are zeros or unknown."""

import logging
from typing import Any

import numpy as np

from shmbridge.errors import InputError, spelled
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Box
from shmbridge.tensor.losses import REAL, Loss
from shmbridge.tensor.missing import Marked, Unlisted, all_missing

log = logging.getLogger(__name__)


def refuse_doubtful_zeros(tensor: DistributedTensor, asked: Any, loss: Loss, takes_missing: bool = True) -> None:
    """Refuse to fit zeros that lie far outside the listed values, unless `missing` has said which is meant.

    A loss for counts expects zeros, and gets a warning. Collective.
    """
    if tensor.own_missing.unlisted != Unlisted.IN_DOUBT or asked == "none":
        return
    missing = all_missing(asked, tensor)
    if missing.unlisted or loss.needs_listed_cells:
        return
    marked = Marked(missing, tensor.shape)
    runs = tensor.runs() if marked.count else []
    hidden = sum(np.count_nonzero(marked.contains(run.coords.astype(np.int64) - run.base)) for run in runs)
    observed = tensor.nnz - sum(tensor.team.gather_all(int(hidden)))
    cells = Box.whole(tensor.shape).cells
    zeros = cells - marked.count - observed
    if not zeros:
        return
    if marked.count:  # which the word "none" would turn into zeros too
        cures = f"Read it with {spelled('aggregate', 'mean')}", spelled("aggregate", "sum")
    else:
        cures = f"Use {spelled('missing', 'unlisted')}", spelled("missing", "none")
    limit = "" if takes_missing else " (only a whole CP fit can leave them out)"
    message = (
        f"the table has no row for {zeros:,} of its {cells:,} cells, and zero lies far outside its values. "
        f"{cures[0]} if those cells are unknown{limit}, or {cures[1]} if they are zeros"
    )
    if loss.domain == REAL:
        raise InputError(message)
    if tensor.team.proc == 0:
        log.warning("%s, as this fit takes them to be", message)
