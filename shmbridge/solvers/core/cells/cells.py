"""Weighted cells that stand for all that count: every stored entry, and a sample of the zeros."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.sampler import Magnitudes, Sampler
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.regions import Region
from shmbridge.tensor import Coords, DensePart, Mask, Matrix
from shmbridge.tensor.part import Run, read_only


class Cells(NamedTuple):
    rows: Coords  # of the stack, as modes x count
    values: Matrix
    weights: Matrix

    @classmethod
    def of(cls, run: Run, factors: Factors, mask: Mask | None) -> "Cells":
        coords, weights = run.coords, np.ones(run.stop - run.start)
        if mask and isinstance(run.part, DensePart):
            weights *= ~mask.hides(coords)
        rows = np.add(coords, np.array(factors.shifts(run.base))[:, None], dtype=np.int64, order="C", casting="unsafe")
        return cls(read_only(rows), run.values.astype(float), weights)


class SomeZeros:
    """Of this proc's regions. The random numbers are the same every time, so that two models compare well."""

    def __init__(
        self, tensor: DistributedTensor, magnitudes: Magnitudes, regions: Sequence[Region], samples: int, seed: int
    ) -> None:
        """Collective. `samples` counts those of all procs."""
        strata = regions if tensor.zeros > 0 else [], samples // tensor.team.size, "weighted"
        self._magnitudes, self._sampler = magnitudes, Sampler(magnitudes, [], [], *strata, 1, [seed, 1], tensor.mask)
        self._are_any = tensor.team.any(self._sampler.size)

    def __iter__(self) -> Iterator[Cells]:
        """Collective."""
        if self._are_any:
            self._magnitudes.refresh()
        if (sampler := self._sampler).size:
            sampler.draw(0, slice(1))
            yield Cells(read_only(sampler.cells[0]), sampler.data[0], sampler.weights[0])
