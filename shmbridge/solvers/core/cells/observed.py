"""Take sums over the cells that a mask leaves, for each factor row, without visiting the zeros.

Over a box, a sum of products of factor rows is the product of sums. So a row's sum is that over all its cells, less
that over each missing box, less the missing cells one by one. Where only listed cells count, they are added instead.
Cells with weights are taken one by one too, as `Listed` says.

To hold cells out, each index belongs to one of FOLDS *groups*. A cell is in the fold if its indices' groups add up to
one of the fold's totals, modulo FOLDS. A sum over a fold is thus a circular convolution of each mode's sums by group,
and is taken as a product of their Fourier transforms. Without a fold there is just one group.
"""

from functools import cache, partial, reduce
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.by_row import products
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.listed import Listed
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.missing import FOLDS, Fold
from shmbridge.tensor.part import read_only

NO_RATES = np.empty(0)
_TO_SPECTRUM = np.fft.rfft(np.eye(FOLDS), axis=0)

Spectra = NDArray[Any]  # complex, or real if there is only one group


class Kinds:
    """Kinds classify one mode's owned rows, so that all rows of one kind have the same sums over boxes.

    The boxes' faces cut the mode into *intervals*. A kind is an interval, and a group within it.
    """

    def __init__(self, indices: Indices, mode: int, ranges: Indices, fold: Fold | None) -> None:
        """`indices` are those of the owned rows, and `ranges` are each box's start and stop in this mode."""
        faces = np.unique(ranges)
        self.groups = FOLDS if fold else 1
        self.intervals = faces.size - 1
        self._box_starts, self._box_stops = np.searchsorted(faces, ranges).T  # counted in intervals
        self.of_rows = (np.searchsorted(faces, indices, "right") - 1) * self.groups
        if fold:
            self.of_rows += fold.groups(mode, indices)
        self.order = np.argsort(self.of_rows, kind="stable")
        self.firsts = np.flatnonzero(np.diff(self.of_rows[self.order], prepend=-1))  # of each kind, in that order
        self.present = self.of_rows[self.order[self.firsts]]  # the kinds that have rows
        edges = [*self.firsts.tolist(), indices.size]
        self.runs = dict(zip(self.present.tolist(), starmap(slice, pairwise(edges)), strict=True))

    def to_boxes(self, by_interval: Matrix) -> Matrix:
        """Return, for each box, the total over its intervals."""
        if self._box_starts.size == 1:
            return by_interval
        running = np.zeros((self.intervals + 1, *by_interval.shape[1:]))
        np.cumsum(by_interval, axis=0, out=running[1:])
        return np.asarray(running[self._box_stops] - running[self._box_starts])

    def to_intervals(self, by_box: Matrix) -> Matrix:
        """Return, for each interval, the term of the first box less the terms of the other boxes that cover it."""
        if self._box_starts.size == 1:
            return by_box
        signed = np.concatenate([by_box[:1], -by_box[1:]])
        changes = np.zeros((self.intervals + 1, *by_box.shape[1:]))  # from each interval to the next
        np.add.at(changes, self._box_starts, signed)
        np.subtract.at(changes, self._box_stops, signed)
        return np.cumsum(changes[:-1], axis=0)


