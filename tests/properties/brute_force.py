"""What a case's figures must be, from whole arrays and the formulas of the manual."""

import numpy as np


def sizes_of(model):
    """Return what the fit divided each cell by."""
    if not model.scale:
        return np.ones(model.shape)
    others = [mode for mode in range(len(model.shape)) if mode != model.scale.mode]
    return np.broadcast_to(np.expand_dims(model.scale.sizes, others), model.shape)


def as_fitted(case, model):
    """Return the data and the model's values in the observed cells, both centred and scaled as they were fitted."""
    offsets = getattr(model, "offsets", None)
    centred = case.array if offsets is None else case.array - offsets
    values = model.with_factors(model.factors)[...] if offsets is not None else model[...]
    sizes = sizes_of(model)
    return (centred / sizes)[~case.holes], (values / sizes)[~case.holes]


def weights_of(case):
    """Return the weight of each observed cell."""
    return (np.ones(case.array.shape) if case.weights is None else case.weights)[~case.holes]


def relative_error(case, model):
    x, m = as_fitted(case, model)
    return np.sqrt(weights_of(case) @ (x - m) ** 2 / (weights_of(case) @ x**2))


def losses(case, model):
    """Return the loss in each observed cell."""
    return weights_of(case) * np.vectorize(case.loss.value)(*as_fitted(case, model))


def explained(case, model):
    """Return the share of the variance, or of the Poisson deviance, that the model takes from a constant's.

    It is None for counts that are constant but for the rounding of their loss.
    """
    x, m = as_fitted(case, model)
    weights = weights_of(case)
    mean = np.average(x, weights=weights)
    if case.loss.name == "gaussian":
        return 1 - weights @ (x - m) ** 2 / (weights @ (x - mean) ** 2)
    epsilon = min(1e-10, 1e-6 * mean)
    own, constant = (weights @ (y - x + x * np.log((x + epsilon) / (y + epsilon))) for y in (m, mean))
    return 1 - own / constant if constant > 1e-9 * x.sum() else None


def peaks_in(column, rounding):
    """Count the places where the column stops rising and falls."""
    steps = np.diff(column, prepend=0, append=0)
    signs = np.sign(steps[np.abs(steps) > rounding * np.abs(column).max()])
    return int(np.sum(signs[:-1] > signs[1:]))
