"""Take the sums of an account under least squares, where they need only a few operations for each cell.

With x a cell's value, m the model's and c the data's mean, the excess is (x - m)², that of the constant is (x - c)²,
and the gain rate is 2x - m - c. `Cells.sums` gives the same for any loss, several times more slowly.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.nonzeros.residuals import add_squares
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.cells.all_cells import PowerSums
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.cells import Cells, Sum, Zeros
from shmbridge.solvers.core.survey import Sums
from shmbridge.solvers.judge.diagnostics.owned_rows import OwnedRows
from shmbridge.solvers.judge.intervals.outliers import Shortlist
from shmbridge.tensor import Coords, Matrix, Part
from shmbridge.tensor.part import Run, read_only

NOTHING = np.empty(0)


class _Tally(NamedTuple):
    """A _Tally is one thread's or one proc's share of the sums."""

    excess: Matrix  # by row of the stack
    cells: Matrix  # likewise, or empty for a thread that counts none
    totals: Matrix  # of the constant's excess, and of the gain rates
    gain_rates: Matrix  # Σ (2x - m - c) m_r for each component r
    components: Matrix  # Σ m_r

    def add(self, other: "_Tally") -> None:
        for own, its in zip(self, other, strict=True):
            if its.size:
                own += its


def takes(cells: Cells) -> bool:
    """Say whether `SquareSums` serves for these cells. It does not for a dense tensor with cells outside its blocks."""
    return cells.loss.record.is_least_squares and (cells.zeros is Zeros.NONE or not cells.tensor.is_dense)


class SquareSums:
    """SquareSums sum over the cells that count, each as many times as its weight says. Every call is collective."""

    def __init__(self, cells: Cells, data: Sums, owned: OwnedRows, threads: Threads) -> None:
        self._cells = cells
        self._data = data
        self._owned = owned
        self._threads = threads
        self._factors = cells.factors
        self._tensor = cells.tensor
        self._mean = cells.loss.constant

    def __call__(self, shortlist: Shortlist | None) -> dict[str, Sum]:
        """Return the sums under the names of an `Accountant`'s quantities. Enter the residuals in any `shortlist`."""
        has_zeros = self._cells.zeros is not Zeros.NONE
        if has_zeros:
            by_thread = self._threads.map(partial(self._over_runs, shortlist), self._runs_by_thread())
            tally = self._as_if_all_zero()
        else:
            by_thread = self._cells.map(partial(self._over_batches, shortlist), self._cells.stored)
            tally = self._empty() if self._tensor.is_uneven else self._counted_evenly()
        for of_thread, its_shortlist in by_thread:
            tally.add(of_thread)
            if shortlist and its_shortlist:
                shortlist.take_over(its_shortlist)

        team = self._tensor.team
        own_excess = tally.excess[self._factors.span(0)].sum()
        own = np.hstack([own_excess, tally.totals, tally.gain_rates, tally.components])
        totals, gain_rates, components = np.split(team.broadcast(team.sum(own)), [3, 3 + self._factors.rank])
        excess, of_constant, gain_rate = totals.tolist()
        if has_zeros:  # whose totals follow from the data's own sums
            data = self._data
            of_constant = data.sum_of_squares - self._mean * data.sum
            gain_rate = data.sum - components.sum()
        return {
            "cells": Sum(self._tensor.total_weight, tally.cells, components),
            "least": Sum(0.0, NOTHING, NOTHING),
            "excess": Sum(excess, tally.excess, NOTHING),
            "of_constant": Sum(of_constant, NOTHING, NOTHING),
            "gain_rate": Sum(gain_rate, NOTHING, gain_rates),
        }

    def _empty(self) -> _Tally:
        rows = len(self._factors.stack)
        rank = self._factors.rank
        return _Tally(np.zeros(rows), np.zeros(rows), np.zeros(2), np.zeros(rank), np.zeros(rank))

    def _over_batches(self, like: Shortlist | None, batches: Iterator[Batch]) -> tuple[_Tally, Shortlist | None]:
        """Sum over stored cells that are all that count. Each is squared alone, so that a baseline costs no digits."""
        tally = self._empty()
        shortlist = like and like.blank()
        stack = self._cells.stack
        modes = range(len(self._tensor.shape))
        for batch in batches:
            residuals = batch.model(stack)
            np.subtract(batch.values, residuals, out=residuals)
            centred = batch.values - self._mean
            rates = centred + residuals
            squares = np.square(residuals, out=residuals)
            weights = np.ascontiguousarray(batch.weights) if self._tensor.is_uneven else None
            if weights is not None:
                squares *= weights
                rates *= weights
                batch.add_by_slice(tally.cells, stack, weights, modes)
                tally.components[:] += batch.by_component(stack, weights)
            batch.add_by_slice(tally.excess, stack, squares, modes)
            tally.totals[:] += np.vdot(centred, centred if weights is None else centred * weights), rates.sum()
            tally.gain_rates[:] += batch.by_component(stack, rates)
            if shortlist:
                shortlist.enter(squares, batch.coords_at)
        return tally, shortlist

    def _runs_by_thread(self) -> list[list[Run]]:
        runs = self._tensor.runs()
        entries = sum(share.nnz for share in self._tensor.shares)
        tasks = self._threads.worth(entries * self._factors.columns * len(self._tensor.shape))
        return [runs[slice(*span)] for span in even_spans(0, len(runs), min(tasks, len(runs)) or 1)]

    def _over_runs(self, like: Shortlist | None, runs: list[Run]) -> tuple[_Tally, Shortlist | None]:
        """Sum what a sparse tensor's entries add to the sums of zeros in their places."""
        tally = self._empty()._replace(cells=NOTHING)
        shortlist = like and like.blank()
        factors = self._factors
        by_component = np.zeros(factors.columns)
        for run in runs:
            part = run.part
            assert isinstance(part, Part)
            squares = np.empty(run.stop - run.start)
            weights = read_only(NOTHING if run.weights is None else run.weights)
            entries = part.coords, part.values, weights, factors.shifts(part.base), run.start, self._cells.loss.scale
            add_squares(squares, tally.excess, by_component, read_only(factors.stack), *entries, **factors.constants)
            if shortlist:
                squares[run.values == 0] = 0  # as `may_be_suspect` has it
                shortlist.enter(squares, partial(_coords_in, run))
        tally.gain_rates[:] = 2 * by_component[: factors.rank]
        return tally, shortlist

    def _as_if_all_zero(self) -> _Tally:
        """Return the sums that all cells would have if they were zeros, but for the two `totals`."""
        if self._tensor.is_uneven:
            all_cells = self._cells.all_cells
            tally = self._empty()._replace(cells=all_cells.counts, components=all_cells.power_sums(1).by_component)
            squares = all_cells.power_sums(2)
        else:
            tally = self._counted_evenly()
            squares = self._even_squares()
        return tally._replace(excess=squares.by_row, gain_rates=-squares.by_component - self._mean * tally.components)

    def _counted_evenly(self) -> _Tally:
        """Return only the `cells` and the `components`, for a tensor in which every cell counts once."""
        tally = self._empty()
        shape = self._tensor.shape
        for length, rows in zip(shape, self._owned.by_mode, strict=True):
            tally.cells[rows] = float(math.prod(shape) // length)
        tally.components[:] = self._once(self._owned.column_sums.prod(axis=0))
        return tally

    def _even_squares(self) -> PowerSums:
        """Return the sums of m² for such a tensor. A row a has aᵀ H a, where H multiplies the other Gram matrices."""
        grams = self._owned.grams
        of_others = [np.delete(grams, mode, axis=0).prod(axis=0) for mode in range(len(grams))]
        by_row = np.zeros(len(self._factors.stack))

        def fill(mode: int, rows: Indices, entries: Matrix) -> None:
            by_row[rows] = np.einsum("ir,ir->i", entries @ of_others[mode], entries)

        self._owned.map(fill)
        return PowerSums(by_row, self._once(grams.prod(axis=0).sum(axis=0)))

    def _once(self, total: Matrix) -> Matrix:
        """Return this proc's share of a `total` that every proc knows."""
        return total if self._tensor.team.proc == 0 else np.zeros_like(total)


def _coords_in(run: Run, positions: Coords) -> Coords:
    return run.coords[:, positions].astype(np.int64) - run.base
