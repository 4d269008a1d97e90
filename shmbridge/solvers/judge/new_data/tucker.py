"""This module finds a Tucker model's rows for new data, which least squares gives at once."""

import math

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.preparation.scaling import sums_by_slice
from shmbridge.solvers.core.survey import Sums
from shmbridge.solvers.judge.new_data.scoring import Transformed, misfit_of_squares, scores_for
from shmbridge.solvers.methods.tucker.sparse.bases import Bases, require_room
from shmbridge.solvers.methods.tucker.sparse.chains import Chains
from shmbridge.tensor import Matrix, TuckerModel
from shmbridge.tensor.dense import in_pieces
from shmbridge.tensor.models.tucker import folded, multiplied, unfolded

SINGULAR = 1e-13  # of the core's largest singular value: a direction with a smaller one is only rounding


def tucker_rows_for(
    model: TuckerModel, tensor: DistributedTensor, mode: int, data: Sums, threads: Threads
) -> Transformed:
    """Return the mode's rows for a `tensor` with the lengths of the model's other modes. `data` are its sums.

    The other factors are made orthonormal. With U S Vᵀ the SVD of the core's unfolding, the rows of Vᵀ then stand for
    orthonormal slices. A new slice with the coefficients c along those gets the row c S⁻¹ Uᵀ.
    """
    others = {k: np.linalg.qr(factor) for k, factor in enumerate(model.factors) if k != mode}
    core = multiplied(model.core, {k: upper for k, (_, upper) in others.items()})
    left, values, right = np.linalg.svd(unfolded(core, mode), full_matrices=False)
    count = max(np.count_nonzero(values > SINGULAR * values[0]), 1)
    bases = {k: basis for k, (basis, _) in others.items()}
    directions = folded(right[:count], mode, core.shape)
    coefficients = _coefficients(tensor, mode, bases, directions, data.scale, threads)
    rows = coefficients / data.scale / np.where(values > 0, values, np.inf)[:count] @ left[:, :count].T

    squares = sums_by_slice(tensor, mode, lambda values, _: np.square(values * data.scale))
    lost = (squares - np.square(coefficients).sum(axis=1)).clip(0)
    own_rows = model.factors[mode]
    scaled_core = unfolded(core, mode) * data.scale
    gram = scaled_core @ scaled_core.T
    cells = float(min(tensor.cells // tensor.shape[mode], 1e300))
    fit_misfit = misfit_of_squares(model.report if model.is_ours else {}, own_rows, gram, cells)
    scores = scores_for(rows, lost, np.full(len(rows), cells), own_rows, gram, fit_misfit)
    error = math.sqrt(lost.sum() / (data.sum_of_squares or 1))
    figures = {"iterations": 1, "stop_reason": "converged", "scores": scores, "fit": 1 - error, "error": error}
    return Transformed(rows, figures)


def _coefficients(
    tensor: DistributedTensor, mode: int, bases: dict[int, Matrix], directions: Matrix, scale: float, threads: Threads
) -> Matrix:
    """Return each slice's inner products, times `scale`, with the slices of the core `directions` in the `bases`."""
    result = np.zeros((tensor.shape[mode], directions.shape[mode]))
    if not tensor.nnz:
        return result
    if not tensor.is_dense:
        ranks = list(directions.shape)
        require_room(tensor, ranks)
        factors = Bases(tensor, ranks)
        for k, basis in bases.items():
            factors.of(k)[:, : ranks[k]] = basis
        return result + Chains(tensor, factors, scale, threads, 0).rows(mode, directions)[0, :, : ranks[mode]]
    for piece in in_pieces(tensor.blocks):
        rows = piece.box.slices()
        within = multiplied(np.multiply(piece.values, scale, dtype=float), {k: b[rows[k]].T for k, b in bases.items()})
        result[rows[mode]] += unfolded(within, mode) @ unfolded(directions, mode).T
    return result
