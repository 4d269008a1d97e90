"""Compute the core consistency of a least-squares CP model (Bro and Kiers 2003).

Let G be the Tucker core that fits the data best with the model's factors, and T the model's own superdiagonal core.
With the components' weights in the first mode, the core consistency is 100 (1 - ‖G - T‖² / R), in percent, where R
counts the components that are not zero.

G - T is the residual times each factor's pseudo-inverse. The residual is taken as zero in missing cells.
"""

from collections.abc import Iterator
from functools import reduce
from typing import cast

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.listed import cells_taken_back
from shmbridge.solvers.core.cells.stack import StackView, spans_in
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.models.cp import khatri_rao
from shmbridge.tensor.models.diagnostics import SINGULAR

MOST_CORE_CELLS = 2**22  # which take 32 MB for each thread
MOST_WORK = 2**40  # multiplications, which take about a minute
DENSE_CELLS = 512  # So many cells of a dense tensor cost about as much as one nonzero of a sparse one.
HIDDEN_AT_ONCE = 4096  # missing cells, so that their rows stay in the cache
LOWEST = -1e300  # A report has no room for minus infinity.


def core_consistency(cells: Cells, most_work: float) -> float | None:
    """Return the core consistency, or None if it needs over `most_work` or has no meaning here. Collective."""
    tensor = cells.tensor
    factors = cells.factors
    if not cells.loss.record.is_least_squares or tensor.has_weights or (tensor.mask and tensor.mask.only_listed):
        return None
    core_cells = factors.rank ** len(tensor.shape)
    entries = Box.whole(tensor.shape).cells // DENSE_CELLS if tensor.is_dense else tensor.nnz
    if core_cells > MOST_CORE_CELLS or core_cells * entries > min(most_work, MOST_WORK):
        return None

    every_row = np.ones(len(factors.stack), bool)
    modes = range(len(tensor.shape))
    owned = [factors.offsets[mode] + factors.exchange(mode, every_row, float).owned for mode in modes]
    duals, weights = _duals_and_weights(factors, owned)
    errors = tensor.team.sum(_core_of_residual(cells, duals, owned)).reshape(factors.rank, -1)
    is_alive = weights > 0
    errors = errors[is_alive] / weights[is_alive, None]
    with np.errstate(over="ignore"):
        percent = 100 - 100 * (errors**2).sum() / max(is_alive.sum(), 1)
    return tensor.team.broadcast(max(float(percent), LOWEST))


def _duals_and_weights(factors: Factors, owned: list[Indices]) -> tuple[StackView, Matrix]:
    """Return the transposed pseudo-inverses of the factors with unit columns, as a stack, and the components' norms."""
    rank = factors.rank
    stack = factors.stack[:, :rank]
    grams = factors.team.sum(np.array([stack[rows].T @ stack[rows] for rows in owned]))
    lengths = np.sqrt(np.einsum("krr->kr", grams))
    weights = lengths.prod(axis=0)
    duals = cast(Matrix, factors.zeros()[:, :rank])
    for mode, gram in enumerate(grams):
        to_unit = np.divide(1, lengths[mode], out=np.zeros(rank), where=weights > 0)
        inverse = np.linalg.pinv(gram * to_unit * to_unit[:, None], SINGULAR, hermitian=True)
        with factors.editing() as stretches:
            for rows in (stretch.rows for stretch in stretches if stretch.mode == mode):
                duals[rows] = stack[rows] @ (to_unit[:, None] * inverse)
    return StackView(duals, factors.shifts(), rank), weights


def _core_of_residual(cells: Cells, duals: StackView, owned: list[Indices]) -> Matrix:
    """Return this proc's share of the residual times the `duals`, flattened.

    Where some cells are not stored, the model's part is summed over the whole tensor, less its missing boxes and cells.
    """
    tensor = cells.tensor
    stack = cells.stack
    visits_all = tensor.is_dense and not tensor.unstored_count

    def of_batches(batches: Iterator[Batch]) -> Matrix:
        core = np.zeros(duals.rank ** len(tensor.shape))
        for batch in batches:
            terms = batch.values - batch.model(stack) if visits_all else batch.values
            core += batch.core(duals, batch.weighted(terms))
        return core

    core: Matrix = reduce(np.add, cells.map(of_batches, cells.stored))
    if visits_all:
        return core
    missing_boxes = tensor.mask.marked.boxes if tensor.mask else ()
    of_missing_boxes = sum(_core_of_model(cells, duals, owned, box) for box in missing_boxes)
    of_boxes = of_missing_boxes - _core_of_model(cells, duals, owned, Box.whole(tensor.shape))
    if tensor.team.proc == 0:  # every proc has the same
        core += of_boxes
    for hidden in cells_taken_back(tensor):
        for piece in hidden.pieces(HIDDEN_AT_ONCE):
            core += piece.core(duals, piece.model(stack))
    return core


def _core_of_model(cells: Cells, duals: StackView, owned: list[Indices], box: Box) -> Matrix:
    """Return the model within a box times the `duals`, flattened. That is a CP model too. Collective."""
    stack = cells.stack.matrix[:, : duals.rank]
    own_products = []
    for rows, span in zip(owned, spans_in(duals, box), strict=True):
        inside = rows[(span.start <= rows) & (rows < span.stop)]
        own_products.append(duals.matrix[inside].T @ stack[inside])
    products = cells.tensor.team.sum(np.array(own_products))
    return np.asarray(khatri_rao(products[:-1], np.ones(duals.rank)) @ products[-1].T).ravel()
