"""This module narrows a wide model to one of fewer components, by Gram matrices alone.

The result is a matrix for each mode, whose product with the wide factor is the narrow one.
"""

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.tensor import Matrix

REGULARISATION = 1e-9  # added to a unit diagonal, so that components that repeat each other have an inverse


def dropping_costs(grams: Matrix) -> tuple[Matrix, Matrix]:
    """Return the squared error of dropping each component, if the others make up for it in one mode, and H.

    Both are by that mode. H is the inverse of the other modes' product of cosines, and dropping r costs the component's
    squared norm over H[r, r].
    """
    order, width = grams.shape[:2]
    squares, lengths = _squares_and_lengths(grams)
    is_other = ~np.eye(order, dtype=bool)[..., None, None]
    cosines = np.where(is_other, grams / lengths[:, None] / lengths[..., None], 1).prod(axis=1)
    cosines[:, range(width), range(width)] = 1 + REGULARISATION
    inverses = np.linalg.inv(cosines)
    # The cosines of a component that is only rounding need not be consistent, and can make a cost negative.
    return squares.prod(axis=0) / np.abs(np.einsum("krr->kr", inverses)), inverses


def by_dropping(grams: Matrix, rank: int) -> Matrix:
    """Narrow a least-squares model, by dropping one component after another: each time the one that costs least.

    The others stand in for it in one mode. With H as in `dropping_costs`, column s there loses H[r, s] / H[r, r] of the
    dropped column r, where both are measured by their components' sizes.
    """
    order, width = grams.shape[:2]
    grams = grams.copy()
    mixes = np.tile(np.eye(width), (order, 1, 1))
    for count in range(width, rank, -1):
        squares, lengths = _squares_and_lengths(grams)
        costs, inverses = dropping_costs(grams)
        mode, dropped = divmod(int(costs.argmin()), count)
        sizes = all_but(mode, lengths)
        shares = inverses[mode, dropped] / inverses[mode, dropped, dropped] * sizes[dropped] / sizes
        mix = np.eye(count)
        mix[dropped] -= shares * squares.all(axis=0)  # a dead component stands in for nothing
        grams[mode] = mix.T @ grams[mode] @ mix
        mixes[mode] = mixes[mode] @ mix
        kept = np.arange(count) != dropped
        grams = grams[:, kept][..., kept]
        mixes = mixes[..., kept]
    return mixes


def by_merging(root_grams: Matrix, rank: int) -> Matrix:
    """Narrow a model of counts, by merging one pair of components after another: each time the one that costs least.

    `root_grams` are the Gram matrices of the entries' square roots. A merge keeps its pair's mass in every slice.
    It loses nothing if the pair differ in one mode only. If they are disjoint in k modes, it loses k - 1 times the
    entropy of telling them apart. In between, their overlaps (Bhattacharyya's) stand in for the divergences.
    """
    column_sums = np.einsum("krr->kr", root_grams)
    masses = column_sums.prod(axis=0) + ZERO_GUARD
    roots = np.sqrt(column_sums)
    overlaps = root_grams / roots[:, None] / roots[..., None]
    mix = np.eye(masses.size)  # of the columns as shares of their sums
    while masses.size > rank:
        entropies = masses * (np.log(masses + masses[:, None]) - np.log(masses))
        lost_modes = (1 - overlaps).sum(axis=0) - 1 + overlaps.prod(axis=0)
        costs = (entropies + entropies.T) * lost_modes
        np.fill_diagonal(costs, np.inf)
        first, second = pair = list(divmod(int(costs.argmin()), masses.size))
        shares = masses[pair] / masses[pair].sum()
        overlaps[:, first] = overlaps[..., first] = np.sqrt(shares @ overlaps[:, pair] ** 2)
        mix[:, first] = mix[:, pair] @ shares
        masses[first] += masses[second]
        kept = np.arange(masses.size) != second
        overlaps = overlaps[:, kept][..., kept]
        mix = mix[:, kept]
        masses = masses[kept]
    mixes = mix / column_sums[..., None]
    mixes[0] *= masses
    return np.asarray(mixes)


def _squares_and_lengths(grams: Matrix) -> tuple[Matrix, Matrix]:
    """Return the columns' squared lengths, and their lengths with 1 in place of 0."""
    squares = np.einsum("krr->kr", grams).clip(0)
    return squares, np.sqrt(np.where(squares > 0, squares, 1))
