"""One proc's share of some steps, as listed cells or as a dense block, and the passes over it.

Factors come as a `Stack`, in which the step is mode 0. Each pass adds to `sums`, which is like the top of the stack.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu import dimension_tree, listed
from shmbridge.kernels.cpu.dimension_tree import CACHED_CELLS, KhatriRao
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.kernels.thresholds import MODEL_GUARD
from shmbridge.tensor import Coords, DensePart, Matrix


class Stack:
    """Factors in one matrix, as the kernels take them. Indexing gives a view of one."""

    def __init__(self, factors: Sequence[Matrix]) -> None:
        self.matrix = np.ascontiguousarray(np.concatenate(factors))
        self.offsets = [0, *accumulate(map(len, factors))]

    def __getitem__(self, mode: int) -> Matrix:
        return self.matrix[self.offsets[mode] : self.offsets[mode + 1]]

    def __setitem__(self, mode: int, factor: Matrix) -> None:
        self[mode][:] = factor

    def split(self, like: Matrix) -> list[Matrix]:
        return [like[start:stop] for start, stop in pairwise(self.offsets)]

    @property
    def factors(self) -> list[Matrix]:
        return self.split(self.matrix)


class Listed:
    """Cells, each of which stands for as many as its weight says. Others are zeros, unless these are a sample."""

    def __init__(self, coords: Coords, values: Matrix, weights: Matrix | float | None = None) -> None:
        """`coords` is cells x modes."""
        self.coords, self.values, self.is_sample = coords, values, weights is not None
        self.weights = np.broadcast_to(1.0 if weights is None else weights, values.shape)
        self._offsets: list[int] = []

    @classmethod
    def none(cls, order: int) -> "Listed":
        return cls(np.zeros((0, order), np.int64), np.zeros(0))

    @classmethod
    def joined(cls, lists: Sequence[Any]) -> "Listed":
        weights = np.concatenate([each.weights for each in lists]) if lists[0].is_sample else None
        return cls(
            np.concatenate([each.coords for each in lists]), np.concatenate([each.values for each in lists]), weights
        )

    def arguments(self, stack: Stack) -> tuple[Matrix, Coords, Matrix]:
        """What every kernel takes after its output."""
        if self._offsets != stack.offsets:
            self._offsets, self._places = stack.offsets, np.add(self.coords, stack.offsets[:-1], order="C")
        return stack.matrix, self._places, np.empty(stack.matrix.shape[1])

    def model(self, stack: Stack) -> Matrix:
        listed.model_at(model := np.empty(self.values.size), *self.arguments(stack))
        return model

    def products(self, sums: Matrix, stack: Stack, mode: int) -> float:
        self.add_products(sums, stack, self.values, mode)
        return 0.0

    def add_products(self, sums: Matrix, stack: Stack, weights: Matrix, mode: int) -> None:
        """As `products`, with these in the place of the values."""
        listed.add_products(sums, *self.arguments(stack), weights, mode)

    def allocation(self, sums: Matrix, stack: Stack, modes: int) -> float:
        """Share the data among the components as the model does, in the first `modes`. Returns Σ x log m."""
        return float(listed.share_out(sums, *self.arguments(stack), self.values, modes, True))

    def squared_error(self, _sums: Matrix, stack: Stack, _mode: int) -> float:
        return float(np.square(self.values - self.model(stack)).sum())

    def shared(self, stack: Stack, weights: Matrix, modes: int) -> Matrix:
        """Each component's weighted sums over the slices of the first `modes`."""
        sums = np.zeros((stack.offsets[modes], stack.matrix.shape[1]))
        listed.share_out(sums, *self.arguments(stack), weights, modes, False)
        return sums


