"""What is left of a dense tensor while its axes are truncated one by one, in blocks over the procs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbridge.parallel.slabs import in_slabs
from shmbridge.tensor import Box, DensePart, Shape

if TYPE_CHECKING:
    from shmbridge.solvers.engines.cpu import Engine


@dataclass(frozen=True)
class ShrinkingTensor:
    """Every method is collective. The blocks are on the device, count `scale` times, and multiply as `dtype`."""

    engine: "Engine"
    shape: Shape
    blocks: Sequence[DensePart]
    scale: float
    dtype: np.dtype[Any]

    def holding(self, shape: Shape, blocks: Sequence[DensePart], scale: float = 1.0) -> "ShrinkingTensor":
        return replace(self, shape=shape, blocks=blocks, scale=scale)

    def is_tall(self, axis: int) -> bool:
        """Whether its unfolding has more rows than columns."""
        return self.shape[axis] ** 2 > math.prod(self.shape)

    def suits(self, axis: int) -> bool:
        """Whether each block spans the shorter side of the axis's unfolding."""
        return self._spans([k for k in range(len(self.shape)) if (k == axis) != self.is_tall(axis)])

    def arranged_for(self, axis: int) -> "ShrinkingTensor":
        if self.suits(axis):
            return self
        return self._in_slabs(axis) if self.is_tall(axis) else self._in_slabs(self._longest_but(axis))

    def merged(self, axis: int) -> "ShrinkingTensor":
        """With `axis` and the next as one, the next being faster."""
        core = self if self._spans([axis + 1]) else self._in_slabs(self._longest_but(axis + 1))
        length, blocks = self.shape[axis + 1], []
        for block in core.blocks:
            box = Box((*block.box[:axis], np.multiply(block.box[axis], length), *block.box[axis + 2 :]))
            blocks.append(DensePart(self.engine.device.xp.ascontiguousarray(block.values).reshape(box.lengths), box))
        return self.holding(
            (*self.shape[:axis], self.shape[axis] * length, *self.shape[axis + 2 :]), blocks, self.scale
        )

    def _spans(self, axes: Sequence[int]) -> bool:
        spans = all(block.box.lengths[k] == self.shape[k] for block in self.blocks for k in axes)
        return all(self.engine.team.gather_all(spans))

    def _longest_but(self, axis: int) -> int:
        return max((k for k in range(len(self.shape)) if k != axis), key=self.shape.__getitem__, default=axis)

    def _in_slabs(self, axis: int) -> "ShrinkingTensor":
        device = self.engine.device
        here = [DensePart(device.download(block.values), block.box) for block in self.blocks]
        slabs = in_slabs(self.engine.team, here, self.shape, axis)
        return self.holding(self.shape, [DensePart(device.upload(slab.values), slab.box) for slab in slabs], self.scale)
