"""Provide the steps that samplers have in common: listing a box, hashing cells, and drawing evenly."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor import Coords, Matrix

Hashes = NDArray[np.uint64]


class CellHash:
    """A CellHash is the function Σ a_k i_k mod 2⁶⁴ of a cell's indices i_k, with random odd multipliers a_k.

    Unlike a cell's position in C order, it does not overflow, however many cells the tensor has.
    """

    def __init__(self, order: int, random: np.random.Generator) -> None:
        self._multipliers = random.integers(2**63, size=order, dtype=np.uint64) * 2 + 1

    def __call__(self, coords: Coords) -> Hashes:
        """Return the hash of each cell. `coords` are cells x modes."""
        return np.asarray(coords.astype(np.uint64) @ self._multipliers)


def is_among(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    """Mark those of the `hashes` that occur in `sorted_hashes`, such as the drawn cells that are listed ones."""
    if not sorted_hashes.size:
        return np.zeros(hashes.size, bool)
    return np.asarray(sorted_hashes.take(sorted_hashes.searchsorted(hashes), mode="clip") == hashes)


def every_cell(shape: Sequence[int]) -> Coords:
    """Return the indices of all cells of a tensor in C order, as cells x modes."""
    return np.indices(shape).reshape(len(shape), -1).T


def systematic_sample(cumulative: Matrix, count: int, random: np.random.Generator) -> Coords:
    """Return `count` ascending indices from a distribution with these `cumulative` probabilities.

    The quantiles are evenly spaced from one random offset, so each index comes within 1 of its expected count.
    """
    quantiles = (np.arange(count) + random.random()) / count
    return np.searchsorted(cumulative, quantiles).clip(max=len(cumulative) - 1)
