"""Cut a sparse tensor into boxes, and move the nonzeros of each box to the proc that will write its part."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, Part, Shape, SparseTensor
from shmbridge.tensor.boxes.partition import check_partition, grid_boxes, sample, sample_size
from shmbridge.tensor.boxes.tiling import check_boxes, locate
from shmbridge.tensor.sorting import compact_positions, sorting_order

_CHUNK = 1 << 16  # Nonzeros are copied this many at a time, so that the temporary arrays stay small.

Boxes = Iterable[Iterable[Iterable[int]]]  # as a user gives them: each box is a (start, stop) pair for each mode


class Selection(NamedTuple):
    """A Selection picks the nonzeros of one box out of a tensor, without copying them yet."""

    box: Box
    source: SparseTensor
    positions: NDArray[Any] | None  # of the nonzeros in `source`, or None for all of them in their own order

    @property
    def nnz(self) -> int:
        return self.source.nnz if self.positions is None else self.positions.size

    def sorted_by(self, modes: tuple[int, ...]) -> "Selection":
        """Return the same nonzeros, sorted by their indices in these `modes`, of which the first varies slowest."""
        if modes == tuple(sorted(modes)):  # A SparseTensor is in this order already.
            return self
        lengths = tuple(self.source.shape[mode] for mode in modes)
        order = sorting_order(map(self._indices, modes), lengths)
        if self.positions is None:
            return self._replace(positions=compact_positions(order, order.size))
        return self._replace(positions=self.positions[order])

    def _indices(self, mode: int) -> NDArray[Any]:
        indices: NDArray[Any] = self.source.coords[mode]
        return indices if self.positions is None else indices.take(self.positions)

    def copy_to(self, part: Part) -> None:
        """Write the coordinates, the values and any weights of the nonzeros into `part`."""
        sources = [*self.source.coords, self.source.values]
        targets = [*part.coords, part.values]
        if self.source.cell_weights is not None:
            sources.append(self.source.cell_weights)
            targets.append(part.cell_weights)
        for source, target in zip(sources, targets, strict=True):
            for start in range(0, self.nnz, _CHUNK):
                chunk = slice(start, start + _CHUNK)
                target[chunk] = source[chunk] if self.positions is None else source.take(self.positions[chunk])


class _Piece(NamedTuple):
    """A _Piece is the nonzeros that one proc has of one box, as they are sent to the proc that writes it."""

    coords: NDArray[Any]
    values: NDArray[Any]
    cell_weights: NDArray[Any] | None

    @classmethod
    def of(cls, selection: Selection) -> "_Piece":
        """Return a copy of the selected nonzeros."""
        _, source, positions = selection
        weights = None if source.cell_weights is None else source.cell_weights[positions]
        return cls(source.coords[:, positions], source.values[positions], weights)


def distribute(
    tensor: SparseTensor, team: Team, parts: int | None, partition: str, boxes: Boxes | None
) -> tuple[Shape, list[Selection]]:
    """Choose the boxes, and move each box's nonzeros to the proc that writes it. This is collective.

    `tensor` is this proc's share of the nonzeros, and the other arguments are those of `publish`. Return the shape of
    the whole tensor, and a selection for each box that this proc writes.
    """
    shape = _common_shape(tensor, team)
    if boxes is None:
        all_boxes = _grid(tensor, team, shape, team.size if parts is None else parts, partition)
    else:
        all_boxes = team.on_first(lambda: callers_boxes(boxes, shape, parts))
    if team.size == 1 and all_boxes == [Box.whole(shape)]:
        return shape, [Selection(all_boxes[0], tensor, None)]
    with team.together():
        positions_by_box = locate(tensor.coords, all_boxes, shape)
    selections = [Selection(box, tensor, positions) for box, positions in zip(all_boxes, positions_by_box, strict=True)]
    if team.size > 1:
        selections = _sent_to_writers(selections, team, shape)
    return shape, selections


def box_numbers_by_proc(box_count: int, team: Team) -> list[NDArray[Any]]:
    """Return the numbers of the boxes that each proc writes. They are consecutive, and shared out evenly."""
    return np.array_split(np.arange(box_count), team.size)


def callers_boxes(ranges: Boxes, shape: Shape, parts: int | None) -> list[Box]:
    """Return the boxes that a user gave, after checking them against each other, the shape and any count of `parts`."""
    boxes = [Box(box) for box in ranges]
    if parts not in (None, len(boxes)):
        raise InputError(f"parts is {parts}, but there are {len(boxes)} boxes")
    check_boxes(boxes, shape)
    return boxes


def _common_shape(tensor: SparseTensor, team: Team) -> Shape:
    """Return the smallest shape that holds every proc's share."""
    shapes = team.gather_all(tensor.shape)
    mode_counts = {len(shape) for shape in shapes}
    if len(mode_counts) > 1:
        raise InputError(f"every proc's share must have the same number of modes, found {sorted(mode_counts)}")
    return tuple(max(lengths) for lengths in zip(*shapes, strict=True))


