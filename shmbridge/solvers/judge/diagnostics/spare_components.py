"""Compute the two figures that show a spare component in a least-squares model.

One is how little its weakest component explains. The other is core consistency, which says whether the data
want the components to interact, as in a Tucker model.
"""

import math
from typing import TypedDict

import numpy as np

from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.judge.diagnostics.account import Account, Accountant
from shmbridge.solvers.judge.diagnostics.core_consistency import core_consistency
from shmbridge.solvers.methods.recipes.narrowing import dropping_costs


class SpareSigns(TypedDict):
    """SpareSigns are the two figures, under their names in a report."""

    core_consistency: float | None
    weakest: float | None


def spare_signs(model: Striped, accountant: Accountant, account: Account, most_work: float = math.inf) -> SpareSigns:
    """Return both figures, or None for both where there is no core consistency. Collective."""
    core = core_consistency(accountant, most_work)
    weakest = None if core is None else _weakest_share(model, accountant, account)
    return SpareSigns(core_consistency=core, weakest=weakest)


def _weakest_share(model: Striped, accountant: Accountant, account: Account) -> float:
    """Return the least share of the variance that is lost by dropping a component, if the others make up for it.

    Components that have faded are passed over.
    """
    tensor = accountant.tensor
    is_alive = model.weights != 0
    grams = model.summed(lambda _, stripe: stripe.T @ stripe) * np.outer(is_alive, is_alive)
    costs = (model.weights * accountant.scale) ** 2 * dropping_costs(grams)[0]
    least = costs.min(where=is_alive, initial=np.inf) * tensor.observed_share
    return tensor.team.broadcast(float(min(least / account.of_constant, 1)))
