"""The cells of a tensor that count, a few slices of one mode at a time. That mode comes first in their coordinates."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.tensor import Coords, DenseTensor, Mask, Matrix, Tensor
from shmbridge.tensor.missing import keys_of

GROUP_CELLS, SYSTEM_ENTRIES = 1 << 19, 1 << 22  # of the slices that are solved together
FEW_CELLS = 1 << 14  # in a slice, whose zeros are then all visited
LEAST_ZEROS, ZEROS_PER_ENTRY = 256, 8  # in the sample of a larger slice


class Group(NamedTuple):
    slices: range
    cells: CellList  # whose first index counts from the first slice
    has_more_zeros: bool = False  # every other cell, for the solver to sum in closed form


def is_exact(x: Tensor, mode: int, mask: Mask, sums_zeros: bool) -> bool:
    """Whether no zeros are sampled."""
    is_small = math.prod(x.shape) <= FEW_CELLS * x.shape[mode]
    return x.is_dense or is_small or mask.only_listed or (sums_zeros and not mask.has_missing)


def groups_of(x: Tensor, mode: int, mask: Mask, others: Sequence[Matrix], sums_zeros: bool) -> Iterator[Group]:
    """`others` are the other modes' factors. `sums_zeros` if the loss has a closed form for them."""
    order = [mode, *(k for k in range(len(x.shape)) if k != mode)]
    each, most = math.prod(map(len, others)), max(SYSTEM_ENTRIES // others[0].shape[1] ** 2, 1)
    is_closed = sums_zeros and not (x.is_dense or mask.has_missing)

    def seen(first: int, coords: Coords, values: Matrix, weights: Matrix) -> CellList:
        if mask.marked.count:
            keep = ~mask.hides(coords[np.argsort(order)])
            coords, values, weights = coords[:, keep], values[keep], weights[keep]
        return CellList(coords.T - np.array([first, *[0] * len(others)]), values.astype(float), weights)

    if isinstance(x, DenseTensor) or (each <= FEW_CELLS and not (is_closed or mask.only_listed)):
        for slices in _spans(np.arange(x.shape[mode] + 1) * each, most):
            coords = np.indices((len(slices), *map(len, others))).reshape(len(order), -1)
            coords[0] += slices.start
            values = x[tuple(coords[np.argsort(order)])]
            yield Group(slices, seen(slices.start, coords, values, np.ones(values.size)))
        return
    by_slice, counts = np.argsort(x.coords[mode], kind="stable"), np.bincount(x.coords[mode], minlength=x.shape[mode])
    draws = (LEAST_ZEROS + ZEROS_PER_ENTRY * counts) * (not is_exact(x, mode, mask, sums_zeros))
    edges, random = np.append(0, counts.cumsum()), np.random.default_rng(0)
    for slices in _spans(edges + np.append(0, draws.cumsum()), most):
        some = by_slice[edges[slices.start] : edges[slices.stop]]
        listed = x.coords[:, some][order].astype(np.int64), x.values[some], np.ones(some.size)
        zeros = _some_zeros(listed[0], slices, draws[slices.start : slices.stop], others, random)
        both: list[Any] = list(map(np.hstack, zip(listed, zeros, strict=True)))
        yield Group(slices, seen(slices.start, *both), is_closed)


def _spans(edges: Coords, most: int) -> Iterator[range]:
    """`edges` count the cells before each slice."""
    start = 0
    while start < edges.size - 1:
        stop = int(np.clip(edges.searchsorted(edges[start] + GROUP_CELLS, "right") - 1, start + 1, start + most))
        yield range(start, stop)
        start = stop


def _some_zeros(
    listed: Coords, slices: range, draws: Coords, others: Sequence[Matrix], random: np.random.Generator
) -> tuple[Coords, Matrix, Matrix]:
    """With weights by which they stand for all. Large rows are drawn more often, since their zeros cost the most."""
    if not draws.any():
        return listed[:, :0], np.empty(0), np.empty(0)
    coords, weights = [np.repeat(slices, draws)], 1 / np.repeat(draws, draws)
    for factor in others:
        sizes = np.linalg.norm(factor, axis=1)
        chances = (sizes + sizes.mean() / 4 + 1e-300) / (sizes + sizes.mean() / 4 + 1e-300).sum()
        coords.append(random.choice(sizes.size, weights.size, p=chances))
        weights /= chances[coords[-1]]
    cells = np.array(coords)
    is_zero = ~np.isin(keys_of(cells), keys_of(listed))
    return cells[:, is_zero], np.zeros(is_zero.sum()), weights[is_zero]
