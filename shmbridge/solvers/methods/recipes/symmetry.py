"""Repairing a caller's guess whose components could never come apart."""

from collections.abc import Sequence

import numpy as np

from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.solvers.core.factors.guess import random_rows
from shmbridge.tensor.models.cancelling import MOST_COMPARED

PARALLEL = 1 - 1e-10  # the product of two components' cosines
NUDGE = 0.5  # of a twin's entries, at most
NEWBORN = 1e-3  # of the largest component's peak


def untangled(guess: Striped, seed: int, kept: Sequence[int] = ()) -> Striped:
    """Every method treats twins alike, and leaves a zero column zero. So twins are nudged, and zero columns drawn.

    Mode 0 does not tell twins apart, since ALS overwrites it first. The factors of the `kept` modes stay.
    """
    if guess.rank > MOST_COMPARED:
        return guess
    peaks = guess.peaks()
    units = np.where(peaks > 0, peaks, 1)
    cosines = np.triu(np.ones((guess.rank, guess.rank)), 1) * (len(peaks) > 1)
    for gram in guess.summed(lambda mode, stripe: (peaked := stripe / units[mode]).T @ peaked)[1:]:
        lengths = np.sqrt(gram.diagonal().clip(1))
        cosines *= np.abs(gram) / lengths / lengths[:, None]
    is_twin, is_dead = (cosines > PARALLEL).any(axis=0), ~peaks.all(axis=0) | (guess.weights == 0)
    if not (is_twin | is_dead).any() or (is_dead.all() and not kept):
        return guess
    stripes = [stripe.copy() for stripe in guess.stripes]
    for mode, (length, stripe) in enumerate(zip(guess.shape, stripes, strict=True)):
        start, stop = (0, 0) if mode in kept else stripe_of(length, guess.team)
        for first, draws in random_rows(seed, len(stripes) + mode, start, stop, guess.rank, 0.0):
            rows = stripe[first - start : first - start + len(draws)]
            rows[:] = np.where(is_dead, draws, rows * (1 + NUDGE * (2 * draws - 1) * is_twin))
    largest = (np.abs(guess.weights) * peaks.prod(axis=0)).max() or 1.0
    return Striped(guess.team, guess.shape, np.where(is_dead, NEWBORN * largest, guess.weights), stripes)
