"""Initial factors: a caller's model, or random rows that do not depend on which proc draws them."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import even_spans
from shmbridge.kernels.thresholds import LIFT
from shmbridge.solvers.cp.balance import column_lengths
from shmbridge.solvers.method import Task
from shmbridge.solvers.options import Options
from shmbridge.tensor import Box, Matrix, Model

if TYPE_CHECKING:
    from shmbridge.solvers.cp.factors import Factors
    from shmbridge.solvers.cp.workspace import Workspace
    from shmbridge.solvers.survey import Survey

log = logging.getLogger(__name__)

_CHUNK = 1 << 17  # entries drawn at a time


def for_least_squares(work: Workspace, task: Task[Options], nonneg: bool, with_sizes: bool) -> Matrix:
    """Fill in a guess with columns of unit length, and return its Gram matrices.

    `with_sizes` puts the components' sizes in mode 0. A plain first solve never reads that mode.
    """
    factors, data, seed = work.factors, work.data, task.options.seed
    with factors.on_host():
        if task.has_guess:
            grams, weights = _fill_from_model(factors, task.guess, nonneg)
            weights = weights * data.scale
        else:
            lowest = lowest_entry(data, nonneg)
            fill_random(factors, seed, lowest)
            grams = _random_grams(factors, seed, lowest)
        lengths = np.array([column_lengths(gram) for gram in grams])
        if not task.has_guess:
            weights = typical_size(work, task) / lengths.prod(axis=0)
        if with_sizes:
            sizes = weights * lengths.prod(axis=0)
            lengths[0] /= np.where(sizes != 0, sizes, 1e-6 * math.sqrt(data.sum_of_squares))
        for mode, gram in enumerate(grams):
            factors.of(mode)[:, : factors.rank] /= lengths[mode]
            gram /= np.outer(lengths[mode], lengths[mode])
    work.refresh()
    return grams


def lowest_entry(data: Survey, nonneg: bool) -> float:
    """Of a random guess. Positive columns are nearly parallel, which traps fits of data with both signs."""
    return -0.5 * (abs(data.sum) < data.sum_of_magnitudes / 2 and not nonneg)


def typical_size(work: Workspace, task: Task[Options]) -> float:
    """The norm of each component of a random guess."""
    share = task.tensor.cells / Box.whole(work.factors.shape).cells
    return math.sqrt(work.data.sum_of_squares / share) / work.factors.rank


def for_counts(work: Workspace, task: Task[Options]) -> Matrix:
    """Fill in a positive guess whose columns sum to 1, and return weights that give it the data's sum."""
    factors, rank = work.factors, work.factors.rank
    with factors.on_host():
        if task.has_guess:
            masses = _fill_with_shares(factors, task.guess, LIFT)
        else:
            fill_random(factors, task.options.seed)
        pieces = (factors.of(mode)[rows, :rank] for mode, rows in enumerate(work.owned))
        sums = work.team.sum(np.array([piece.sum(axis=0, dtype=float) for piece in pieces]))
        for mode in work.modes:
            factors.of(mode)[:, :rank] /= sums[mode]
    work.refresh()
    masses = masses * sums.prod(axis=0) if task.has_guess else np.ones(rank)
    return np.asarray(np.maximum(masses / masses.sum(), LIFT) * work.data.sum_of_magnitudes)


def clip(factors: Factors, bounds: tuple[float, float], is_callers: bool) -> None:
    columns, (lower, upper) = factors.stack[:, : factors.rank], bounds
    if any(factors.team.gather_all(is_callers and bool((columns < lower).any() or (columns > upper).any()))):
        _warn_of_clipping(bounds)
    np.clip(columns, lower, upper, out=columns)
    filled = factors.team.sum(np.array([factors.of(mode).any(axis=0) for mode in range(len(factors.shape))], float))
    if not filled.all(axis=0).any():
        raise InputError(f"the initial guess is zero within the bounds {bounds}, so it cannot move")


def fill_random(factors: Factors, seed: int, lowest: float = 0.0) -> None:
    """Uniformly, from `lowest` to one more."""
    for mode, (start, stop) in enumerate(factors.window):
        for first, chunk in _random_rows(seed, mode, start, stop, factors.rank, lowest):
            factors.of(mode)[first - start : first - start + len(chunk), : factors.rank] = chunk


def random_column(factors: Factors, seed: int, mode: int) -> Matrix:
    """For this proc's rows of the mode."""
    chunks = _random_rows(seed, mode, *factors.window[mode], 1, 0.0)
    return np.concatenate([np.empty(0), *(chunk[:, 0] for _, chunk in chunks)])


def _random_grams(factors: Factors, seed: int, lowest: float) -> Matrix:
    """Of the whole factors that `fill_random` drew from. Rows that this proc does not hold are drawn again."""
    team, rank = factors.team, factors.rank
    grams = np.zeros((len(factors.shape), rank, rank))
    for mode, (length, (start, stop)) in enumerate(zip(factors.shape, factors.window, strict=True)):
        first, last = even_spans(0, length, team.size)[team.proc]
        if start <= first and last <= stop and factors.dtype == np.float64:
            chunks: Iterable[Matrix] = [np.asarray(factors.of(mode)[first - start : last - start, :rank], float)]
        else:
            chunks = (chunk for _, chunk in _random_rows(seed, mode, first, last, rank, lowest))
        for chunk in chunks:
            grams[mode] += chunk.T @ chunk
    return team.sum(grams)


