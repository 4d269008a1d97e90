"""Slow, obvious twins of the kernels and solvers."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment, nnls


def dense(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.astype(float)
    array = np.zeros(tensor.shape)
    array[tuple(tensor.coords)] = tensor.values
    return array


def full(model):
    array = model.weights
    for factor in model.factors:
        array = array[..., None, :] * factor
    return array.sum(axis=-1)


def predict(factors, coords):
    return np.prod([factor[indices] for factor, indices in zip(factors, coords, strict=True)], axis=0).sum(axis=1)


def mttkrp(coords, values, factors, mode):
    out = np.zeros_like(factors[mode])
    for coordinate, value in zip(np.transpose(coords), values, strict=True):
        row = np.full(out.shape[1], float(value))
        for other, factor in enumerate(factors):
            if other != mode:
                row *= factor[coordinate[other]]
        out[coordinate[mode]] += row
    return out


def fit(tensor, model):
    array = dense(tensor)
    return 1 - np.linalg.norm(array - full(model)) / np.linalg.norm(array)


def loss(tensor, model, function):
    return np.vectorize(function)(dense(tensor), full(model)).sum()


def poisson_loss(tensor, model):
    return (full(model) - dense(tensor) * np.log(full(model) + 1e-10)).sum()


def gradient(tensor, factors, derivative):
    cells = np.indices(tensor.shape).reshape(len(tensor.shape), -1)
    slopes = np.vectorize(derivative)(dense(tensor).ravel(), predict(factors, cells))
    return [mttkrp(cells, slopes, factors, mode) for mode in range(len(factors))]


def jacobian(factors):
    """Of the cells by the factors' entries, both in C order."""
    columns = []
    for mode, factor in enumerate(factors):
        for row, r in np.ndindex(factor.shape):
            vectors = [np.eye(len(f))[row] if k == mode else f[:, r] for k, f in enumerate(factors)]
            columns.append(math.prod(np.ix_(*vectors)).ravel())
    return np.transpose(columns)


def als(tensor, factors, iterations):
    factors = [np.array(factor) for factor in factors]
    for _ in range(iterations):
        for mode in range(len(factors)):
            gram = np.ones((factors[0].shape[1],) * 2)
            for other in factors[:mode] + factors[mode + 1 :]:
                gram *= other.T @ other
            factors[mode] = mttkrp(tensor.coords, tensor.values, factors, mode) @ np.linalg.pinv(gram)
    return factors


def adam(factor, gradients, rate, lower, upper):
    mean = square = 0
    for step, slope in enumerate(gradients, start=1):
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        deviation = np.sqrt(square / (1 - 0.999**step)) + 1e-100
        factor = np.clip(factor - rate * mean / (1 - 0.9**step) / deviation, lower, upper)
    return factor


def multiplicative_update(tensor, model, mode):
    """Chi and Kolda's step for one mode. Returns the model, and the ratios Φ that it was multiplied by."""
    factors = [factor * (model.weights if k == mode else 1) for k, factor in enumerate(model.factors)]
    others = np.prod([np.ones(model.rank), *(f.sum(axis=0) for k, f in enumerate(factors) if k != mode)], axis=0)
    ratios = mttkrp(tensor.coords, tensor.values / predict(factors, tensor.coords), factors, mode) / others
    factors[mode] = factors[mode] * ratios
    return type(model)(np.ones(model.rank), factors), ratios


def match_score(a, b):
    """The factor match score of two models."""
    scores, sizes = 1, [np.abs(a.weights), np.abs(b.weights)]
    for pair in zip(a.factors, b.factors, strict=True):
        norms = [np.linalg.norm(factor, axis=0) for factor in pair]
        scores = scores * np.abs((pair[0] / norms[0]).T @ (pair[1] / norms[1]))
        sizes = [size * norm for size, norm in zip(sizes, norms, strict=True)]
    scores *= 1 - np.abs(sizes[0][:, None] - sizes[1]) / np.maximum(sizes[0][:, None], sizes[1])
    return scores[linear_sum_assignment(scores, maximize=True)].mean()


def observed_cells(shape, missing=None, stored=None):
    """As a boolean array, from a `Missing`."""
    seen = np.ones(shape, bool)
    if missing is not None:
        if missing.unlisted:
            seen[:] = False
            seen[tuple(stored.coords)] = True
        seen[tuple(missing.cells.reshape(len(shape), -1))] = False
        for box in missing.boxes:
            seen[tuple(slice(*mode) for mode in box)] = False
    return seen


def sums_by_row(seen, factors, mode, outer):
    """Over each row's cells that are `seen`: the sum of the other modes' product p, or of p pᵀ."""
    rank = factors[0].shape[1]
    out = np.zeros((seen.shape[mode], *(rank,) * (1 + outer)))
    for cell in np.argwhere(seen):
        product = np.prod(
            [np.ones(rank), *(f[i] for k, (f, i) in enumerate(zip(factors, cell, strict=True)) if k != mode)], axis=0
        )
        out[cell[mode]] += np.outer(product, product) if outer else product
    return out


def descend(point, side, system, sweeps):
    """Projected coordinate descent on one non-negative least-squares problem."""
    point = point.copy()
    for r in list(range(point.size)) * sweeps:
        point[r] = max(point[r] + (side[r] - system[r] @ point) / system[r, r], 0)
    return point


def hierarchical_tucker(array, ranks):
    """The plain algorithm: an SVD of the whole tensor's unfolding at each node. Returns what its model rebuilds."""
    result = array
    for node in sorted(ranks, key=len, reverse=True):
        shape = math.prod(array.shape[: node[0]]), math.prod(array.shape[node[0] : node[-1] + 1]), -1
        unfolding = array.reshape(shape).transpose(1, 0, 2).reshape(shape[1], -1)
        basis = np.linalg.svd(unfolding, full_matrices=False)[0][:, : ranks[node]]
        result = (basis @ (basis.T @ result.reshape(shape))).reshape(array.shape)
    return result


def times(array, matrices):
    """Along each mode by its matrix, or not at all where that is None."""
    for mode, matrix in enumerate(matrices):
        array = array if matrix is None else np.moveaxis(np.tensordot(matrix, array, (1, mode)), 0, mode)
    return array


def unfolding(array, mode):
    return np.moveaxis(array, mode, 0).reshape(array.shape[mode], -1)


def hooi(array, factors, sweeps):
    """The relative error after so many."""
    factors = list(factors)
    for mode in list(range(array.ndim)) * sweeps:
        rest = times(array, [None if k == mode else factor.T for k, factor in enumerate(factors)])
        factors[mode] = np.linalg.svd(unfolding(rest, mode), full_matrices=False)[0][:, : factors[mode].shape[1]]
    return np.linalg.norm(array - times(array, [factor @ factor.T for factor in factors])) / np.linalg.norm(array)


def one_peak(target, weights):
    """Tries every place for the peak, with non-negative least squares over the steps up to it and down from it."""
    length, roots, fits = len(target), np.sqrt(weights), []
    for split in range(length + 1):
        steps = np.zeros((length, length))
        steps[:split, :split], steps[split:, split:] = np.tri(split), np.tri(length - split).T
        sizes, residual = nnls(roots[:, None] * steps, roots * target)
        fits.append((residual, steps @ sizes))
    return min(fits, key=lambda fit: fit[0])[1]
