"""The ridge of least squares, from the factors' Gram matrices."""

from typing import TYPE_CHECKING

import numpy as np

from shmbridge.tensor import Matrix

if TYPE_CHECKING:
    from shmbridge.solvers.core.survey import Survey


def ridge_of(mode: int, grams: Matrix, strength: float, data: "Survey") -> Matrix | None:
    """As if each component's size were spread evenly over the modes, which is where its penalty is least."""
    if not strength:
        return None
    order, squares = len(grams), np.einsum("krr->kr", grams)
    others, unit = np.delete(squares, mode, axis=0), data.scale ** (1 - 1 / order)
    with np.errstate(all="ignore"):
        # A column that is zero pays to come back, at the rate of a component as large as the data.
        own = np.where(squares[mode] > 0, squares[mode], data.sum_of_squares / others.prod(axis=0))
        ridge = strength * unit * ((others ** (1 / order)).prod(axis=0) * unit) * own ** (1 / order - 1)
    return np.asarray(np.minimum(np.nan_to_num(ridge), 1e150))


def penalty(grams: Matrix, strength: float, data: "Survey") -> float:
    """As a share of the data's sum of squares."""
    return len(grams) * float(np.vdot(ridge_of(0, grams, strength, data), grams[0].diagonal())) / data.sum_of_squares
