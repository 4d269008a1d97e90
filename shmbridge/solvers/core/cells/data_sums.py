"""Sum functions of the data alone over the cells that count. All zeros give the same term, so none is visited."""

from collections.abc import Callable, Sequence

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cell_list import weights_in
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.tensor import Matrix


def sums_over_data(tensor: DistributedTensor, terms_at: Callable[[Matrix], Sequence[Matrix]]) -> Matrix:
    """Return the sum of each of the terms that ``terms_at(x)`` gives for some data. Collective."""
    own = np.zeros(len(terms_at(np.ones(1))))
    for run in tensor.runs():
        values = run.values.astype(float)
        weights = weights_in(run, tensor.mask)
        if weights is None:
            own += np.sum(terms_at(values), axis=1)
        else:  # A hidden cell may lie outside the loss's domain.
            counts = weights > 0
            own += np.dot(terms_at(values[counts]), weights[counts])
    totals = tensor.team.sum(own)
    if tensor.unstored_count > 0:
        totals += float(tensor.unstored_count) * np.ravel(terms_at(np.zeros(1)))
    return tensor.team.broadcast(totals)


def least_loss(tensor: DistributedTensor, loss: ArrayLoss) -> float:
    """Return the least loss that any model could have. Collective."""
    return float(sums_over_data(tensor, lambda x: [loss.least(x)])[0])
