"""These are fast paths for sums that a fit repeats. Their kernels are compiled for one rank, order and loss."""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.nonzeros.sparse import predict
from shmbridge.kernels.cpu.stochastic.adam import add_gradient
from shmbridge.kernels.cpu.stochastic.sampling import weigh
from shmbridge.kernels.runtime.compiler import Inlined
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cell_list import CellList, weights_in
from shmbridge.solvers.core.cells.stack import StackView
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import inlined
from shmbridge.tensor import DensePart, Matrix
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.part import Run, read_only

# With this as the loss's derivative, the kernel for a gradient computes the MTTKRP of the weights.
_ONE = Inlined(lambda x, m: 1.0, "one")


def model_at(cells: CellList, factors: Factors) -> Matrix:
    """Return the model's values at the cells, as `CellList.model` does."""
    model = np.empty(cells.values.size)
    rows = read_only(cells.places(StackView.of(factors)).T)
    predict(model, factors.stack, rows, (0,) * len(rows), 0, **factors.constants)
    return model


def add_mttkrps(sums: Rows, stack: Rows, cells: CellList, terms: Matrix, factors: Factors) -> None:
    """Add the MTTKRP of the weighted `terms` in every mode at once. Both matrices are laid out like the `factors`."""
    order = len(factors.shape)
    rows = read_only(cells.places(StackView.of(factors)).T)
    no_filter = np.zeros((order, 2), np.int64)
    samples = cells.values, cells.weights * terms, 0, (0, cells.values.size)
    constants = factors.constants | {"ORDER": order, "FILTERED": False, "DERIVATIVE": _ONE}
    add_gradient(sums, read_only(stack), rows, rows, *samples, no_filter, **constants)


class EntryLoss:
    """An EntryLoss sums the loss of this proc's stored entries where they lie, for `Cells.total_loss`."""

    def __init__(self, tensor: DistributedTensor, factors: Factors, loss: Loss, threads: Threads) -> None:
        self._tensor = tensor
        self._factors = factors
        self._loss = loss
        self._threads = threads

    def __call__(self, corrected: bool) -> float:
        """Return Σ f(x, m), or if `corrected`, Σ f(x, m) - f(0, m)."""
        runs = self._tensor.runs()
        entries = sum(run.stop - run.start for run in runs)
        tasks = self._threads.worth(entries * self._factors.columns * len(self._factors.shape))
        shares = [runs[slice(*span)] for span in even_spans(0, len(runs), tasks)]
        return sum(self._threads.map(partial(self._over_runs, corrected), shares))

    def _over_runs(self, corrected: bool, runs: list[Run]) -> float:
        factors = self._factors
        mask = self._tensor.mask
        total = 0.0
        for run in runs:
            data = run.values.astype(np.float64)
            weights = weights_in(run, mask)
            if isinstance(run.part, DensePart):
                coords = read_only(run.coords)
                first = 0
            else:
                coords = run.part.coords
                first = run.start
            terms = np.empty(data.size)
            predict(terms, factors.stack, coords, factors.shifts(run.base), first, **factors.constants)
            weigh(
                terms,
                data,
                np.ones(data.size) if weights is None else weights,
                corrected,
                FUNCTION=inlined(self._loss, "value"),
            )
            with np.errstate(all="ignore"):
                total += float(terms.sum())
        return total
