"""The medium-grained partition: cut the index space into a grid of boxes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_part_count

PARTITIONS = ("balanced", "uniform")


def sample_size(parts: int) -> int:
    """Nonzeros enough to place the cuts: 4,096 to a part keep its count within a few percent."""
    return max(2**18, 4096 * parts)


def sample(coords: NDArray[Any], size: int) -> NDArray[Any]:
    """At most `size` of the coordinates. They are drawn at random, since a stride would resonate with sorted data."""
    if coords.shape[1] <= size:
        return coords
    return coords[:, np.sort(np.random.default_rng(0).integers(coords.shape[1], size=size))]


def check_partition(parts: int, partition: str) -> None:
    checked_part_count(parts)
    if partition not in PARTITIONS:
        raise InputError(f"partition is {' or '.join(PARTITIONS)}, found {partition!r}")


def grid_boxes(coords: NDArray[Any], shape: Shape, parts: int, partition: str = "balanced") -> list[Box]:
    """Exactly `parts` boxes that tile the index space, with equal shares of `coords` or equal widths.

    A balanced grid cuts each layer by that layer's own counts, so that correlated modes stay balanced too.
    Neighbours in the list make a compact block, so that a node's procs reach few factor rows between them.
    """
    check_partition(parts, partition)
    balanced = partition == "balanced"
    layers = [(Box.whole(shape), coords)]
    splits = _balanced_splits(coords, parts) if balanced and parts > 1 else _uniform_splits(shape, parts)
    for mode in range(len(shape)):
        if (pieces := math.prod(prime for prime, cut in splits if cut == mode)) > 1:
            layers = [piece for layer in layers for piece in _cut(*layer, mode, pieces, balanced)]
    by_mode = sorted(range(len(splits)), key=lambda split: splits[split][1])
    order = np.arange(parts).reshape([splits[split][0] for split in by_mode]).transpose(np.argsort(by_mode).tolist())
    return [layers[place][0] for place in order.flat]


def _cut(box: Box, coords: NDArray[Any], mode: int, pieces: int, balanced: bool) -> list[tuple[Box, NDArray[Any]]]:
    start, stop = box[mode]
    coords = coords[:, np.argsort(coords[mode])]
    indices = coords[mode].astype(np.int64)
    if balanced and indices.size:
        cuts = _balanced_cuts(indices, pieces)
    else:
        cuts = [start + (stop - start) * piece // pieces for piece in range(1, pieces)]
    edges = [start, *cuts, stop]
    ends = np.searchsorted(indices, edges)
    return [(box.narrowed(mode, edges[i], edges[i + 1]), coords[:, ends[i] : ends[i + 1]]) for i in range(pieces)]


def _balanced_cuts(indices: NDArray[np.int64], pieces: int) -> list[int]:
    """Give each piece in turn its share of what is left, so that one hub slice does not starve the next."""
    cuts, taken = [], 0
    for left in range(pieces, 1, -1):
        target = taken + (indices.size - taken) / left
        index = int(indices[min(int(target), indices.size - 1)])
        before, after = np.searchsorted(indices, [index, index + 1]).tolist()
        cut, taken = (index, before) if taken < before and target - before <= after - target else (index + 1, after)
        cuts.append(cut)
    return cuts


def _uniform_splits(shape: Shape, parts: int) -> list[tuple[int, int]]:
    lengths, splits = np.array(shape, float), []
    for prime in _prime_factors(parts):
        splits.append((prime, mode := int(lengths.argmax())))
        lengths[mode] /= prime
    return splits


def _balanced_splits(coords: NDArray[Any], parts: int) -> list[tuple[int, int]]:
    """Hand each prime factor to the mode with the most used slices per layer, unless a hub there spoils the balance."""
    counts = [np.unique(indices, return_counts=True)[1] for indices in coords]
    used = np.array([slices.size for slices in counts])
    hub_share = np.array([slices.max(initial=0) for slices in counts]) / max(coords.shape[1], 1)
    grid, splits = np.ones(len(counts), int), []
    for prime in _prime_factors(parts):
        hub_load = hub_share * grid * prime  # the largest slice, in fair shares of one layer
        fits = hub_load <= 0.25
        splits.append((prime, mode := int(np.argmax(fits * used / grid) if fits.any() else np.argmin(hub_load))))
        grid[mode] *= prime
    return splits


def _prime_factors(number: int) -> list[int]:
    """Largest first."""
    primes, candidate = [], 2
    while number > 1:
        if number % candidate:
            candidate += 1
        else:
            primes.append(candidate)
            number //= candidate
    return primes[::-1]
