"""This module fills in initial factors: from a caller's model, or at random, alike on any number of procs."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.parallel.stripes import Striped, rows_from_stripes, stripe_of
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix
from shmbridge.tensor.passes import by_chunks

log = logging.getLogger(__name__)

CHUNK_ENTRIES = 1 << 17  # that are made at a time, so that no temporary is as large as a factor

Change = Callable[[int, Matrix], Matrix]  # takes a mode and some of its rows, and returns new rows


def random_rows(seed: int, mode: int, start: int, stop: int, rank: int, lowest: float) -> Iterator[tuple[int, Matrix]]:
    """Yield the rows from `start` to `stop` of a random factor in chunks, each with the index of its first row.

    The entries are uniform from `lowest` to one more. A row is the same whatever range it is asked for in.
    """
    bits = np.random.PCG64([seed, mode])
    bits.advance(start * rank)  # one draw makes one entry
    generator = np.random.Generator(bits)
    step = max(CHUNK_ENTRIES // rank, 1)
    for first in range(start, stop, step):
        yield first, generator.random((min(step, stop - first), rank)) + lowest


def random_column(seed: int, mode: int, indices: tuple[int, int]) -> Matrix:
    """Return the entries of a random column, from 0 to 1, in this span of `indices`."""
    chunks = [chunk[:, 0] for _, chunk in random_rows(seed, mode, *indices, 1, 0.0)]
    return np.concatenate([np.empty(0), *chunks])


def fill_random(factors: Factors, seed: int, lowest: float = 0.0) -> None:
    """Fill the factors with entries that are uniform from `lowest` to one more."""
    with factors.editing() as stretches:
        for mode, (start, _), rows in stretches:
            entries = factors.stack[rows, : factors.rank]
            by_chunks(partial(_draw, entries, start, seed, mode, lowest), entries.shape)


def _draw(entries: Rows, start: int, seed: int, mode: int, lowest: float, chunk: slice) -> None:
    """Fill a `chunk` of the `entries` of a random factor, whose first row has the index `start`."""
    for first, rows in random_rows(seed, mode, start + chunk.start, start + chunk.stop, entries.shape[1], lowest):
        entries[first - start : first - start + len(rows)] = rows


def random_grams(factors: Factors, seed: int, lowest: float) -> Matrix:
    """Return the Gram matrices of the whole factors that `fill_random` drew from, rows of empty slices included.

    Each proc sums a stripe of the rows, and draws them again unless it holds them exactly.
    """
    rank = factors.rank
    grams = np.zeros((len(factors.shape), rank, rank))
    for mode, (length, (start, stop)) in enumerate(zip(factors.shape, factors.window, strict=True)):
        first, last = stripe_of(length, factors.team)
        if start <= first and last <= stop and factors.dtype == np.float64:
            chunks: Iterable[Matrix] = [np.asarray(factors.of(mode)[first - start : last - start, :rank], float)]
        else:
            chunks = (chunk for _, chunk in random_rows(seed, mode, first, last, rank, lowest))
        for chunk in chunks:
            grams[mode] += chunk.T @ chunk
    return factors.team.sum(grams)


def fill_with_unit_peaks(factors: Factors, model: Striped, nonneg: bool) -> tuple[Matrix, Matrix]:
    """Fill in the `model` with columns whose largest magnitude is 1. Return its Gram matrices and positive weights."""
    scales = _column_scales(model, with_weights=False, upright=nonneg)
    weights = model.weights / scales.prod(axis=0)
    scales[0] *= np.where(weights < 0, -1, 1)
    change = _scaled_and_clipped(model, scales) if nonneg else _scaled(scales)
    _fill(factors, model, change)

    def gram_of(mode: int, stripe: Matrix) -> Matrix:
        rows = change(mode, stripe)
        return rows.T @ rows

    return model.summed(gram_of), np.abs(weights)


def fill_with_weights(factors: Factors, model: Striped, upright: bool = False, scale: float = 1.0) -> None:
    """Fill in the `model` times `scale`, with its weights spread over the modes.

    If `upright`, columns are flipped in pairs so that most are positive.
    """
    scales = _column_scales(model, with_weights=True, upright=upright) * scale ** (1 / len(factors.shape))
    _fill(factors, model, _scaled(scales))


def fill_with_shares(factors: Factors, model: Striped, least: float) -> Matrix:
    """Fill in the `model` with positive columns that sum to about 1, and return the components' relative masses.

    A product cannot leave zero, so rows are raised to `least` of the mean row, and entries to `least` of their row.
    """
    clipped = _scaled_and_clipped(model, _column_scales(model, with_weights=True, upright=True))
    sums = model.summed(lambda mode, stripe: clipped(mode, stripe).sum(axis=0))
    _require_a_component(sums, (0.0, math.inf))

    def raised(mode: int, rows: Matrix) -> Matrix:
        shares = clipped(mode, rows) / np.where(sums[mode] > 0, sums[mode], 1)
        peaks = shares.max(axis=1, keepdims=True)
        relative = np.divide(shares, peaks, out=np.ones_like(shares), where=peaks > 0)
        return np.asarray(np.maximum(relative, least) * np.maximum(peaks, least / model.shape[mode]))

    _fill(factors, model, raised)
    return np.asarray((sums / sums.max(axis=1, keepdims=True)).prod(axis=0))


def clip(factors: Factors, bounds: tuple[float, float], is_callers: bool) -> None:
    """Clip the factors to the `bounds`, with a warning if that changes a guess that `is_callers`."""
    lower, upper = bounds
    has_entries = np.zeros((len(factors.shape), factors.rank))
    was_outside = False
    with factors.editing() as stretches:
        for mode, _, rows in stretches:
            columns = factors.stack[rows, : factors.rank]
            was_outside |= is_callers and bool(columns.min() < lower or columns.max() > upper)
            np.clip(columns, lower, upper, out=columns)
            has_entries[mode] += columns.any(axis=0)
    if factors.team.any(was_outside):
        _warn_of_clipping(bounds)
    _require_a_component(factors.team.sum(has_entries), bounds)


def _require_a_component(sizes: Matrix, bounds: tuple[float, float]) -> None:
    """Refuse a guess in which every component has a zero column. `sizes` are the columns', as modes x components."""
    if not sizes.all(axis=0).any():
        raise InputError(f"the initial guess is zero within the bounds {bounds}, so it cannot move")


