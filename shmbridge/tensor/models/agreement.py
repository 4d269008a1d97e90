"""Measure how well two CP models agree, by the factor match score."""

import numpy as np

from shmbridge.errors import InputError
from shmbridge.on_demand import OnDemand
from shmbridge.tensor.models.alignment import on_common_labels
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted, Matrix

optimize = OnDemand("scipy.optimize")  # It is slow to import.


def match_score(a: Fitted, b: Fitted) -> float:
    """Return the factor match score of two CP models, from 0 to 1.

    The score is 1 if the models have the same components, in any order, with any signs and any scaling of their
    columns. Two components whose weights are w <= w' score

        (w / w') x the product over the modes of |the cosine between their columns|

    Components are paired so that the sum of their scores is highest. The result is the mean over the components of
    `a`, in which one without a partner counts as 0. Modes are paired by name, and only labels that both models have
    are compared.

    An InputError is raised if a model is not a CP model, or if their shapes cannot be matched.
    """
    return float(component_scores(a, b).mean())


def component_scores(a: Fitted, b: Fitted) -> Matrix:
    """Return the score of each component of `a`, as `match_score` defines it, with the largest component first."""
    if not (isinstance(a, Model) and isinstance(b, Model)):
        raise InputError(f"expected two CP models, found {type(a).__name__} and {type(b).__name__}; see as_model")
    a, b = on_common_labels(a, b)
    if a.shape != b.shape:
        raise InputError(f"models of shapes {a.shape} and {b.shape} cannot be compared")
    pair_scores = _pair_scores(a.normalized(), b.normalized())
    in_a, in_b = optimize.linear_sum_assignment(pair_scores, maximize=True)
    scores = np.zeros(a.rank)
    scores[in_a] = np.minimum(pair_scores[in_a, in_b], 1)  # rounding can bring a cosine above 1
    return scores


def _pair_scores(a: Model, b: Model) -> Matrix:
    """Return the score of every component of `a` against every component of `b`. Both models are normalized."""
    larger = np.maximum(a.weights[:, None], b.weights)
    smaller = np.minimum(a.weights[:, None], b.weights)
    scores = smaller / np.where(larger > 0, larger, 1)
    scores *= np.abs(a.products(b)).prod(axis=0)
    scores[larger == 0] = 1  # two components of weight zero are the same, whatever their columns
    return np.asarray(scores)
