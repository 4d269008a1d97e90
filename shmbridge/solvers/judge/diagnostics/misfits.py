"""Find the cells that a model explains worst: those with the most loss above the least that their value allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.judge.as_fitted import scale_under
from shmbridge.tensor import Box, Coords, DenseTensor, Fitted, Mask, Matrix, Model, Tensor, TuckerModel
from shmbridge.tensor.boxes.tiling import tiles
from shmbridge.tensor.chunks import CHUNK_LENGTH
from shmbridge.tensor.lookup import values_in
from shmbridge.tensor.losses import Loss, Mean
from shmbridge.tensor.models.tucker import multiplied
from shmbridge.tensor.part import runs_of
from shmbridge.tensor.sorting import smallest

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


class _Candidates(NamedTuple):
    """_Candidates are some cells that may be among the worst: a list of them, or a dense box."""

    indices: Any  # for each mode, an array that broadcasts to the shape of the others
    values: Matrix
    model_values: Matrix
    weights: Matrix | None = None

    def coords_at(self, positions: Coords) -> Coords:
        """Return the indices of the cells at these `positions` of the flattened values, as modes x count."""
        places = np.unravel_index(positions, self.values.shape)
        return np.array([np.broadcast_to(each, self.values.shape)[places] for each in self.indices], np.int64)


def worst(model: Fitted, x: Tensor, loss: Loss, mask: Mask, count: int) -> list[Misfit]:
    """Return the `count` cells with the most excess loss, the worst first."""
    loss_takes_means = loss.to_mean == Mean()  # which is the identity
    judges_means = loss.built_in and loss_takes_means  # whatever loss the model was fitted with
    to_mean = model.to_mean() if loss_takes_means else loss.to_mean
    array_loss = ArrayLoss(loss)
    scale = scale_under(model, loss)
    found: dict[tuple[int, ...], Misfit] = {}  # by cell, since one may be a candidate twice
    to_beat = -math.inf  # the excess that `count` cells have reached
    for some in _candidates(model, x, mask, count):
        with np.errstate(all="ignore"):  # a hidden cell may hold anything
            predicted = to_mean(some.model_values)
            modelled = predicted if judges_means else some.model_values
            excess = array_loss.value(some.values, modelled) - array_loss.least(some.values)
            if not np.isfinite(excess).all():
                excess = np.nan_to_num(excess, nan=math.inf)
            if some.weights is not None:
                excess = np.where(some.weights > 0, excess * some.weights, -math.inf)
            if scale:
                excess /= scale.at(some.indices) ** 2
        places = np.flatnonzero((excess > to_beat) & ~np.isnan(some.values))
        coords_at = partial(_coords_among, some, places)
        places = places[_first_known(-excess.take(places), count, coords_at, mask.hides)]
        figures = (each.take(places).tolist() for each in (some.values, predicted, excess))
        for cell, *own in zip(map(tuple, some.coords_at(places).T.tolist()), *figures, strict=True):
            found[cell] = Misfit(cell, (), *own)
        if places.size and len(found) >= count:
            found = {misfit.cell: misfit for misfit in _leading(found, count)}
            to_beat = min(misfit.excess for misfit in found.values())
    labels = x.labels if model.labels.are_plain else model.labels
    return [
        misfit._replace(labels=tuple(labels.text(mode, index) for mode, index in enumerate(misfit.cell)))
        for misfit in _leading(found, count)
    ]


def _leading(found: dict[tuple[int, ...], Misfit], count: int) -> list[Misfit]:
    return sorted(found.values(), key=lambda misfit: -misfit.excess)[:count]


def _coords_among(some: _Candidates, places: Coords, positions: Coords) -> Coords:
    return some.coords_at(places[positions])


def _candidates(model: Fitted, x: Tensor, mask: Mask, count: int) -> Iterator[_Candidates]:
    """Yield all stored cells, and then the zeros that may be explained worst."""
    if isinstance(x, DenseTensor):
        for box in tiles(Box.whole(x.shape), CHUNK_LENGTH):
            key = box.slices()
            weights = None if x.cell_weights is None else x.cell_weights[key]
            indices = np.ix_(*(np.arange(*span) for span in box))
            yield _Candidates(indices, np.ascontiguousarray(x.array[key], float), model[key], weights)
        return
    for run in runs_of(x.as_part()):
        yield _Candidates(run.coords, run.values.astype(float), model.values_at(run.coords), run.weights)
    if mask.only_listed:
        return
    if not isinstance(model, Model | TuckerModel):
        raise InputError("a hierarchical Tucker model cannot be set beside a sparse tensor; it needs a dense one")
    stored = replace(x.as_part(), values=np.broadcast_to(1.0, x.nnz))  # A stored zero may have a weight.

    def is_no_zero(cells: Coords) -> NDArray[np.bool_]:
        return np.asarray(mask.hides(cells) | (values_in(stored, cells) != 0))

    for cells in _likely_cells(model):
        model_values = model.values_at(cells)
        as_zeros = _Candidates(cells, np.zeros(model_values.size), model_values)
        for keys in -model_values, model_values:  # a zero is explained worst at one end or the other
            zeros = _first_known(keys, count, as_zeros.coords_at, is_no_zero)
            yield _Candidates(cells[:, zeros], np.zeros(zeros.size), model_values[zeros])


def _first_known(
    keys: Matrix, count: int, coords_at: Callable[[Coords], Coords], is_left_out: Callable[[Coords], NDArray[np.bool_]]
) -> Coords:
    """Return the positions of the `count` cells with the smallest `keys` that are not left out. Few are looked up."""
    taken = count
    while True:
        first = smallest(keys, taken)
        known = first[~is_left_out(coords_at(first))]
        if known.size >= count or taken >= keys.size:
            return known[:count]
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
    for mode, column in enumerate(columns):
        rows = np.argsort(-column)[:wanted]
        # The pair of the i-th and the j-th largest is beaten by i * j - 1 others, so only i * j <= wanted can be kept.
        partners = np.minimum(wanted // np.arange(1, sizes.size + 1), rows.size)
        left = np.repeat(np.arange(sizes.size), partners)
        right = rows[np.arange(left.size) - np.repeat(np.cumsum(partners) - partners, partners)]
        products = sizes[left] * column[right]
        best = np.argpartition(-products, wanted)[:wanted] if products.size > wanted else np.arange(products.size)
        if mode + 1 < len(columns):  # only the next mode needs their order
            best = best[np.argsort(-products[best])]
        coords = np.vstack([coords.take(left[best], axis=1), right[best]])
        sizes = products[best]
    return coords
