"""Fitting one mode's rows to new data, and scoring each slice by what is left."""

import math
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.scores import CELLWISE_RESOLUTION, RESOLUTION
from shmbridge.solvers.core.survey import sums_of
from shmbridge.solvers.judge.new_data.cells import groups_of, is_exact
from shmbridge.solvers.judge.new_data.rows import Prior, Rows
from shmbridge.solvers.judge.new_data.scoring import misfit_of_squares, scores_for
from shmbridge.tensor import Matrix, Model, Tensor
from shmbridge.tensor.losses import GAUSSIAN, Loss


class Transformed(NamedTuple):
    rows: Matrix
    figures: dict[str, Any]  # for the report


def rows_for(model: Model, x: Tensor, mode: int, loss: Loss, missing: Any, prior: Prior, nonneg: bool) -> Transformed:
    """`x` has the lengths of the model's other modes."""
    tensor, mask = as_observed(DistributedTensor.alone(x), missing, loss)
    sums_zeros = loss.closed_form is not None
    with Threads(1) as threads:
        data = sums_of(tensor, loss, threads, may_be_zeros=True)  # a day that was lost is to be scored too
    terms = ArrayLoss.for_data(loss, data, tensor.cells)
    scale = terms.scale
    others = [factor for k, factor in enumerate(model.factors) if k != mode]
    others[0] = others[0] * (model.weights * scale)
    prior = prior._replace(precision=prior.precision * scale * (scale if loss.is_least_squares else 1))
    bounds = (max(loss.bounds[0], 0) if nonneg else loss.bounds[0], loss.bounds[1])
    results, steps, has_settled = [], 0, True
    shortfall = 0.0
    resolution = CELLWISE_RESOLUTION if loss.is_least_squares else RESOLUTION
    with np.errstate(all="ignore"):  # a step that overflows is not taken
        for group in groups_of(x, mode, mask, others, sums_zeros):
            group.cells.values *= scale
            if group.has_more_zeros:
                resolution = RESOLUTION
            rows, losses = (solver := Rows(group, others, terms, prior, bounds)).solve()
            results.append((rows, losses, solver.least, solver.cells))
            shortfall += solver.shortfall(rows) if terms.degree == 1 else 0
            steps, has_settled = max(steps, solver.steps), has_settled and solver.has_settled
    rows, losses, least, cells = map(np.concatenate, zip(*results, strict=True))
    gram = grams_of(others).prod(axis=0)
    own_rows = model.factors[mode]
    if loss.is_least_squares:
        fit_misfit = misfit_of_squares(_report_under(model, loss), own_rows, gram, math.prod(map(len, others)))
    elif (fit_misfit := _report_under(model, loss).get("misfit")) is not None:
        fit_misfit *= math.sqrt(scale)
    figures: dict[str, Any] = {
        "iterations": steps,
        "stop_reason": "converged" if has_settled else "max_iters",
        "scores": scores_for(rows, losses - least, cells, own_rows, gram, fit_misfit, resolution),
    }
    if loss.is_least_squares:
        figures["fit"] = 1 - math.sqrt(max(losses.sum(), 0) / data.sum_of_squares) if data.largest else 1.0
    else:
        figures["loss"] = terms.unscaled(float(losses.sum() + shortfall), data.sum)
        figures["loss_is_exact"] = is_exact(x, mode, mask, sums_zeros)
    return Transformed(rows, figures)


def _report_under(model: Model, loss: Loss) -> dict[str, Any]:
    """Return the model's report if it is of a fit under this `loss`, and otherwise an empty one."""
    fitted_under = model.report.get("settings", {}).get("loss", GAUSSIAN.name) if model.is_ours else None
    return dict(model.report) if fitted_under == loss.name else {}


def prior_for(model: Model, mode: int, loss: Loss) -> Prior:
    """A fit with missing cells took the mode's rows for draws from one distribution, and so are the new ones."""
    rows, rank = model.factors[mode], model.rank
    centre, precision = rows.mean(axis=0), np.zeros((rank, rank))
    if model.variances:
        spread = (rows - centre).T @ (rows - centre) / len(rows) + np.diag(model.variances[mode].mean(axis=0))
        spread += np.diag(spread.diagonal() * rank / len(rows) + 1e-12 * spread.diagonal().max() + 1e-300)
        is_quadratic = loss.built_in and loss.name.partition(":")[0] in (GAUSSIAN.name, "huber")
        precision = np.linalg.inv(spread) * (2 * (model.report.get("noise") or 0) ** 2 if is_quadratic else 1)
    return Prior(centre, precision, float(np.abs(rows).mean()))
