"""How well two CP models agree: the factor match score."""

import numpy as np

from shmbridge.errors import InputError
from shmbridge.on_demand import OnDemand
from shmbridge.tensor.models.alignment import in_common
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted, Matrix

optimize = OnDemand("scipy.optimize")  # which is slow to import


def match_score(a: Fitted, b: Fitted) -> float:
    """From 0 to 1, for the same components in any order, sign and scaling, over the labels that both have."""
    return float(component_scores(a, b).mean())


def component_scores(a: Fitted, b: Fitted) -> Matrix:
    """For each of `a`'s, largest first, against its partner in the best matching. Without a partner, it is 0."""
    if not (isinstance(a, Model) and isinstance(b, Model)):
        raise InputError(f"expected two CP models, found {type(a).__name__} and {type(b).__name__}; see as_model")
    a, b = in_common(a, b)
    if a.shape != b.shape:
        raise InputError(f"models of shapes {a.shape} and {b.shape} cannot be compared")
    a, b = a.normalized(), b.normalized()
    larger = np.maximum(a.weights[:, None], b.weights)
    scores = np.minimum(a.weights[:, None], b.weights) / np.where(larger > 0, larger, 1)
    scores *= np.abs(a.products(b)).prod(axis=0)
    scores[larger == 0] = 1
    partners, result = optimize.linear_sum_assignment(scores, maximize=True), np.zeros(a.rank)
    result[partners[0]] = np.minimum(scores[partners], 1)
    return result
