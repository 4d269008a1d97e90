"""This module estimates, from a sample, what the planner needs to know about one proc's nonzeros."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import BATCH
from shmbridge.parallel.shares import Share
from shmbridge.tensor import Box

SAMPLE_SIZE = 1 << 14  # nonzeros, which gives any share of them to within about 1%
HASH_MULTIPLIER = 0x5851F42D4C957F2D  # hashes several indices to one, since numpy is slow to sort tuples
MOSTLY_USED = 0.9  # the share of a mode's rows in use, from which the next row in memory is likely the next one needed


@dataclass(frozen=True)
class Profile:
    """A Profile describes one proc's nonzeros as they are stored, or as a sorted copy would hold them."""

    nnz: int
    nbytes: int
    window: Box  # the range of each mode's indices for which the proc holds factor rows
    used_rows: Sequence[int]  # how many rows of each mode the nonzeros touch
    sorted_mode: int | None  # the mode by which all the nonzeros are sorted, if there is one
    parts: int  # in how many parts the nonzeros lie
    indices: NDArray[np.int64]  # modes x samples, 0-based
    changes: NDArray[np.bool_]  # modes x samples: whether the next nonzero has another index
    copy_order: tuple[int, ...] = ()  # if set, this describes a copy sorted by these modes, the first one slowest

    @classmethod
    def of(cls, shares: Sequence[Share], window: Box, used_rows: Sequence[int]) -> "Profile":
        """Sample the `shares`, each in proportion to its nonzeros. None of them may be empty."""
        nnz = sum(share.nnz for share in shares)
        random = np.random.default_rng(0)  # so that the same tensor always gets the same plan
        # The window's corner stands first, so that even a proc without nonzeros has a sample.
        indices = [np.array(window.starts)[:, None]]
        changes = [np.ones((len(window), 1), bool)]
        for share in shares:
            coords = share.part.coords
            start, stop = share.entries
            count = -(-min(SAMPLE_SIZE, nnz) * share.nnz // nnz)  # rounded up
            positions = random.integers(start, stop, count)
            following = np.minimum(positions + 1, stop - 1)
            indices.append(coords[:, positions].astype(np.int64) - share.part.base)
            changes.append(coords[:, positions] != coords[:, following])
        sorted_by = shares[0].part.sorted_by if len(shares) == 1 else None
        return cls(
            nnz=nnz,
            nbytes=sum(share.nbytes for share in shares),
            window=window,
            used_rows=used_rows,
            sorted_mode=sorted_by[0] if sorted_by else None,
            parts=len(shares),
            indices=np.hstack(indices),
            changes=np.hstack(changes),
        )

    @property
    def modes(self) -> range:
        return range(len(self.window))

    @property
    def sample_size(self) -> int:
        return int(self.indices.shape[1])

    def sorted_by(self, modes: tuple[int, ...]) -> "Profile":
        """Return the profile of a copy that is sorted by these modes."""
        return replace(self, sorted_mode=modes[0], copy_order=modes)

    def slowest_first(self) -> tuple[int, ...]:
        """Return the modes in the order of how often their index changes from one nonzero to the next.

        This finds the order of the nonzeros whether or not a part says that it is sorted.
        """
        return tuple(np.argsort(self.changes.sum(axis=1), kind="stable").tolist())

    def shortest_first(self) -> tuple[int, ...]:
        """Return the modes in the order of how many rows they use."""
        return tuple(np.argsort(self.used_rows, kind="stable").tolist())

    def runs(self, modes: Sequence[int]) -> float:
        """Estimate how many runs of neighbouring nonzeros agree in all of `modes`. A run also ends with its batch."""
        if not self.copy_order:
            share_that_end_a_run = float(self.changes[list(modes)].any(axis=0).mean())
            return self.nnz * (share_that_end_a_run + 1 / BATCH)
        if not set(modes) <= set(self.copy_order):
            return self.nnz
        # A sorted copy has one run for each combination of indices in these modes and in all slower ones.
        fastest = max(map(self.copy_order.index, modes))
        return self._distinct(self.copy_order[: fastest + 1]) + self.nnz / BATCH

    def _distinct(self, modes: Sequence[int]) -> float:
        """Estimate how many distinct combinations of indices the nonzeros have in these modes.

        By Good and Turing's rule, the share of the nonzeros whose combination is not in the sample is about the share
        of the sample whose combination occurs once. Each such nonzero counts as one more combination.
        """
        keys = self.indices[modes[0]]
        for mode in modes[1:]:
            keys = keys * HASH_MULTIPLIER + self.indices[mode]
        counts = np.unique_counts(keys).counts
        unseen = self.nnz * int((counts == 1).sum()) / self.sample_size
        possible = float(math.prod(self.used_rows[mode] for mode in modes))
        return min(counts.size + unseen, possible)

    def combinations(self, modes: Sequence[int]) -> int:
        """Return how many combinations of indices the window has in these modes, whether they occur or not."""
        return math.prod(self.window.lengths[mode] for mode in modes)

    def has_gaps(self, mode: int) -> bool:
        """Return whether so many slices are empty that a sorted walk cannot foresee its next row."""
        return self.used_rows[mode] < MOSTLY_USED * self.window.lengths[mode]

    def fullest_slice_share(self, mode: int) -> float:
        """Estimate the share of the nonzeros that lie in the mode's fullest slice."""
        return float(np.unique_counts(self.indices[mode]).counts.max() / self.sample_size)

    def row_ranges(self, mode: int, count: int) -> list[tuple[int, int]]:
        """Cut the mode's window into `count` ranges of indices with about equally many nonzeros."""
        quantile_positions = self.sample_size * np.arange(1, count) // count
        cuts = np.sort(self.indices[mode])[quantile_positions].tolist()
        start, stop = self.window[mode]
        return list(pairwise([start, *cuts, stop]))
