"""The cells that a model explains worst: those with the most loss above the least that their value allows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.judge.as_fitted import scale_under
from shmbridge.tensor import Coords, DenseTensor, Fitted, Mask, Matrix, Model, SparseTensor, Tensor, TuckerModel
from shmbridge.tensor.losses import Loss, Mean
from shmbridge.tensor.models.tucker import multiplied
from shmbridge.tensor.part import runs_of

CANDIDATES = 1 << 22  # cells among which unlisted ones are sought
CORE_TERMS = 64


class Misfit(NamedTuple):
    cell: tuple[int, ...]
    labels: tuple[str, ...]
    value: float
    predicted: float  # in the data's units
    excess: float  # for the Gaussian loss, the squared error, over the squared size of a scaled slice


def worst(model: Fitted, x: Tensor, loss: Loss, mask: Mask, count: int) -> list[Misfit]:
    judges_means = loss.built_in and loss.to_mean == Mean()  # whatever loss the model was fitted with
    mean = model.to_mean() if loss.to_mean == Mean() else loss.to_mean
    array_loss = ArrayLoss(loss)
    scale = scale_under(model, loss)
    found: dict[tuple[int, ...], tuple[float, float, float]] = {}
    for coords, values in _candidates(model, x, mask, count):
        seen = ~(mask.hides(coords) | np.isnan(values))
        coords, values = coords[:, seen], values[seen]
        predicted = mean(raw := model.values_at(coords))
        modelled = predicted if judges_means else raw
        excess = np.nan_to_num(array_loss.value(values, modelled) - array_loss.least(values), nan=math.inf)
        if scale:
            excess /= scale.at(coords) ** 2
        for place in np.argsort(-excess, kind="stable")[:count]:
            cell = tuple(coords[:, place].tolist())
            found[cell] = float(values[place]), float(predicted[place]), float(excess[place])
    labels = x.labels if model.labels.are_plain else model.labels
    return [
        Misfit(cell, tuple(labels.text(*each) for each in enumerate(cell)), *found[cell])
        for cell in sorted(found, key=lambda cell: -found[cell][2])[:count]
    ]


def _candidates(model: Fitted, x: Tensor, mask: Mask, count: int) -> Iterator[tuple[Coords, Matrix]]:
    for run in runs_of(x.as_part("float64") if isinstance(x, DenseTensor) else x.as_part()):
        yield run.coords.astype(np.int64), run.values.astype(float)
    if isinstance(x, DenseTensor) or mask.only_listed:
        return
    if not isinstance(model, Model | TuckerModel):
        raise InputError("a hierarchical Tucker model cannot be set beside a sparse tensor; it needs a dense one")
    for cells in _likely_cells(model):
        cells = cells[:, ~mask.hides(cells)]
        order = np.argsort(-model.values_at(cells))  # a zero is explained worst at one end or the other
        for ordered in order, order[::-1]:
            yield _first_zeros(x, cells[:, ordered], count)


def _first_zeros(x: SparseTensor, cells: Coords, count: int) -> tuple[Coords, Matrix]:
    """Looks up no more cells than it has to."""
    taken = count
    while (zeros := cells[:, :taken][:, x[tuple(cells[:, :taken])] == 0]).shape[1] < count and taken < cells.shape[1]:
        taken *= 8
    return zeros, np.zeros(zeros.shape[1])


def _likely_cells(model: Model | TuckerModel) -> Iterator[Coords]:
    """All of a small tensor's; otherwise those where each component is largest, or each of a core's largest terms."""
    if (cells := math.prod(model.shape)) <= CANDIDATES:
        yield np.array(np.unravel_index(np.arange(cells), model.shape))
        return
    if isinstance(model, Model):
        terms = [(component,) * len(model.shape) for component in range(model.rank)]
    else:
        peaks = multiplied(np.abs(model.core), {k: np.diag(np.abs(f).max(axis=0)) for k, f in enumerate(model.factors)})
        terms = list(zip(*np.unravel_index(np.argsort(-peaks, axis=None)[:CORE_TERMS], model.ranks), strict=True))
    wanted = max(CANDIDATES // len(terms) // 8, 1000)
    for term in terms:
        coords, sizes = np.empty((0, 1), np.int64), np.ones(1)
        for factor, component in zip(model.factors, term, strict=True):
            column = np.abs(factor[:, component])
            rows = np.argsort(-column)[:wanted]
            # The pair of the i-th and the j-th largest is beaten by i * j - 1 others.
            reach = np.minimum(wanted // np.arange(1, sizes.size + 1), rows.size)
            left = np.repeat(np.arange(sizes.size), reach)
            right = rows[np.arange(left.size) - np.repeat(np.cumsum(reach) - reach, reach)]
            best = np.argsort(-(products := sizes[left] * column[right]))[:wanted]
            coords, sizes = np.vstack([coords[:, left[best]], right[best]]), products[best]
        yield coords
