"""A core's unfolding along one axis, seen through its shorter side: its spectrum, and its truncation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shmbridge.kernels.cpu import unfolding
from shmbridge.kernels.cpu.unfolding import Tile
from shmbridge.kernels.runtime.threads import even_spans
from shmbridge.parallel.resources import require_memory
from shmbridge.solvers.tucker.shrinking import ShrinkingTensor
from shmbridge.tensor import Box, DensePart, Matrix, Shape

T = TypeVar("T")


class Spectrum(NamedTuple):
    squares: Matrix  # of the singular values, descending
    vectors: Matrix


class Unfolded:
    """Every method is collective."""

    def __init__(self, core: ShrinkingTensor, axis: int) -> None:
        self.core, self._axis, self.is_tall = core.arranged_for(axis), axis, core.is_tall(axis)
        self._team, self._device, self._threads = core.engine.team, core.engine.device, core.engine.tile_threads
        self.size = min(core.shape[axis], math.prod(core.shape) // core.shape[axis])
        cut = unfolding.slice_tiles if self.is_tall else unfolding.fiber_tiles
        self._tiles = [cut(block.values, axis, self._device.tile_cells) for block in self.core.blocks]
        self._every_tile = [tile for tiles in self._tiles for tile in tiles]
        matrices = 6 + 2 * min(self._threads.count, len(self._every_tile))
        require_memory(self._team, 8 * matrices * self.size**2, f"a Gram matrix of order {self.size:,}")

    def gram(self) -> Matrix:
        core = self.core
        task = partial(unfolding.gram, size=self.size, dtype=core.dtype, scale=core.scale, xp=self._device.xp)
        return self._team.sum(
            np.sum([self._device.download(own) for own in self._on_threads(task, self._every_tile)], axis=0)
        )

    def by_qr(self) -> Spectrum:
        """Several times slower than by the Gram matrix, which loses half of the digits."""
        core = self.core

        def triangle(tiles: Sequence[Tile]) -> Matrix:
            matrices = (tile.matrix(np.dtype(float), core.scale).T for tile in tiles)
            return self._device.download(unfolding.triangle(matrices, self.size, self._device.xp))

        every = self._team.gather(unfolding.triangle(self._on_threads(triangle, self._every_tile), self.size, np))
        _, values, vectors = self._team.on_first(lambda: np.linalg.svd(unfolding.triangle(every, self.size, np)))
        return Spectrum(np.append(values**2, np.zeros(self.size - values.size)), vectors.T)

    def truncated(self, vectors: Matrix, measure: bool) -> tuple[Matrix, ShrinkingTensor, float]:
        """The axis's basis (on proc 0), the core within it, and with `measure` the sum of squares that is lost."""
        core, rank, vectors = self.core, vectors.shape[1], vectors * _upright(vectors)
        shape = (*core.shape[: self._axis], rank, *core.shape[self._axis + 1 :])
        cells = sum(block.values.size for block in core.blocks) // self.size * rank
        core.engine.require_room(cells * core.dtype.itemsize, "the truncated tensor")
        outputs = [self._output(block, tiles, rank) for block, tiles in zip(core.blocks, self._tiles, strict=True)]
        blocks, work = [block for block, _ in outputs], [pair for _, pairs in outputs for pair in pairs]
        basis = self._device.upload(np.ascontiguousarray(vectors, core.dtype))
        own = sum(self._on_threads(partial(unfolding.project, basis=basis, scale=core.scale, measure=measure), work))
        lost = self._team.broadcast(float(self._team.sum(np.array([own], float))[0]))
        if self.is_tall:
            return *self._swapped(blocks, vectors, shape), lost
        return vectors, core.holding(shape, blocks), lost

    def _output(self, block: DensePart, tiles: list[Tile], rank: int) -> tuple[DensePart, list[tuple[Tile, Any]]]:
        """An empty block for its product, and each tile with its place there."""
        empty, axis = partial(self._device.xp.empty, dtype=self.core.dtype), self._axis
        if self.is_tall:
            values = empty((block.box.lengths[axis], rank))
            return DensePart(values, Box([block.box[axis], (0, rank)])), [
                (tile, values[tile.place].T) for tile in tiles
            ]
        box = block.box.narrowed(axis, 0, rank)
        values = empty(tuple(box.lengths[mode] for mode in block.modes))
        target = unfolding.in_three(values, block.modes.index(axis))
        pairs = [(tile, target[tile.place].transpose(1, 0, 2)) for tile in tiles]
        return DensePart(values.transpose(tuple(block.modes)), box), pairs

    def _swapped(self, products: list[DensePart], vectors: Matrix, shape: Shape) -> tuple[Matrix, ShrinkingTensor]:
        """`vectors` span the other axes. The `products` with them are Q R, so Q is the basis and R Vᵀ the core."""
        core, device, axis, rank = self.core, self._device, self._axis, vectors.shape[1]
        pieces = self._team.gather([(piece.box[0], device.download(piece.values)) for piece in products])
        if self._team.proc:
            return np.empty((0, rank)), core.holding(shape, [])
        whole = np.zeros((core.shape[axis], rank))
        for rows, values in (piece for some in pieces for piece in some):
            whole[slice(*rows)] = values
        basis, upper = map(device.download, device.xp.linalg.qr(device.upload(whole)))
        signs = _upright(basis)
        values = np.moveaxis((signs[:, None] * upper @ vectors.T).reshape(rank, *np.delete(shape, axis)), 0, axis)
        return basis * signs, core.holding(
            shape, [DensePart(device.upload(np.ascontiguousarray(values)), Box.whole(shape))]
        )

    def _on_threads(self, task: Callable[[Sequence[Any]], T], items: Sequence[Any]) -> list[T]:
        threads, cells = self._threads, sum(block.values.size for block in self.core.blocks)
        count = max(min(threads.worth(cells * self.size // 8), len(items)), 1)
        return threads.map(task, [items[slice(*span)] for span in even_spans(0, len(items), count)])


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


def _upright(columns: Matrix) -> Matrix:
    """The signs that make each lean positive."""
    return np.where(np.einsum("ir,ir->r", columns, np.abs(columns)) < 0, -1.0, 1.0)
