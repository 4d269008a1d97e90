"""This module takes the outliers out of the sums from which intervals get their noise.

An outlier would make each of its slices look noisy, and so all other slices quiet. The product of the modes' noise
would then take it out of the other cells once for each mode, though the level has it only once.

So the largest residuals are set aside as *suspects*. A suspect is let back in once it suits the noise that its slices
have without it, and may then clear others. Those that remain are the outliers.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.stripes import rows_at, stripe_of
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.cells import Cells, Zeros
from shmbridge.solvers.judge.intervals.slice_noise import LEAST_PRIOR_CELLS, SliceResiduals
from shmbridge.tensor import Coords, Matrix, Shape

OUTLYING_SQUARE = 10**2  # in variances. Ten deviations are far beyond chance, even with heavy tails
SUSPECT_SHARE = 0.05  # of the stored cells, at most. More would fill a tail of a 90% interval, which should show them
MOST_SUSPECTS = 2**14  # since every proc holds them all

NoiseTerms = Callable[[Matrix, Matrix], tuple[Matrix, Matrix]]  # gives each cell's share of the `SliceResiduals`


class Suspects(NamedTuple):
    """Suspects are some stored cells with their terms of the `SliceResiduals`, the most outlying first."""

    coords: Coords  # modes x count
    squares: Matrix
    cells: Matrix

    @property
    def sizes(self) -> Matrix:
        return sizes_of(self.squares, self.cells)

    def only(self, chosen: NDArray[np.int64] | NDArray[np.bool_]) -> "Suspects":
        return Suspects(self.coords[:, chosen], self.squares[chosen], self.cells[chosen])


def sizes_of(squares: Matrix, cells: Matrix) -> Matrix:
    """Return the cells' `squares`, each divided among the `cells` that it stands for if those are more than one."""
    return np.asarray(squares / np.maximum(cells, 1))


def may_be_suspect(x: Matrix, cells: Cells) -> NDArray[np.bool_]:
    """Mark the data that are known to be stored, since the zeros of a sparse tensor are not visited one by one."""
    return np.asarray((x != 0) | (cells.zeros is Zeros.NONE))


def suspects_among(cells: Cells, terms_at: NoiseTerms) -> tuple[Suspects, float]:
    """Return the stored cells with the largest sizes, and the size that they alone exceed. Collective."""
    tensor = cells.tensor
    count = min(int(SUSPECT_SHARE * tensor.nnz), MOST_SUSPECTS) + 1  # the last one only gives the threshold
    none = Suspects(np.empty((len(tensor.shape), 0), np.int64), np.empty(0), np.empty(0))

    def of_batches(batches: Iterator[Batch]) -> Suspects:
        found = [none]
        least = 0.0
        for batch in batches:
            squares, expected = terms_at(batch.values, batch.model(cells.stack))
            is_large = batch.weighted(sizes_of(squares, expected)) > least
            positions = np.flatnonzero(is_large & may_be_suspect(batch.values, cells))
            found.append(Suspects(batch.coords_at(positions), squares.take(positions), expected.take(positions)))
            if sum(each.squares.size for each in found) > 2 * count:
                found = [_largest(found, count)]
                least = found[0].sizes[-1]
        return _largest(found, count)

    by_proc = tensor.team.gather(_largest([none, *cells.map(of_batches, cells.stored)], count))
    largest = tensor.team.on_first(lambda: _largest(by_proc, count))
    threshold = float(largest.sizes[-1]) if largest.squares.size == count else 0.0
    return largest.only(largest.sizes > threshold), threshold


def _largest(lists: list[Suspects], count: int) -> Suspects:
    joined = Suspects(*map(np.hstack, zip(*lists, strict=True)))
    return joined.only(np.argsort(-joined.sizes, kind="stable")[:count])


def are_outliers(
    suspects: Suspects, others: list[SliceResiduals], shape: Shape, nnz: int, team: Team
) -> NDArray[np.bool_]:
    """Mark the outliers among the `suspects`, given each mode's sums over the `others` of the cells. Collective."""
    totals = team.sum(np.array(others[0]).sum(axis=1))
    by_mode = [
        rows_at(team, length, np.column_stack(sums), indices).T
        for length, sums, indices in zip(shape, others, suspects.coords, strict=True)
    ]
    in_slices = np.array(by_mode).clip(0)
    return team.on_first(lambda: _never_cleared(suspects, in_slices, totals, nnz))


def _never_cleared(suspects: Suspects, in_slices: Matrix, totals: Matrix, nnz: int) -> NDArray[np.bool_]:
    """Mark the suspects that are never let back in.

    The other cells' two sums are given as `totals`, and `in_slices` as modes x 2 x suspects.
    """
    if not (totals > 0).all():  # Then the suspects are all the noise that there is.
        return np.zeros(suspects.squares.size, bool)
    slices = [np.unique(indices, return_inverse=True)[1] for indices in suspects.coords]

    def by_slice(terms: Matrix) -> Matrix:
        return np.array([np.bincount(each, terms)[each] for each in slices])

    # Where the suspects outnumber the rest of a slice, they are its noise, however large.
    is_cleared = (by_slice(np.ones(suspects.squares.size)) > in_slices[:, 1] + LEAST_PRIOR_CELLS).any(axis=0)
    while True:
        squares = np.where(is_cleared, suspects.squares, 0)
        cells = np.where(is_cleared, suspects.cells, 0)
        all_squares = totals[0] + squares.sum()
        level = all_squares / (totals[1] + cells.sum())
        slice_squares = (in_slices[:, 0] + by_slice(squares)) / level + LEAST_PRIOR_CELLS
        slice_cells = in_slices[:, 1] + by_slice(cells) + LEAST_PRIOR_CELLS
        # A cell that is no larger than the stored ones in general does no harm, however quiet its slices are.
        variances = np.maximum(level * (slice_squares / slice_cells).prod(axis=0), all_squares / nnz)
        is_newly_cleared = ~is_cleared & (suspects.sizes <= OUTLYING_SQUARE * variances)
        if not is_newly_cleared.any():
            return np.asarray(~is_cleared)
        is_cleared |= is_newly_cleared


def with_cells(others: list[SliceResiduals], added: Suspects, shape: Shape, team: Team) -> list[SliceResiduals]:
    """Return each mode's sums over the `others` and the `added` cells."""
    residuals = []
    for sums, indices, length in zip(others, added.coords, shape, strict=True):
        start, stop = stripe_of(length, team)
        is_own = (start <= indices) & (indices < stop)
        own = added.only(is_own)
        rows = indices[is_own] - start
        squares = sums.squares + np.bincount(rows, own.squares, stop - start)
        residuals.append(SliceResiduals(squares, sums.cells + np.bincount(rows, own.cells, stop - start)))
    return residuals
