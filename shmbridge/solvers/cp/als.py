"""CP by alternating least squares (Kolda and Bader 2009, figure 3.3)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from shmbridge.solvers.cp import guess
from shmbridge.solvers.cp.balance import balancing_scales
from shmbridge.solvers.cp.ridge import penalty, ridge_of
from shmbridge.solvers.method import Figures, Method, Solver, Task
from shmbridge.solvers.options import CpOptions, Nonneg, Tol
from shmbridge.solvers.settings import ZERO_OR_MORE, Setting
from shmbridge.tensor import Matrix, Model

Ridge = Annotated[float, Setting(ZERO_OR_MORE, "X", "Add X times the factors' squared norms to the squared error.")]


@dataclass(frozen=True)
class AlsOptions(CpOptions):
    tol: Tol = 1e-5
    nonneg: Nonneg = False
    ridge: Ridge = 0.0


class Als(Solver):
    """Columns are normalised only in the model: each solve absorbs the other modes' scales, so they seldom drift."""

    def __init__(self, task: Task[AlsOptions]) -> None:
        from shmbridge.solvers.cp.row_updates import OwnSystems, SharedSystem
        from shmbridge.solvers.cp.workspace import Workspace

        self._options = options = task.options
        self.work = work = Workspace(task)
        is_plain = not (options.nonneg or task.tensor.mask)
        self._solve = SharedSystem(work, task.engine) if is_plain else OwnSystems(work, task, options.nonneg)
        self._grams = guess.for_least_squares(work, task, options.nonneg, bool(options.ridge) or not is_plain)
        self.plan = work.mttkrp.words

    def iterations(self) -> Iterator[Figures | None]:
        work, grams, options, total = self.work, self._grams, self._options, self.work.data.sum_of_squares
        fit, last_gain, residual = 0.0, 0.0, total
        while True:
            for mode in work.modes:
                work.multiply(mode)
                others = grams[:mode].prod(axis=0) * grams[mode + 1 :].prod(axis=0)
                ridge = ridge_of(mode, grams, options.ridge, work.data)
                grams[mode], inner, squares = self._solve(mode, others, ridge, residual)
                work.share(mode)
            scales = balancing_scales(grams, total, bool(options.ridge))
            residual, scales = work.team.broadcast((max(total - 2 * inner + squares, 0), scales))
            if scales is not None:
                self._rescale(scales)
            previous, fit = fit, 1 - math.sqrt(residual / total)
            self.figures = {"fit": fit} | (
                {"penalty": penalty(grams, options.ridge, work.data)} if options.ridge else {}
            )
            yield self.figures
            # Gains that shrink on like the last two add up to gain / (1 - gain / last_gain). Growing ones do not.
            gain = abs(fit - previous)
            if options.tol and gain * last_gain <= options.tol * (last_gain - gain):
                return
            last_gain = gain

    def model(self) -> Model:
        return self.work.model()

    def _rescale(self, scales: Matrix) -> None:
        factors = self.work.factors
        for mode, gram in enumerate(self._grams):
            factors.of(mode)[:, : factors.rank] *= factors.device.upload(scales[mode])
            gram[:] = gram * scales[mode] * scales[mode, :, np.newaxis]
        self.work.refresh()


ALS = Method(
    "als",
    "CP by least squares",
    AlsOptions,
    Als,
    gpu_tensors=("sparse", "dense"),
    cpu_settings=("nonneg",),
    takes_missing=True,
    takes_guess=True,
    walks_nonzeros=True,
)
