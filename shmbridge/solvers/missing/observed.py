"""Sums over the cells that a mask leaves, for each factor row, without visiting the zeros.

Over a box, a sum of products of factor rows is the product of sums. So a row's sum is that over all its cells, less
that over each missing box, less the missing cells one by one. Where only listed cells count, they are added instead.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows, in_blocks
from shmbridge.kernels.cpu.products import add_products
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.factors import Factors
from shmbridge.tensor import Box, Mask, Matrix
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.missing import FOLDS
from shmbridge.tensor.part import read_only

_NO_WEIGHTS = np.empty(0)


class ByRow(NamedTuple):
    """Owned row j has ``sums[kinds[j]]``. Rows that the same boxes and groups hold are of one kind."""

    sums: Matrix
    kinds: Indices


class _Listing(NamedTuple):
    coords: NDArray[Any]
    base: int
    span: tuple[int, int]


class _Rows:
    """One mode's owned rows, in the order of their kinds: by stretch between the boxes' faces, and then by group."""

    def __init__(self, exchange: RowExchange, mode: int, first_index: int, ranges: Indices, mask: Mask) -> None:
        self.exchange, indices, faces = exchange, exchange.owned + first_index, np.unique(ranges)
        self.groups, self.stretches = FOLDS if mask.fold and not mask.only_listed else 1, faces.size - 1
        self.boxes = np.searchsorted(faces, ranges).T  # each one's first stretch, and the one after its last
        kinds = (np.searchsorted(faces, indices, "right") - 1) * self.groups
        kinds += mask.fold.groups(mode, indices) if mask.fold and self.groups > 1 else 0
        order = np.argsort(kinds, kind="stable")
        self.owned, self.kinds = exchange.owned[order], kinds[order]
        self.runs = list(pairwise([*np.flatnonzero(np.diff(self.kinds, prepend=-1)).tolist(), kinds.size]))


class Observed:
    """Of the product p of the other modes' rows in `stack`; or if `outer`, of p pᵀ. Every call is collective."""

    def __init__(
        self,
        tensor: DistributedTensor,
        factors: Factors,
        stack: Rows,
        used: NDArray[np.bool_],
        outer: bool,
        threads: Threads,
    ) -> None:
        """Call `note_all` first, and `note` for a mode whenever its factor has changed."""
        assert tensor.mask
        self._mask, self._factors, self._stack, self._threads = tensor.mask, factors, stack, threads
        self._item = (factors.rank,) * (1 + outer)
        self._listings, is_listed = _listings(tensor, tensor.mask)
        self._width = factors.columns ** (1 + outer) * is_listed
        longest = max(factors.window.lengths)
        self._listed = factors.allocate((longest * self._width,))
        factors.reserve(2 * self._listed.nbytes)  # the owned rows' sums, and those over their boxes
        boxes = np.array([Box.whole(tensor.shape), *(() if tensor.mask.only_listed else tensor.mask.marked.boxes)])
        self._rows = [
            _Rows(factors.exchange(mode, used, np.float64, self._width), mode, start, boxes[:, mode], tensor.mask)
            for mode, (start, _) in enumerate(factors.window)
        ]
        self.truncated = 0.0  # over this proc's cells
        self.owned = [rows.owned for rows in self._rows]
        self._own_sums = [np.empty(0)] * len(self._rows)  # by kind
        self._spectra = [np.empty(0, complex)] * len(self._rows)  # by box, of the sums by group

    def rows(self, mode: int) -> Matrix:
        """The owned ones, as `ByRow` orders them."""
        return np.asarray(self._stack[self._factors.span(mode)][self.owned[mode], : self._factors.rank], float)

    def note_all(self) -> None:
        for mode in range(len(self._rows)):
            self.note(mode)

    def note(self, mode: int) -> None:
        if self._mask.only_listed:
            return
        rows, values = self._rows[mode], self.rows(mode)
        sums = self._own_sums[mode] = np.zeros((rows.stretches * rows.groups, *self._item))
        for start, stop in rows.runs:
            run = values[start:stop]
            sums[rows.kinds[start]] = run.T @ run if len(self._item) == 2 else run.sum(axis=0)
        running = np.zeros((rows.stretches + 1, rows.groups, *self._item))
        np.cumsum(self._factors.team.sum(sums).reshape(running[1:].shape), axis=0, out=running[1:])
        self._spectra[mode] = np.fft.rfft(running[rows.boxes[1]] - running[rows.boxes[0]], axis=1)

    def __call__(self, mode: int, weights: Matrix = _NO_WEIGHTS) -> ByRow:
        """`weights` are for zero-truncated counts, as in `add_products`, whose sum is then left in `truncated`."""
        rows = self._rows[mode]
        if not self._width:
            return ByRow(self._over_boxes(mode), rows.kinds)
        sums = self._over_listed(mode, weights)
        if not self._mask.only_listed:
            np.subtract(self._over_boxes(mode)[rows.kinds], sums, out=sums)
        return ByRow(sums, np.arange(len(sums)))

    def total(self, mode: int, by_row: ByRow) -> float:
        """The sum of the model's values, or if `outer` of their squares. Only `mode` has changed since `by_row`."""
        if not self._width:
            own = np.vdot(self._own_sums[mode], by_row.sums)
        else:
            rows = self.rows(mode)
            own = np.vdot(rows, by_row.sums @ rows[..., None] if len(self._item) == 2 else by_row.sums)
        return float(self._factors.team.sum(np.array([own]))[0])

    def _over_boxes(self, mode: int) -> Matrix:
        """The groups of a cell add up, so over the other modes their sums convolve."""
        rows, fold = self._rows[mode], self._mask.fold
        spectrum = np.ones_like(self._spectra[mode])
        for other in self._spectra[:mode] + self._spectra[mode + 1 :]:
            spectrum *= other
        sums = np.fft.irfft(spectrum, rows.groups, axis=1)
        if fold:
            held_out = sums[:, -np.arange(FOLDS)]
            sums = held_out if fold.is_held_out else sums.sum(axis=1, keepdims=True) - held_out
        sums[1:] *= -1
        steps = np.zeros((rows.stretches + 1, *sums.shape[1:]))
        np.add.at(steps, rows.boxes[0], sums)
        np.subtract.at(steps, rows.boxes[1], sums)
        return np.cumsum(steps[:-1], axis=0).reshape(-1, *self._item)

    def _over_listed(self, mode: int, weights: Matrix) -> Matrix:
        factors, rows, (start, stop) = self._factors, self._rows[mode], self._factors.window[mode]
        out = self._listed[: (stop - start) * self._width].reshape(1, stop - start, self._width)
        out.fill(0)
        outer, self.truncated = factors.rank * (len(self._item) == 2), 0.0
        constants = factors.constants | in_blocks(self._stack)
        for coords, base, span in self._listings:
            call = partial(add_products, out, read_only(self._stack), coords, factors.shifts(base), mode, outer, span)
            sample = np.sort(coords[mode, span[0] : span[1] : 1 + (span[1] - span[0]) // 4096])
            tasks = self._threads.worth((span[1] - span[0]) * self._width)
            cuts = [start + base, *sample[sample.size * np.arange(1, tasks) // tasks].tolist(), stop + base]
            calls = [partial(call, targets, start + base, weights, **constants) for targets in pairwise(cuts)]
            self.truncated += sum(self._threads.run(calls))
        rows.exchange.whole.sum_at_owners(out)
        padded: Any = out.reshape(stop - start, *(factors.columns for _ in self._item))
        is_all = rows.owned.size == len(padded) and bool((np.diff(rows.owned) > 0).all())  # spares a large copy
        return np.ascontiguousarray(padded[(slice(None) if is_all else rows.owned, *map(slice, self._item))])


def _listings(tensor: DistributedTensor, mask: Mask) -> tuple[Sequence[_Listing], bool]:
    """This proc's cells to take one by one, and whether any proc has such."""
    if mask.only_listed:
        return [
            _Listing(share.part.coords, share.part.base, share.entries) for share in tensor.shares if share.nnz
        ], True
    regions = [*(share.cells for share in tensor.shares), *(block.box for block in tensor.blocks), *tensor.own_gaps()]
    marked = mask.marked.cells
    own = [positions for region, positions in holders(marked, regions, tensor.shape) if region is not None]
    lists = [marked.take(np.concatenate([np.empty(0, int), *own]), axis=1), mask.marked.own_cells]
    if mask.fold:
        lists = [cells.compress(mask.fold.contains(cells), axis=1) for cells in lists]
    listings = [_Listing(read_only(cells), 0, (0, cells.shape[1])) for cells in lists if cells.size]
    return listings, any(tensor.team.gather_all(len(listings)))
