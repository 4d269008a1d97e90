"""This module judges how many cells are worth one independent observation, by how alike neighbours' residuals are.

A day that runs high does so all day. Taking its hours as independent would overrate what the data say, and a
component's faint tail would then decide its size in a hole. But where a hidden cell's neighbours are seen, what they
share with it helps to predict it. So a mode counts only as far as the holes stretch along it.
"""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.nonzeros.sparse import predict
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Coords, DensePart, Matrix, Part
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.lookup import values_in
from shmbridge.tensor.missing import keys_of
from shmbridge.tensor.part import read_only

STRETCHES = 2048  # of neighbouring cells, in each mode
LENGTH = 16  # of a stretch
# Smooth data have residuals that are nearly all alike, and would lose components that they do show.
MOST = 6  # cells for one observation
CELLS_PER_PARAMETER = 4  # that always count as independent


def cells_per_observation(tensor: DistributedTensor, factors: Factors, scale: float) -> float:
    """Return the product over the modes of 1 + (v - 1) h, within limits, for `factors` of the data times `scale`.

    v is how much more a stretch's sum of residuals varies than if they were independent, less what chance could
    give. h is the chance that the cell after a hidden one is hidden too. This is collective.
    """
    most = min(tensor.cells / (CELLS_PER_PARAMETER * factors.rank * sum(tensor.shape)), MOST)
    if most <= 1:
        return 1.0
    neighbours = tensor.remembered(Neighbours, partial(Neighbours, tensor))
    return factors.team.broadcast(min(neighbours.likeness(factors, scale), most))


class Neighbours:
    """Neighbours are sampled entries, each with the cells that follow it in every mode. Every call is collective."""

    def __init__(self, tensor: DistributedTensor) -> None:
        order = len(tensor.shape)
        anchors = _sample(tensor)
        steps = np.eye(order, dtype=int)[..., None, None] * np.arange(LENGTH)
        cells = (anchors[:, None, :, None] + steps).reshape(order, -1)
        places, self._values = _own_observed(tensor, cells)
        self._cells = read_only(cells.take(places, axis=1))
        self._stretches = places // LENGTH  # the number of each cell's stretch, counting through all modes
        self._count = anchors.shape[1]  # of the stretches in each mode
        self._hidden_together = _hidden_together(tensor, cells, places)

    def likeness(self, factors: Factors, scale: float) -> float:
        """Return the product that `cells_per_observation` describes, without its limits."""
        if not self._count:
            return 1.0
        order = len(self._cells)
        model = np.empty(self._values.size)
        predict(model, factors.stack, self._cells, factors.shifts(), 0, **factors.constants)
        residuals = self._values * scale - model
        own = [np.bincount(self._stretches, terms, order * self._count) for terms in (residuals, residuals**2)]
        sums, squares = factors.team.sum(np.array(own, float)).reshape(2, order, -1)
        by_chance = 3 * np.sqrt(2 / self._count)  # three standard errors of a ratio
        ratios = (sums**2).sum(axis=1) / (squares.sum(axis=1) + ZERO_GUARD) - by_chance
        return float((1 + (ratios - 1).clip(0) * self._hidden_together).prod())


def _hidden_together(tensor: DistributedTensor, cells: Coords, observed_places: Coords) -> Matrix:
    """Return for each mode the chance that the cell after a hidden one is hidden too.

    A mode whose stretches meet no hidden cell may have holes that span it, and gets 1.
    """
    is_observed = tensor.team.sum(np.bincount(observed_places, minlength=cells.shape[1]).astype(float)) > 0
    is_inside = (cells < np.array(tensor.shape)[:, None]).all(axis=0).reshape(len(cells), -1, LENGTH)
    is_hidden = is_inside & ~is_observed.reshape(is_inside.shape)
    followed = (is_hidden[..., :-1] & is_inside[..., 1:]).sum(axis=(1, 2))
    by_hidden = (is_hidden[..., :-1] & is_hidden[..., 1:]).sum(axis=(1, 2))
    return np.asarray((by_hidden + 1) / (followed + 1))


def _sample(tensor: DistributedTensor) -> Coords:
    """Return about STRETCHES observed entries, chosen by their hash, and so the same however the procs share them."""
    assert tensor.mask
    limit = min(2**64 * STRETCHES // tensor.nnz, 2**64 - 1)
    found = [np.empty((len(tensor.shape), 0), np.int64)]
    for run in tensor.runs():
        coords = run.coords.astype(np.int64) - run.base
        found.append(coords.compress(keys_of(coords) <= limit, axis=1))
    own = np.hstack(found)
    return np.hstack(tensor.team.gather_all(own.compress(~tensor.mask.hides(own), axis=1)))


def _own_observed(tensor: DistributedTensor, cells: Coords) -> tuple[Coords, Matrix]:
    """Return the places and the values of those `cells` that count, and that this proc answers for."""
    assert tensor.mask
    parts: list[Part | DensePart] = [*(share.part for share in tensor.shares), *tensor.blocks]
    regions = [*(share.cells for share in tensor.shares), *(block.box for block in tensor.blocks), *tensor.own_gaps()]
    inside = np.flatnonzero((cells < np.array(tensor.shape)[:, None]).all(axis=0))
    is_own = np.zeros(cells.shape[1], bool)
    values = np.zeros(cells.shape[1])
    for number, positions in holders(cells[:, inside], regions, tensor.shape):
        if number is not None:
            own = inside[positions]
            if number < len(parts):
                values[own] = values_in(parts[number], cells[:, own] + parts[number].base)
            is_own[own] = ~tensor.mask.hides(cells[:, own])
    places = np.flatnonzero(is_own & (values != 0) if tensor.mask.only_listed else is_own)
    return places, values[places]
