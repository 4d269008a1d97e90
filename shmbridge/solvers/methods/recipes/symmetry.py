"""This module repairs a caller's guess whose components could never come apart."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.solvers.core.factors.guess import random_rows
from shmbridge.tensor import Matrix
from shmbridge.tensor.models.cancelling import MOST_COMPARED

PARALLEL = 1 - 1e-10  # the product of two components' cosines
NUDGE = 0.5  # of a twin's entries, at most
NEWBORN = 1e-3  # of the largest component's peak


def untangled(guess: Striped, seed: int, kept: Sequence[int] = ()) -> Striped:
    """Return the `guess` with its twin components nudged apart, and its zero components drawn at random.

    Every method would treat twins alike, and leave a zero column zero. The factors of the `kept` modes stay.
    """
    if guess.rank > MOST_COMPARED:
        return guess
    peaks = guess.peaks()
    is_twin = _repeats_earlier(guess, peaks)
    is_dead = ~peaks.all(axis=0) | (guess.weights == 0)
    if not (is_twin | is_dead).any() or (is_dead.all() and not kept):
        return guess
    stripes = [stripe.copy() for stripe in guess.stripes]
    for mode, (length, stripe) in enumerate(zip(guess.shape, stripes, strict=True)):
        if mode in kept:
            continue
        start, stop = stripe_of(length, guess.team)
        for first, draws in random_rows(seed, len(stripes) + mode, start, stop, guess.rank, 0.0):
            rows = stripe[first - start : first - start + len(draws)]
            rows[:] = np.where(is_dead, draws, rows * (1 + NUDGE * (2 * draws - 1) * is_twin))
    largest = (np.abs(guess.weights) * peaks.prod(axis=0)).max() or 1.0
    return Striped(guess.team, guess.shape, np.where(is_dead, NEWBORN * largest, guess.weights), stripes)


def _repeats_earlier(guess: Striped, peaks: Matrix) -> NDArray[np.bool_]:
    """Mark the components that are parallel to an earlier one in all modes but mode 0, which ALS overwrites first."""
    if len(peaks) < 2:
        return np.zeros(guess.rank, bool)
    units = np.where(peaks > 0, peaks, 1)

    def gram_of(mode: int, stripe: Matrix) -> Matrix:
        peaked = stripe / units[mode]  # so that no square overflows
        return np.asarray(peaked.T @ peaked)

    cosines = np.triu(np.ones((guess.rank, guess.rank)), 1)
    for gram in guess.summed(gram_of)[1:]:
        lengths = np.sqrt(gram.diagonal().clip(1))
        cosines *= np.abs(gram) / lengths / lengths[:, None]
    return np.asarray((cosines > PARALLEL).any(axis=0))
