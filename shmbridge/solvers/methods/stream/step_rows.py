"""The rows of all steps so far. Each fold turns the earlier ones, which must not cost more as they grow in number."""

import numpy as np

from shmbridge.tensor import Matrix

BLOCK = 256  # rows


class StepRows:
    """Only the newest block is turned at once. The turns that the others still owe are multiplied together."""

    def __init__(self) -> None:
        self._blocks: list[Matrix] = []
        self._turns: list[Matrix] = []  # each is owed by its block and all before it
        self._newest = np.zeros((0, 0))

    def add(self, turn: Matrix, rows: Matrix) -> None:
        if self._turns:
            self._turns[-1] = self._turns[-1] @ turn
        self._newest = np.vstack([self._newest @ turn, rows])
        if len(self._newest) >= max(BLOCK, 4 * rows.shape[1]):
            self._blocks.append(self._newest)
            self._turns.append(np.eye(rows.shape[1]))
            self._newest = np.zeros((0, rows.shape[1]))

    def latest(self, count: int) -> Matrix:
        """Return the last `count` rows, or all if they are fewer. The `count` is from 1 to that of a block."""
        lacking = count - len(self._newest)
        if lacking <= 0 or not self._blocks:
            return self._newest[-count:]
        return np.vstack([self._blocks[-1][-lacking:] @ self._turns[-1], self._newest])

    def whole(self) -> Matrix:
        blocks, turn = [self._newest], np.eye(self._newest.shape[1])
        for block, own in zip(reversed(self._blocks), reversed(self._turns), strict=True):
            turn = own @ turn
            blocks.append(block @ turn)
        return np.vstack(blocks[::-1])
