"""Put the diagnostics of a CP model into the form that a report holds."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.solvers.core.missing.weights import without_weights
from shmbridge.solvers.core.task.solver import Figures
from shmbridge.solvers.judge.diagnostics.account import Account, Accountant
from shmbridge.solvers.judge.diagnostics.spare_components import spare_signs
from shmbridge.solvers.judge.intervals.slice_noise import relative_variances
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.sorting import smallest


class LastPass:
    """A LastPass is one pass over the data with a finished model. Every call is collective.

    Weights take a second pass, in which every cell counts once, for the noise. A weight may be a precision, but may as
    well say how much a cell matters. And intervals are asked for cells whose weights are not known.
    """

    def __init__(self, tensor: DistributedTensor, model: Striped, loss: Loss, threads: Threads) -> None:
        self._tensor = tensor
        self._model = model
        self._accountant = Accountant(tensor, model, loss, threads)
        self._account = self._accountant.account(seeks_outliers=not tensor.has_weights)
        self._noise_accountant = self._accountant
        self._noise_account = self._account
        if tensor.has_weights:
            self._noise_accountant = Accountant(without_weights(tensor), model, loss, threads)
            self._noise_account = self._noise_accountant.account(seeks_outliers=True)

    def figure(self, name: str) -> Figures:
        """Return the model's `fit` or its `loss`, or nothing if the pass only estimates that."""
        if not self._accountant.cells.is_exact:
            return {}
        return {name: self._account.fit if name == "fit" else self._account.loss}

    def noise(self, parameters: float | None = None) -> Figures:
        """Return the noise level and related figures, corrected for the degrees of freedom that the model has used.

        Those are so many `parameters` if a prior has counted them, and otherwise all that a CP model of its rank has.
        """
        cells = self._tensor.cells
        account = self._noise_account
        loss = self._accountant.loss
        parameters = self._or_all(parameters)
        figures: Figures = {"noise": None}
        if parameters < cells:
            figures["noise"] = account.noise * math.sqrt(cells / (cells - parameters))
        if self._tensor.has_weights or not loss.is_least_squares:  # otherwise the fit says the same
            scale = self._accountant.scale ** ((loss.degree or 1) / 2)
            figures["misfit"] = math.sqrt(self._account.excess / cells) / scale
        if account.is_whole is not None:
            figures["whole_numbers"] = account.is_whole
        return figures

    def typical_noise(self, parameters: float | None = None) -> Figures:
        """Return the noise level without the outliers, or nothing if there are none. It is corrected as `noise` is."""
        level = self.noise(parameters)["noise"]
        if not (level and self._has_slice_noise and self._without_outliers):
            return {}
        return {"typical_noise": level * self._without_outliers.noise / self._noise_account.noise}

    def slice_noise(self, parameters: float | None = None) -> list[Matrix]:
        """Return this proc's stripe of each mode's `Model.slice_noise`, or nothing if the slices' noise means nothing.

        That is so for binary data, whose means say all, and for a model whose residuals are only rounding. The
        `parameters` are as for `noise`. Outliers do not count.
        """
        if not self._has_slice_noise:
            return []
        account = self._without_outliers or self._noise_account
        count = self._or_all(parameters)
        return [relative_variances(sums, self._model, mode, count) for mode, sums in enumerate(account.residuals)]

    @property
    def _has_slice_noise(self) -> bool:
        return not (self._accountant.loss.noise.is_binary or self._account.excess <= self._account.rounding)

    @cached_property
    def _without_outliers(self) -> Account | None:
        return self._noise_accountant.without_outliers(self._noise_account)

    def _or_all(self, parameters: float | None) -> float:
        """Return the `parameters` that a prior has counted, or else all that a CP model of this rank has."""
        shape = self._tensor.shape
        return self._model.rank * (sum(shape) - len(shape) + 1) if parameters is None else parameters

    def diagnostics(self, most_slices: int | None = None, most_work: float = math.inf) -> Figures:
        """Return what `Diagnostics` reads. The core consistency is left out if it takes over `most_work`."""
        account = self._account._replace(cells=self._noise_account.cells)  # each of which is one piece of evidence
        modes = range(len(self._tensor.shape))
        return {
            "explained": account.explained,
            "component_explained": (account.gains / account.of_constant).tolist(),
            **spare_signs(self._model, self._accountant, account, most_work),
            "slices": [_slices_by_residual(account, self._tensor, mode, most_slices) for mode in modes],
        }


def _slices_by_residual(account: Account, tensor: DistributedTensor, mode: int, count: int | None) -> dict[str, Any]:
    """Return the positions and residuals of the mode's `count` worst slices, the worst first.

    A slice's residual is its excess per cell, over that of the whole tensor. A slice of few cells can be far off by
    chance, so the order is by (residual - 1) √cells.
    """
    team = tensor.team
    excess = account.by_slice[mode].clip(0)
    cells = account.cells[mode]
    seen = np.flatnonzero(cells > 0.5)  # the counts are rounded or estimated
    all_excess, all_cells = team.sum(np.array([excess.sum(), cells.sum()]))
    residuals = excess[seen] / cells[seen] / (all_excess / all_cells + ZERO_GUARD)
    if account.excess <= account.rounding:  # which says nothing of any slice
        residuals[:] = 1
    keys = (1 - residuals) * np.sqrt(cells[seen])
    own = smallest(keys, count)
    first, _ = stripe_of(tensor.shape[mode], team)
    candidates = team.gather((keys[own], first + seen[own], residuals[own]))

    def worst_of_all_procs() -> dict[str, Any]:
        keys, positions, residuals = map(np.concatenate, zip(*candidates, strict=True))
        order = np.argsort(keys, kind="stable")[:count]
        return {"positions": positions[order].tolist(), "residuals": residuals[order].round(6).tolist()}

    return team.on_first(worst_of_all_procs)
