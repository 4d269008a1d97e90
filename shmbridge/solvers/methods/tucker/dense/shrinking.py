"""This module holds what is left of a dense tensor while its axes are truncated one by one.

The tensor lies in blocks over the procs. A block spans an axis if it has all of that axis's indices. A product along
such an axis needs no communication. Along any other, the blocks' partial products must be brought together and added.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shmbridge.kernels.cpu.dense import unfolding
from shmbridge.kernels.cpu.dense.unfolding import ColumnTile
from shmbridge.kernels.device import Array
from shmbridge.kernels.runtime.threads import even_spans
from shmbridge.parallel.regrouping import Regrouping
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.tensor import Box, DensePart, Matrix, Shape
from shmbridge.tensor.part import runs_of

T = TypeVar("T")


@dataclass(frozen=True)
class ShrinkingTensor:
    """A ShrinkingTensor is a dense tensor X in blocks over the procs. Its products are new, smaller ones.

    Methods that communicate or check memory are collective. Those that take blocks as an argument are not.
    """

    engine: Engine
    shape: Shape
    blocks: Sequence[DensePart]  # this proc's, on the engine's device
    scale: float  # X is the blocks' values times this, so that the data need no scaled copy
    dtype: np.dtype[Any]  # in which products are computed

    def with_blocks(self, shape: Shape, blocks: Sequence[DensePart], scale: float = 1.0) -> "ShrinkingTensor":
        """Return another tensor on the same engine. A product has the scale in its values, so the default is 1."""
        return replace(self, shape=shape, blocks=blocks, scale=scale)

    def shape_with(self, axis: int, length: int) -> Shape:
        """Return the shape with one axis set to this length."""
        return (*self.shape[:axis], length, *self.shape[axis + 1 :])

    def is_tall(self, axis: int) -> bool:
        """Return whether the unfolding along this axis has more rows than columns."""
        return self.shape[axis] ** 2 > math.prod(self.shape)

    def spans(self, axes: Sequence[int]) -> bool:
        """Return whether every block of every proc spans these axes."""
        is_cut = any(block.box.lengths[axis] != self.shape[axis] for block in self.blocks for axis in axes)
        return not self.engine.team.any(is_cut)

    def blocks_spanning(self, axes: Sequence[int]) -> Iterator[Sequence[DensePart]]:
        """Yield lists of blocks that span the `axes`. Over all procs, they cover the tensor once.

        If the blocks as they are span the axes, they come all at once. Otherwise small copies come one at a time.
        """
        if self.spans(axes):
            yield self.blocks
            return
        for piece in Regrouping(self.engine.team, self.blocks, self.shape, axes).pieces(self._on_host):
            if piece is None:  # only other procs get one in this round
                continue
            _, box, parts = piece
            block = DensePart(np.zeros(box.lengths), box)
            _add_parts(block, parts)
            yield [self._on_device(block)]

    def times(self, axis: int, basis: Matrix) -> "ShrinkingTensor":
        """Return X times Uᵀ along the axis: its coefficients in the `basis` U. Only proc 0 needs to have the basis."""
        team = self.engine.team
        rank = team.broadcast(basis.shape[1])
        first = min((block.box[axis][0] for block in self.blocks), default=0)
        last = max((block.box[axis][1] for block in self.blocks), default=0)
        own_rows = team.scatter([basis[start:stop] for start, stop in team.gather((first, last))])
        if self.spans([axis]):
            product, _ = self.times_spanned(axis, own_rows, rank, measure=False)
            return product

        def partial_product(piece: DensePart) -> DensePart:
            start, stop = piece.box[axis]
            contiguous = DensePart(self.engine.device.xp.array(piece.values, order="K"), piece.box)
            [product], _ = self.project_blocks([contiguous], axis, own_rows[start - first : stop - first], False)
            return self._on_host(product)

        return self._regrouped(axis, rank, partial_product)

    def times_spanned(self, axis: int, basis: Matrix, rank: int, measure: bool) -> tuple["ShrinkingTensor", float]:
        """Return the same product as `times`, for an axis that the blocks span and a basis that their procs have.

        Also return this proc's sum of squares outside the basis, or 0 without `measure`.
        """
        cells = _cells_in(self.blocks) // self.shape[axis] * rank
        self.engine.require_room(cells * self.dtype.itemsize, "the truncated tensor")
        blocks, lost = self.project_blocks(self.blocks, axis, basis, measure)
        return self.with_blocks(self.shape_with(axis, rank), blocks), lost

    def project_blocks(
        self, blocks: Sequence[DensePart], axis: int, basis: Matrix, measure: bool
    ) -> tuple[list[DensePart], float]:
        """Return each block's coefficients in the `basis`, and the sum of squares outside it, or 0 without `measure`.

        The blocks must be contiguous, and have one index along the axis for each row of the basis.
        """
        device = self.engine.device
        products = []
        tiles_and_targets = []
        for block in blocks:
            box = block.box.with_range(axis, 0, basis.shape[1])
            # The product has its axes in the same order in memory as the block.
            values = device.xp.empty(tuple(box.lengths[mode] for mode in block.modes), dtype=self.dtype)
            target = unfolding.in_three(values, block.modes.index(axis))
            for tile in unfolding.fiber_tiles(block.values, axis, device.tile_cells):
                tiles_and_targets.append((tile, target[tile.place].transpose(1, 0, 2)))
            products.append(DensePart(values.transpose(tuple(block.modes)), box))
        lost = self.project_tiles(tiles_and_targets, blocks, basis, measure)
        return products, lost

    def project_tiles(
        self,
        tiles_and_targets: Sequence[tuple[ColumnTile, Array]],
        blocks: Sequence[DensePart],
        basis: Matrix,
        measure: bool,
    ) -> float:
        """Write each tile's coefficients in the `basis` to its target. The tiles are those of the `blocks`.

        Return the sum of squares outside the basis, or 0 without `measure`.
        """
        device_basis = self.engine.device.upload(np.ascontiguousarray(basis, self.dtype))
        task = partial(unfolding.project, basis=device_basis, scale=self.scale, measure=measure)
        return sum(self.on_threads(task, tiles_and_targets, blocks, basis.shape[1]))

    def on_threads(
        self, task: Callable[[Sequence[Any]], T], items: Sequence[Any], blocks: Sequence[DensePart], products: int
    ) -> list[T]:
        """Share the `items` out in runs, call `task` on each run in a thread of its own, and return the results.

        The number of threads suits the work: so many `products` for each cell of the `blocks`.
        """
        threads = self.engine.tile_threads
        worthwhile = threads.worth(_cells_in(blocks) * (8 + products) // 4)
        count = max(min(worthwhile, len(items)), 1)
        return threads.map(task, [items[start:stop] for start, stop in even_spans(0, len(items), count)])

    def merged(self, axis: int) -> "ShrinkingTensor":
        """Return the tensor with `axis` and the next as one axis, along which the second varies faster."""
        faster_length = self.shape[axis + 1]
        # A block is a box of the merged tensor only if it spans the faster axis.
        source = self if self.spans([axis + 1]) else self._regrouped(axis + 1, faster_length, self._on_host)
        blocks = []
        for block in source.blocks:
            start, stop = block.box[axis]
            box = Box((*block.box[:axis], (start * faster_length, stop * faster_length), *block.box[axis + 2 :]))
            blocks.append(DensePart(self.engine.device.xp.ascontiguousarray(block.values).reshape(box.lengths), box))
        shape = (*self.shape[:axis], self.shape[axis] * faster_length, *self.shape[axis + 2 :])
        return self.with_blocks(shape, blocks, self.scale)

    def sum_of_squares(self) -> float:
        """Return ‖X‖², with the same rounding on every proc."""
        own = 0.0
        for block in self.blocks:
            for run in runs_of(self._on_host(block)):
                values = np.multiply(run.values, self.scale, dtype=float)
                own += float(values @ values)
        team = self.engine.team
        return team.broadcast(float(team.sum(np.array([own]))[0]))

    def gathered(self) -> Matrix:
        """Return the blocks' values as one array on proc 0, and an empty array on the others."""
        blocks_by_proc = self.engine.team.gather([self._on_host(block) for block in self.blocks])
        whole = DensePart(np.zeros(self.shape if blocks_by_proc else 0), Box.whole(self.shape))
        for blocks in blocks_by_proc:
            _add_parts(whole, blocks)
        return whole.values

    def _regrouped(self, axis: int, length: int, transform: Callable[[DensePart], DensePart]) -> "ShrinkingTensor":
        """Return a tensor whose blocks span the axis, which has the new `length`.

        Each proc applies `transform` to pieces of its blocks, and sends the results to the procs that add them up.
        """
        regrouping = Regrouping(self.engine.team, self.blocks, self.shape, [axis])
        boxes = [domain.with_range(axis, 0, length) for domain in regrouping.domains]
        self.engine.require_room(sum(box.cells for box in boxes) * self.dtype.itemsize, "the truncated tensor")
        blocks = [DensePart(np.zeros(box.lengths, self.dtype), box) for box in boxes]
        for piece in regrouping.pieces(transform, length):
            if piece is not None:
                domain, _, parts = piece
                _add_parts(blocks[domain], parts)
        return self.with_blocks(self.shape_with(axis, length), [self._on_device(block) for block in blocks])

    def _on_host(self, block: DensePart) -> DensePart:
        return DensePart(self.engine.device.download(block.values), block.box)

    def _on_device(self, block: DensePart) -> DensePart:
        return DensePart(self.engine.device.upload(block.values), block.box)


def _cells_in(blocks: Sequence[DensePart]) -> int:
    return sum(block.values.size for block in blocks)


def _add_parts(target: DensePart, parts: Sequence[DensePart]) -> None:
    """Add each part's values to the same cells of the `target`."""
    for part in parts:
        target.within(part.box).values[...] += part.values
