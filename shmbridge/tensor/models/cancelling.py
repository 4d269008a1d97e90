"""Components that mostly undo each other, and so mean nothing one by one."""

import numpy as np

from shmbridge.tensor.models.cp import Model

CANCELS = -0.85  # the cosine, as tensors, between a component and another or the sum of the others
NEGLIGIBLE = 1e-3  # of the largest weight
MOST_COMPARED = 4096  # components; the pairs of more would fill the memory


def cancelling(model: Model) -> list[int]:
    """Their columns. The model is in the standard form."""
    if model.rank > MOST_COMPARED or not model.weights[0]:
        return []
    sizes, cosines = model.weights / model.weights[0], model.products(model).prod(axis=0)
    counts = sizes > NEGLIGIBLE
    with_rest = cosines @ sizes - sizes
    rests = np.sqrt((sizes @ cosines @ sizes - 2 * sizes * with_rest - sizes**2).clip(NEGLIGIBLE**2))
    return np.flatnonzero(counts & ((with_rest < CANCELS * rests) | (cosines[counts] < CANCELS).any(axis=0))).tolist()


def in_words(columns: list[int]) -> str:
    """Components count from 1."""
    *others, last = (str(column + 1) for column in columns)
    if not others:
        return f"component {last} mostly cancels the others"
    return f"components {', '.join(others)} and {last} mostly cancel each other"
