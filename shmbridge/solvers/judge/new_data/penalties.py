"""This module finds what a model's fit added to the rows of one mode, so that new rows get the same."""

import math
from typing import NamedTuple

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.penalties.by_mode import DataSize, SharedFactor
from shmbridge.solvers.core.penalties.penalty import NO_TERMS, Iterate, RowTerms, total_terms
from shmbridge.solvers.core.penalties.setting import is_bounded
from shmbridge.solvers.core.penalties.stated import Stated, units_of
from shmbridge.solvers.core.priors.normal import normal_for
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.losses import Loss


class RowSettings(NamedTuple):
    """RowSettings are the settings of a fit that act on its rows."""

    nonneg: bool
    stated: Stated


def factors_for_rows(model: Model, mode: int, scale: float) -> list[Matrix]:
    """Return factors of the `model` times `scale`. The weights go into another mode, so that this one's rows stay."""
    factors = list(model.factors)
    other = 1 if mode == 0 else 0
    factors[other] = factors[other] * (model.weights * scale)
    return factors


class FitPenalties:
    """FitPenalties are a fit's bounds, penalties and prior for one mode, as they stood at its finished `model`.

    The new rows do not change them. So a slice gets the same row whatever other slices come with it, unless a
    constraint is on the shape of the whole column.
    """

    def __init__(self, model: Model, mode: int, settings: RowSettings) -> None:
        self._model = model
        self._mode = mode
        self._settings = settings

    def bounds(self, loss: Loss) -> tuple[float, float]:
        lower, upper = loss.bounds
        if self._settings.nonneg or is_bounded(self._settings.stated.constraints.get(self._mode)):
            lower = max(lower, 0)
        return lower, upper

    def terms(self, loss: ArrayLoss, observed_share: float) -> RowTerms:
        """Return the terms in the units of the `loss`. The new data's `observed_share` stands in for the fit's own."""
        return self._stated(loss.scale, observed_share).plus(self._prior(loss))

    def _stated(self, scale: float, observed_share: float) -> RowTerms:
        model = self._model
        constraints = dict(self._settings.stated.constraints)
        if constraints.get(self._mode) in ("fixed", "nonneg"):  # the caller asks for a fit, and the bounds do the rest
            del constraints[self._mode]
        stated = self._settings.stated._replace(constraints=constraints)
        if not any(stated):
            return NO_TERMS
        factors = factors_for_rows(model, self._mode, scale)
        at = Iterate(grams_of(factors))
        if "data_size" in model.report:
            size = DataSize.from_data(model.report["data_size"], scale)
        else:  # the model's own size is near that of its data
            size = DataSize(observed_share, observed_share * abs(float(at.grams.prod(axis=0).sum())))

        def factor_of(mode: int) -> SharedFactor:
            length = model.shape[mode]
            return SharedFactor(Team(), np.arange(length), lambda: factors[mode], units_of(mode, length, model.scale))

        penalties = stated.penalties(factor_of, size, scale)
        for penalty in penalties:
            for mode in constraints:
                penalty.note_change(mode)
        return total_terms(penalties, self._mode, at)

    def _prior(self, loss: ArrayLoss) -> RowTerms:
        """A fit with missing cells took the mode's rows for draws from one distribution, and so are the new ones.

        A squared error is minus twice the log likelihood times the noise's variance. Other losses are minus the log
        likelihood itself.
        """
        model = self._model
        if not model.variances:
            return NO_TERMS
        rows = model.factors[self._mode]
        normal = normal_for(len(rows), rows.T @ rows, rows.sum(axis=0), model.variances[self._mode].sum(axis=0))
        if loss.record.built_in and loss.record.noise.lowest == -math.inf:  # the noise is normal
            return RowTerms(normal.quadratic(((model.report.get("noise") or 0) * loss.scale) ** 2))
        return RowTerms(normal.quadratic(loss.scale / 2))
