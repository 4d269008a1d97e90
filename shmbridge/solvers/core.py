"""What is left of a dense tensor while its axes are truncated one by one, in blocks over the procs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shmbridge.kernels.cpu import unfolding
from shmbridge.kernels.cpu.threads import Threads, even_spans
from shmbridge.kernels.cpu.unfolding import Tile
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.slabs import in_slabs
from shmbridge.parallel.team import Team
from shmbridge.tensor.box import Box, Shape
from shmbridge.tensor.fitted import Matrix
from shmbridge.tensor.part import DensePart

T = TypeVar("T")


class Core:
    """Immutable, and every method is collective. The values count `scale` times, and are multiplied as `dtype`."""

    def __init__(
        self,
        team: Team,
        shape: Shape,
        blocks: Sequence[DensePart],
        scale: float,
        dtype: np.dtype[Any],
        threads: Threads,
    ) -> None:
        self.team, self.shape, self.blocks, self.scale, self.dtype, self.threads = (
            team,
            shape,
            blocks,
            scale,
            dtype,
            threads,
        )

    def holding(self, shape: Shape, blocks: Sequence[DensePart], scale: float = 1.0) -> "Core":
        return Core(self.team, shape, blocks, scale, self.dtype, self.threads)

    def is_tall(self, axis: int) -> bool:
        """Whether its unfolding has more rows than columns."""
        return self.shape[axis] ** 2 > math.prod(self.shape)

    def suits(self, axis: int) -> bool:
        """Whether each block spans the shorter side of the axis's unfolding."""
        return self._spans([k for k in range(len(self.shape)) if (k == axis) != self.is_tall(axis)])

    def arranged_for(self, axis: int) -> "Core":
        if self.suits(axis):
            return self
        return self._in_slabs(axis) if self.is_tall(axis) else self._in_slabs(self._longest_but(axis))

    def merged(self, axis: int) -> "Core":
        """With `axis` and the next as one, the next being faster."""
        core = self if self._spans([axis + 1]) else self._in_slabs(self._longest_but(axis + 1))
        length, blocks = self.shape[axis + 1], []
        for block in core.blocks:
            box = Box((*block.box[:axis], np.multiply(block.box[axis], length), *block.box[axis + 2 :]))
            blocks.append(DensePart(np.ascontiguousarray(block.values).reshape(box.lengths), box))
        return self.holding(
            (*self.shape[:axis], self.shape[axis] * length, *self.shape[axis + 2 :]), blocks, self.scale
        )

    def _spans(self, axes: Sequence[int]) -> bool:
        return all(self.team.gather_all(all(b.box.lengths[k] == self.shape[k] for b in self.blocks for k in axes)))

    def _longest_but(self, axis: int) -> int:
        return max((k for k in range(len(self.shape)) if k != axis), key=self.shape.__getitem__, default=axis)

    def _in_slabs(self, axis: int) -> "Core":
        return self.holding(self.shape, in_slabs(self.team, self.blocks, self.shape, axis), self.scale)


