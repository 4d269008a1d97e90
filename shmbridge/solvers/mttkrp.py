"""How one mode's MTTKRP is shared among threads, so that no two write the same row."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu import sparse
from shmbridge.kernels.cpu.matrices import zero_rows
from shmbridge.kernels.cpu.threads import Threads, even_spans
from shmbridge.parallel.shares import Share
from shmbridge.solvers.factors import Factors
from shmbridge.tensor.model import Matrix
from shmbridge.tensor.part import Part

PRIVATE_BYTES_PER_NONZERO = 2  # the most that private outputs may cost
LONG_RUN = 8  # shorter runs lose more to mispredicted branches than they save


class Piece(NamedTuple):
    """One kernel call."""

    part: Part
    entries: tuple[int, int]
    targets: tuple[int, int] | None = None  # if set, only these indices of the mode, in the part's base


class Task(NamedTuple):
    """One thread's work."""

    out: Matrix
    pieces: list[Piece]


class Mttkrp:
    """Threads split the nonzeros of a short mode, each with a private output, and the rows of a long one."""

    def __init__(
        self, shares: Sequence[Share], factors: Factors, mode: int, out: Matrix, scale: float, threads: Threads
    ) -> None:
        self._factors, self._out, self._scale, self._threads = factors, out, scale, threads
        self._modes = sparse.output_first(mode, len(factors.shape))
        shares = [share for share in shares if share.nnz]
        nnz = sum(share.nnz for share in shares)
        count = threads.worth(nnz * factors.columns * len(factors.shape))
        if (count - 1) * out.nbytes <= PRIVATE_BYTES_PER_NONZERO * nnz:
            outs = [out, *(zero_rows(*out.shape) for _ in range(count - 1))]
            self._tasks = [
                Task(outs[i], [Piece(share.part, even_spans(*share.entries, count)[i]) for share in shares])
                for i in range(count)
            ]
        else:
            ranges = _row_ranges(shares, mode, factors.window[mode], count)
            self._tasks = [Task(out, [_piece_for(share, mode, rows) for share in shares]) for rows in ranges]
        self._has_runs = _mean_run(shares, mode) >= LONG_RUN

    def __call__(self) -> Matrix:
        """Add this proc's terms to the output, and return it."""
        self._threads.map(self._run, self._tasks)
        for private, _ in self._tasks:
            if private is not self._out:
                self._out += private
                private.fill(0)
        return self._out

    def _run(self, task: Task) -> None:
        factors, modes = self._factors, self._modes
        for part, entries, targets in task.pieces:
            into_stack = factors.shifts(part.base)
            shifts = (-factors.window[modes[0]][0] - part.base, *(into_stack[mode] for mode in modes[1:]))
            data = part.coords, part.values, self._scale, modes, shifts, entries, targets or (0, 0)
            constants = factors.constants | {"FILTERED": targets is not None, "RUNS": self._has_runs}
            sparse.mttkrp(task.out, factors.stack, *data, **constants)


def _row_ranges(shares: Sequence[Share], mode: int, window: tuple[int, int], count: int) -> list[tuple[int, int]]:
    """Ranges of indices with about equal nonzeros, judged from a sample."""
    stride = max(sum(share.nnz for share in shares) // (1024 * count), 1) | 1
    indices = [s.part.coords[mode, slice(*s.entries, stride)].astype(np.int64) - s.part.base for s in shares]
    ordered = np.sort(np.concatenate(indices))
    return list(pairwise([window[0], *(int(ordered[ordered.size * i // count]) for i in range(1, count)), window[1]]))


def _piece_for(share: Share, mode: int, rows: tuple[int, int]) -> Piece:
    """Where a part is sorted by this mode, a thread need not look at the other threads' entries."""
    part = share.part
    targets = rows[0] + part.base, rows[1] + part.base
    if not part.sorted_by or part.sorted_by[0] != mode:
        return Piece(part, share.entries, targets)
    start, stop = (bisect_left(part.coords[mode], index, *share.entries, key=int) for index in targets)
    return Piece(part, (start, stop))


def _mean_run(shares: Sequence[Share], mode: int) -> float:
    """How many neighbours in a row have the same index, judged from a sample."""
    looked = changes = 1
    for share in shares:
        indices, stride = share.part.coords[mode, slice(*share.entries)], share.nnz // 1024 | 1
        changed = indices[:-1:stride] != indices[1::stride]
        looked, changes = looked + changed.size, changes + int(changed.sum())
    return looked / changes
