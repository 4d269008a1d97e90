"""Take sums of a CP model over a weighted list of cells."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.kernels.cpu.nonzeros import listed
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.stack import AnyStack, Stack
from shmbridge.tensor import Coords, DensePart, Mask, Matrix
from shmbridge.tensor.part import Run
from shmbridge.tensor.passes import CACHED_ENTRIES


class CellList(Batch):
    """A CellList names each of its cells. It outlives any one model, whose rank and lengths may differ at each call."""

    def __init__(self, coords: Coords, values: Matrix, weights: Matrix | float | None = None) -> None:
        """`coords` are 0-based indices of any integer type, as cells x modes. The first sum copies them."""
        self.coords = coords
        self.values = values
        self.is_weighted = weights is not None
        self.weights = np.broadcast_to(1.0 if weights is None else weights, values.shape)
        self._shifts: tuple[int, ...] = ()  # of the stack for which `_places` holds

    @classmethod
    def none(cls, order: int) -> "CellList":
        return cls(np.zeros((0, order), np.int64), np.zeros(0))

    @classmethod
    def joined(cls, lists: Sequence["CellList"]) -> "CellList":
        """Return the cells of all the `lists` as one, which is weighted if the first of them is."""
        coords = np.concatenate([each.coords for each in lists])
        values = np.concatenate([each.values for each in lists])
        weights = np.concatenate([each.weights for each in lists]) if lists[0].is_weighted else None
        return cls(coords, values, weights)

    @classmethod
    def of_run(cls, run: Run, mask: Mask | None, scale: float = 1.0) -> "CellList":
        """Return some stored entries, with their values times `scale`."""
        coords = run.coords.astype(np.int64) - run.base if run.base else run.coords
        values = np.multiply(run.values, scale, dtype=float)
        return cls(coords.T, values, weights_in(run, mask))

    def pieces(self, size: int) -> Iterator["CellList"]:
        """Yield views of at most `size` cells each."""
        for first in range(0, self.values.size, size):
            some = slice(first, first + size)
            yield CellList(self.coords[some], self.values[some], self.weights[some] if self.is_weighted else None)

    def places(self, stack: AnyStack) -> Coords:
        """Return each cell's rows of the stack, as cells x modes."""
        if self._shifts != stack.shifts:
            self._places = np.empty(self.coords.shape, np.int64)
            for mode, shift in enumerate(stack.shifts):  # numpy is slow along an axis as short as the modes
                np.add(self.coords[:, mode], shift, out=self._places[:, mode], dtype=np.int64, casting="unsafe")
            self._shifts = stack.shifts
        return self._places

    def coords_at(self, positions: Coords) -> Coords:
        return self.coords[positions].T.astype(np.int64)

    def model(self, stack: AnyStack) -> Matrix:
        model = np.empty(self.values.size)
        listed.model_at(model, *self._kernel_arguments(stack))
        return model

    def add_by_slice(self, sums: Matrix, stack: AnyStack, terms: Matrix, modes: Sequence[int]) -> None:
        for mode in modes:
            np.add.at(sums, self.places(stack)[:, mode], terms)

    def by_component(self, stack: AnyStack, terms: Matrix) -> Matrix:
        sums = np.zeros(stack.rank)
        listed.add_by_component(sums, *self._kernel_arguments(stack), terms)
        return sums

    def by_slice_and_component(self, stack: Stack, terms: Matrix, modes: int) -> Matrix:
        """Return Σ t m_r over each slice of the first `modes`, laid out like the top of the stack."""
        sums = np.zeros((stack.offsets[modes], stack.rank))
        listed.share_out(sums, *self._kernel_arguments(stack), terms, modes, False)
        return sums

    def allocation(self, sums: Matrix, stack: AnyStack, modes: int) -> float:
        """Divide each value x among the components: add Σ x m_r / m over each slice of the first `modes` to `sums`.

        Return Σ x log m. The weights are not used.
        """
        return float(listed.share_out(sums, *self._kernel_arguments(stack), self.values, modes, True))

    def add_products(self, sums: Matrix, stack: AnyStack, terms: Matrix, mode: int) -> None:
        listed.add_products(sums, *self._kernel_arguments(stack), terms, mode)

    def add_mttkrp(self, sums: Matrix, stack: AnyStack, mode: int) -> None:
        """Do as `add_products` does, with the values x as the terms. The weights are not used."""
        self.add_products(sums, stack, self.values, mode)

    def weighted_products(self, stack: Stack, terms: Matrix, mode: int) -> Matrix:
        """Return Σ w t p over each slice of `mode`, where w are the weights."""
        sums = np.zeros((stack.offsets[mode + 1], stack.rank))
        self.add_products(sums, stack, terms * self.weights, mode)
        return sums[stack.offsets[mode] :]

    def squared_error(self, stack: AnyStack) -> float:
        """Return Σ (x - m)². The weights are not used."""
        return float(np.square(self.values - self.model(stack)).sum())

    def add_outer_products(self, systems: Matrix, stack: AnyStack, terms: Matrix, mode: int, first: int = 0) -> None:
        listed.add_outer_products(systems, *self._kernel_arguments(stack), terms, mode, first + stack.shifts[mode])

    def core(self, stack: AnyStack, terms: Matrix) -> Matrix:
        places = self.places(stack)
        order = places.shape[1]
        half = order // 2
        core = np.zeros(stack.rank**order)
        step = max(CACHED_ENTRIES // stack.rank ** (order - half), 64)
        for first in range(0, terms.size, step):
            some = slice(first, first + step)
            left = _kronecker_by_cell(stack, places[some, :half], terms[some])
            right = _kronecker_by_cell(stack, places[some, half:], np.ones(terms[some].size))
            core += (left @ right.T).ravel()
        return core

    def _kernel_arguments(self, stack: AnyStack) -> tuple[Matrix, Coords, Matrix]:
        """Return what every kernel takes after its output."""
        return stack.matrix, self.places(stack), np.empty(stack.rank)


def weights_in(run: Run, mask: Mask | None) -> Matrix | None:
    """Return how many times each of a masked tensor's entries counts, or None if each counts once."""
    # A sparse part holds no hidden cells, and any weights of a dense one are 0 in them.
    if run.part.cell_weights is None and mask and isinstance(run.part, DensePart):
        return np.where(mask.hides(run.coords), 0.0, 1.0)
    return run.weights


def _kronecker_by_cell(stack: AnyStack, places: Coords, scales: Matrix) -> Matrix:
    """Return a column for each cell: its scale times the Kronecker product of its rows of the stack."""
    product = scales[None]
    for rows in places.T:
        columns = np.ascontiguousarray(stack.matrix.take(rows, axis=0)[:, : stack.rank].T)
        product = (product[:, None] * columns).reshape(-1, rows.size)
    return product
