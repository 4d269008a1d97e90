"""This module finds a Tucker model's rows for new data, which least squares gives at once."""

import math

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import hidden_in
from shmbridge.solvers.core.preparation.scaling import cells_by_slice, counted_cells_in_slice, sums_by_slice
from shmbridge.solvers.core.priors.normal import normal_for
from shmbridge.solvers.core.priors.strength import strengths_for
from shmbridge.solvers.core.rows.algebra import times_each
from shmbridge.solvers.core.survey import Sums
from shmbridge.solvers.judge.new_data.scoring import Transformed, misfit_of_squares, scores_for
from shmbridge.solvers.methods.tucker.sparse.bases import Bases, require_room
from shmbridge.solvers.methods.tucker.sparse.chains import Chains
from shmbridge.tensor import Matrix, TuckerModel
from shmbridge.tensor.boxes.tiling import tiles
from shmbridge.tensor.dense import PIECE_CELLS, in_pieces
from shmbridge.tensor.models.tucker import folded, multiplied, unfolded

SINGULAR = 1e-13  # of the core's largest singular value: a direction with a smaller one is only rounding
LEAST_SEEN = 1e-12  # added to a Gram matrix's diagonal, so that a direction which no observed cell shows gets 0
WORKING_SYSTEMS = 3  # copies of each slice's Gram matrix


def tucker_rows_for(
    model: TuckerModel, tensor: DistributedTensor, mode: int, data: Sums, threads: Threads
) -> Transformed:
    """Return the mode's rows for a `tensor` with the lengths of the model's other modes. `data` are its sums.

    The other factors are made orthonormal. With U S Vᵀ the SVD of the core's unfolding, the rows of Vᵀ then stand for
    orthonormal slices. A new slice with the coefficients c along those gets the row c S⁻¹ Uᵀ.

    Over only the observed cells of a slice, the directions have some other Gram matrix G. Then c solves G c = b, where
    b has the slice's inner products with them.
    """
    others = {k: np.linalg.qr(factor) for k, factor in enumerate(model.factors) if k != mode}
    core = multiplied(model.core, {k: upper for k, (_, upper) in others.items()})
    left, values, right = np.linalg.svd(unfolded(core, mode), full_matrices=False)
    count = max(np.count_nonzero(values > SINGULAR * values[0]), 1)
    bases = {k: basis for k, (basis, _) in others.items()}
    directions = folded(right[:count], mode, core.shape)
    to_coefficients = left[:, :count] * values[:count] * data.scale  # from rows
    own_rows = model.factors[mode]
    gram = to_coefficients @ to_coefficients.T
    slice_cells = counted_cells_in_slice(tensor.shape, mode)
    cells = cells_by_slice(tensor, mode)
    fit_misfit = misfit_of_squares(model.report if model.is_ours else {}, own_rows, gram, slice_cells)

    coefficients = sides = _inner_products(tensor, mode, bases, directions, data.scale, threads)
    explained = np.square(sides).sum(axis=1)
    if tensor.mask:
        grams = _observed_grams(tensor, mode, bases, directions)
        strengths = strengths_for(1 - cells / slice_cells)
        coefficients = _solved_with_prior(grams, sides, own_rows @ to_coefficients, (fit_misfit or 0.0) ** 2, strengths)
        explained = np.einsum("ir,ir->i", coefficients, 2 * sides - times_each(coefficients, grams))
    rows = coefficients / data.scale / np.where(values > 0, values, np.inf)[:count] @ left[:, :count].T

    squares = sums_by_slice(tensor, mode, lambda values, _: np.square(values * data.scale))
    lost = (squares - explained).clip(0)
    scores = scores_for(rows, lost, cells, own_rows, gram, fit_misfit)
    error = math.sqrt(lost.sum() / (data.sum_of_squares or 1))
    figures = {"iterations": 1, "stop_reason": "converged", "scores": scores, "fit": 1 - error, "error": error}
    return Transformed(rows, figures)


def _observed_grams(tensor: DistributedTensor, mode: int, bases: dict[int, Matrix], directions: Matrix) -> Matrix:
    """Return the Gram matrix of the `directions` over the observed cells of each slice of a dense tensor."""
    assert tensor.mask
    [block] = tensor.blocks
    length = tensor.shape[mode]
    count = directions.shape[mode]
    require_memory(tensor.team, block.nnz + WORKING_SYSTEMS * 8 * length * count**2, "new slices with missing cells")
    is_hidden = hidden_in(block, tensor.mask)
    grams = np.zeros((length, count, count))
    for section in tiles(block.box.with_range(mode, 0, 1), max(PIECE_CELLS // count, 1)):
        spans = section.with_range(mode, 0, length).slices()
        at_cells = unfolded(multiplied(directions, {k: basis[spans[k]] for k, basis in bases.items()}), mode)
        hidden_by_slice = np.moveaxis(is_hidden[spans], mode, 0).reshape(length, -1)
        for index, hidden in enumerate(hidden_by_slice):
            if index == 0 or not np.array_equal(hidden, hidden_by_slice[index - 1]):  # land is the same in every slice
                seen = at_cells[:, ~hidden]
                gram = seen @ seen.T
            grams[index] += gram
    return grams


def _solved_with_prior(grams: Matrix, sides: Matrix, known: Matrix, noise: float, strengths: Matrix) -> Matrix:
    """Solve (G + s noise P) c = b + s noise P μ for each slice and its strength s. μ and P are of the `known` rows."""
    rank = sides.shape[1]
    if 0 < noise < math.inf and len(known) > 1:
        # The directions are orthonormal, so each known coefficient has the variance of the noise.
        prior = normal_for(len(known), known.T @ known, known.sum(axis=0), np.full(rank, noise * len(known)))
        matrix, side = prior.quadratic(noise)
        grams = grams + np.multiply.outer(strengths, matrix)
        sides = sides + np.outer(strengths, side)
    return np.asarray(np.linalg.solve(grams + LEAST_SEEN * np.eye(rank), sides[..., None])[..., 0])


def _inner_products(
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