def _random_rows(seed: int, mode: int, start: int, stop: int, rank: int, lowest: float) -> Iterator[tuple[int, Matrix]]:
    bits = np.random.PCG64([seed, mode])
    bits.advance(start * rank)  # one draw makes one entry
    generator, step = np.random.Generator(bits), max(_CHUNK // rank, 1)
    for first in range(start, stop, step):
        yield first, generator.random((min(step, stop - first), rank)) + lowest


def _fill_from_model(factors: Factors, model: Model | None, nonneg: bool) -> tuple[Matrix, Matrix]:
    """Hand out proc 0's `model` with columns that peak at 1, and return its Gram matrices and its weights."""
    grams, weights = np.zeros((len(factors.shape), factors.rank, factors.rank)), np.ones(factors.rank)

    def peaked(model: Model) -> Iterator[Matrix]:
        scales = _column_scales(model, False, nonneg)
        weights[:] = model.weights / scales.prod(axis=0)
        scales[0] *= np.where(weights < 0, -1, 1)
        if nonneg and any((factor * scale).min() < 0 for factor, scale in zip(model.factors, scales, strict=True)):
            _warn_of_clipping((0.0, math.inf))
        for gram, factor, scale in zip(grams, model.factors, scales, strict=True):
            whole = factor * scale
            whole = np.maximum(whole, 0) if nonneg else whole
            gram[:] = whole.T @ whole
            yield whole

    _hand_out(factors, peaked(model) if model else iter(()))
    return factors.team.broadcast((grams, np.abs(weights)))


def fill_with_weights(factors: Factors, model: Model | None, upright: bool = False, scale: float = 1.0) -> None:
    """Hand out proc 0's `model` times `scale`. `upright` flips columns in pairs, so that most are positive."""
    scales = _column_scales(model, True, upright) * scale ** (1 / len(factors.shape)) if model else ()
    _hand_out(factors, map(np.multiply, model.factors if model else (), scales))


def _warn_of_clipping(bounds: tuple[float, float]) -> None:
    log.warning("the initial guess was clipped to the bounds %s", bounds)


def _fill_with_shares(factors: Factors, model: Model | None, least: float) -> Matrix:
    """Hand out proc 0's `model` with positive columns that sum to about 1, and return the components' relative masses.

    A product cannot leave zero, so rows are raised to `least` of the mean row, and entries to `least` of their row.
    """
    team = factors.team
    with team.together():
        shares, masses = _as_shares(model) if model else ([], np.empty(0))
    _hand_out(factors, (_raised(factor, least) for factor in shares))
    return team.broadcast(masses)


def _as_shares(model: Model) -> tuple[list[Matrix], Matrix]:
    peaked = [factor * scale for factor, scale in zip(model.factors, _column_scales(model, True, True), strict=True)]
    if any(factor.min() < 0 for factor in peaked):
        _warn_of_clipping((0.0, math.inf))
    sums = np.array([np.maximum(factor, 0, out=factor).sum(axis=0) for factor in peaked])
    if not sums.all(axis=0).any():
        raise InputError("the initial guess is zero within the bounds (0.0, inf), so it cannot move")
    masses = (sums / sums.max(axis=1, keepdims=True)).prod(axis=0)
    return [factor / np.where(total > 0, total, 1) for factor, total in zip(peaked, sums, strict=True)], masses


def _raised(shares: Matrix, least: float) -> Matrix:
    peaks = shares.max(axis=1, keepdims=True)
    relative = np.divide(shares, peaks, out=np.ones_like(shares), where=peaks > 0)
    return np.asarray(np.maximum(relative, least) * np.maximum(peaks, least / len(shares)))


def _hand_out(factors: Factors, wholes: Iterator[Matrix]) -> None:
    """`wholes` yields each mode's factor on proc 0, and nothing elsewhere."""
    windows = factors.team.gather(factors.window)
    for mode in range(len(factors.shape)):
        whole = next(wholes, np.empty(0))
        factors.of(mode)[:, : factors.rank] = factors.team.scatter([whole[slice(*window[mode])] for window in windows])


def _column_scales(model: Model, with_weights: bool, upright: bool) -> Matrix:
    """With weights, each component's size is spread evenly over the modes."""
    peaks = np.array([np.abs(factor).max(axis=0) for factor in model.factors])
    scales: Matrix = 1 / np.where(peaks > 0, peaks, 1)
    if with_weights:
        root = 1 / len(peaks)
        scales *= np.abs(model.weights) ** root * (peaks**root).prod(axis=0)
        scales[0] *= np.sign(model.weights)
    if upright:
        for mode, factor in enumerate(model.factors[1:], start=1):
            scales[[0, mode]] *= np.where(factor.sum(axis=0) < 0, -1, 1)
    return scales
