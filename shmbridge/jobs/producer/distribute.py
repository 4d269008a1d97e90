"""From each proc's share of a tensor to the parts that it will write."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, Part, Shape, SparseTensor
from shmbridge.tensor.boxes.partition import check_partition, grid_boxes, sample, sample_size
from shmbridge.tensor.boxes.tiling import check_boxes, locate
from shmbridge.tensor.sorting import narrowed, sorting_order

_CHUNK = 1 << 16

Boxes = Iterable[Iterable[Iterable[int]]]


class Selection(NamedTuple):
    """The nonzeros of one box, not yet copied."""

    box: Box
    source: SparseTensor
    positions: NDArray[Any] | None  # None for all of them

    @property
    def nnz(self) -> int:
        return self.source.nnz if self.positions is None else self.positions.size

    def sorted_by(self, modes: tuple[int, ...]) -> "Selection":
        if modes == tuple(sorted(modes)):
            return self
        coords, shape, some = self.source.coords, self.source.shape, self.positions
        columns = (coords[mode] if some is None else coords[mode].take(some) for mode in modes)
        order = sorting_order(columns, tuple(shape[mode] for mode in modes))
        return self._replace(positions=narrowed(order, order.size) if some is None else some[order])

    def copy_to(self, part: Part) -> None:
        for source, target in zip((*self.source.coords, self.source.values), (*part.coords, part.values), strict=True):
            for start in range(0, self.nnz, _CHUNK):
                chunk = slice(start, start + _CHUNK)
                target[chunk] = source[chunk] if self.positions is None else source.take(self.positions[chunk])


def distribute(
    tensor: SparseTensor, team: Team, parts: int | None, partition: str, boxes: Boxes | None
) -> tuple[Shape, list[Selection]]:
    """Choose boxes together, and move each box's nonzeros to the proc that writes it."""
    shapes = team.gather_all(tensor.shape)
    if len(set(map(len, shapes))) > 1:
        raise InputError(
            f"every proc's share must have the same number of modes, found {sorted(set(map(len, shapes)))}"
        )
    shape = tuple(map(max, zip(*shapes, strict=True)))
    if boxes is None:
        chosen = _grid(tensor, team, shape, team.size if parts is None else parts, partition)
    else:
        chosen = team.on_first(lambda: callers_boxes(boxes, shape, parts))
    if team.size == 1 and chosen == [Box.whole(shape)]:
        return shape, [Selection(chosen[0], tensor, None)]
    with team.together():
        located = locate(tensor.coords, chosen, shape)
    if team.size == 1:
        return shape, [Selection(box, tensor, positions) for box, positions in zip(chosen, located, strict=True)]

    writes = np.array_split(np.arange(len(chosen)), team.size)
    wanted = {proc: own for proc, own in enumerate(writes) if proc == team.proc or any(located[i].size for i in own)}
    pieces = team.swap(
        {proc: [(tensor.coords[:, located[i]], tensor.values[located[i]]) for i in own] for proc, own in wanted.items()}
    )
    with team.together():
        merged = [_merged([sent.pop(0) for sent in pieces.values()], shape) for _ in writes[team.proc]]
    return shape, [Selection(chosen[i], source, None) for i, source in zip(writes[team.proc], merged, strict=True)]


def _grid(tensor: SparseTensor, team: Team, shape: Shape, parts: int, partition: str) -> list[Box]:
    check_partition(parts, partition)
    nnz = max(sum(team.gather_all(tensor.nnz)), 1)
    wanted = -(-sample_size(parts) * tensor.nnz // nnz) if parts > 1 else 0
    samples = team.gather(sample(tensor.coords, wanted))
    return team.on_first(lambda: grid_boxes(np.concatenate(samples, axis=1), shape, parts, partition))


def callers_boxes(ranges: Boxes, shape: Shape, parts: int | None) -> list[Box]:
    boxes = [Box(box) for box in ranges]
    if parts not in (None, len(boxes)):
        raise InputError(f"parts is {parts}, but there are {len(boxes)} boxes")
    check_boxes(boxes, shape)
    return boxes


def _merged(pieces: Sequence[tuple[NDArray[Any], NDArray[Any]]], shape: Shape) -> SparseTensor:
    coords, values = zip(*pieces, strict=True)
    return SparseTensor(np.concatenate(coords, axis=1), np.concatenate(values), shape)  # which warns of duplicates