@cache
def _from_spectrum(totals: range) -> Spectra:
    """Return the matrix that takes a transform of sums by the other modes' groups to the fold's sums by a row's group.

    A row of the group g meets the cells whose other groups add up to one of the fold's `totals` less g.
    """
    units = np.eye(FOLDS // 2 + 1)
    inverse = np.fft.irfft(units, axis=0) - 1j * np.fft.irfft(1j * units, axis=0)  # its products' real parts count
    return np.asarray(inverse[np.subtract.outer(totals, np.arange(FOLDS)) % FOLDS].sum(axis=0))


class Observed:
    """Observed sums p, the product of a cell's rows in all modes but one. Every call is collective.

    If it is `of_squares`, it sums p pᵀ, from which the sums of m p and m² follow, where m is the model's value.
    Call `note` for a mode whenever its factor has changed.
    """

    def __init__(
        self,
        tensor: DistributedTensor,
        factors: Factors,
        used: NDArray[np.bool_],
        of_squares: bool,
        threads: Threads,
        variances: Matrix | None = None,
    ) -> None:
        """`used` marks the stack's rows to sum for. The entries' `variances` count only in `over_boxes`."""
        self._factors = factors
        self._of_squares = of_squares
        self._threads = threads
        self._variances = variances
        self.listed = Listed(tensor, factors)
        mask = tensor.mask
        self._has_boxes = not self.listed.are_all
        fold = mask.fold if mask and self._has_boxes else None
        self._from_spectrum = _from_spectrum(fold.totals) if fold else None
        self._sum_shape = (factors.rank + 1, factors.rank) if of_squares else (factors.rank,)  # for one kind
        longest = max(factors.window.lengths)
        self._listed_sums = factors.allocate((longest if self.listed.exist else 0, factors.columns))
        factors.reserve(2 * factors.longest_bytes)  # the owned rows, and their sums

        missing_boxes = mask.marked.boxes if mask and self._has_boxes else ()
        boxes = np.array([Box.whole(tensor.shape), *missing_boxes])
        modes = range(len(tensor.shape))
        self.exchanges: list[RowExchange] = [factors.exchange(mode, used, np.float64) for mode in modes]
        self.owned = [exchange.owned for exchange in self.exchanges]
        self.kinds = [Kinds(self.owned[mode] + factors.window[mode][0], mode, boxes[:, mode], fold) for mode in modes]
        self._rows_by_kind = [factors.offsets[mode] + self.owned[mode][self.kinds[mode].order] for mode in modes]
        self.truncated = 0.0  # this proc's part of the last call's sum for zero-truncated counts
        self._spectra: dict[int, Spectra] = {}  # of the modes whose factors have not changed since

    def rows(self, mode: int) -> Matrix:
        """Return a copy of the mode's owned rows."""
        return np.asarray(self._factors.of(mode).take(self.owned[mode], axis=0)[:, : self._factors.rank], float)

    def note_all(self) -> None:
        for mode in range(len(self.kinds)):
            self.note(mode)

    def note(self, mode: int) -> None:
        """Take note that the mode's factor has changed. It is read when a sum next needs it."""
        self._spectra.pop(mode, None)

    def _spectrum(self, mode: int) -> Spectra:
        """Return, for each box, the transform of the sums by group of the mode's rows, or of their outer products."""
        if mode not in self._spectra:
            kinds = self.kinds[mode]
            by_kind = self._factors.team.sum(self._own_sums_by_kind(mode))
            by_box = kinds.to_boxes(by_kind.reshape(kinds.intervals, kinds.groups, -1))
            self._spectra[mode] = by_box if self._from_spectrum is None else _TO_SPECTRUM @ by_box
        return self._spectra[mode]

    def __call__(self, mode: int, rates: Matrix = NO_RATES) -> Matrix:
        """Return Σ p for each of the mode's owned rows, or if `of_squares`, Σ m p.

        For zero-truncated counts, `rates` are the components' weights. Each p is then divided by the chance that its
        count is not zero, and `truncated` is set to the sum of the loss's terms that lack x, as `sum_products` says.
        """
        if not self._has_boxes:
            return self._over_listed(mode, rates)
        kinds = self.kinds[mode]
        by_kind = self.over_boxes(mode)
        if self._of_squares:
            in_order = self._rows_in_order_of_kinds(mode)
            for kind, run in kinds.runs.items():
                in_order[run] = np.dot(in_order[run], by_kind[kind, :-1])
            sums = np.empty(in_order.shape)
            sums[kinds.order] = in_order
        else:
            sums = by_kind[kinds.of_rows]
        if self.listed.exist:
            sums -= self._over_listed(mode, rates)
        return sums

    def total(self, weights: Matrix | float = 1.0) -> float:
        """Return Σ m for components with these `weights`, or if `of_squares`, Σ m²."""
        shortest = int(np.argmin(self._factors.shape))
        own = np.vdot(self.rows(shortest) * weights, self(shortest))
        return float(self._factors.team.sum(np.array([own]))[0])

    def over_boxes(self, mode: int) -> Matrix:
        """Return Σ p for each kind of the mode's rows, over its cells outside the missing boxes, listed or not.

        If `of_squares`, return Σ p pᵀ, with one more row below it: the sum of p's expected squares under the variances.
        """
        if not self._has_boxes:
            return np.zeros((1, *self._sum_shape))
        kinds = self.kinds[mode]
        spectra = [self._spectrum(other) for other in range(len(self.kinds)) if other != mode]
        by_box = reduce(np.multiply, spectra or [np.ones_like(self._spectrum(mode))])  # a vector has no other mode
        if self._from_spectrum is not None:
            by_box = (self._from_spectrum @ by_box).real
        return kinds.to_intervals(by_box).reshape(-1, *self._sum_shape)

    def _rows_in_order_of_kinds(self, mode: int) -> Matrix:
        """Return a copy of the mode's owned rows, with those of each kind together."""
        return np.asarray(self._factors.stack.take(self._rows_by_kind[mode], axis=0)[:, : self._factors.rank], float)

    def _own_sums_by_kind(self, mode: int) -> Matrix:
        """Return for each kind the sum of the mode's owned rows, or their Gram matrix and their expected squares."""
        rank = self._factors.rank
        kinds = self.kinds[mode]
        rows = self._rows_in_order_of_kinds(mode)
        sums = np.zeros((kinds.intervals * kinds.groups, *self._sum_shape))
        if not self._of_squares:
            sums[kinds.present] = np.add.reduceat(rows, kinds.firsts)
            return sums
        for kind, run in kinds.runs.items():
            of_kind = rows[run]
            np.dot(of_kind.T, of_kind, out=sums[kind, :rank])
        sums[:, rank] = sums.diagonal(0, 1, 2)
        if self._variances is not None:
            variances = self._variances.take(self._rows_by_kind[mode], axis=0)
            sums[kinds.present, rank] += np.add.reduceat(variances, kinds.firsts)[:, :rank]
        return sums

    def _over_listed(self, mode: int, rates: Matrix) -> Matrix:
        """Return the sums of `__call__` over the listed cells alone."""
        factors = self._factors
        order = len(factors.shape)
        length = factors.window.lengths[mode]
        by_row = self.listed(mode)
        sums = self._listed_sums[:length]
        weights = np.zeros(factors.columns)
        weights[: factors.rank] = rates if rates.size else 1
        if self._of_squares:
            term = products.TIMES_MODEL
        elif rates.size:
            term = products.OVER_CHANCE
        else:
            term = products.PLAIN
        constants = {name: factors.constants[name] for name in ("COLUMNS", "LOOKAHEAD")}
        constants["WEIGHTED"] = self.listed.are_weighted
        task = partial(products.sum_products, sums, read_only(factors.stack), factors.offsets[mode], *by_row)
        spans = by_row.pieces(np.arange(length), self._threads, factors.columns * order)
        calls = [partial(task, span, weights, **constants, OTHERS=order - 1, TERM=term) for span in spans]
        self.truncated = sum(self._threads.run(calls))
        self.exchanges[mode].sum_at_owners(sums[None])
        return np.asarray(sums.take(self.owned[mode], axis=0)[:, : factors.rank])
