"""Cut the index space into a grid of boxes, one for each part. This is known as the medium-grained partition.

Each prime factor of the number of parts is given to one mode, which fixes the shape of the grid. The modes are then cut
one after the other.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_part_count

PARTITIONS = ("balanced", "uniform")  # the boxes get equal numbers of nonzeros, or equal widths

_SAMPLES_PER_PART = 4096  # sampled nonzeros, enough to keep a part's count within a few percent of its share
_LEAST_SAMPLES = 2**18  # so many are quick to sort, and place a few cuts more exactly

# A slice cannot be cut. So a mode is split only while its heaviest slice is at most this fraction of one layer's share.
_MAX_SLICE_LOAD = 0.25


class _Split(NamedTuple):
    """A _Split multiplies the number of the grid's layers along `mode` by `prime`."""

    prime: int
    mode: int


class _Layer(NamedTuple):
    """A _Layer is a box that the cuts so far have made, with the coordinates of the nonzeros in it."""

    box: Box
    coords: NDArray[Any]


def sample_size(parts: int) -> int:
    """Return how many nonzeros are enough to place the cuts between so many parts."""
    return max(_LEAST_SAMPLES, _SAMPLES_PER_PART * parts)


def sample(coords: NDArray[Any], size: int) -> NDArray[Any]:
    """Return at most `size` of the coordinates (modes x nnz).

    They are drawn at random, since a fixed stride could fall in step with a pattern in sorted data.
    """
    nnz = coords.shape[1]
    if nnz <= size:
        return coords
    positions = np.random.default_rng(0).integers(nnz, size=size)
    return coords[:, np.sort(positions)]


def check_partition(parts: int, partition: str) -> None:
    """Refuse a number of parts that is out of range, and a `partition` that is not one of `PARTITIONS`."""
    checked_part_count(parts)
    if partition not in PARTITIONS:
        raise InputError(f"partition is {' or '.join(PARTITIONS)}, found {partition!r}")


def grid_boxes(coords: NDArray[Any], shape: Shape, parts: int, partition: str = "balanced") -> list[Box]:
    """Return exactly `parts` boxes that tile the index space, with equal shares of `coords` or with equal widths.

    A balanced grid cuts each layer by that layer's own counts, so that correlated modes stay balanced too.
    Neighbours in the list make a compact block, so that a node's procs reach few factor rows between them.
    """
    check_partition(parts, partition)
    is_balanced = partition == "balanced"
    splits = _balanced_splits(coords, parts) if is_balanced and parts > 1 else _uniform_splits(shape, parts)
    layers = [_Layer(Box.whole(shape), coords)]
    for mode in range(len(shape)):
        pieces = math.prod(split.prime for split in splits if split.mode == mode)
        if pieces > 1:
            layers = [piece for layer in layers for piece in _cut(layer, mode, pieces, is_balanced)]
    return [layers[number].box for number in _compact_order(splits, parts)]


def _compact_order(splits: list[_Split], parts: int) -> NDArray[np.int64]:
    """Return the numbers of the grid's boxes in the order that making the splits one after the other would give.

    The boxes are numbered with the first mode slowest. In the result, the first split is the slowest.
    """
    by_mode = sorted(range(len(splits)), key=lambda number: splits[number].mode)
    grid = np.arange(parts).reshape([splits[number].prime for number in by_mode])  # one axis for each split
    return grid.transpose(np.argsort(by_mode).tolist()).ravel()


def _cut(layer: _Layer, mode: int, pieces: int, is_balanced: bool) -> list[_Layer]:
    """Cut a layer across `mode` into so many `pieces`."""
    start, stop = layer.box[mode]
    coords = layer.coords[:, np.argsort(layer.coords[mode])]
    indices = coords[mode].astype(np.int64)
    if is_balanced and indices.size:
        cuts = _balanced_cuts(indices, pieces)
    else:
        cuts = [start + (stop - start) * piece // pieces for piece in range(1, pieces)]
    edges = [start, *cuts, stop]
    positions = np.searchsorted(indices, edges)
    return [
        _Layer(layer.box.with_range(mode, edges[i], edges[i + 1]), coords[:, positions[i] : positions[i + 1]])
        for i in range(pieces)
    ]


def _balanced_cuts(indices: NDArray[np.int64], pieces: int) -> list[int]:
    """Return the indices at which to cut the sorted `indices` into `pieces` of about equal counts.

    Each piece in turn gets its share of what is left, so that one heavy slice does not leave the next piece empty.
    """
    cuts = []
    taken = 0  # nonzeros, by the pieces so far
    for pieces_left in range(pieces, 1, -1):
        target = taken + (indices.size - taken) / pieces_left
        index = int(indices[min(int(target), indices.size - 1)])  # of the slice in which the target falls
        before, after = np.searchsorted(indices, [index, index + 1]).tolist()
        # Cut on the side of that slice which is nearer to the target, unless the piece would then be empty.
        if taken < before and target - before <= after - target:
            cuts.append(index)
            taken = before
        else:
            cuts.append(index + 1)
            taken = after
    return cuts


def _uniform_splits(shape: Shape, parts: int) -> list[_Split]:
    """Give each prime factor of `parts` to the mode in which the boxes are longest so far."""
    lengths = np.array(shape, float)
    splits = []
    for prime in _prime_factors(parts):
        mode = int(lengths.argmax())
        splits.append(_Split(prime, mode))
        lengths[mode] /= prime
    return splits


def _balanced_splits(coords: NDArray[Any], parts: int) -> list[_Split]:
    """Give each prime factor of `parts` to the mode with the most non-empty slices per layer.

    A mode is passed over if one heavy slice would spoil its balance. If all are, the least spoilt is taken.
    """
    slice_counts = [np.unique(indices, return_counts=True)[1] for indices in coords]
    used_slices = np.array([counts.size for counts in slice_counts])
    heaviest_fraction = np.array([counts.max(initial=0) for counts in slice_counts]) / max(coords.shape[1], 1)
    layers = np.ones(len(slice_counts), int)
    splits = []
    for prime in _prime_factors(parts):
        slice_load = heaviest_fraction * layers * prime  # the heaviest slice over one layer's share, after this split
        can_balance = slice_load <= _MAX_SLICE_LOAD
        if can_balance.any():
            mode = int(np.argmax(np.where(can_balance, used_slices / layers, 0)))
        else:
            mode = int(np.argmin(slice_load))
        splits.append(_Split(prime, mode))
        layers[mode] *= prime
    return splits


def _prime_factors(number: int) -> list[int]:
    """Return the prime factors of `number`, with repeats and the largest first."""
    primes = []
    candidate = 2
    while number > 1:
        if number % candidate:
            candidate += 1
        else:
            primes.append(candidate)
            number //= candidate
    return primes[::-1]
