"""Weighted samples of the cells of binary steps, drawn mostly from where the loss is.

Nearly all of the loss lies in the ones, and in the few zeros that the model takes for likely. A uniform sample meets
few of those, and a fit to it raises all that it did not meet. So many candidates are drawn, and the likely ones kept.
"""

import math
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.methods.stream.pieces import Listed, Stack
from shmbridge.tensor import Coords, Matrix
from shmbridge.tensor.losses import Mean

CANDIDATES = 8  # for each cell that is kept
LEAST_CHANCE = 0.2  # to be kept, beside the average candidate's. It bounds the weights


class Stratum(NamedTuple):
    """Weighted cells that stand for all cells of some steps."""

    cells: Listed
    steps: range  # rows of mode 0
    weights: Matrix  # of the steps
    is_replayed: bool


class Sample:
    def __init__(self, strata: list[Stratum]) -> None:
        self.strata = strata
        self.cells = Listed.joined([stratum.cells for stratum in strata])


class Sampler:
    """It draws about `count` cells of each kind. The new steps are the first rows of a stack's mode 0."""

    def __init__(self, steps: Listed, count: int, to_chances: Mean, random: np.random.Generator) -> None:
        self._count = count
        self._to_chances = to_chances
        self._random = random
        self._multipliers = random.integers(2**63, size=steps.coords.shape[1], dtype=np.uint64) * 2 + 1
        ones = steps.coords[steps.values != 0]
        keys = self._keys_of(ones)
        order = np.argsort(keys)  # which also makes the draws the same, in whatever order the cells came
        self._ones = ones[order]
        self._keys = keys[order]

    def new(self, model: Stack, steps: range) -> Stratum:
        """Draw from the ones and the zeros of the new `steps`."""
        cells = Listed.joined([self._some_ones(), self._some_zeros(model, steps)])
        return Stratum(cells, steps, np.ones(len(steps)), False)

    def replayed(self, model: Stack, earlier: Stack, steps: range, weights: Matrix) -> Stratum:
        """Draw from past `steps`, which have these `weights`. Their values are the `earlier` model's chances."""
        candidates = self._candidates(model, steps)
        candidates.weights = candidates.weights * weights[candidates.coords[:, 0] - steps.start]
        candidates.values[:] = self._to_chances(candidates.model(earlier))
        cells = self._thinned(candidates, candidates.values + self._to_chances(candidates.model(model)))
        return Stratum(cells, steps, weights, True)

    def _some_ones(self) -> Listed:
        share = min(self._count / max(len(self._ones), 1), 1)
        coords = self._ones[self._random.random(len(self._ones)) < share]
        return Listed(coords, np.ones(len(coords)), 1 / share)

    def _some_zeros(self, model: Stack, steps: range) -> Listed:
        candidates = self._candidates(model, steps)
        kept = self._thinned(candidates, self._to_chances(candidates.model(model)))
        if not len(self._ones):
            return kept
        keys = self._keys_of(kept.coords)
        is_zero = self._keys.take(self._keys.searchsorted(keys), mode="clip") != keys
        return Listed(kept.coords[is_zero], kept.values[is_zero], kept.weights[is_zero])

    def _candidates(self, model: Stack, steps: range) -> Listed:
        lengths = [len(steps), *map(len, model.factors[1:])]
        cells = math.prod(lengths)
        count = CANDIDATES * self._count
        if cells <= count:
            coords = np.indices(lengths).reshape(len(lengths), -1).T
            coords[:, 0] += steps.start
            return Listed(coords, np.zeros(cells), 1.0)
        columns = [self._random.integers(steps.start, steps.stop, size=count)]
        weights = np.full(count, len(steps) / count)
        for mode, length in enumerate(lengths[1:], 1):
            # Each index is in the pool for each of its ones, so that hubs are met, and as often again evenly.
            evenly = np.tile(np.arange(length), max(len(self._ones) // length, 1))
            pool = np.concatenate([self._ones[:, mode], evenly])
            columns.append(pool[self._random.integers(pool.size, size=count)])
            weights *= (pool.size / np.bincount(pool))[columns[-1]]
        return Listed(np.stack(columns, axis=1), np.zeros(count), weights)

    def _thinned(self, candidates: Listed, chances_of_one: Matrix) -> Listed:
        """Keep each candidate in proportion to the root of its chance of a one, which is how much its slope varies."""
        importance = np.sqrt(chances_of_one)
        importance += LEAST_CHANCE * importance.mean() + 1e-300
        chances = np.minimum(importance / importance.sum() * self._count, 1)
        kept = np.flatnonzero(self._random.random(chances.size) < chances)
        return Listed(candidates.coords[kept], candidates.values[kept], candidates.weights[kept] / chances[kept])

    def _keys_of(self, coords: Coords) -> Coords:
        return np.asarray(coords.astype(np.uint64) @ self._multipliers)
