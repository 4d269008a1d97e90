"""Initial factors: a caller's model, or random rows that do not depend on which proc draws them."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.stripes import Striped, rows_from_stripes, stripe_of
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix

log = logging.getLogger(__name__)

_CHUNK = 1 << 17  # entries at a time

Change = Callable[[int, Matrix], Matrix]  # of some rows of a mode


def clip(factors: Factors, bounds: tuple[float, float], is_callers: bool) -> None:
    filled, is_outside, (lower, upper) = np.zeros((len(factors.shape), factors.rank)), False, bounds
    with factors.editing() as stretches:
        for mode, _, rows in stretches:
            columns = factors.stack[rows, : factors.rank]
            is_outside |= is_callers and bool(columns.min() < lower or columns.max() > upper)
            filled[mode] += np.clip(columns, lower, upper, out=columns).any(axis=0)
    if factors.team.any(is_outside):
        _warn_of_clipping(bounds)
    filled = factors.team.sum(filled)
    if not filled.all(axis=0).any():
        raise InputError(f"the initial guess is zero within the bounds {bounds}, so it cannot move")


def fill_random(factors: Factors, seed: int, lowest: float = 0.0) -> None:
    """Uniformly, from `lowest` to one more."""
    with factors.editing() as stretches:
        for mode, (start, stop), rows in stretches:
            for first, chunk in random_rows(seed, mode, start, stop, factors.rank, lowest):
                factors.stack[rows][first - start : first - start + len(chunk), : factors.rank] = chunk


def random_column(seed: int, mode: int, indices: tuple[int, int]) -> Matrix:
    return np.concatenate([np.empty(0), *(chunk[:, 0] for _, chunk in random_rows(seed, mode, *indices, 1, 0.0))])


def random_grams(factors: Factors, seed: int, lowest: float) -> Matrix:
    """Of the whole factors that `fill_random` drew from. Rows that this proc does not hold are drawn again."""
    team, rank = factors.team, factors.rank
    grams = np.zeros((len(factors.shape), rank, rank))
    for mode, (length, (start, stop)) in enumerate(zip(factors.shape, factors.window, strict=True)):
        first, last = stripe_of(length, team)
        if start <= first and last <= stop and factors.dtype == np.float64:
            chunks: Iterable[Matrix] = [np.asarray(factors.of(mode)[first - start : last - start, :rank], float)]
        else:
            chunks = (chunk for _, chunk in random_rows(seed, mode, first, last, rank, lowest))
        for chunk in chunks:
            grams[mode] += chunk.T @ chunk
    return team.sum(grams)


def random_rows(seed: int, mode: int, start: int, stop: int, rank: int, lowest: float) -> Iterator[tuple[int, Matrix]]:
    bits = np.random.PCG64([seed, mode])
    bits.advance(start * rank)  # one draw makes one entry
    generator, step = np.random.Generator(bits), max(_CHUNK // rank, 1)
    for first in range(start, stop, step):
        yield first, generator.random((min(step, stop - first), rank)) + lowest


def fill_with_unit_peaks(factors: Factors, model: Striped, nonneg: bool) -> tuple[Matrix, Matrix]:
    """Hand out `model` with columns that peak at 1, and return its Gram matrices and its weights."""
    scales = _column_scales(model, False, nonneg)
    weights = model.weights / scales.prod(axis=0)
    scales[0] *= np.where(weights < 0, -1, 1)
    peaked = _cut_at_zero(model, scales) if nonneg else lambda mode, rows: rows * scales[mode]
    _hand_out(factors, model, peaked)
    return model.summed(lambda mode, stripe: (rows := peaked(mode, stripe)).T @ rows), np.abs(weights)


def fill_with_weights(factors: Factors, model: Striped, upright: bool = False, scale: float = 1.0) -> None:
    """Hand out `model` times `scale`. `upright` flips columns in pairs, so that most are positive."""
    scales = _column_scales(model, True, upright) * scale ** (1 / len(factors.shape))
    _hand_out(factors, model, lambda mode, rows: rows * scales[mode])


def _warn_of_clipping(bounds: tuple[float, float]) -> None:
    log.warning("the initial guess was clipped to the bounds %s", bounds)


def _cut_at_zero(model: Striped, scales: Matrix) -> Change:
    if model.summed(lambda mode, stripe: (stripe * scales[mode]).min(initial=0)).any():
        _warn_of_clipping((0.0, math.inf))
    return lambda mode, rows: np.maximum(rows * scales[mode], 0)


def fill_with_shares(factors: Factors, model: Striped, least: float) -> Matrix:
    """Hand out `model` with positive columns that sum to about 1, and return the components' relative masses.

    A product cannot leave zero, so rows are raised to `least` of the mean row, and entries to `least` of their row.
    """
    peaked = _cut_at_zero(model, _column_scales(model, True, True))
    sums = model.summed(lambda mode, stripe: peaked(mode, stripe).sum(axis=0))
    if not sums.all(axis=0).any():
        raise InputError("the initial guess is zero within the bounds (0.0, inf), so it cannot move")

    def raised(mode: int, rows: Matrix) -> Matrix:
        shares = peaked(mode, rows) / np.where(sums[mode] > 0, sums[mode], 1)
        peaks = shares.max(axis=1, keepdims=True)
        relative = np.divide(shares, peaks, out=np.ones_like(shares), where=peaks > 0)
        return np.asarray(np.maximum(relative, least) * np.maximum(peaks, least / model.shape[mode]))

    _hand_out(factors, model, raised)
    return np.asarray((sums / sums.max(axis=1, keepdims=True)).prod(axis=0))


def _hand_out(factors: Factors, model: Striped, change: Change) -> None:
    step = max(_CHUNK // factors.rank, 1)
    with factors.editing() as stretches:
        for mode, (length, stripe) in enumerate(zip(model.shape, model.stripes, strict=True)):
            own = [stretch for stretch in stretches if stretch.mode == mode]
            received = rows_from_stripes(factors.team, length, stripe, [stretch.indices for stretch in own])
            for stretch, rows in zip(own, received, strict=True):
                for some in (slice(first, first + step) for first in range(0, len(rows), step)):
                    factors.stack[stretch.rows][some, : factors.rank] = change(mode, rows[some])


def _column_scales(model: Striped, with_weights: bool, upright: bool) -> Matrix:
    """With weights, each component's size is spread evenly over the modes."""
    peaks = model.peaks()
    scales: Matrix = 1 / np.where(peaks > 0, peaks, 1)
    if with_weights:
        root = 1 / len(peaks)
        scales *= np.abs(model.weights) ** root * (peaks**root).prod(axis=0)
        scales[0] *= np.sign(model.weights)
    if upright:
        for mode, sums in enumerate(model.summed(lambda _, stripe: stripe.sum(axis=0))[1:], start=1):
            scales[[0, mode]] *= np.where(sums < 0, -1, 1)
    return scales
