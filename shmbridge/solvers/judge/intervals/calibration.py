"""This module finds how much wider intervals must be in a tensor's gaps, by trying the fit on placebos of them."""

import logging
import math
from collections.abc import Generator
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple, cast

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.solvers.core.missing.marked import WithMoreBoxes
from shmbridge.solvers.core.missing.masked import masked
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.judge.diagnostics.diagnosis import LastPass
from shmbridge.solvers.judge.intervals.gaps import gaps_in
from shmbridge.solvers.judge.intervals.placebos import placebos_for, thinnest_mode
from shmbridge.solvers.judge.intervals.sample import Excerpt, cells_from, known_among
from shmbridge.solvers.judge.search.fit import Fit, Outcome, Pause
from shmbridge.tensor import Coords, Mask, Matrix
from shmbridge.tensor.boxes.ranges import Ranges, are_inside, hull_of
from shmbridge.tensor.losses.noise import level_in

log = logging.getLogger(__name__)

SHARE = 0.9  # of the placebos' cells, which the widened intervals of that share are made to hold
LEAST_CELLS = 10  # of which that share can be told from all
MOST_GAPS = 4096  # that a model keeps. More would make it large, and its intervals slow

# The trial begins at the finished model, and has only to forget the placebos. It takes this share of the fit's
# iterations, since a method that is slow to converge is slow to forget too.
SHARE_OF_ITERATIONS = 1 / 16
LEAST_ITERATIONS = 3


class Calibration(NamedTuple):
    """A Calibration says that errors in the `gaps` are `widening` times as large as the model expects."""

    gaps: Ranges
    widening: float


def calibrate(
    task: Task[Options], mask: Mask, best: Outcome, level: float
) -> Generator[Pause, None, Calibration | None]:
    """Return the calibration of the `best` fit of the task's tensor, or None if it has no gaps or they cannot be tried.

    The tensor must already be without the cells that the `mask` hides. `level` is that of the fit's noise. Collective.
    """
    tensor = task.tensor
    gaps = gaps_in(tensor, mask)
    if not len(gaps):
        return None
    random = np.random.default_rng(task.options.seed)
    placebos = placebos_for(gaps, tensor.shape, random)
    cells, values = known_among(cells_from(placebos, random), tensor, mask)
    if values.size < LEAST_CELLS:
        return None

    guess = cast(Striped, best.model)
    mode = thinnest_mode(gaps, tensor.shape)
    if mode not in task.options.fixed_modes:
        guess = _with_rows_forgotten(guess, mode, placebos)
    trial = replace(task, tensor=_without(placebos, tensor, mask), options=_trial_options(best), guess=guess)
    log.info("calibrating intervals", extra={"transient": True})
    fit = Fit(trial, is_quiet=True)  # Its figures are of other cells, and would be taken for the model's.
    yield from fit.pauses()
    errors = _standard_errors(trial, fit.outcome(), cells, values, level)
    if errors.size < LEAST_CELLS:
        return None
    widening = float(np.quantile(errors, SHARE)) / NormalDist().inv_cdf((1 + SHARE) / 2)
    # The trial may not have forgotten all, so it is no evidence that a gap is easier than the known cells.
    widening = tensor.team.broadcast(max(widening, 1.0))
    return Calibration(gaps if len(gaps) <= MOST_GAPS else hull_of(gaps), widening)


def _without(placebos: Ranges, tensor: DistributedTensor, mask: Mask) -> DistributedTensor:
    """Return the tensor with the `placebos` missing too. Collective."""
    whole = replace(tensor, observed=None)  # the new mask includes the old, so it counts its cells from all
    return masked(whole, replace(mask, marked=WithMoreBoxes(mask.marked, placebos, tensor)))


def _with_rows_forgotten(model: Striped, mode: int, placebos: Ranges) -> Striped:
    """Return the model with the mode's mean row in each slice that has a placebo. Collective.

    Whatever only a placebo's cells say about a row would otherwise stay in it, since nothing draws it away.
    """
    length = model.shape[mode]
    mean_row = model.summed(lambda _, stripe: stripe.sum(axis=0))[mode] / length
    has_placebo = are_inside(placebos[:, [mode]], np.arange(*stripe_of(length, model.team))[None])
    stripes = list(model.stripes)
    stripes[mode] = np.where(has_placebo[:, None], mean_row, stripes[mode])
    return Striped(model.team, model.shape, model.weights, stripes)


def _trial_options(best: Outcome) -> Options:
    iterations = math.ceil(SHARE_OF_ITERATIONS * len(best.history))
    return replace(best.options, max_iters=max(iterations, LEAST_ITERATIONS))


def _standard_errors(
    trial: Task[Options], outcome: Outcome, cells: Coords, values: Matrix, highest_level: float
) -> Matrix:
    """Return the sizes of the trial's errors at the `cells`, in the deviations that its own intervals would have.

    Its noise level counts as at most the `highest_level`. Otherwise a trial that has not found its way back to the
    data would take its large errors for noise, and widen nothing.
    """
    loss = trial.options.loss
    model = cast(Striped, outcome.model)
    last_pass = LastPass(trial.tensor, model, loss, trial.engine.threads)
    parameters = outcome.figures.get("parameters")
    level = level_in(last_pass.noise(parameters) | last_pass.typical_noise(parameters))
    model.noise_stripes = last_pass.slice_noise(parameters)
    if not (level and model.noise_stripes):
        return np.empty(0)
    level = min(level, highest_level)
    rows, positions = zip(*(np.unique(indices, return_inverse=True) for indices in cells), strict=True)
    means, deviations = Excerpt(model, rows).moments_at(np.array(positions), loss.to_mean, loss.noise, level)
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = np.abs(values - means) / deviations
    return np.asarray(errors[np.isfinite(errors)])  # An interval of no width stays so, however much it is widened.
