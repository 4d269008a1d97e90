"""Find the cells that a model explains worst: those with the most loss above the least that their value allows."""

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

CANDIDATES = 1 << 22  # The zeros of a sparse tensor are sought among about so many cells.
CORE_TERMS = 64  # of a Tucker model, the largest, at whose peaks zeros are sought
LEAST_CANDIDATES = 1000  # for each term


class Misfit(NamedTuple):
    """A Misfit is one cell that a model explains badly."""

    cell: tuple[int, ...]
    labels: tuple[str, ...]
    value: float
    predicted: float  # in the data's units
    excess: float  # times any weight. For least squares, the squared error, over the squared size of a scaled slice


def worst(model: Fitted, x: Tensor, loss: Loss, mask: Mask, count: int) -> list[Misfit]:
    """Return the `count` cells with the most excess loss, the worst first."""
    loss_takes_means = loss.to_mean == Mean()  # which is the identity
    judges_means = loss.built_in and loss_takes_means  # whatever loss the model was fitted with
    to_mean = model.to_mean() if loss_takes_means else loss.to_mean
    array_loss = ArrayLoss(loss)
    scale = scale_under(model, loss)
    found: dict[tuple[int, ...], Misfit] = {}  # by cell, since one may be a candidate twice
    for coords, values, weights in _candidates(model, x, mask, count):
        seen = ~(mask.hides(coords) | np.isnan(values)) & (weights > 0)
        coords, values = coords[:, seen], values[seen]
        model_values = model.values_at(coords)
        predicted = to_mean(model_values)
        modelled = predicted if judges_means else model_values
        excess = np.nan_to_num(array_loss.value(values, modelled) - array_loss.least(values), nan=math.inf)
        excess *= weights[seen]
        if scale:
            excess /= scale.at(coords) ** 2
        for place in np.argsort(-excess, kind="stable")[:count]:
            cell = tuple(coords[:, place].tolist())
            found[cell] = Misfit(cell, (), float(values[place]), float(predicted[place]), float(excess[place]))
    labels = x.labels if model.labels.are_plain else model.labels
    leading = sorted(found.values(), key=lambda misfit: -misfit.excess)[:count]
    return [
        misfit._replace(labels=tuple(labels.text(mode, index) for mode, index in enumerate(misfit.cell)))
        for misfit in leading
    ]


def _candidates(model: Fitted, x: Tensor, mask: Mask, count: int) -> Iterator[tuple[Coords, Matrix, Matrix]]:
    """Yield cells, their values and their weights: all stored entries, then the zeros that may be explained worst."""
    for run in runs_of(x.as_part("float64") if isinstance(x, DenseTensor) else x.as_part()):
        yield run.coords.astype(np.int64), run.values.astype(float), run.weighted(np.ones(run.values.size))
    if isinstance(x, DenseTensor) or mask.only_listed:
        return
    if not isinstance(model, Model | TuckerModel):
        raise InputError("a hierarchical Tucker model cannot be set beside a sparse tensor; it needs a dense one")
    is_stored = SparseTensor(x.coords, np.ones(x.nnz), x.shape)  # A stored zero may have a weight.
    for cells in _likely_cells(model):
        cells = cells[:, ~mask.hides(cells)]
        order = np.argsort(-model.values_at(cells))  # a zero is explained worst at one end or the other
        for ordered in order, order[::-1]:
            zeros = _first_zeros(is_stored, cells[:, ordered], count)
            yield zeros, np.zeros(zeros.shape[1]), np.ones(zeros.shape[1])


def _first_zeros(is_stored: SparseTensor, cells: Coords, count: int) -> Coords:
    """Return at least the first `count` of these `cells` that are not stored, with few more look-ups than needed."""
    taken = count
    while True:
        first = cells[:, :taken]
        zeros = first[:, is_stored[tuple(first)] == 0]
        if zeros.shape[1] >= count or taken >= cells.shape[1]:
            return zeros
        taken *= 8


def _likely_cells(model: Model | TuckerModel) -> Iterator[Coords]:
    """Yield all cells of a small tensor, and otherwise those at which each of the model's rank-one terms is largest."""
    cells = math.prod(model.shape)
    if cells <= CANDIDATES:
        yield np.array(np.unravel_index(np.arange(cells), model.shape))
        return
    terms = _leading_terms(model)
    wanted = max(CANDIDATES // len(terms) // 8, LEAST_CANDIDATES)  # the search forms about 8 times as many products
    for term in terms:
        columns = [np.abs(factor[:, column]) for factor, column in zip(model.factors, term, strict=True)]
        yield _largest_products(columns, wanted)


def _leading_terms(model: Model | TuckerModel) -> list[tuple[int, ...]]:
    """Return rank-one terms, as a column of each factor: all of a CP model's, or those of a core that peak highest."""
    if isinstance(model, Model):
        return [(component,) * len(model.shape) for component in range(model.rank)]
    column_peaks = {mode: np.diag(np.abs(factor).max(axis=0)) for mode, factor in enumerate(model.factors)}
    peaks = multiplied(np.abs(model.core), column_peaks)
    highest = np.argsort(-peaks, axis=None)[:CORE_TERMS]
    return list(zip(*np.unravel_index(highest, model.ranks), strict=True))


def _largest_products(columns: list[Matrix], wanted: int) -> Coords:
    """Return the `wanted` cells at which the outer product of non-negative `columns` is largest, mode by mode."""
    coords = np.empty((0, 1), np.int64)
    sizes = np.ones(1)  # of the products so far, the largest first
    for column in columns:
        rows = np.argsort(-column)[:wanted]
        # The pair of the i-th and the j-th largest is beaten by i * j - 1 others, so only i * j <= wanted can be kept.
        partners = np.minimum(wanted // np.arange(1, sizes.size + 1), rows.size)
        left = np.repeat(np.arange(sizes.size), partners)
        right = rows[np.arange(left.size) - np.repeat(np.cumsum(partners) - partners, partners)]
        products = sizes[left] * column[right]
        best = np.argsort(-products)[:wanted]
        coords = np.vstack([coords[:, left[best]], right[best]])
        sizes = products[best]
    return coords
