"""GCP's loss, over this proc's entries and regions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.sampling import weigh
from shmbridge.kernels.cpu.sparse import predict
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cells import SomeZeros
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.cells.sampler import Magnitudes
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import inlined
from shmbridge.solvers.core.regions import Region
from shmbridge.tensor import DensePart, Matrix
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.part import Run, read_only


class Objective:
    """Stored entries always count exactly. Zeros do too where a closed form exists; otherwise a sample does."""

    def __init__(
        self,
        tensor: DistributedTensor,
        magnitudes: Magnitudes,
        owned: Sequence[Indices],
        over_entries: Callable[[bool], float],
        regions: Sequence[Region],
        loss: Loss,
        samples: int,
        seed: int,
        threads: Threads,
    ) -> None:
        """`over_entries` is as an `EntryLoss`. `samples` counts those of all procs."""
        self._factors = factors = magnitudes.factors
        self._owned, self._over_entries, self._loss = owned, over_entries, loss
        self._closed_form = loss.closed_form if tensor.zeros > 0 else None
        self.is_exact = self._closed_form is not None or tensor.zeros <= 0
        self._zeros = SomeZeros(tensor, magnitudes, [] if self.is_exact else regions, samples, seed)
        of_squares = loss.degree == 2
        factors.reserve(2 * len(factors.shape) * factors.gram_bytes * of_squares)  # its closed form
        self._observed = None
        if self._closed_form and tensor.mask:
            every_row = np.ones(len(factors.stack), bool)
            self._observed = Observed(tensor, factors, every_row, of_squares, threads)

    def __call__(self) -> float:
        """The same number on every proc."""
        factors, team = self._factors, self._factors.team
        total = self._over_entries(self._closed_form is not None)
        for rows, values, weights in self._zeros:
            total += _weighted_sum(factors, self._loss, (rows, (0,) * len(rows), 0), values, weights, False)
        with np.errstate(all="ignore"):  # a diverged epoch gives NaN, and is rolled back
            total = team.sum(np.array([total], float))[0]
            if self._observed:
                self._observed.note_all()
                total += self._observed.total()
            elif self._closed_form:
                owned = (np.asarray(factors.of(mode)[rows], float) for mode, rows in enumerate(self._owned))
                statistics = [rows.T @ rows if self._closed_form.degree == 2 else rows.sum(axis=0) for rows in owned]
                total += team.sum(np.array(statistics))[:, : factors.rank].prod(axis=0).sum()
        return team.broadcast(float(total))


class EntryLoss:
    """The loss of this proc's stored entries, on the CPU."""

    def __init__(self, tensor: DistributedTensor, factors: Factors, loss: Loss, threads: Threads) -> None:
        self._tensor, self._factors, self._loss, self._threads = tensor, factors, loss, threads

    def __call__(self, corrected: bool) -> float:
        """Less that of as many zeros, if `corrected`."""
        runs, factors = self._tensor.runs(), self._factors
        count = self._threads.worth(sum(run.stop - run.start for run in runs) * factors.columns * len(factors.shape))
        shares = [runs[slice(*span)] for span in even_spans(0, len(runs), count)]
        return sum(self._threads.map(partial(self._over_runs, corrected), shares))

    def _over_runs(self, corrected: bool, runs: list[Run]) -> float:
        total, mask = 0.0, self._tensor.mask
        for run in runs:
            data, weights = run.values.astype(np.float64), np.ones(run.stop - run.start)
            if isinstance(run.part, DensePart):
                coords, first = read_only(run.coords), 0
                weights *= ~mask.hides(coords) if mask else 1
            else:
                coords, first = run.part.coords, run.start
            cells = coords, self._factors.shifts(run.base), first
            total += _weighted_sum(self._factors, self._loss, cells, data, weights, corrected)
        return total


def _weighted_sum(
    factors: Factors,
    loss: Loss,
    cells: tuple[NDArray[Any], tuple[int, ...], int],
    data: Matrix,
    weights: Matrix,
    corrected: bool,
) -> float:
    """`cells` are coordinates, their shifts to rows of the stack, and the position of the first."""
    terms = np.empty(data.size)
    predict(terms, factors.stack, *cells, **factors.constants)
    weigh(terms, data, weights, corrected, FUNCTION=inlined(loss, "value"))
    with np.errstate(all="ignore"):
        return float(terms.sum())
