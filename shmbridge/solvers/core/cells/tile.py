"""Take sums of a CP model over a small dense box of cells, by matrix products."""

from collections.abc import Sequence

import numpy as np

from shmbridge.kernels.cpu.dense.dimension_tree import best_split
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.stack import AnyStack, rows_in, spans_in
from shmbridge.tensor import Box, Coords, Matrix
from shmbridge.tensor.models.cp import khatri_rao


class Tile(Batch):
    """A Tile is every cell of a box that is small enough for the processor's cache.

    It is made anew for each pass over the data, so the model must stay the same for as long as it lives.
    """

    def __init__(self, box: Box, values: Matrix, weights: Matrix | None = None) -> None:
        """`box` is 0-based. The `values` and `weights` have its lengths, and are in C order."""
        self.box = box
        self.values = values
        self.is_weighted = weights is not None
        self.weights = np.broadcast_to(1.0, values.shape) if weights is None else weights
        self._known_sides: tuple[Matrix, Matrix] | None = None

    def coords_at(self, positions: Coords) -> Coords:
        in_box = np.unravel_index(positions, self.values.shape)
        return np.array([indices + start for indices, start in zip(in_box, self.box.starts, strict=True)])

    def model(self, stack: AnyStack) -> Matrix:
        left, right = self._sides(stack)
        return (left @ right.T).reshape(self.values.shape)

    def add_by_slice(self, sums: Matrix, stack: AnyStack, terms: Matrix, modes: Sequence[int]) -> None:
        for mode, span in enumerate(spans_in(stack, self.box)[: max(modes) + 1]):
            terms = terms.reshape(span.stop - span.start, -1)
            if mode in modes:
                sums[span] += np.einsum("ij->i", terms)
            terms = np.einsum("ij->j", terms)  # which leaves the later modes

    def by_component(self, stack: AnyStack, terms: Matrix) -> Matrix:
        left, right = self._sides(stack)
        return np.asarray(np.einsum("ir,ir->r", left, terms.reshape(len(left), -1) @ right))

    def add_products(self, sums: Matrix, stack: AnyStack, terms: Matrix, mode: int) -> None:
        span = spans_in(stack, self.box)[mode]
        sums[span, : stack.rank] += _unfolded(terms, mode) @ self._products(stack, mode)

    def add_outer_products(self, systems: Matrix, stack: AnyStack, terms: Matrix, mode: int, first: int = 0) -> None:
        products = self._products(stack, mode)
        start, stop = self.box[mode]
        systems[start - first : stop - first] += (_unfolded(terms, mode)[:, None] * products.T) @ products

    def core(self, stack: AnyStack, terms: Matrix) -> Matrix:
        for rows in rows_in(stack, self.box):  # each product takes the first mode away, and puts its columns last
            terms = terms.reshape(len(rows), -1).T @ rows
        return terms.ravel()

    def _sides(self, stack: AnyStack) -> tuple[Matrix, Matrix]:
        """Return `left` and `right` such that ``left @ right.T`` holds the model's values in C order."""
        if self._known_sides is None:
            split = best_split(self.values.shape)
            self._known_sides = model_sides(rows_in(stack, self.box), range(split), range(split, len(self.box)))
        return self._known_sides

    def _products(self, stack: AnyStack, mode: int) -> Matrix:
        """Return the Khatri-Rao product of the other modes, which has a row p for each cell of a slice."""
        rows = rows_in(stack, self.box)
        return khatri_rao(rows[:mode] + rows[mode + 1 :], np.ones(stack.rank))


def model_sides(rows: Sequence[Matrix], left: Sequence[int], right: Sequence[int]) -> tuple[Matrix, Matrix]:
    """Return the Khatri-Rao products of the factor `rows` of the `left` modes and of the `right` ones."""
    ones = np.ones(rows[0].shape[1])
    return khatri_rao([rows[mode] for mode in left], ones), khatri_rao([rows[mode] for mode in right], ones)


def _unfolded(terms: Matrix, mode: int) -> Matrix:
    """Return the terms as a matrix with a row for each slice of `mode`."""
    return np.moveaxis(terms, mode, 0).reshape(terms.shape[mode], -1)
