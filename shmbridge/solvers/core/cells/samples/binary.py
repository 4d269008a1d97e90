"""Draw weighted samples of the cells of a binary stream's steps, mostly from where the loss is.

Nearly all of the loss lies in the ones, and in the few zeros where the model takes a one to be likely. A uniform sample
meets few of those zeros, and a fit to it raises the model in all that it did not meet.
So many candidates are drawn, and the likely ones are kept.
"""

import math
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.drawing import CellHash, every_cell, is_among
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import Mean

CANDIDATES_PER_CELL = 8  # that is kept. A candidate costs one value of the model, and a kept cell costs many passes
LEAST_IMPORTANCE = 0.2  # of the candidates' mean. It is added to each one's own, which bounds the weights


class Stratum(NamedTuple):
    """A Stratum is a list of weighted cells that stands for all cells of some steps."""

    cells: CellList
    steps: range  # their rows in mode 0
    step_weights: Matrix
    is_replayed: bool  # whether the steps are past ones, whose values are an earlier model's probabilities


class Sample:
    """A Sample is one or more strata, which are also at hand as one list of `cells`."""

    def __init__(self, strata: list[Stratum]) -> None:
        self.strata = strata
        self.cells = CellList.joined([stratum.cells for stratum in strata])


class BinarySampler:
    """A BinarySampler draws about `count` cells of each kind: ones of new steps, zeros of them, and replayed cells.

    `entries` are the listed cells of the new steps, which are the first rows of mode 0.
    `to_probability` turns the model's values into the probabilities of a one.
    """

    def __init__(self, entries: CellList, count: int, to_probability: Mean, random: np.random.Generator) -> None:
        self._count = count
        self._to_probability = to_probability
        self._random = random
        self._hash_of = CellHash(entries.coords.shape[1], random)
        ones = entries.coords[entries.values != 0]
        hashes = self._hash_of(ones)
        order = np.argsort(hashes)  # which also makes the draws the same, in whatever order the cells came
        self._ones = ones[order]
        self._hashes = hashes[order]

    def new(self, model: Stack, steps: range) -> Stratum:
        """Draw from the ones and the zeros of the new `steps`."""
        cells = CellList.joined([self._some_ones(), self._some_zeros(model, steps)])
        return Stratum(cells, steps, np.ones(len(steps)), False)

    def replayed(self, model: Stack, earlier: Stack, steps: range, step_weights: Matrix) -> Stratum:
        """Draw from past `steps`. The cells' values are the probabilities that the `earlier` model gives them."""
        candidates = self._candidates(model, steps)
        candidates.weights = candidates.weights * step_weights[candidates.coords[:, 0] - steps.start]
        candidates.values[:] = self._to_probability(candidates.model(earlier))
        cells = self._thinned(candidates, candidates.values + self._to_probability(candidates.model(model)))
        return Stratum(cells, steps, step_weights, True)

    def _some_ones(self) -> CellList:
        share = min(self._count / max(len(self._ones), 1), 1)
        coords = self._ones[self._random.random(len(self._ones)) < share]
        return CellList(coords, np.ones(len(coords)), 1 / share)

    def _some_zeros(self, model: Stack, steps: range) -> CellList:
        candidates = self._candidates(model, steps)
        kept = self._thinned(candidates, self._to_probability(candidates.model(model)))
        is_zero = ~is_among(self._hash_of(kept.coords), self._hashes)
        return CellList(kept.coords[is_zero], kept.values[is_zero], kept.weights[is_zero])

    def _candidates(self, model: Stack, steps: range) -> CellList:
        """Return weighted cells that stand for all cells of these `steps`, with zeros as their values."""
        lengths = [len(steps), *map(len, model.factors[1:])]
        cells = math.prod(lengths)
        count = CANDIDATES_PER_CELL * self._count
        if cells <= count:
            coords = every_cell(lengths)
            coords[:, 0] += steps.start
            return CellList(coords, np.zeros(cells), 1.0)
        columns = [self._random.integers(steps.start, steps.stop, size=count)]
        weights = np.full(count, len(steps) / count)
        for mode, length in enumerate(lengths[1:], 1):
            # Half of the pool has each index once for each of its ones, so that hubs are met. The other half is even.
            even_half = np.tile(np.arange(length), max(len(self._ones) // length, 1))
            of_ones = self._ones[:, mode]
            pool = np.concatenate([of_ones[of_ones < length], even_half])  # the model may lack a new index
            indices = pool[self._random.integers(pool.size, size=count)]
            columns.append(indices)
            weights *= (pool.size / np.bincount(pool))[indices]
        return CellList(np.stack(columns, axis=1), np.zeros(count), weights)

    def _thinned(self, candidates: CellList, probabilities: Matrix) -> CellList:
        """Keep each candidate in proportion to the root of its probability of a one, which is how its slope varies."""
        importance = np.sqrt(probabilities)
        importance += LEAST_IMPORTANCE * importance.mean() + ZERO_GUARD
        keep_rates = np.minimum(importance / importance.sum() * self._count, 1)
        kept = np.flatnonzero(self._random.random(keep_rates.size) < keep_rates)
        return CellList(candidates.coords[kept], candidates.values[kept], candidates.weights[kept] / keep_rates[kept])