class Block:
    """A contiguous part of one step as a matrix, whose rows run over some modes and whose columns over the others."""

    def __init__(self, part: DensePart, scale: float, threads: Threads) -> None:
        split, self._scale, self._threads = dimension_tree.best_split(part.box.lengths), scale, threads
        self._groups = [[mode + 1 for mode in part.modes if (mode >= split) == side] for side in (False, True)]
        self._matrix = part.values.reshape(math.prod(part.box.lengths[:split]), -1, order=part.order)
        self._part, self._rows = part, [slice(None), *part.box.slices()]
        self._partials: dict[int, tuple[Matrix, Matrix]] = {}  # by side, with the other side's rows that made it

    def values_at(self, coords: Coords) -> Matrix:
        """With zeros for cells that it does not have."""
        values, box = np.zeros(len(coords)), self._part.box
        is_inside = ((coords[:, 1:] >= box.starts) & (coords[:, 1:] < box.stops)).all(axis=1)
        values[is_inside] = self._part.values_at(coords[is_inside, 1:].T)
        return values

    def products(self, sums: Matrix, stack: Stack, mode: int) -> float:
        """A pass over the data serves all modes of a side, for as long as the other side stays the same."""
        rows = [stack[k][span] for k, span in enumerate(self._rows)]
        keys = [np.concatenate([rows[0][:0], *(rows[k] for k in group)]) for group in self._groups[::-1]]
        ready = [side for side, (key, _) in self._partials.items() if np.array_equal(key, keys[side])]
        side = int(mode in self._groups[1]) if mode else next(iter(ready), 0)
        if side not in ready:
            self._partials[side] = keys[side], self._contract(side, [rows[k] for k in self._groups[1 - side]])
        group = self._groups[side]
        result = dimension_tree.finish(self._partials[side][1], [rows[k] for k in group], group.index(mode or group[0]))
        stack.split(sums)[mode][self._rows[mode]] += result * rows[0] if mode else (result * rows[group[0]]).sum(axis=0)
        return 0.0

    def _contract(self, side: int, others: list[Matrix]) -> Matrix:
        matrix, width = self._matrix.T if side else self._matrix, others[0].shape[1]
        right, out = KhatriRao(others, np.full(width, self._scale)), np.empty((width, len(matrix)))
        cast = None if matrix.dtype == np.float64 else lambda tile, *_: tile.astype(np.float64)
        multiply = partial(dimension_tree.multiply, out, matrix, right, columns=(0, matrix.shape[1]), prepare=cast)
        self._threads.map(multiply, self._spans(len(matrix), width))
        return out

    def _spans(self, length: int, width: int) -> list[tuple[int, int]]:
        return even_spans(0, length, min(self._threads.worth(self._matrix.size * width // 4), length))

    def _sides(self, rows: list[Matrix]) -> tuple[Matrix, Matrix]:
        """Return `left` and `right` such that the model of the matrix is `left @ right.T`."""
        left, right = (
            KhatriRao([rows[k] for k in group], np.ones(rows[0].size)).rows(0, length)
            for group, length in zip(self._groups, self._matrix.shape, strict=True)
        )
        return left * rows[0], np.asarray(right, float)

    def squared_error(self, _sums: Matrix, stack: Stack, _mode: int) -> float:
        left, right = self._sides([stack[k][span] for k, span in enumerate(self._rows)])
        height = max(CACHED_CELLS // len(right), 16)
        total = 0.0
        for start in range(0, len(left), height):
            some = slice(start, start + height)
            total += np.square(self._matrix[some] * np.float64(self._scale) - left[some] @ right.T).sum()
        return total

    def allocation(self, sums: Matrix, stack: Stack, modes: int) -> float:
        rows = [stack[k][span] for k, span in enumerate(self._rows)]
        left, right = self._sides(rows)
        down, spans = np.empty_like(left), self._spans(len(left), rows[0].size)
        acrosses, logs = zip(*self._threads.map(partial(self._ratios, left, right, down), spans), strict=True)
        by_side, by_mode = [down * left, sum(acrosses) * right], stack.split(sums)
        by_mode[0] += by_side[0].sum(axis=0)
        for group, shares in zip(self._groups, by_side, strict=True) if modes > 1 else ():
            shares = shares.reshape(*(len(rows[k]) for k in group), -1)
            for axis, mode in enumerate(group):
                by_mode[mode][self._rows[mode]] += shares.sum(axis=tuple(a for a in range(len(group)) if a != axis))
        return float(sum(logs))

    def _ratios(self, left: Matrix, right: Matrix, down: Matrix, span: tuple[int, int]) -> tuple[NDArray[Any], float]:
        """The data over the model, in some rows: times `right` into `down`, and times `left` returned."""
        across, logs, step = np.zeros_like(right), 0.0, max(CACHED_CELLS // len(right), 16)
        for start in range(*span, step):
            some = slice(start, min(start + step, span[1]))
            model, values = left[some] @ right.T + MODEL_GUARD, self._matrix[some] * np.float64(self._scale)
            logs += np.einsum("ij,ij", values, np.log(model))
            np.divide(values, model, out=model)
            down[some] = model @ right
            across += model.T @ left[some]
        return across, logs
