"""What the planner knows about one proc's nonzeros, judged from a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import BATCH
from shmbridge.parallel.shares import Share
from shmbridge.tensor import Box

SAMPLE = 1 << 14
MIXER = 0x5851F42D4C957F2D  # hashes several indices to one, since numpy is slow to sort tuples


@dataclass(frozen=True)
class Profile:
    nnz: int
    nbytes: int
    window: Box
    used: Sequence[int]  # how many rows of each mode the nonzeros touch
    leader: int | None  # the mode by which all the nonzeros are sorted
    parts: int
    indices: NDArray[np.int64]  # modes x samples, 0-based
    changes: NDArray[np.bool_]  # modes x samples: whether the next nonzero has another index
    regrouping: tuple[int, ...] = ()  # if set, this describes a copy sorted by these modes

    @classmethod
    def of(cls, shares: Sequence[Share], window: Box, used: Sequence[int]) -> "Profile":
        """`shares` are not empty."""
        nnz, random = sum(share.nnz for share in shares), np.random.default_rng(0)
        here, changes = [np.array(window.starts)[:, None]], [np.ones((len(window), 1), bool)]
        for share in shares:
            coords, (start, stop) = share.part.coords, share.entries
            positions = random.integers(start, stop, -(-min(SAMPLE, nnz) * share.nnz // nnz))
            here.append(coords[:, positions].astype(np.int64) - share.part.base)
            changes.append(coords[:, positions] != coords[:, np.minimum(positions + 1, stop - 1)])
        nbytes = sum(share.nbytes for share in shares)
        sorted_by = shares[0].part.sorted_by if len(shares) == 1 else None
        leader = sorted_by[0] if sorted_by else None
        return cls(nnz, nbytes, window, used, leader, len(shares), np.hstack(here), np.hstack(changes))

    def steadiest_first(self) -> tuple[int, ...]:
        """The modes, by how seldom they change. This finds fibers whether or not a part says that it is sorted."""
        return tuple(np.argsort(self.changes.sum(axis=1), kind="stable").tolist())

    def runs(self, modes: Sequence[int]) -> float:
        """How many runs of neighbours agree in all of `modes`."""
        if not self.regrouping:
            return self.nnz * (float(self.changes[list(modes)].any(axis=0).mean()) + 1 / BATCH)
        if not set(modes) <= set(self.regrouping):
            return self.nnz
        prefix = list(self.regrouping[: 1 + max(map(self.regrouping.index, modes))])
        keys = reduce(lambda key, mode: key * MIXER + self.indices[mode], prefix[1:], self.indices[prefix[0]])
        counts = np.unique_counts(keys).counts
        unseen = self.nnz * int((counts == 1).sum()) / self.indices.shape[1]  # nonzeros, by Good and Turing's rule
        return min(counts.size + unseen, float(math.prod(self.used[mode] for mode in prefix))) + self.nnz / BATCH

    def shortest_first(self) -> tuple[int, ...]:
        return tuple(np.argsort(self.used, kind="stable").tolist())

    def combinations(self, modes: Sequence[int]) -> int:
        return math.prod(self.window.lengths[mode] for mode in modes)

    def regrouped(self, modes: tuple[int, ...]) -> "Profile":
        """Of a copy sorted by these modes."""
        return replace(self, leader=modes[0], regrouping=modes)

    def has_gaps(self, mode: int) -> bool:
        """Whether too many slices are empty to foresee the next row."""
        return self.used[mode] < 0.9 * self.window.lengths[mode]

    def hub_share(self, mode: int) -> float:
        """The share of the nonzeros in the mode's fullest slice."""
        return float(np.unique_counts(self.indices[mode]).counts.max() / self.indices.shape[1])

    def row_ranges(self, mode: int, count: int) -> list[tuple[int, int]]:
        """Ranges of indices with about equal nonzeros."""
        cuts = np.sort(self.indices[mode])[self.indices.shape[1] * np.arange(1, count) // count].tolist()
        return list(pairwise([self.window[mode][0], *cuts, self.window[mode][1]]))
