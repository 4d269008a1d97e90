"""This module draws cells from some boxes, and gives every proc their data and the rows that a model has for them."""

from collections.abc import Sequence

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, rows_at
from shmbridge.tensor import Coords, Mask, Matrix, Model
from shmbridge.tensor.boxes.ranges import START, STOP, Ranges, are_inside, as_ranges, cell_counts, cells_of
from shmbridge.tensor.missing import Marked, Missing, keys_of
from shmbridge.tensor.models.uneven_noise import column_sums

MOST_CELLS = 4096  # which tell the share that an interval holds to about half a percent


def cells_from(boxes: Ranges, random: np.random.Generator) -> Coords:
    """Return the cells of the `boxes` as modes x count, or a uniform sample of them if they are many."""
    counts = cell_counts(boxes)
    if counts.sum() <= MOST_CELLS:
        cells = cells_of(boxes)
    else:
        drawn = boxes[random.choice(len(boxes), MOST_CELLS, p=counts / counts.sum())]
        cells = random.integers(drawn[..., START], drawn[..., STOP]).T
    _, distinct = np.unique(keys_of(cells), return_index=True)
    return cells[:, distinct]


def known_among(cells: Coords, tensor: DistributedTensor, mask: Mask) -> tuple[Coords, Matrix]:
    """Return those of the distinct `cells` that the `mask` does not hide, and the tensor's values there. Collective."""
    values = np.zeros(cells.shape[1])
    is_listed = np.zeros(cells.shape[1])
    for block in tensor.blocks:
        inside = are_inside(as_ranges([block.box], len(cells)), cells)
        values[inside] = block.values_at(cells[:, inside])
    if not tensor.is_dense:
        _look_up_entries(cells, tensor, values, is_listed)
    # Only the proc that holds a NaN knows that it is missing.
    values, is_listed, is_hidden = tensor.team.sum(np.array([values, is_listed, mask.hides(cells)]))
    is_known = is_hidden == 0
    if mask.only_listed:
        is_known &= is_listed > 0
    return cells[:, is_known], values[is_known]


def _look_up_entries(cells: Coords, tensor: DistributedTensor, values: Matrix, is_listed: Matrix) -> None:
    """Fill in the `values` of those `cells` that are among this proc's sparse entries, and mark them as listed."""
    keys = keys_of(cells)
    order = np.argsort(keys)
    sorted_keys = keys[order]
    wanted = Marked(Missing(cells), tensor.shape)
    for run in tensor.runs():
        coords = run.coords.astype(np.int64) - run.base
        is_wanted = wanted.contains(coords)
        positions = order[np.searchsorted(sorted_keys, keys_of(coords[:, is_wanted]))]
        values[positions] = run.values[is_wanted]
        is_listed[positions] = 1


class Excerpt(Model):
    """An Excerpt has some rows of a striped model, on every proc. It predicts their cells as that model would."""

    def __init__(self, model: Striped, rows: Sequence[Coords]) -> None:
        """Copy these `rows` of each mode. This is collective."""
        self._model = model
        self._rows = rows
        super().__init__(model.weights, self._rows_of(model.stripes), variances=self._rows_of(model.variance_stripes))
        self.slice_noise = tuple(self._rows_of(model.noise_stripes))
        self._column_sums = model.summed(lambda mode, stripe: column_sums(stripe, model.noise_stripes[mode]))

    def _noise_by_column(self) -> Matrix:
        return self._column_sums

    def _rows_of(self, stripes: list[Matrix]) -> list[Matrix]:
        model = self._model
        return [rows_at(model.team, model.shape[mode], stripe, self._rows[mode]) for mode, stripe in enumerate(stripes)]
