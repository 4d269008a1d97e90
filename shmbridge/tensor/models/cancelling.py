"""Find the components of a CP model that mostly undo each other, and so mean nothing one by one."""

import numpy as np

from shmbridge.tensor.models.cp import Model

# Two tensors cancel if their cosine is under this. Two of equal norm then add up to about half the norm of either.
_CANCELLING_COSINE = -0.85
# A weight under this share of the largest is too small for its component to matter.
_NEGLIGIBLE_WEIGHT = 1e-3
# The highest rank at which all pairs of components are compared. The pairs of more would fill the memory.
MOST_COMPARED = 4096


def cancelling(model: Model) -> list[int]:
    """Return the numbers, from 0, of the components that cancel another one or the sum of all the others.

    The model must be normalized. Then its components are w_r T_r, where each T_r is a tensor of norm 1, and the
    cosine C_rs = <T_r, T_s> is the product over the modes of the cosines of their columns. With S_r the sum of the
    components other than r:

        <T_r, S_r> = (C w)_r - w_r
        |S_r|^2    = w' C w - 2 w_r <T_r, S_r> - w_r^2
    """
    if model.rank > MOST_COMPARED or not model.weights[0]:
        return []
    weights = model.weights / model.weights[0]
    cosines = model.products(model).prod(axis=0)
    matters = weights > _NEGLIGIBLE_WEIGHT
    products_with_rest = cosines @ weights - weights
    squares_of_rest = weights @ cosines @ weights - 2 * weights * products_with_rest - weights**2
    norms_of_rest = np.sqrt(squares_of_rest.clip(_NEGLIGIBLE_WEIGHT**2))
    cancels_rest = products_with_rest < _CANCELLING_COSINE * norms_of_rest
    cancels_another = (cosines[matters] < _CANCELLING_COSINE).any(axis=0)
    return np.flatnonzero(matters & (cancels_rest | cancels_another)).tolist()


def in_words(columns: list[int]) -> str:
    """Return a clause which says that the components in these `columns` cancel. It counts them from 1."""
    *others, last = (str(column + 1) for column in columns)
    if not others:
        return f"component {last} mostly cancels the others"
    return f"components {', '.join(others)} and {last} mostly cancel each other"