def _grid(tensor: SparseTensor, team: Team, shape: Shape, parts: int, partition: str) -> list[Box]:
    """Return a grid of so many boxes, which proc 0 chooses from a sample of all procs' nonzeros."""
    check_partition(parts, partition)
    total_nnz = max(sum(team.gather_all(tensor.nnz)), 1)
    own_sample_size = 0
    if parts > 1:  # Each proc adds to the sample in proportion to its nonzeros, rounded up.
        own_sample_size = (sample_size(parts) * tensor.nnz + total_nnz - 1) // total_nnz
    samples = team.gather(sample(tensor.coords, own_sample_size))
    return team.on_first(lambda: grid_boxes(np.concatenate(samples, axis=1), shape, parts, partition))


def _sent_to_writers(selections: list[Selection], team: Team, shape: Shape) -> list[Selection]:
    """Send this proc's nonzeros of every box to its writer, and return all procs' nonzeros of this proc's boxes."""
    numbers_by_proc = box_numbers_by_proc(len(selections), team)
    pieces_by_sender = team.swap(_pieces_by_writer(selections, numbers_by_proc, team.proc))
    merged = []
    with team.together():
        for number in numbers_by_proc[team.proc]:
            # Popping the pieces lets their memory go as soon as their box is merged.
            source = _joined([pieces.pop(0) for pieces in pieces_by_sender.values()], shape)
            merged.append(Selection(selections[number].box, source, None))
    return merged


def _pieces_by_writer(
    selections: list[Selection], numbers_by_proc: list[NDArray[Any]], own_proc: int
) -> dict[int, list[_Piece]]:
    """Return a piece for each box of each writer. Leave out the other procs whose pieces would all be empty."""
    pieces = {}
    for proc, numbers in enumerate(numbers_by_proc):
        theirs = [selections[number] for number in numbers]
        if proc == own_proc or any(selection.nnz for selection in theirs):
            pieces[proc] = [_Piece.of(selection) for selection in theirs]
    return pieces


def _joined(pieces: Sequence[_Piece], shape: Shape) -> SparseTensor:
    """Return the tensor of all these nonzeros. Its constructor sorts them, and warns of any duplicates.

    With cell weights, duplicates are refused.
    """
    coords = np.concatenate([piece.coords for piece in pieces], axis=1)
    values = np.concatenate([piece.values for piece in pieces])
    weights = [piece.cell_weights for piece in pieces if piece.cell_weights is not None]
    if not weights:
        return SparseTensor(coords, values, shape)
    try:
        return SparseTensor(coords, values, shape, cell_weights=np.concatenate(weights))
    except InputError:  # Each share is valid by itself, so only a duplicate can be at fault.
        raise InputError(
            "two procs give an entry or a cell weight for the same cell; each must give the weights of its own share"
        ) from None
