"""What is left of a dense tensor while its axes are truncated one by one, in blocks over the procs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shmbridge.kernels.cpu import unfolding
from shmbridge.kernels.runtime.threads import even_spans
from shmbridge.parallel.regrouping import Regrouping
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.tensor import Box, DensePart, Matrix, Shape
from shmbridge.tensor.part import runs_of

T = TypeVar("T")


@dataclass(frozen=True)
class ShrinkingTensor:
    """The blocks are on the device, count `scale` times, and multiply as `dtype`. Most methods are collective."""

    engine: "Engine"
    shape: Shape
    blocks: Sequence[DensePart]
    scale: float
    dtype: np.dtype[Any]

    def holding(self, shape: Shape, blocks: Sequence[DensePart], scale: float = 1.0) -> "ShrinkingTensor":
        return replace(self, shape=shape, blocks=blocks, scale=scale)

    def shape_with(self, axis: int, length: int) -> Shape:
        return (*self.shape[:axis], length, *self.shape[axis + 1 :])

    def is_tall(self, axis: int) -> bool:
        """Whether its unfolding has more rows than columns."""
        return self.shape[axis] ** 2 > math.prod(self.shape)

    def spans(self, axes: Sequence[int]) -> bool:
        """Whether every block has the whole of these axes."""
        return not self.engine.team.any(any(b.box.lengths[k] != self.shape[k] for b in self.blocks for k in axes))

    def spanning(self, axes: Sequence[int]) -> Iterator[Sequence[DensePart]]:
        """Blocks that span the `axes`: all of its own at once if they do, and otherwise one small copy at a time."""
        if self.spans(axes):
            yield self.blocks
            return
        for piece in Regrouping(self.engine.team, self.blocks, self.shape, axes).pieces(self._on_host):
            if piece:
                yield [self._on_device(_summed(DensePart(np.zeros(piece[1].lengths), piece[1]), piece[2]))]

    def times(self, axis: int, basis: Matrix) -> "ShrinkingTensor":
        """Its coefficients in the axis's `basis`, which only proc 0 needs to have."""
        team, rank = self.engine.team, self.engine.team.broadcast(basis.shape[1])
        ranges = [block.box[axis] for block in self.blocks] or [(0, 0)]
        first, last = min(start for start, _ in ranges), max(stop for _, stop in ranges)
        rows = team.scatter([basis[slice(*span)] for span in team.gather((first, last))])
        if self.spans([axis]):
            return self.within(axis, rows, rank, measure=False)[0]

        def product(piece: DensePart) -> DensePart:
            some = rows[piece.box[axis][0] - first : piece.box[axis][1] - first]
            packed = DensePart(self.engine.device.xp.array(piece.values, order="K"), piece.box)
            return self._on_host(self.projected([packed], axis, some, measure=False)[0][0])

        return self._regrouped(axis, rank, product)

    def within(self, axis: int, basis: Matrix, rank: int, measure: bool) -> tuple["ShrinkingTensor", float]:
        """As `times`, for blocks that span the axis. With `measure`, also this proc's sum of squares that is lost."""
        cells = sum(block.values.size for block in self.blocks) // self.shape[axis] * rank
        self.engine.require_room(cells * self.dtype.itemsize, "the truncated tensor")
        blocks, lost = self.projected(self.blocks, axis, basis, measure)
        return self.holding(self.shape_with(axis, rank), blocks), lost

    def projected(
        self, blocks: Sequence[DensePart], axis: int, basis: Matrix, measure: bool
    ) -> tuple[list[DensePart], float]:
        """Of contiguous `blocks` with an index for each row of the `basis`. Not collective."""
        device, products, work = self.engine.device, [], []
        for block in blocks:
            box = block.box.narrowed(axis, 0, basis.shape[1])
            values = device.xp.empty(tuple(box.lengths[mode] for mode in block.modes), dtype=self.dtype)
            target = unfolding.in_three(values, block.modes.index(axis))
            tiles = unfolding.fiber_tiles(block.values, axis, device.tile_cells)
            work += [(tile, target[tile.place].transpose(1, 0, 2)) for tile in tiles]
            products.append(DensePart(values.transpose(tuple(block.modes)), box))
        return products, self.project(work, blocks, basis, measure)

    def project(self, work: Sequence[Any], blocks: Sequence[DensePart], basis: Matrix, measure: bool) -> float:
        """As the kernel of this name, for the tiles of these `blocks`. Not collective."""
        there = self.engine.device.upload(np.ascontiguousarray(basis, self.dtype))
        task = partial(unfolding.project, basis=there, scale=self.scale, measure=measure)
        return sum(self.on_threads(task, work, blocks, basis.shape[1]))

    def on_threads(
        self, task: Callable[[Sequence[Any]], T], items: Sequence[Any], blocks: Sequence[DensePart], products: int
    ) -> list[T]:
        """Each cell of the `blocks` takes part in so many `products`. Not collective."""
        threads, cells = self.engine.tile_threads, sum(block.values.size for block in blocks)
        count = max(min(threads.worth(cells * (8 + products) // 4), len(items)), 1)
        return threads.map(task, [items[slice(*span)] for span in even_spans(0, len(items), count)])

    def merged(self, axis: int) -> "ShrinkingTensor":
        """With `axis` and the next as one, the next being faster."""
        length, blocks = self.shape[axis + 1], []
        for block in (self if self.spans([axis + 1]) else self._regrouped(axis + 1, length, self._on_host)).blocks:
            box = Box((*block.box[:axis], np.multiply(block.box[axis], length), *block.box[axis + 2 :]))
            blocks.append(DensePart(self.engine.device.xp.ascontiguousarray(block.values).reshape(box.lengths), box))
        return self.holding(
            (*self.shape[:axis], self.shape[axis] * length, *self.shape[axis + 2 :]), blocks, self.scale
        )

    def sum_of_squares(self) -> float:
        """The same on every proc."""
        team, own = self.engine.team, 0.0
        for run in (run for block in self.blocks for run in runs_of(self._on_host(block))):
            values = np.multiply(run.values, self.scale, dtype=float)
            own += float(values @ values)
        return team.broadcast(float(team.sum(np.array([own]))[0]))

    def gathered(self) -> Matrix:
        """On proc 0."""
        everyones = self.engine.team.gather(list(map(self._on_host, self.blocks)))
        whole = DensePart(np.zeros(self.shape if everyones else 0), Box.whole(self.shape))
        return _summed(whole, [block for some in everyones for block in some]).values

    def _regrouped(self, axis: int, length: int, prepared: Callable[[DensePart], DensePart]) -> "ShrinkingTensor":
        """The sum of the blocks' pieces, each `prepared` to lie within this `length` of the axis."""
        regrouping = Regrouping(self.engine.team, self.blocks, self.shape, [axis])
        boxes = [domain.narrowed(axis, 0, length) for domain in regrouping.domains]
        self.engine.require_room(sum(box.cells for box in boxes) * self.dtype.itemsize, "the truncated tensor")
        sums = [DensePart(np.zeros(box.lengths, self.dtype), box) for box in boxes]
        for piece in regrouping.pieces(prepared, length):
            if piece:
                _summed(sums[piece[0]], piece[2])
        return self.holding(self.shape_with(axis, length), list(map(self._on_device, sums)))

    def _on_host(self, block: DensePart) -> DensePart:
        return DensePart(self.engine.device.download(block.values), block.box)

    def _on_device(self, block: DensePart) -> DensePart:
        return DensePart(self.engine.device.upload(block.values), block.box)


def _summed(target: DensePart, pieces: Sequence[DensePart]) -> DensePart:
    for piece in pieces:
        target.within(piece.box).values[...] += piece.values
    return target
