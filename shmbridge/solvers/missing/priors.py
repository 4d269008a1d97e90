"""What keeps a component from living where the data are missing.

There, nothing holds it down, and a plain fit can predict anything. So an entry that the data see poorly is drawn
towards a typical one: its column's mean, at the level that the rest of its row shows. docs/missing.md has the formulas.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, Matrix

if TYPE_CHECKING:
    from shmbridge.solvers.cp.workspace import Workspace
    from shmbridge.solvers.missing.observed import ByRow

WORKING_COPIES = 8  # of a mode's rows, that the prior for shares holds at once
LEAST_SEEN = 0.1  # of the share that is seen of its row: how far an entry's own share is always topped up
LEAST_SEEN_IN_SQUARES = 0.25
MOST_SHRUNK = 0.2  # of what the data say about a typical row
FAINT = 1e-9  # of the observed share of all cells: a prior that decides only rows with no observed cell
GUARD = 1e-300  # against a division by zero


class Prior(NamedTuple):
    """For each entry: the share of its cells that are `seen`, the share to `add` as made-up data, and their `level`."""

    seen: Matrix
    add: Matrix
    level: Matrix  # as a share of its column's sum


def prior_for_shares(tensor: DistributedTensor, mode: int, seen: Matrix, shares: Matrix, masses: Matrix) -> Prior:
    """For owned rows whose columns of `shares` sum to 1, in components of these `masses`."""
    seen, masses = np.clip(seen, 0, 1), masses / (masses.sum() + GUARD)
    # The more alike the components are in this mode, the better one tells about another. 1 if they are all the same.
    profile = (shares @ masses)[:, None]
    unlikeness = max(tensor.team.sum(np.array([(shares**2 / (profile + GUARD) @ masses).sum()]))[0], 1)
    of_row, faint = (seen @ masses)[:, None], FAINT * tensor.cells / Box.whole(tensor.shape).cells
    is_scattered = tensor.mask and tensor.mask.only_listed  # then shares differ by chance, or with the values
    add = np.maximum((of_row - seen) / unlikeness**4 * (not is_scattered), LEAST_SEEN * of_row - seen).clip(0) + faint
    level = ((seen * shares) @ masses + faint / tensor.shape[mode])[:, None] / (of_row + faint)
    return Prior(seen, add, level)


def prior_for_squares(
    team: Team, length: int, observed: "ByRow", whole: Matrix, rows: Matrix, sides: Matrix, noise: float, misfit: float
) -> tuple[Matrix, Matrix]:
    """Ridges by kind of row, and what to add to `sides`. Both vanish with the `noise`, so exact data stay exact.

    `whole` is the Gram matrix that a row would have with nothing missing, and `misfit` the unexplained share.
    """
    full = whole.diagonal()
    seen = np.einsum("krr->kr", observed.sums) / (full + GUARD)
    moments = rows.sum(axis=0), np.einsum("ir,ir->r", rows, rows), np.bincount(observed.kinds, None, len(seen)) @ seen
    mean, square, usually_seen = team.sum(np.array(moments)) / length
    energies = full * square
    of_row = (seen @ energies / (energies.sum() + GUARD))[:, None]
    top_up = (LEAST_SEEN_IN_SQUARES * of_row - seen).clip(0) * min(1, 10 * np.sqrt(misfit))
    # The first residuals are not noise. Unbounded, the prior would shrink the model and so keep them large.
    usual = np.minimum(noise / (square + GUARD), MOST_SHRUNK * usually_seen * full) * (1 - seen).clip(0, 1)
    ridges = (top_up + FAINT**1.5) * full + usual
    weight = usual @ mean**2 + FAINT**1.5 * (full @ mean**2) + GUARD
    typical = observed.sums.reshape(len(seen), mean.size**2) @ np.outer(mean, mean).ravel()
    level = (sides @ mean + weight[observed.kinds]) / (np.maximum(typical, 0) + weight)[observed.kinds]
    return ridges, level[:, None] * (ridges * mean)[observed.kinds]


def as_if_all_seen(
    work: "Workspace",
    tensor: DistributedTensor,
    mode: int,
    exposures: "ByRow",
    others: Matrix,
    sums: Matrix,
    masses: Matrix,
) -> None:
    """Scale APR's ratios to what they would be if each entry's hidden cells were like those that are seen.

    `sums` are the mode's column sums, and `others` the product of the other modes'.
    """
    assert work.observed
    ratios, owned, rows = work.mttkrp.sums[mode], work.observed.owned[mode], work.observed.rows(mode)
    totals = ratios[:, owned, : masses.size].sum(axis=0)
    seen = np.maximum(exposures.sums[exposures.kinds] / others, 0)
    prior = prior_for_shares(tensor, mode, seen, rows / sums, masses)
    made_up = np.divide(prior.add * prior.level * masses, rows, where=rows > 0, out=np.zeros_like(rows))
    ratios[:, owned] = 0
    ratios[0, owned, : masses.size] = (totals + made_up) / (seen + prior.add)
