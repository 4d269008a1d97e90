"""This module fits one mode's rows of a CP model to new data, and scores each slice by what is left."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cells import Cells, Zeros, way_for_zeros
from shmbridge.solvers.core.cells.slices import Slices
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.penalties.constraints import RowScales
from shmbridge.solvers.core.penalties.penalty import RowTerms
from shmbridge.solvers.core.preparation.scaling import cells_by_slice, weights_by_slice
from shmbridge.solvers.core.regions import regions_of
from shmbridge.solvers.core.rows.newton import NewtonRows, Solution
from shmbridge.solvers.core.scores import CELLWISE_RESOLUTION, RESOLUTION
from shmbridge.solvers.core.survey import Sums
from shmbridge.solvers.judge.new_data.fitted import factors_for_rows, gram_of_others, misfit_of_fit
from shmbridge.solvers.judge.new_data.penalties import FitPenalties
from shmbridge.solvers.judge.new_data.quadratic import QuadraticSlices
from shmbridge.solvers.judge.new_data.scoring import Transformed, scores_for
from shmbridge.solvers.judge.new_data.slabs import Slabs, slab_spans
from shmbridge.tensor import Box, Coords, Matrix, Model
from shmbridge.tensor.losses import Loss

FEW_CELLS = 1 << 14  # in a slice, whose zeros may then all be visited
# A larger slice gets a sample of its zeros, unless they have a closed form.
LEAST_SAMPLES = 256
SAMPLES_PER_ENTRY = 8
WORKING_SYSTEMS = 4  # R x R matrices for each row that is being solved


class SlabFit(NamedTuple):
    """A SlabFit has the solution for some slices, and what each of them is scored by."""

    solution: Solution
    shortfall: float  # of the losses' sum, as `ArrayLoss.shortfall` has it
    scored_rows: Matrix
    excesses: Matrix  # of those rows' losses over the least that the values allow


class NewRows:
    """NewRows are the rows of one mode for a tensor that has the lengths of the `model`'s other modes."""

    def __init__(
        self, model: Model, tensor: DistributedTensor, mode: int, loss: Loss, data: Sums, threads: Threads
    ) -> None:
        """The `tensor` is on this proc alone, and is already without its missing cells. `data` are its sums."""
        self._model = model
        self._tensor = tensor
        self._mode = mode
        self._data = data
        self._threads = threads
        self._loss = ArrayLoss.for_data(loss, data, tensor.total_weight)
        self._factors = factors_for_rows(model, mode, self._loss.scale)
        self._slice_cells = Box.whole(tensor.shape).cells // tensor.shape[mode]
        self._most_listed = math.inf if self._slice_cells <= FEW_CELLS else 0  # all zeros, or none
        self._zeros = way_for_zeros(tensor, loss.degree is not None, self._most_listed)
        self._slabs = Slabs(tensor, mode)
        self._samples = LEAST_SAMPLES + SAMPLES_PER_ENTRY * self._slabs.stored_by_slice  # by slice, if there are any

    def fit(self, penalties: FitPenalties, units: Matrix) -> Transformed:
        """Return the rows and their figures. The model will multiply the rows by their `units`, as in `RowScales`."""
        cells = cells_by_slice(self._tensor, self._mode)
        scales = RowScales(units, weights_by_slice(self._tensor, self._mode, cells) / penalties.weight_of_slice)
        terms = penalties.stated(self._loss)
        prior = penalties.prior(self._loss, cells)
        bounds = penalties.bounds(self._loss.record)
        length = self._tensor.shape[self._mode]
        rank = self._model.rank
        if terms.columns and terms.columns.spans_rows:
            require_memory(self._tensor.team, WORKING_SYSTEMS * 8 * length * rank**2, "constraints on whole columns")
            spans = [range(length)]
        else:
            spans = list(slab_spans(self._visited_by_slice(), rank))
        fits = []
        for slices in spans:
            span = slice(slices.start, slices.stop)
            own_prior = prior and prior._replace(strengths=prior.strengths[span])
            own_terms = terms.with_scales(scales.of(span))._replace(prior=own_prior)
            fits.append(self._fit_slab(slices, own_terms, bounds))
        return self._transformed(fits, cells)

    def _visited_by_slice(self) -> Coords:
        """Return the cells by which slabs are cut. Under least squares, a dense tensor gains nothing from that."""
        stored = self._slabs.stored_by_slice
        if self._tensor.is_dense and self._loss.record.is_least_squares:  # No tile is kept, and all rows end together.
            return np.zeros_like(stored)
        if self._zeros is Zeros.LISTED:
            return np.full(stored.size, self._slice_cells)
        return stored + self._samples if self._zeros is Zeros.SAMPLED else stored

    def _fit_slab(self, slices: range, terms: RowTerms, bounds: tuple[float, float]) -> SlabFit:
        """Fit the rows of these `slices`, each from the mean of the model's own."""
        slab = self._slabs[slices]
        own_rows = self._model.factors[self._mode]
        start = np.tile(own_rows.mean(axis=0).clip(*bounds), (len(slices), 1))
        samples = self._samples[slices.start : slices.stop]
        factors = Factors(slab, regions_of(slab)[1], self._model.rank)
        for mode, factor in enumerate(self._factors):
            # Zeros are drawn where the model is large, so at first each row is as large as the sample that it needs.
            factors.of(mode)[:, : factors.rank] = start * samples[:, None] if mode == self._mode else factor
        cells = Cells(
            slab, factors, self._loss, self._threads, most_listed=self._most_listed, samples=int(samples.sum())
        )
        newton = NewtonRows(cells, self._mode, terms, bounds, float(np.abs(own_rows).mean()))
        if self._loss.record.is_least_squares:
            newton.slices = cast(Slices, QuadraticSlices(newton.slices, factors.of(self._mode)[:, : factors.rank]))
        solution = without_rules = newton.solve(start)
        if terms.columns:
            solution = newton.solve_under(terms.columns, without_rules)
        # A rule on the shape of a column would pull an odd slice's row back among its neighbours, and so hide it.
        scored = without_rules if terms.columns and terms.columns.spans_rows else solution
        excesses = scored.losses - newton.slices.least_losses
        shortfall = newton.slices.sums(self._loss.shortfall).sum() if self._loss.has_shortfall else 0.0
        return SlabFit(solution, shortfall, scored.rows, excesses)

    def _transformed(self, fits: list[SlabFit], cells: Matrix) -> Transformed:
        """Join the slabs' results. So many `cells` of each slice count."""
        rows = np.concatenate([fit.solution.rows for fit in fits])
        total = float(sum(fit.solution.losses.sum() for fit in fits))
        figures: dict[str, Any] = {
            "iterations": max(fit.solution.steps for fit in fits),
            "stop_reason": "converged" if all(fit.solution.has_settled for fit in fits) else "max_iters",
            "scores": self._scores(fits, cells),
        }
        if self._loss.record.is_least_squares:
            figures["fit"] = 1 - math.sqrt(max(total, 0) / self._data.sum_of_squares) if self._data.largest else 1.0
        else:
            figures["loss"] = self._loss.unscaled(total + sum(fit.shortfall for fit in fits), self._data.sum)
            figures["loss_is_exact"] = self._zeros is not Zeros.SAMPLED
        return Transformed(rows, figures)

    def _scores(self, fits: list[SlabFit], cells: Matrix) -> list[float | None]:
        rows = np.concatenate([fit.scored_rows for fit in fits])
        excesses = np.concatenate([fit.excesses for fit in fits])
        is_cellwise = self._loss.record.is_least_squares and self._zeros is not Zeros.CLOSED_FORM
        resolution = CELLWISE_RESOLUTION if is_cellwise else RESOLUTION
        own_rows = self._model.factors[self._mode]
        gram = gram_of_others(self._factors, self._mode)
        fit_misfit = misfit_of_fit(self._model, self._mode, self._loss)
        return scores_for(rows, excesses, cells, own_rows, gram, fit_misfit, resolution)
