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

from shmbridge.parallel.shares import DistributedTensor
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
    """Suspects are some stored cells with their terms of the `SliceResiduals`."""

    coords: Coords  # modes x count
    squares: Matrix
    cells: Matrix

    @property
    def sizes(self) -> Matrix:
        return sizes_of(self.squares, self.cells)

    def only(self, chosen: NDArray[np.int64] | NDArray[np.bool_]) -> "Suspects":
        return Suspects(self.coords[:, chosen], self.squares[chosen], self.cells[chosen])

    def negated(self) -> "Suspects":
        """Return the cells with terms that take theirs out of a sum."""
        return Suspects(self.coords, -self.squares, -self.cells)


def sizes_of(squares: Matrix, cells: Matrix) -> Matrix:
    """Return the cells' `squares`, each divided among the `cells` that it stands for if those are more than one."""
    return np.asarray(squares / np.maximum(cells, 1))


def may_be_suspect(x: Matrix, cells: Cells) -> NDArray[np.bool_]:
    """Mark the data that are known to be stored, since the zeros of a sparse tensor are not visited one by one."""
    return np.asarray((x != 0) | (cells.zeros is Zeros.NONE))


class Shortlist:
    """A Shortlist keeps the largest of the cells that are entered in it, out of which the suspects are chosen."""

    def __init__(self, tensor: DistributedTensor) -> None:
        self._tensor = tensor
        self._most = min(int(SUSPECT_SHARE * tensor.nnz), MOST_SUSPECTS)
        self._threshold = 0.0  # A suspect's size exceeds this.
        self._lists = [Suspects(np.empty((len(tensor.shape), 0), np.int64), np.empty(0), np.empty(0))]
        self._length = 0  # of those together

    def blank(self) -> "Shortlist":
        """Return an empty list for another thread."""
        return Shortlist(self._tensor)

    def enter(self, squares: Matrix, coords_at: Callable[[Coords], Coords], cells: Matrix | None = None) -> None:
        """Enter some cells' terms of the `SliceResiduals`. By default each cell stands for one.

        `coords_at` gives the indices of the cells at some positions of the flattened terms.
        """
        sizes = (squares if cells is None else sizes_of(squares, cells)).reshape(-1)
        positions = np.flatnonzero(sizes > self._threshold)
        if positions.size > self._most:
            positions = positions[self._among_largest(sizes[positions])]
        if positions.size:
            its_cells = np.ones(positions.size) if cells is None else cells.take(positions)
            self._add(Suspects(coords_at(positions), squares.take(positions), its_cells))

    def take_over(self, other: "Shortlist") -> None:
        self._threshold = max(self._threshold, other._threshold)
        self._add(other._pruned())

    def suspects(self) -> tuple[Suspects, float]:
        """Return the largest of all procs' cells, and the size that they alone exceed. Collective."""
        team = self._tensor.team
        by_proc = team.gather((self._pruned(), self._threshold))

        def of_all_procs() -> tuple[Suspects, float]:
            for suspects, threshold in by_proc[1:]:
                self._threshold = max(self._threshold, threshold)
                self._add(suspects)
            return self._pruned(), self._threshold

        return team.on_first(of_all_procs)

    def _add(self, suspects: Suspects) -> None:
        self._lists.append(suspects)
        self._length += suspects.squares.size
        if self._length > 2 * self._most:
            self._pruned()

    def _pruned(self) -> Suspects:
        """Drop the cells that can no longer be suspects, and return the others."""
        joined = Suspects(*map(np.hstack, zip(*self._lists, strict=True)))
        kept = joined.only(self._among_largest(joined.sizes))
        self._lists = [kept]
        self._length = kept.squares.size
        return kept

    def _among_largest(self, sizes: Matrix) -> NDArray[np.int64]:
        """Raise the threshold until few enough of the `sizes` exceed it, and return the positions of those."""
        if sizes.size > self._most:
            place = sizes.size - self._most - 1
            self._threshold = max(self._threshold, float(np.partition(sizes, place)[place]))
        return np.flatnonzero(sizes > self._threshold)


def shortlist_of(cells: Cells, terms_at: NoiseTerms) -> Shortlist:
    """Enter this proc's stored cells in a list, in a pass of their own."""

    def of_batches(batches: Iterator[Batch]) -> Shortlist:
        shortlist = Shortlist(cells.tensor)
        stack = cells.stack
        for batch in batches:
            squares, expected = terms_at(batch.values, batch.model(stack))
            squares = np.where(may_be_suspect(batch.values, cells), batch.weighted(squares), 0)
            shortlist.enter(squares, batch.coords_at, expected)
        return shortlist

    shortlist, *of_other_threads = cells.map(of_batches, cells.stored)
    for other in of_other_threads:
        shortlist.take_over(other)
    return shortlist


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
