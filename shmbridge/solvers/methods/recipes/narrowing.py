"""From a wide model to one of fewer components, by Gram matrices alone.

Each function returns, for each mode, the matrix whose product with the wide factor is the narrow one.
"""

import numpy as np

from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.tensor import Matrix

_REGULAR = 1e-9  # added to a unit diagonal, so that components that repeat each other have an inverse


def dropping_costs(grams: Matrix) -> tuple[Matrix, Matrix]:
    """Return the squared error of dropping each component, if the others make up for it in one mode, and H.

    Both are by that mode. H is the inverse of the other modes' product of cosines, and dropping r costs the component's
    squared norm over H[r, r].
    """
    order, width = grams.shape[:2]
    squares = np.einsum("krr->kr", grams).clip(0)
    lengths = np.sqrt(np.where(squares > 0, squares, 1))
    is_other = ~np.eye(order, dtype=bool)[..., None, None]
    cosines = np.where(is_other, grams / lengths[:, None] / lengths[..., None], 1).prod(axis=1)
    cosines[:, range(width), range(width)] = 1 + _REGULAR
    inverses = np.linalg.inv(cosines)
    # The cosines of a component that is only rounding need not be consistent, and can make a cost negative.
    return squares.prod(axis=0) / np.abs(np.einsum("krr->kr", inverses)), inverses


def by_dropping(grams: Matrix, rank: int) -> Matrix:
    """For least squares. Drop the component that the others, by changing their columns in one mode, best stand in for.

    With H as in `dropping_costs`, column s then loses H[r, s] / H[r, r] of the dropped column r.
    """
    order, width = grams.shape[:2]
    grams, mixes = grams.copy(), np.tile(np.eye(width), (order, 1, 1))
    for count in range(width, rank, -1):
        squares = np.einsum("krr->kr", grams).clip(0)
        lengths = np.sqrt(np.where(squares > 0, squares, 1))
        costs, inverses = dropping_costs(grams)
        mode, r = divmod(int(costs.argmin()), count)
        sizes, mix = all_but(mode, lengths), np.eye(count)
        mix[r] -= inverses[mode, r] / inverses[mode, r, r] * sizes[r] / sizes * squares.all(axis=0)
        grams[mode], mixes[mode] = mix.T @ grams[mode] @ mix, mixes[mode] @ mix
        kept = np.arange(count) != r
        grams, mixes = grams[:, kept][..., kept], mixes[..., kept]
    return mixes


def by_merging(root_grams: Matrix, rank: int) -> Matrix:
    """For counts, from the Gram matrices of the entries' square roots. A merge keeps its pair's mass in every slice.

    It loses nothing if the pair differ in one mode only. If they are disjoint in k modes, it loses k - 1 times the
    entropy of telling them apart. In between, their overlaps (Bhattacharyya's) stand in for the divergences.
    """
    sums = np.einsum("krr->kr", root_grams)
    masses, roots = sums.prod(axis=0) + 1e-300, np.sqrt(sums)
    overlaps, mix = root_grams / roots[:, None] / roots[..., None], np.eye(sums.shape[1])
    while masses.size > rank:
        entropies = masses * (np.log(masses + masses[:, None]) - np.log(masses))
        costs = (entropies + entropies.T) * ((1 - overlaps).sum(axis=0) - 1 + overlaps.prod(axis=0))
        np.fill_diagonal(costs, np.inf)
        a, b = divmod(int(costs.argmin()), masses.size)
        shares = masses[[a, b]] / masses[[a, b]].sum()
        overlaps[:, a] = overlaps[..., a] = np.sqrt(shares @ overlaps[:, [a, b]] ** 2)
        mix[:, a], masses[a] = mix[:, [a, b]] @ shares, masses[a] + masses[b]
        kept = np.arange(masses.size) != b
        overlaps, mix, masses = overlaps[:, kept][..., kept], mix[:, kept], masses[kept]
    mixes = mix / sums[..., None]
    mixes[0] *= masses
    return np.asarray(mixes)
