"""This module turns the columns of a guess to suit the bounds of their modes, without changing the model."""

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.penalties.setting import ByMode, is_bounded
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor.models.cp import column_moments


def flip_towards_bounds(work: Workspace, constraints: ByMode) -> None:
    """Flip columns in pairs, so that those with a bound at zero lean positive. Collective.

    If a component needs an odd number of flips, the last goes to the mode that minds it least.
    """
    rows = work.rows()
    squares, leanings = work.team.sum(np.array([column_moments(own) for own in rows])).transpose(1, 0, 2)
    has_bound = np.array([is_bounded(constraints.get(mode)) for mode in work.modes])[:, None]
    signs = np.where(has_bound & (leanings < 0), -1, 1)
    flip_costs = np.where(has_bound, 1 + np.abs(leanings) / (squares + ZERO_GUARD), 0)
    flip_costs[[constraints.get(mode) == "fixed" for mode in work.modes]] = np.inf
    signs[flip_costs.argmin(axis=0), range(signs.shape[1])] *= signs.prod(axis=0)
    work.set_rows([own * sign for own, sign in zip(rows, work.team.broadcast(signs), strict=True)])
