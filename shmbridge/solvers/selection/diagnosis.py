"""The diagnostics of a CP model, as a report holds them."""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.losses import Loss
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.method import Figures
from shmbridge.solvers.selection.account import Account, Accountant
from shmbridge.solvers.selection.core_consistency import core_consistency
from shmbridge.tensor import Model


def diagnosis(
    tensor: DistributedTensor,
    model: Model,
    loss: Loss,
    threads: Threads,
    parameters: float | None = None,
    most_slices: int | None = None,
    most_work: float = math.inf,
) -> Figures:
    """Of proc 0's `model`, in which a prior has left so many `parameters` free. Collective."""
    accountant = Accountant(tensor, model, loss, threads)
    account, team = accountant.account(0), tensor.team
    free = model.rank * (sum(tensor.shape) - len(tensor.shape) + 1) if parameters is None else parameters
    modes = range(len(tensor.shape))
    figures = {
        "explained": account.explained,
        "component_explained": (account.gains / account.of_constant).tolist(),
        "core_consistency": core_consistency(accountant, most_work),
        "noise": account.scatter * math.sqrt(tensor.cells / (tensor.cells - free)) if free < tensor.cells else None,
        "slices": team.on_first(lambda: [_worst_slices(account, mode, most_slices) for mode in modes]),
    }
    return figures | ({} if account.is_whole is None else {"whole_numbers": account.is_whole})


def _worst_slices(account: Account, mode: int, count: int | None) -> dict[str, list[Any]]:
    """A slice of few cells can be far off by chance, so the order also goes by the root of their number."""
    excess, cells = account.by_slice[mode].clip(0), account.cells[mode]
    seen = np.flatnonzero(cells > 0.5)
    residuals = excess[seen] / cells[seen] / (excess.sum() / cells.sum() + 1e-300)
    if account.excess <= account.rounding:  # which says nothing of any slice
        residuals[:] = 1
    order = np.argsort((1 - residuals) * np.sqrt(cells[seen]), kind="stable")[:count]
    return {"positions": seen[order].tolist(), "residuals": residuals[order].round(6).tolist()}
