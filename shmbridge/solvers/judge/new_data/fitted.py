"""This module reads what new rows need to know from a fitted CP model and its report."""

import math
from collections.abc import Sequence

from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.judge.new_data.scoring import misfit_of_squares
from shmbridge.tensor import Box, Fitted, Matrix, Model
from shmbridge.tensor.losses import GAUSSIAN, Loss, loss_in_report


def factors_for_rows(model: Model, mode: int, scale: float) -> list[Matrix]:
    """Return factors of the `model` times `scale`. The weights go into another mode, so that this one's rows stay."""
    factors = list(model.factors)
    other = 1 if mode == 0 else 0
    factors[other] = factors[other] * (model.weights * scale)
    return factors


def gram_of_others(factors: Sequence[Matrix], mode: int) -> Matrix:
    """Return the elementwise product of the Gram matrices of all `factors` but the mode's."""
    gram: Matrix = grams_of([factor for other, factor in enumerate(factors) if other != mode]).prod(axis=0)
    return gram


def misfit_of_fit(model: Model, mode: int, loss: ArrayLoss) -> float | None:
    """Return the root of the model's mean excess `loss` on its own data, or None if its report does not tell."""
    if _fitted_under(model) != loss.record.name:
        return None
    if loss.record.is_least_squares and not mean_weight_in(model):
        gram = gram_of_others(factors_for_rows(model, mode, loss.scale), mode)
        slice_cells = Box.whole(model.shape).cells // model.shape[mode]
        return misfit_of_squares(model.report, model.factors[mode], gram, slice_cells)
    misfit = model.report.get("misfit")
    return None if misfit is None else misfit * loss.scale ** ((loss.degree or 1) / 2)


def noise_of_fit(model: Model, mode: int, loss: ArrayLoss) -> float:
    """Return the c for which the `loss` is 2 c times minus the log likelihood, or 0 if that is not known.

    For least squares, c is the noise's variance. In general it is the mean excess loss, since a cell's log likelihood
    at the true model is on average 1/2 under its largest. For counts and binary data, the loss is minus the log
    likelihood itself, so c is at least 1/2. Their mean excess would be too low where most cells are zeros.
    """
    record = loss.record
    name = _fitted_under(model)
    # Unlike the misfit, the noise allows for the fit's parameters. But it leaves any weights aside.
    noise = model.report.get("noise") if name and not mean_weight_in(model) else None
    if name and noise and _has_normal_noise(record) and _has_normal_noise(loss_in_report(name)):
        return float(noise * loss.scale) ** 2
    misfit = misfit_of_fit(model, mode, loss)
    if misfit is None:
        return 0.0 if record.noise.lowest == -math.inf else loss.scale / 2
    least = loss.scale / 2 if record.noise.of_counts or record.noise.is_binary else 0.0
    return max(misfit**2, least)


def mean_weight_in(model: Fitted) -> float | None:
    """Return the mean weight of the cells that the model was fitted to, or None if they had no weights."""
    return model.report.get("mean_cell_weight") if model.is_ours else None


def _has_normal_noise(loss: Loss) -> bool:
    return loss.built_in and loss.noise.lowest == -math.inf


def _fitted_under(model: Model) -> str | None:
    """Return the name of the loss that the model was fitted under, or None if it has no report of ours."""
    return str(model.report.get("settings", {}).get("loss", GAUSSIAN.name)) if model.is_ours else None
