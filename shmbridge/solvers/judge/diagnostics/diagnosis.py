"""The diagnostics of a CP model, as a report holds them."""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.solvers.core.task.method import Figures
from shmbridge.solvers.judge.diagnostics.account import Account, Accountant
from shmbridge.solvers.judge.diagnostics.spare_components import spare_signs
from shmbridge.tensor.losses import Loss


class LastPass:
    """One pass over the data with a finished model. Every call is collective."""

    def __init__(self, tensor: DistributedTensor, model: Striped, loss: Loss, threads: Threads) -> None:
        self._tensor = tensor
        self._model = model
        self._accountant = Accountant(tensor, model, loss, threads)
        self._account = self._accountant.account()

    def figure(self, name: str) -> Figures:
        """Return the model's `fit` or its `loss`, or nothing if the pass only estimates that."""
        if not self._accountant.cells.is_exact:
            return {}
        return {name: self._account.fit if name == "fit" else self._account.loss}

    def noise(self, parameters: float | None = None) -> Figures:
        """Return the noise level, for a fit whose prior has left so many `parameters` free, or else all."""
        shape, cells, account = self._tensor.shape, self._tensor.cells, self._account
        free = self._model.rank * (sum(shape) - len(shape) + 1) if parameters is None else parameters
        figures = {"noise": account.noise * math.sqrt(cells / (cells - free)) if free < cells else None}
        if not self._accountant.loss.is_least_squares:  # whose fit says the same
            figures["misfit"] = math.sqrt(account.excess / self._accountant.scale / cells)
        return figures | ({} if account.is_whole is None else {"whole_numbers": account.is_whole})

    def diagnostics(self, most_slices: int | None = None, most_work: float = math.inf) -> Figures:
        """Return what `Diagnostics` reads. The core consistency is left out if it takes over `most_work`."""
        tensor, account = self._tensor, self._account
        return {
            "explained": account.explained,
            "component_explained": (account.gains / account.of_constant).tolist(),
            **spare_signs(self._model, self._accountant, account, most_work),
            "slices": [_worst_slices(account, tensor, mode, most_slices) for mode in range(len(tensor.shape))],
        }


def _worst_slices(account: Account, tensor: DistributedTensor, mode: int, count: int | None) -> dict[str, list[Any]]:
    """A slice of few cells can be far off by chance, so the order also goes by the root of their number."""
    excess, cells = account.by_slice[mode].clip(0), account.cells[mode]
    seen = np.flatnonzero(cells > 0.5)
    team, first = tensor.team, stripe_of(tensor.shape[mode], tensor.team)[0]
    all_excess, all_cells = team.sum(np.array([excess.sum(), cells.sum()]))
    residuals = excess[seen] / cells[seen] / (all_excess / all_cells + 1e-300)
    if account.excess <= account.rounding:  # which says nothing of any slice
        residuals[:] = 1
    keys = (1 - residuals) * np.sqrt(cells[seen])
    own = np.argsort(keys, kind="stable")[:count]
    candidates = team.gather((keys[own], first + seen[own], residuals[own]))

    def leading() -> dict[str, list[Any]]:
        keys, positions, residuals = map(np.concatenate, zip(*candidates, strict=True))
        order = np.argsort(keys, kind="stable")[:count]
        return {"positions": positions[order].tolist(), "residuals": residuals[order].round(6).tolist()}

    return team.on_first(leading)
