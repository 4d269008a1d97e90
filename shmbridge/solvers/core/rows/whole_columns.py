"""This module brings the rows of all procs together, for constraints on the shape of a whole column."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.tensor import Matrix


def solved_by_columns(
    team: Team, indices: Indices, rules: ColumnRules, solve: Callable[..., Matrix], *by_row: Matrix
) -> Matrix:
    """Return ``solve(rules, *by_row)`` for this proc's rows, which have these `indices`. Collective.

    Each array has an item for each of those rows. Where the rules need whole columns, proc 0 solves for all procs.
    """
    if not rules.spans_rows or team.size == 1:
        return solve(rules._replace(scales=rules.scales.of(indices)), *by_row)
    shares: list[Any] = team.gather((indices, *by_row))
    if not shares:
        return team.scatter([])
    all_indices, *arrays = map(np.concatenate, zip(*shares, strict=True))
    order = np.argsort(all_indices)
    whole = solve(rules, *(array[order] for array in arrays))
    by_proc: list[Matrix] = [whole[theirs] for theirs, *_ in shares]
    return team.scatter(by_proc)