class Unfolding:
    """A core's unfolding along an axis, through its shorter side. Spectra are squared singular values, descending."""

    def __init__(self, core: Core, axis: int) -> None:
        self._core, self._axis, self._is_tall = core.arranged_for(axis), axis, core.is_tall(axis)
        self.size = min(core.shape[axis], math.prod(core.shape) // core.shape[axis])
        cut = unfolding.slice_tiles if self._is_tall else unfolding.fiber_tiles
        self._tiles = [cut(block.values, axis) for block in self._core.blocks]
        self._every_tile = [tile for tiles in self._tiles for tile in tiles]
        matrices = 6 + 2 * min(core.threads.count, len(self._every_tile))
        require_memory(core.team, 8 * matrices * self.size**2, f"a Gram matrix of order {self.size:,}")

    def by_gram(self) -> tuple[Matrix, Matrix]:
        """The spectrum and its vectors. Fast, but half of the digits are lost."""
        core = self._core
        own = self._on_threads(
            partial(unfolding.gram, size=self.size, dtype=core.dtype, scale=core.scale), self._every_tile
        )
        total = core.team.sum(np.sum(own, axis=0))
        spectrum, vectors = core.team.on_first(lambda: np.linalg.eigh(total))
        return spectrum[::-1], vectors[:, ::-1]

    def by_qr(self) -> tuple[Matrix, Matrix]:
        core = self._core

        def triangle(tiles: Sequence[Tile]) -> Matrix:
            return unfolding.triangle((tile.matrix(np.dtype(float), core.scale).T for tile in tiles), self.size)

        own = unfolding.triangle(self._on_threads(triangle, self._every_tile), self.size)
        every = core.team.gather(own)
        _, values, vectors = core.team.on_first(lambda: np.linalg.svd(unfolding.triangle(every, self.size)))
        return np.append(values**2, np.zeros(self.size - values.size)), vectors.T

    def truncated(self, vectors: Matrix, measure: bool) -> tuple[Matrix, Core, float]:
        """The axis's basis (on proc 0), the core within it, and with `measure` the sum of squares that is lost."""
        core, axis, rank = self._core, self._axis, vectors.shape[1]
        shape = (*core.shape[:axis], rank, *core.shape[axis + 1 :])
        vectors = vectors * np.where(np.einsum("ir,ir->r", vectors, np.abs(vectors)) < 0, -1, 1)
        cells = sum(block.values.size for block in core.blocks) // self.size * rank
        require_memory(core.team, cells * core.dtype.itemsize, "the truncated tensor")
        blocks, work = [], []
        for block, tiles in zip(core.blocks, self._tiles, strict=True):
            if self._is_tall:
                blocks.append(
                    DensePart(
                        values := np.empty((block.box.lengths[axis], rank), core.dtype),
                        Box([block.box[axis], (0, rank)]),
                    )
                )
                work += [(tile, values[tile.place].T) for tile in tiles]
            else:
                box = block.box.narrowed(axis, 0, rank)
                values = np.empty([box.lengths[mode] for mode in block.modes], core.dtype)
                blocks.append(DensePart(values.transpose(block.modes), box))
                target = unfolding.in_three(values, block.modes.index(axis))
                work += [(tile, target[tile.place].transpose(1, 0, 2)) for tile in tiles]
        basis = np.ascontiguousarray(vectors, core.dtype)
        own = sum(self._on_threads(partial(unfolding.project, basis=basis, scale=core.scale, measure=measure), work))
        lost = core.team.broadcast(float(core.team.sum(np.array([own], float))[0]))
        return (
            (*self._swapped(blocks, vectors, shape), lost)
            if self._is_tall
            else (vectors, core.holding(shape, blocks), lost)
        )

    def _swapped(self, products: list[DensePart], vectors: Matrix, shape: Shape) -> tuple[Matrix, Core]:
        """`vectors` span the other axes. The `products` with them are Q R, so Q is the basis and R Vᵀ the core."""
        core, axis, rank = self._core, self._axis, vectors.shape[1]
        pieces = core.team.gather(products)
        if core.team.proc:
            return np.empty((0, rank)), core.holding(shape, [])
        whole = np.zeros((core.shape[axis], rank))
        for piece in (piece for some in pieces for piece in some):
            whole[slice(*piece.box[0])] = piece.values
        basis, upper = np.linalg.qr(whole)
        signs = np.where(np.einsum("ir,ir->r", basis, np.abs(basis)) < 0, -1, 1)
        values = np.moveaxis((signs[:, None] * upper @ vectors.T).reshape(rank, *np.delete(shape, axis)), 0, axis)
        return basis * signs, core.holding(shape, [DensePart(np.ascontiguousarray(values), Box.whole(shape))])

    def _on_threads(self, task: Callable[[Sequence[Any]], T], items: Sequence[Any]) -> list[T]:
        threads, cells = self._core.threads, sum(block.values.size for block in self._core.blocks)
        count = max(min(threads.worth(cells * self.size // 8), len(items)), 1)
        return threads.map(task, [items[slice(*span)] for span in even_spans(0, len(items), count)])
