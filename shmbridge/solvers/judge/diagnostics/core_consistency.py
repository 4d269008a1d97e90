"""Compute the core consistency of a least-squares CP model (Bro and Kiers 2003).

Let G be the Tucker core that fits the data best with the model's factors, and T the model's own superdiagonal core.
With the components' weights in the first mode, the core consistency is 100 (1 - ‖G - T‖² / R), in percent, where R
counts the components that are not zero.

G - T is the residual times each factor's pseudo-inverse. The residual is taken as zero in missing cells.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.nonzeros.residuals import multiply_matrices
from shmbridge.parallel.shares import Share
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.listed import cells_taken_back
from shmbridge.solvers.core.cells.stack import StackView, spans_in
from shmbridge.solvers.judge.diagnostics.account import Accountant
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.models.cp import khatri_rao
from shmbridge.tensor.models.diagnostics import SINGULAR
from shmbridge.tensor.part import read_only
from shmbridge.tensor.passes import CACHED_ENTRIES

MOST_CORE_CELLS = 2**22  # which take 32 MB for each thread
MOST_WORK = 2**40  # multiplications, which take about a minute
DENSE_CELLS = 512  # So many cells of a dense tensor cost about as much as one nonzero of a sparse one.
HIDDEN_AT_ONCE = 4096  # missing cells, so that their rows stay in the cache
LEAST_MATRICES = 64  # at a time, since fewer would not use BLAS well
WORK_WORTH_COMPILING = 2**26  # multiplications, which take a few milliseconds without a kernel
LOWEST = -1e300  # A report has no room for minus infinity.


class _Duals(NamedTuple):
    """_Duals are the transposed pseudo-inverses of the factors with unit columns."""

    stack: Rows  # laid out like the factors'
    view: StackView  # of that
    times_factors: Matrix  # each one's transpose times its factor as the stack has it
    weights: Matrix  # the components' norms


def core_consistency(accountant: Accountant, most_work: float) -> float | None:
    """Return the core consistency, or None if it needs over `most_work` or has no meaning here. Collective."""
    cells = accountant.cells
    tensor = cells.tensor
    factors = cells.factors
    if not cells.loss.record.is_least_squares or tensor.has_weights or (tensor.mask and tensor.mask.only_listed):
        return None
    core_cells = factors.rank ** len(tensor.shape)
    entries = Box.whole(tensor.shape).cells // DENSE_CELLS if tensor.is_dense else tensor.nnz
    if core_cells > MOST_CORE_CELLS or core_cells * entries > min(most_work, MOST_WORK):
        return None

    duals = _duals_of(accountant)
    errors = tensor.team.sum(_core_of_residual(accountant, duals)).reshape(factors.rank, -1)
    is_alive = duals.weights > 0
    errors = errors[is_alive] / duals.weights[is_alive, None]
    with np.errstate(over="ignore"):
        percent = 100 - 100 * (errors**2).sum() / max(is_alive.sum(), 1)
    return tensor.team.broadcast(max(float(percent), LOWEST))


def _duals_of(accountant: Accountant) -> _Duals:
    factors = accountant.factors
    threads = accountant.threads
    rank = factors.rank
    grams = accountant.owned.grams
    lengths = np.sqrt(np.einsum("krr->kr", grams))
    weights = lengths.prod(axis=0)
    to_unit = np.divide(1, lengths, out=np.zeros_like(lengths), where=weights > 0)
    inverses = np.linalg.pinv(grams * to_unit[:, None] * to_unit[..., None], SINGULAR, hermitian=True)
    to_dual = to_unit[..., None] * inverses
    duals = factors.zeros()

    def fill(mode: int, span: tuple[int, int]) -> Matrix:
        rows = slice(*span)
        return np.matmul(factors.stack[rows, :rank], to_dual[mode], out=duals[rows, :rank])

    with factors.editing() as stretches:
        for mode, _, rows in stretches:
            threads.map(partial(fill, mode), threads.spans(rows.start, rows.stop, factors.columns**2))

    # The data are multiplied by these very numbers, so the model is too, and most of their rounding cancels.
    times_factors = np.zeros_like(grams)
    for mode, product in accountant.owned.map(lambda k, rows, own: (k, duals.take(rows, axis=0)[:, :rank].T @ own)):
        times_factors[mode] += product
    return _Duals(duals, StackView(duals, factors.shifts(), rank), factors.team.sum(times_factors), weights)


def _core_of_residual(accountant: Accountant, duals: _Duals) -> Matrix:
    """Return this proc's share of the residual times the `duals`, flattened.

    Where some cells are not stored, the model's part is summed over the whole tensor, less its missing boxes and cells.
    """
    cells = accountant.cells
    tensor = cells.tensor
    stack = cells.stack
    core_cells = stack.rank ** len(tensor.shape)
    visits_all = tensor.is_dense and not tensor.unstored_count

    def of_batches(batches: Iterator[Batch]) -> Matrix:
        core = np.zeros(core_cells)
        for batch in batches:
            terms = batch.values - batch.model(stack) if visits_all else batch.values
            core += batch.core(duals.view, batch.weighted(terms))
        return core

    if tensor.is_dense or len(tensor.shape) < 3 or core_cells * tensor.nnz < WORK_WORTH_COMPILING:
        core: Matrix = reduce(np.add, cells.map(of_batches, cells.stored))
    else:
        core = sum((_core_of_share(accountant, duals, share) for share in tensor.shares), np.zeros(core_cells))
    if visits_all:
        return core
    missing_boxes = tensor.mask.marked.boxes if tensor.mask else ()
    of_missing_boxes = sum(_core_of_model(_products_within(accountant, duals, box)) for box in missing_boxes)
    if tensor.team.proc == 0:  # every proc has the same
        core += of_missing_boxes - _core_of_model(duals.times_factors)
    for hidden in cells_taken_back(tensor):
        for piece in hidden.pieces(HIDDEN_AT_ONCE):
            core += piece.core(duals.view, piece.model(stack))
    return core


def _core_of_share(accountant: Accountant, duals: _Duals, share: Share) -> Matrix:
    """Return a share's entries times the `duals`, flattened. Entries that begin alike share most of the work."""
    factors = accountant.factors
    rank = factors.rank
    part = share.part
    modes = part.sorted_by or tuple(range(len(factors.shape)))
    shifts = tuple(factors.shifts(part.base)[mode] for mode in modes)
    entries = read_only(duals.stack), part.coords, part.values, modes, shifts
    leading_cells = rank ** (len(modes) - 2)
    most = max(CACHED_ENTRIES // max(rank * factors.columns, leading_cells), LEAST_MATRICES)

    def of_span(span: tuple[int, int]) -> Matrix:
        core = np.zeros((leading_cells, rank * factors.columns))
        products = np.empty((most, rank, factors.columns))
        firsts = np.empty(most, np.int64)
        start, stop = span
        while start < stop:
            count, start = multiply_matrices(
                products, firsts, *entries, (start, stop), accountant.scale, **factors.constants
            )
            leading = np.ones((count, 1))  # becomes the Kronecker product of each matrix's rows in the other modes
            for mode, shift in zip(modes[:-2], shifts, strict=False):
                rows = duals.stack[part.coords[mode, firsts[:count]].astype(np.int64) + shift, :rank]
                leading = (leading[:, :, None] * rows[:, None]).reshape(count, -1)
            core += leading.T @ products[:count].reshape(count, -1)
        return core

    threads = accountant.threads
    by_thread = threads.map(of_span, threads.spans(*share.entries, rank * factors.columns // 4))
    core = reduce(np.add, by_thread).reshape(*[rank] * (len(modes) - 1), -1)[..., :rank]
    return np.asarray(core.transpose(np.argsort(modes)).ravel())


def _products_within(accountant: Accountant, duals: _Duals, box: Box) -> Matrix:
    """Return each of the transposed `duals` times its factor, over the rows of a box. Collective."""
    rank = duals.view.rank
    own_products = []
    for rows, span in zip(accountant.owned.by_mode, spans_in(duals.view, box), strict=True):
        inside = rows[(span.start <= rows) & (rows < span.stop)]
        own_products.append(duals.stack[inside, :rank].T @ accountant.factors.stack[inside, :rank])
    return accountant.tensor.team.sum(np.array(own_products))


def _core_of_model(products: Matrix) -> Matrix:
    """Return the model times the duals, flattened. That is a CP model too, whose factors are the `products`."""
    return np.asarray(khatri_rao(products[:-1], np.ones(products.shape[-1])) @ products[-1].T).ravel()
