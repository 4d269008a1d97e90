"""The two figures that show a spare component in a least-squares model.

One is how little its weakest component explains. The other is core consistency (Bro and Kiers 2003): whether the data
want the components to interact, as in a Tucker model.
"""

from collections.abc import Iterator
from functools import reduce
from typing import TypedDict, cast

import numpy as np

from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.batching import TILE_CELLS
from shmbridge.solvers.core.cells.listed import hidden_cells
from shmbridge.solvers.judge.diagnostics.account import Account, Accountant
from shmbridge.solvers.methods.recipes.narrowing import dropping_costs
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.models.cp import khatri_rao
from shmbridge.tensor.models.diagnostics import SINGULAR

MOST_CORE_CELLS = 2**22
MOST_WORK = 2**40  # multiplications, which take about a minute
DENSE_CELLS = TILE_CELLS // 64  # that cost as much as one nonzero, about


class SpareSigns(TypedDict):
    core_consistency: float | None
    weakest: float | None


def spare_signs(model: Striped, accountant: Accountant, account: Account, most_work: float = MOST_WORK) -> SpareSigns:
    """Return both figures, or None for both where there is no core consistency. Collective."""
    core = _core_consistency(accountant, most_work)
    weakest = None if core is None else _weakest_share(model, accountant, account)
    return SpareSigns(core_consistency=core, weakest=weakest)


def _weakest_share(model: Striped, accountant: Accountant, account: Account) -> float:
    """Return the least share of the variance that is lost by dropping a component, if the others make up for it.

    Components that have faded are passed over.
    """
    tensor = accountant.tensor
    is_alive = model.weights != 0
    grams = model.summed(lambda _, stripe: stripe.T @ stripe) * np.outer(is_alive, is_alive)
    costs = (model.weights * accountant.scale) ** 2 * dropping_costs(grams)[0]
    observed_share = tensor.cells / Box.whole(tensor.shape).cells
    least = costs.min(where=is_alive, initial=np.inf) * observed_share
    return tensor.team.broadcast(float(min(least / account.of_constant, 1)))


def _core_consistency(accountant: Accountant, most_work: float) -> float | None:
    """In percent. None if it would take more work, or has no meaning for the loss or the missing cells. Collective.

    The best core for the factors is the model's own, plus that of the residuals, which are zero in missing cells.
    """
    tensor, factors, team, mask = accountant.tensor, accountant.factors, accountant.tensor.team, accountant.tensor.mask
    order, rank = len(tensor.shape), factors.rank
    work = rank**order * (Box.whole(tensor.shape).cells // DENSE_CELLS if tensor.is_dense else tensor.nnz)
    is_too_large = rank**order > MOST_CORE_CELLS or work > min(most_work, MOST_WORK)
    if is_too_large or not accountant.loss.is_least_squares or (mask and mask.only_listed):
        return None
    every_row, stack = np.ones(len(factors.stack), bool), factors.stack[:, :rank]
    owned = [factors.offsets[k] + factors.exchange(k, every_row, float).owned for k in range(order)]
    grams = team.sum(np.array([stack[rows].T @ stack[rows] for rows in owned]))
    lengths = np.sqrt(np.einsum("krr->kr", grams))
    weights, duals = lengths.prod(axis=0), cast(Matrix, factors.zeros()[:, :rank])
    for mode, gram in enumerate(grams):
        to_unit = np.divide(1, lengths[mode], out=np.zeros(rank), where=weights > 0)
        inverse = np.linalg.pinv(gram * to_unit * to_unit[:, None], SINGULAR, True)
        with factors.editing() as stretches:
            for rows in (stretch.rows for stretch in stretches if stretch.mode == mode):
                duals[rows] = stack[rows] @ (to_unit[:, None] * inverse)

    visits_all = tensor.is_dense and not tensor.zeros  # or the model's part is summed over boxes

    cells = accountant.cells
    dual_stack = cells.stack._replace(matrix=duals)

    def of_entries(batches: Iterator[Batch]) -> Matrix:
        core = np.zeros(rank**order)
        for batch in batches:
            terms = batch.values - batch.model(cells.stack) if visits_all else batch.values
            core += batch.core(dual_stack, batch.weighted(terms))
        return core

    def of_box(box: Box) -> Matrix:
        """Of the model within it. The sums over procs leave it to proc 0."""
        places = zip(owned, box, factors.shifts(), strict=True)
        inside = [rows[(start + by <= rows) & (rows < stop + by)] for rows, (start, stop), by in places]
        products = team.sum(np.array([duals[rows].T @ stack[rows] for rows in inside]))
        return np.asarray(khatri_rao(products[:-1], np.ones(rank)) @ products[-1].T * (team.proc == 0)).ravel()

    core = reduce(np.add, cells.map(of_entries, cells.stored))
    if not visits_all:
        core += sum(map(of_box, mask.marked.boxes if mask else ())) - of_box(Box.whole(tensor.shape))
        for hidden in hidden_cells(tensor):
            for piece in hidden.pieces(4096):
                core += piece.core(dual_stack, piece.model(cells.stack))
    is_alive = weights > 0
    errors = team.sum(core).reshape(rank, -1)[is_alive] / weights[is_alive, None]
    with np.errstate(over="ignore"):
        return team.broadcast(max(float(100 - 100 * (errors**2).sum() / max(is_alive.sum(), 1)), -1e300))
