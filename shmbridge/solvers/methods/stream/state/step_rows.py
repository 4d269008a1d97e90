"""Keep the rows of all steps so far, at a cost per refit that does not grow with their number."""

import numpy as np

from shmbridge.tensor import Matrix

# A block is closed once it has this many rows, and this many for each column. Its change of basis is then small
# beside it, and multiplying the open block still costs little.
BLOCK_ROWS = 256
BLOCK_ROWS_PER_COLUMN = 4


class StepRows:
    """StepRows is the factor of the step mode, which every refit multiplies by a change of basis.

    The rows are kept in blocks, and only the newest block is multiplied at once. Each closed block B_i has a matrix T_i
    that collects the changes of basis until the next block is closed. Its present rows are B_i T_i T_(i+1) ... T_last.
    """

    def __init__(self) -> None:
        self._blocks: list[Matrix] = []
        self._pending_changes: list[Matrix] = []
        self._newest = np.zeros((0, 0))

    def add(self, change_of_basis: Matrix, rows: Matrix) -> None:
        """Multiply all rows so far by `change_of_basis`, and then append the new `rows`."""
        width = rows.shape[1]
        if self._pending_changes:
            self._pending_changes[-1] = self._pending_changes[-1] @ change_of_basis
        self._newest = np.vstack([self._newest @ change_of_basis, rows])
        if len(self._newest) >= max(BLOCK_ROWS, BLOCK_ROWS_PER_COLUMN * width):
            self._blocks.append(self._newest)
            self._pending_changes.append(np.eye(width))
            self._newest = np.zeros((0, width))

    def latest(self, count: int) -> Matrix:
        """Return the last `count` rows, or all if they are fewer. The `count` is from 1 to `BLOCK_ROWS`."""
        lacking = count - len(self._newest)
        if lacking <= 0 or not self._blocks:
            return self._newest[-count:]
        return np.vstack([self._blocks[-1][-lacking:] @ self._pending_changes[-1], self._newest])

    def whole(self) -> Matrix:
        """Return the rows of all steps, in the present basis."""
        blocks = [self._newest]
        change = np.eye(self._newest.shape[1])
        for block, own_change in zip(reversed(self._blocks), reversed(self._pending_changes), strict=True):
            change = own_change @ change
            blocks.append(block @ change)
        return np.vstack(blocks[::-1])
