"""This module finds what a model's fit added to the rows of one mode, so that new rows get the same."""

from typing import NamedTuple

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.penalties.by_mode import DataSize, ModeConstraints, SharedFactor
from shmbridge.solvers.core.penalties.constraints import RowScales
from shmbridge.solvers.core.penalties.penalty import NO_TERMS, Iterate, RowPrior, RowTerms, total_terms
from shmbridge.solvers.core.penalties.setting import is_bounded
from shmbridge.solvers.core.penalties.stated import Stated, units_of
from shmbridge.solvers.core.preparation.scaling import counted_cells_in_slice
from shmbridge.solvers.core.priors.normal import normal_for
from shmbridge.solvers.core.priors.strength import strengths_for
from shmbridge.solvers.judge.new_data.fitted import factors_for_rows, noise_of_fit
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.losses import Loss


class RowSettings(NamedTuple):
    """RowSettings are the settings of a fit that act on its rows."""

    nonneg: bool
    stated: Stated
    allows_prior: bool


class FitPenalties:
    """FitPenalties are a fit's bounds, penalties and prior for one mode, as they stood at its finished `model`.

    The new rows do not change them. So a slice gets the same row whatever other slices come with it, unless a
    constraint is on the shape of the whole column.
    """

    def __init__(self, model: Model, mode: int, settings: RowSettings) -> None:
        self._model = model
        self._mode = mode
        self._settings = settings
        shares = np.array(model.report.get("component_shares", []))  # which a fit of complete data has none of
        self._component_shares = shares if shares.shape == (model.rank, len(model.shape)) else None

    def bounds(self, loss: Loss) -> tuple[float, float]:
        return loss.bounds_if(self._settings.nonneg or is_bounded(self._settings.stated.constraints.get(self._mode)))

    @property
    def weight_of_slice(self) -> float:
        """Return how many times the cells of the fit's mean slice counted together."""
        observed_share: float = self._model.report.get("data_size", {}).get("observed_share", 1.0)
        return observed_share * counted_cells_in_slice(self._model.shape, self._mode)

    def stated(self, loss: ArrayLoss) -> RowTerms:
        """Return the terms of the ridge and the constraints, in the units of the `loss` of the scaled data.

        New rows must give them their own scales.
        """
        model = self._model
        constraints = dict(self._settings.stated.constraints)
        if constraints.get(self._mode) in ("fixed", "nonneg"):  # the caller asks for a fit, and the bounds do the rest
            del constraints[self._mode]
        stated = self._settings.stated._replace(constraints=constraints)
        if not any(stated):
            return NO_TERMS
        scale = loss.scale
        # Penalties grow with the square of the scale, and the Poisson loss only with the scale itself.
        to_loss = scale ** ((loss.degree or 2) - 2)
        stated = stated._replace(ridge=stated.ridge * to_loss)
        factors = factors_for_rows(model, self._mode, scale)
        at = Iterate(grams_of(factors))
        if "data_size" in model.report:
            size = DataSize.from_data(model.report["data_size"], scale)
        else:  # the model's own size is near that of its data
            size = DataSize(1.0, abs(float(at.grams.prod(axis=0).sum())))

        def factor_of(mode: int) -> SharedFactor:
            length = model.shape[mode]
            scales = RowScales(units_of(mode, length, model.scale), np.ones(length))
            return SharedFactor(Team(), np.arange(length), lambda: factors[mode], scales)

        penalties = stated.penalties(factor_of, size._replace(curvature=to_loss * size.curvature), scale, [self._mode])
        for penalty in penalties:
            for mode in constraints:
                penalty.note_change(mode)
            if isinstance(penalty, ModeConstraints) and self._component_shares is not None:
                penalty.assume_shares(self._component_shares)
        return total_terms(penalties, self._mode, at)

    def prior(self, loss: ArrayLoss, seen_cells: Matrix) -> RowPrior | None:
        """Return the normal prior that has the mean and the covariance of the mode's fitted rows.

        If the fit had a prior, this acts on all new rows. Otherwise it acts on a row as far as its slice has holes, as
        it would in a fit. `seen_cells` counts each new slice's observed cells, so labels that it lacks are holes too.
        """
        model = self._model
        rows = model.factors[self._mode]
        if model.variances:
            variance_sums = model.variances[self._mode].sum(axis=0)
            strengths = np.ones(seen_cells.size)
        elif self._settings.allows_prior and len(rows) > model.rank + 1:  # fewer rows cannot show how rows vary
            variance_sums = np.zeros(model.rank)
            strengths = strengths_for(1 - seen_cells / counted_cells_in_slice(model.shape, self._mode))
        else:
            return None
        if not strengths.any():
            return None
        noise = noise_of_fit(model, self._mode, loss)
        normal = normal_for(len(rows), rows.T @ rows, rows.sum(axis=0), variance_sums)
        return RowPrior(normal.quadratic(noise), strengths, noise)
