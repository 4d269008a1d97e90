"""A loss on arrays, and the least that it can be at each value. Twice the loss above that is the deviance."""

import numpy as np

from shmbridge.kernels.cpu.sampling import weigh
from shmbridge.kernels.losses import Loss
from shmbridge.kernels.runtime.compiler import Inlined
from shmbridge.tensor import Matrix


def inlined(loss: Loss, which: str) -> Inlined:
    return Inlined(getattr(loss, which), f"{loss.name} {which}" if loss.built_in else None)


def evaluate(loss: Loss, which: str, values: Matrix, predicted: Matrix) -> Matrix:
    """`which` is "value" or "derivative"."""
    terms, values = np.array(np.broadcast_to(predicted, values.shape), float, order="C"), np.array(values, order="C")
    weigh(terms.reshape(-1), values.reshape(-1), np.ones(values.size), False, FUNCTION=inlined(loss, which))
    return terms


def least(loss: Loss, values: Matrix) -> Matrix:
    """Over all predictions."""
    return evaluate(loss, "value", values, best_for(loss, values))


def best_for(loss: Loss, values: Matrix) -> Matrix:
    """The prediction with the least loss. For most losses it is the value itself; otherwise the slope is bisected."""
    with np.errstate(all="ignore"):
        below, above = (evaluate(loss, "derivative", values, values + side * 1e-6 * np.abs(values)) for side in (-1, 1))
    best, is_elsewhere = values.copy(), ~((below <= 0) & (above >= 0))
    distinct, places = np.unique(values[is_elsewhere], return_inverse=True)
    high = 1e3 * np.abs(distinct) + 50
    low = np.zeros_like(high) if loss.bounds[0] >= 0 else -high
    for _ in range(80 if distinct.size else 0):
        rises = evaluate(loss, "derivative", distinct, middle := (low + high) / 2) > 0
        low, high = np.where(rises, low, middle), np.where(rises, middle, high)
    best[is_elsewhere] = high[places]
    return best
