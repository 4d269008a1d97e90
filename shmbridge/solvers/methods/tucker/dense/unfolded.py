"""This module finds the singular vectors of a dense tensor's unfolding, and truncates the tensor to the leading ones.

The unfolding A along an axis has a row for each index of that axis, and a column for each cell of the other axes. All
work is done on its shorter side. A wide A has the Gram matrix A Aᵀ, whose eigenvectors are the basis for the axis.
A tall A has the Gram matrix Aᵀ A, and the basis then comes from A V, where V holds that matrix's eigenvectors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.dense import unfolding
from shmbridge.kernels.cpu.dense.unfolding import ColumnTile
from shmbridge.parallel.resources import require_memory
from shmbridge.solvers.methods.tucker.dense.shrinking import ShrinkingTensor
from shmbridge.tensor import Box, DensePart, Matrix
from shmbridge.tensor.models.tucker import folded, upright

# So many matrices of the Gram matrix's size must fit in memory.
MATRICES_FOR_EIGENSOLVER = 6  # the sum, its copies, the eigenvectors and LAPACK's workspace
MATRICES_PER_THREAD = 2  # the thread's own sum, and one tile's term


class Spectrum(NamedTuple):
    """A Spectrum is an unfolding's SVD, as far as its shorter side goes."""

    squares: Matrix  # of the singular values, descending
    vectors: Matrix  # the singular vectors of the shorter side, as columns in the same order


class Projection(NamedTuple):
    """A Projection is a tensor with one axis expressed in a basis."""

    basis: Matrix  # orthonormal columns; only proc 0's is valid
    core: ShrinkingTensor  # the coefficients
    lost: float  # the sum of squares outside the basis, or 0 if it was not measured


