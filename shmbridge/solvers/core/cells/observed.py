"""Sums over the cells that a mask leaves, for each factor row, without visiting the zeros.

Over a box, a sum of products of factor rows is the product of sums. So a row's sum is that over all its cells, less
that over each missing box, less the missing cells one by one. Where only listed cells count, they are added instead.
"""

from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.by_row import products
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.listed import Listed
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.missing import FOLDS, Fold
from shmbridge.tensor.part import read_only

NO_RATES = np.empty(0)


class Kinds:
    """One mode's owned rows. Those that the same boxes and groups hold are of one kind, and have the same sums."""

    def __init__(self, indices: Indices, mode: int, ranges: Indices, fold: Fold | None) -> None:
        """A kind is a stretch between the boxes' faces, and a group within it."""
        faces = np.unique(ranges)
        self.groups, self.stretches = FOLDS if fold else 1, faces.size - 1
        self.boxes = np.searchsorted(faces, ranges).T  # each one's first stretch, and the one after its last
        self.of_rows = (np.searchsorted(faces, indices, "right") - 1) * self.groups
        self.of_rows += fold.groups(mode, indices) if fold else 0
        self.order = np.argsort(self.of_rows, kind="stable")
        edges = [*np.flatnonzero(np.diff(self.of_rows[self.order], prepend=-1)).tolist(), indices.size]
        self.members: dict[int, Indices | slice] = {
            int(self.of_rows[self.order[a]]): self.order[a:b] if fold else slice(a, b) for a, b in pairwise(edges)
        }


class Observed:
    """Of p, the product of a cell's rows in the other modes. Every call is collective.

    Call `note_all` first, and `note` for a mode whenever its factor has changed.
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
        """The entries' `variances` count only in the last row of `over_boxes`."""
        self._factors, self._of_squares, self._threads, self._variances = factors, of_squares, threads, variances
        mask, self.listed = tensor.mask, Listed(tensor, factors)
        self._has_boxes = not (mask and mask.only_listed)
        self._fold = mask.fold if mask and self._has_boxes else None
        self._item = (factors.rank + 1, factors.rank) if of_squares else (factors.rank,)
        self._listed_sums = factors.allocate((max(factors.window.lengths) * self.listed.exist, factors.columns))
        factors.reserve(2 * factors.longest_bytes)  # the owned rows, and their sums
        boxes = np.array([Box.whole(tensor.shape), *(mask.marked.boxes if mask and self._has_boxes else ())])
        modes = range(len(tensor.shape))
        self.exchanges: list[RowExchange] = [factors.exchange(mode, used, np.float64) for mode in modes]
        self.owned = [exchange.owned for exchange in self.exchanges]
        self.kinds = [
            Kinds(self.owned[mode] + factors.window[mode][0], mode, boxes[:, mode], self._fold) for mode in modes
        ]
        self.truncated = 0.0  # over this proc's cells
        self._spectra = [np.empty(0, complex) for _ in modes]  # by box, of the sums by group

    def rows(self, mode: int) -> Matrix:
        """The owned ones."""
        return np.asarray(self._factors.of(mode).take(self.owned[mode], axis=0)[:, : self._factors.rank], float)

    def note_all(self) -> None:
        for mode in range(len(self.kinds)):
            self.note(mode)

    def note(self, mode: int) -> None:
        if not self._has_boxes:
            return
        factors, kinds, rank = self._factors, self.kinds[mode], self._factors.rank
        sums = np.zeros((kinds.stretches * kinds.groups, *self._item))
        for kind, members in kinds.members.items():
            rows = factors.offsets[mode] + self.owned[mode][members]
            values = np.asarray(factors.stack.take(rows, axis=0)[:, :rank], float)
            if not self._of_squares:
                sums[kind] = np.einsum("ir->r", values)
                continue
            sums[kind, :rank] = values.T @ values
            sums[kind, rank] = sums[kind].diagonal()
            if self._variances is not None:
                sums[kind, rank] += np.einsum("ir->r", self._variances.take(rows, axis=0))[:rank]
        running = np.zeros((kinds.stretches + 1, kinds.groups, *self._item))
        np.cumsum(factors.team.sum(sums).reshape(running[1:].shape), axis=0, out=running[1:])
        self._spectra[mode] = np.fft.rfft(running[kinds.boxes[1]] - running[kinds.boxes[0]], axis=1)

    def __call__(self, mode: int, rates: Matrix = NO_RATES) -> Matrix:
        """For each owned row, the sum of p, or `of_squares` that of p times the model's value.

        `rates` are the weights of a model of zero-truncated counts, as in `sum_products`. Its sum is `truncated`.
        """
        kinds, by_kind = self.kinds[mode], self.over_boxes(mode)
        if not self._has_boxes:
            return self._over_listed(mode, rates)
        if self._of_squares:
            sums = self.rows(mode)
            for kind, members in kinds.members.items():
                sums[members] = sums[members] @ by_kind[kind, :-1]
        else:
            sums = by_kind[kinds.of_rows]
        return np.subtract(sums, self._over_listed(mode, rates), out=sums) if self.listed.exist else sums

    def total(self, weights: Matrix | float = 1.0) -> float:
        """The sum of the model's values, or `of_squares` that of their squares."""
        shortest = int(np.argmin(self._factors.shape))
        return float(self._factors.team.sum(np.array([np.vdot(self.rows(shortest) * weights, self(shortest))]))[0])

    def over_boxes(self, mode: int) -> Matrix:
        """By kind, without regard to listed cells: the sum of p, or of p pᵀ with the expected squares of p below it.

        The groups of a cell add up, so over the other modes their sums convolve.
        """
        kinds, fold = self.kinds[mode], self._fold
        if not self._has_boxes:
            return np.zeros((1, *self._item))
        spectrum = np.ones_like(self._spectra[mode])
        for other in self._spectra[:mode] + self._spectra[mode + 1 :]:
            spectrum *= other
        sums = np.fft.irfft(spectrum, kinds.groups, axis=1)
        if fold:
            sums = sum((sums[:, (total - np.arange(FOLDS)) % FOLDS] for total in fold.totals), np.zeros_like(sums))
        sums[1:] *= -1
        steps = np.zeros((kinds.stretches + 1, *sums.shape[1:]))
        np.add.at(steps, kinds.boxes[0], sums)
        np.subtract.at(steps, kinds.boxes[1], sums)
        return np.cumsum(steps[:-1], axis=0).reshape(-1, *self._item)

    def _over_listed(self, mode: int, rates: Matrix) -> Matrix:
        factors, by_row, length = self._factors, self.listed(mode), self._factors.window.lengths[mode]
        out, weights = self._listed_sums[:length], np.zeros(factors.columns)
        weights[: factors.rank] = rates if rates.size else 1
        term = products.TIMES_MODEL if self._of_squares else products.OVER_CHANCE if rates.size else products.PLAIN
        constants = {name: factors.constants[name] for name in ("COLUMNS", "LOOKAHEAD")}
        task = partial(products.sum_products, out, read_only(factors.stack), factors.offsets[mode], *by_row)
        spans = by_row.pieces(np.arange(length), self._threads, factors.columns * len(factors.shape))
        calls = [partial(task, span, weights, **constants, OTHERS=len(factors.shape) - 1, TERM=term) for span in spans]
        self.truncated = sum(self._threads.run(calls))
        self.exchanges[mode].sum_at_owners(out[None])
        return np.asarray(out.take(self.owned[mode], axis=0)[:, : factors.rank])
