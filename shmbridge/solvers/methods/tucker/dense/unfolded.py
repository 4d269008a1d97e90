"""A core's unfolding along one axis, seen through its shorter side: its spectrum, and its truncation."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu import unfolding
from shmbridge.kernels.cpu.unfolding import Tile
from shmbridge.parallel.resources import require_memory
from shmbridge.solvers.methods.tucker.dense.shrinking import ShrinkingTensor
from shmbridge.tensor import Box, DensePart, Matrix
from shmbridge.tensor.models.tucker import folded, upright


class Spectrum(NamedTuple):
    squares: Matrix  # of the singular values, descending
    vectors: Matrix


class Unfolded:
    """Every method is collective."""

    def __init__(self, core: ShrinkingTensor, axis: int) -> None:
        self.core, self._axis, self.is_tall = core, axis, core.is_tall(axis)
        self._team, self._device = core.engine.team, core.engine.device
        self._side = [k for k in range(len(core.shape)) if (k == axis) != self.is_tall]  # the shorter one's axes
        self.size = math.prod(core.shape[k] for k in self._side)
        tiles = 1 + sum(block.values.size for block in core.blocks) // self.size**2  # at most
        matrices = 6 + 2 * min(core.engine.tile_threads.count, tiles)
        require_memory(self._team, 8 * matrices * self.size**2, f"a Gram matrix of order {self.size:,}")

    def gram(self) -> Matrix:
        core, total = self.core, np.zeros((self.size, self.size))
        task = partial(unfolding.gram, size=self.size, dtype=core.dtype, scale=core.scale, xp=self._device.xp)
        for own in self._over_tiles(task):
            total += self._device.download(own)
        return self._team.sum(total)

    def by_qr(self) -> Spectrum:
        """Several times slower than by the Gram matrix, which loses half of the digits."""

        def triangle(tiles: Sequence[Tile]) -> Matrix:
            matrices = (tile.matrix(np.dtype(float), self.core.scale).T for tile in tiles)
            return self._device.download(unfolding.triangle(matrices, self.size, self._device.xp))

        every = self._team.gather(unfolding.triangle(self._over_tiles(triangle), self.size, np))
        _, values, vectors = self._team.on_first(lambda: np.linalg.svd(unfolding.triangle(every, self.size, np)))
        return Spectrum(np.append(values**2, np.zeros(self.size - values.size)), vectors.T)

    def truncated(self, vectors: Matrix, measure: bool) -> tuple[Matrix, ShrinkingTensor, float]:
        """The axis's basis (on proc 0), the core within it, and with `measure` the sum of squares that is lost."""
        core, axis, basis = self.core, self._axis, vectors * upright(vectors)
        if self.is_tall:
            products, lost = self._times(basis, measure)
            basis, smaller = self._swapped(products, basis)
        elif core.spans([axis]):
            smaller, lost = core.within(axis, basis, basis.shape[1], measure)
        else:
            pieces = core.spanning([axis]) if measure else ()
            lost, smaller = sum(core.projected(some, axis, basis, True)[1] for some in pieces), core.times(axis, basis)
        return basis, smaller, self._team.broadcast(float(self._team.sum(np.array([lost], float))[0]))

    def _times(self, vectors: Matrix, measure: bool) -> tuple[list[tuple[slice, Matrix]], float]:
        """This proc's rows of a tall unfolding's product with them."""
        core, products, lost = self.core, [], 0.0
        for blocks in core.spanning(self._side):
            for block in blocks:
                values = self._device.xp.empty((block.box.lengths[self._axis], vectors.shape[1]), dtype=core.dtype)
                work = [(tile, values[tile.place].T) for tile in self._tiles(block)]
                lost += core.project(work, [block], vectors, measure)
                products.append((block.box.slices()[self._axis], self._device.download(values)))
        return products, lost

    def _swapped(self, products: list[tuple[slice, Matrix]], vectors: Matrix) -> tuple[Matrix, ShrinkingTensor]:
        """`vectors` span the other axes. The `products` with them are Q R, so Q is the basis and R Vᵀ the core."""
        core, team, device, axis, rank = self.core, self._team, self._device, self._axis, vectors.shape[1]
        basis, upper = np.zeros((0 if team.proc else core.shape[axis], rank)), np.empty(0)
        for rows, values in (product for some in team.gather(products) for product in some):
            basis[rows] = values
        if not team.proc:
            basis, upper = map(device.download, device.xp.linalg.qr(device.upload(basis)))
            signs = upright(basis)
            basis, upper = basis * signs, signs[:, None] * upper
        shape = core.shape_with(axis, rank)
        values = folded(team.broadcast(upper) @ vectors.T, axis, shape)
        box = Box.whole(shape).slab(team.proc, team.proc + 1, team.size)
        own = [DensePart(device.upload(np.ascontiguousarray(values[box.slices()])), box)] if box.cells else []
        return basis, core.holding(shape, own)

    def _tiles(self, block: DensePart) -> list[Tile]:
        cut = unfolding.slice_tiles if self.is_tall else unfolding.fiber_tiles
        return cut(block.values, self._axis, self._device.tile_cells)

    def _over_tiles(self, task: Callable[[Sequence[Tile]], Matrix]) -> Iterator[Matrix]:
        for blocks in self.core.spanning(self._side):
            yield from self.core.on_threads(
                task, [t for block in blocks for t in self._tiles(block)], blocks, self.size
            )


def by_gram(batch: Sequence[Unfolded]) -> list[Spectrum]:
    """Of unfoldings of one size, in one call of the eigensolver."""
    team, device = batch[0].core.engine.team, batch[0].core.engine.device
    grams = np.array([unfolded.gram() for unfolded in batch])
    given = grams if len(grams) > 1 else grams[0]  # CuPy solves a stack by Jacobi's method, which suits only batches
    squares, vectors = team.on_first(
        lambda: [device.download(each) for each in device.xp.linalg.eigh(device.upload(given))]
    )
    pairs = zip(squares.reshape(grams.shape[:2])[:, ::-1], vectors.reshape(grams.shape)[:, :, ::-1], strict=True)
    return [Spectrum(*pair) for pair in pairs]
