"""This module turns the columns of a guess to suit the bounds of their modes, without changing the model."""

from collections.abc import Sequence

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.penalties.setting import ByMode, is_bounded
from shmbridge.tensor import Matrix
from shmbridge.tensor.models.cp import column_moments


def flipped_towards_bounds(team: Team, rows: Sequence[Matrix], constraints: ByMode) -> list[Matrix]:
    """Flip the columns of each mode's owned `rows` in pairs, so that those with a bound at zero lean positive.

    If a component needs an odd number of flips, the last goes to the mode that minds it least. This is collective.
    """
    modes = range(len(rows))
    squares, leanings = team.sum(np.array([column_moments(own) for own in rows])).transpose(1, 0, 2)
    has_bound = np.array([is_bounded(constraints.get(mode)) for mode in modes])[:, None]
    signs = np.where(has_bound & (leanings < 0), -1, 1)
    flip_costs = np.where(has_bound, 1 + np.abs(leanings) / (squares + ZERO_GUARD), 0)
    flip_costs[[constraints.get(mode) == "fixed" for mode in modes]] = np.inf
    signs[flip_costs.argmin(axis=0), range(signs.shape[1])] *= signs.prod(axis=0)
    return [own * sign for own, sign in zip(rows, team.broadcast(signs), strict=True)]