class Unfolded:
    """An Unfolded is a tensor's unfolding along one axis. It is never formed. Every call is collective."""

    def __init__(self, core: ShrinkingTensor, axis: int) -> None:
        self.core = core
        self.is_tall = core.is_tall(axis)
        self._axis = axis
        self._team = core.engine.team
        self._device = core.engine.device
        other_axes = [other for other in range(len(core.shape)) if other != axis]
        self._short_side = other_axes if self.is_tall else [axis]
        self.size = math.prod(core.shape[each] for each in self._short_side)  # the order of the Gram matrix
        most_tiles = 1 + sum(block.values.size for block in core.blocks) // self.size**2
        matrices = MATRICES_FOR_EIGENSOLVER + MATRICES_PER_THREAD * min(core.engine.tile_threads.count, most_tiles)
        require_memory(self._team, 8 * matrices * self.size**2, f"a Gram matrix of order {self.size:,}")

    def gram(self) -> Matrix:
        """Return the Gram matrix of the shorter side."""
        core = self.core
        task = partial(unfolding.gram, size=self.size, dtype=core.dtype, scale=core.scale, xp=self._device.xp)
        total = np.zeros((self.size, self.size))
        for term in self._over_tiles(task):
            total += self._device.download(term)
        return self._team.sum(total)

    def by_qr(self) -> Spectrum:
        """Return the spectrum, from the SVD of the triangle R of a QR factorisation.

        This is several times slower than `by_gram`, which loses half of the digits. The triangles of tiles, threads
        and procs are stacked and factorised again, since the stack has the same R as the whole.
        """

        def triangle_of(tiles: Sequence[ColumnTile]) -> Matrix:
            matrices = (tile.matrix(np.dtype(float), self.core.scale).T for tile in tiles)
            return self._device.download(unfolding.triangle(matrices, self.size, self._device.xp))

        own_triangle = unfolding.triangle(self._over_tiles(triangle_of), self.size, np)
        triangles = self._team.gather(own_triangle)
        _, values, vectors = self._team.on_first(lambda: np.linalg.svd(unfolding.triangle(triangles, self.size, np)))
        return Spectrum(np.append(values**2, np.zeros(self.size - values.size)), vectors.T)

    def projected(self, vectors: Matrix, measure: bool) -> Projection:
        """Truncate the axis to these `vectors` of a spectrum. With `measure`, sum the squares of what that drops."""
        core = self.core
        axis = self._axis
        vectors = vectors * upright(vectors)
        basis = vectors
        if self.is_tall:
            row_blocks, own_lost = self._tall_times(vectors, measure)
            basis, smaller = self._tall_basis_and_core(row_blocks, vectors)
        elif core.spans([axis]):
            smaller, own_lost = core.times_spanned(axis, basis, basis.shape[1], measure)
        else:
            own_lost = self._own_squares_outside(basis) if measure else 0.0
            smaller = core.times(axis, basis)
        lost = self._team.broadcast(float(self._team.sum(np.array([own_lost], float))[0]))
        return Projection(basis, smaller, lost)

    def _own_squares_outside(self, basis: Matrix) -> float:
        """Return this proc's term of the sum of squares outside the basis. It takes a pass over whole fibers."""
        core = self.core
        projections = (core.project_blocks(blocks, self._axis, basis, True) for blocks in self._spanning_blocks())
        return sum(lost for _, lost in projections)

    def _tall_times(self, vectors: Matrix, measure: bool) -> tuple[list[tuple[slice, Matrix]], float]:
        """Multiply a tall unfolding A by the `vectors` V.

        Return this proc's blocks of rows of A V, each after the slice that says which rows they are. Also return this
        proc's term of ‖A - A V Vᵀ‖², or 0 without `measure`.
        """
        core = self.core
        row_blocks = []
        lost = 0.0
        for blocks in self._spanning_blocks():
            for block in blocks:
                values = self._device.xp.empty((block.box.lengths[self._axis], vectors.shape[1]), dtype=core.dtype)
                tiles_and_targets = [(tile, values[tile.place].T) for tile in self._tiles(block)]
                lost += core.project_tiles(tiles_and_targets, [block], vectors, measure)
                row_blocks.append((block.box.slices()[self._axis], self._device.download(values)))
        return row_blocks, lost

    def _tall_basis_and_core(
        self, row_blocks: list[tuple[slice, Matrix]], vectors: Matrix
    ) -> tuple[Matrix, ShrinkingTensor]:
        """Return the basis and the core of a tall unfolding A, from the `vectors` V and the `row_blocks` of A V.

        With A V = Q R, the truncated unfolding is A V Vᵀ = Q (R Vᵀ). So Q is the basis, and R Vᵀ is the unfolded core.
        """
        team = self._team
        device = self._device
        rank = vectors.shape[1]
        product = np.zeros((self.core.shape[self._axis] if team.proc == 0 else 0, rank))
        for blocks_of_proc in team.gather(row_blocks):
            for rows, values in blocks_of_proc:
                product[rows] = values
        if team.proc == 0:
            basis, upper = map(device.download, device.xp.linalg.qr(device.upload(product)))
            del product  # it is as large as the basis
            signs = upright(basis)
            basis = basis * signs
            upper = signs[:, None] * upper
        else:
            basis = product
            upper = np.empty(0)

        shape = self.core.shape_with(self._axis, rank)
        whole_core = folded(team.broadcast(upper) @ vectors.T, self._axis, shape)
        box = Box.whole(shape).slab(team.proc, team.proc + 1, team.size)
        blocks = [DensePart(device.upload(np.ascontiguousarray(whole_core[box.slices()])), box)] if box.cells else []
        return basis, self.core.with_blocks(shape, blocks)

    def _spanning_blocks(self) -> Iterator[Sequence[DensePart]]:
        return self.core.blocks_spanning(self._short_side)

    def _tiles(self, block: DensePart) -> list[ColumnTile]:
        """Cut a block into matrices whose rows are the shorter side."""
        cut = unfolding.slice_tiles if self.is_tall else unfolding.fiber_tiles
        return cut(block.values, self._axis, self._device.tile_cells)

    def _over_tiles(self, task: Callable[[Sequence[ColumnTile]], Matrix]) -> Iterator[Matrix]:
        """Yield the results of `task` for lists of tiles that together cover this proc's share of the unfolding."""
        for blocks in self._spanning_blocks():
            tiles = [tile for block in blocks for tile in self._tiles(block)]
            yield from self.core.on_threads(task, tiles, blocks, self.size)


def by_gram(batch: Sequence[Unfolded]) -> list[Spectrum]:
    """Return the spectra of unfoldings of one size, from their Gram matrices and one call of the eigensolver."""
    engine = batch[0].core.engine
    device = engine.device
    grams = np.array([unfolded.gram() for unfolded in batch])

    def solve() -> list[Matrix]:
        # CuPy solves a stack by Jacobi's method, which suits only batches. So a single matrix goes as a matrix.
        matrices = grams if len(grams) > 1 else grams[0]
        return [device.download(result) for result in device.xp.linalg.eigh(device.upload(matrices))]

    eigenvalues, eigenvectors = engine.team.on_first(solve)
    ascending = zip(eigenvalues.reshape(grams.shape[:2]), eigenvectors.reshape(grams.shape), strict=True)
    return [Spectrum(values[::-1], vectors[:, ::-1]) for values, vectors in ascending]
