"""Repairing a caller's guess whose components could never come apart."""

import numpy as np

from shmbridge.tensor import Model
from shmbridge.tensor.models.cancelling import MOST_COMPARED

PARALLEL = 1 - 1e-10  # the product of two components' cosines
NUDGE = 0.5  # of a twin's entries, at most
NEWBORN = 1e-3  # of the largest component's peak


def untangled(guess: Model, seed: int) -> Model:
    """Every method treats twins alike, and leaves a zero column zero. So twins are nudged, and zero columns drawn.

    Mode 0 does not tell twins apart, since ALS overwrites it first.
    """
    if guess.rank > MOST_COMPARED:
        return guess
    peaks = np.array([np.abs(factor).max(axis=0) for factor in guess.factors])
    cosines = np.triu(np.ones((guess.rank, guess.rank)), 1) * (len(peaks) > 1)
    for factor, peak in zip(guess.factors[1:], peaks[1:], strict=True):
        peaked = factor / np.where(peak > 0, peak, 1)
        gram = peaked.T @ peaked
        lengths = np.sqrt(gram.diagonal().clip(1))
        cosines *= np.abs(gram) / lengths / lengths[:, None]
    is_twin, is_dead = (cosines > PARALLEL).any(axis=0), ~peaks.all(axis=0) | (guess.weights == 0)
    if not (is_twin | is_dead).any() or is_dead.all():
        return guess
    random, factors = np.random.default_rng(seed), [factor.copy() for factor in guess.factors]
    for factor in factors:
        factor[:, is_twin] *= 1 + NUDGE * random.uniform(-1, 1, (len(factor), is_twin.sum()))
        factor[:, is_dead] = random.random((len(factor), is_dead.sum()))
    largest = (np.abs(guess.weights) * peaks.prod(axis=0)).max()
    return Model(np.where(is_dead, NEWBORN * largest, guess.weights), factors)
