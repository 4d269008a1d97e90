"""How many cells are worth one independent observation, judged by how alike the residuals of neighbours are.

A day that runs high does so all day. Taking its hours as independent would overrate what the data say, and a
component's faint tail would then decide its size in a hole. But where a hidden cell's neighbours are seen, what they
share with it helps to predict it. So a mode counts only as far as the holes stretch along it.
"""

import numpy as np

from shmbridge.kernels.cpu.sparse import predict
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Coords, DensePart, Matrix, Part
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.lookup import values_in
from shmbridge.tensor.missing import keys_of
from shmbridge.tensor.part import read_only

STRETCHES, LENGTH = 2048, 16  # of neighbouring cells, in each mode
# Smooth data have residuals that are nearly all alike, and would lose components that they do show.
MOST, CELLS_PER_PARAMETER = 6, 4  # the cells for one observation, and those that always count as independent


class Neighbours:
    """A sample of the stored entries, each with the cells that follow it in every mode. Every call is collective."""

    def __init__(self, tensor: DistributedTensor, factors: Factors, scale: float) -> None:
        """The factors fit the data times `scale`."""
        self._factors, order = factors, len(tensor.shape)
        self._most = float(np.clip(tensor.cells / (CELLS_PER_PARAMETER * factors.rank * sum(tensor.shape)), 1, MOST))
        anchors = _sample(tensor) if self._most > 1 else np.empty((order, 0), np.int64)
        steps = np.eye(order, dtype=int)[..., None, None] * np.arange(LENGTH)
        cells = (anchors[:, None, :, None] + steps).reshape(order, -1)
        places, values = _own_observed(tensor, cells)
        self._cells, self._values = read_only(cells.take(places, axis=1)), values * scale
        self._stretches, self._count = places // LENGTH, anchors.shape[1]
        self._hidden_together = _hidden_together(tensor, cells, places)

    def cells_per_observation(self) -> float:
        """How much more a stretch's sum varies than if its residuals were independent, less what chance could give.

        The modes' ratios multiply.
        """
        factors, order, model = self._factors, len(self._cells), np.empty(self._values.size)
        if not self._count:
            return 1.0
        predict(model, factors.stack, self._cells, factors.shifts(), 0, **factors.constants)
        terms = (self._values - model) ** np.array([[1], [2]])
        own = np.array([np.bincount(self._stretches, each, order * self._count) for each in terms], float)
        sums, squares = factors.team.sum(own).reshape(2, order, -1)
        ratios = (sums**2).sum(axis=1) / (squares.sum(axis=1) + ZERO_GUARD) - 3 * np.sqrt(2 / self._count)
        return factors.team.broadcast(min(float((1 + (ratios - 1).clip(0) * self._hidden_together).prod()), self._most))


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
    """The same cells however the procs share them out."""
    assert tensor.mask
    limit, found = min(2**64 * STRETCHES // tensor.nnz, 2**64 - 1), [np.empty((len(tensor.shape), 0), np.int64)]
    for run in tensor.runs():
        coords = run.coords.astype(np.int64) - run.base
        found.append(coords.compress(keys_of(coords) <= limit, axis=1))
    own = np.hstack(found)
    return np.hstack(tensor.team.gather_all(own.compress(~tensor.mask.hides(own), axis=1)))


def _own_observed(tensor: DistributedTensor, cells: Coords) -> tuple[Coords, Matrix]:
    """The places and values of the `cells` that count, and that this proc answers for."""
    assert tensor.mask
    parts: list[Part | DensePart] = [*(share.part for share in tensor.shares), *tensor.blocks]
    regions = [*(share.cells for share in tensor.shares), *(block.box for block in tensor.blocks), *tensor.own_gaps()]
    inside = np.flatnonzero((cells < np.array(tensor.shape)[:, None]).all(axis=0))
    is_own, values = np.zeros(cells.shape[1], bool), np.zeros(cells.shape[1])
    for number, positions in holders(cells[:, inside], regions, tensor.shape):
        if number is not None:
            own = inside[positions]
            if number < len(parts):
                values[own] = values_in(parts[number], cells[:, own] + parts[number].base)
            is_own[own] = ~tensor.mask.hides(cells[:, own])
    places = np.flatnonzero(is_own & (values != 0) if tensor.mask.only_listed else is_own)
    return places, values[places]