def _warn_of_clipping(bounds: tuple[float, float]) -> None:
    log.warning("the initial guess was clipped to the bounds %s", bounds)


def _scaled(scales: Matrix) -> Change:
    return lambda mode, rows: rows * scales[mode]


def _scaled_and_clipped(model: Striped, scales: Matrix) -> Change:
    """Return the change that scales rows and clips them at zero, and warn if the `model` loses anything by that."""
    if model.summed(lambda mode, stripe: (stripe * scales[mode]).min(initial=0)).any():
        _warn_of_clipping((0.0, math.inf))
    return lambda mode, rows: np.maximum(rows * scales[mode], 0)


def _fill(factors: Factors, model: Striped, change: Change) -> None:
    """Send the `model`'s rows from its stripes to the procs whose stacks have them, and `change` them on the way."""
    step = max(CHUNK_ENTRIES // factors.rank, 1)
    with factors.editing() as stretches:
        for mode, (length, stripe) in enumerate(zip(model.shape, model.stripes, strict=True)):
            own = [stretch for stretch in stretches if stretch.mode == mode]
            received = rows_from_stripes(factors.team, length, stripe, [stretch.indices for stretch in own])
            for stretch, rows in zip(own, received, strict=True):
                for first in range(0, len(rows), step):
                    some = slice(first, first + step)
                    factors.stack[stretch.rows][some, : factors.rank] = change(mode, rows[some])


def _column_scales(model: Striped, with_weights: bool, upright: bool) -> Matrix:
    """Return scales, as modes x components, that make each column peak at 1 or hold an even share of its weight."""
    peaks = model.peaks()
    scales: Matrix = 1 / np.where(peaks > 0, peaks, 1)
    if with_weights:
        root = 1 / len(peaks)
        scales *= np.abs(model.weights) ** root * (peaks**root).prod(axis=0)
        scales[0] *= np.sign(model.weights)
    if upright:
        column_sums = model.summed(lambda _, stripe: stripe.sum(axis=0))
        for mode in range(1, len(peaks)):
            scales[[0, mode]] *= np.where(column_sums[mode] < 0, -1, 1)
    return scales
