"""Spare the row solve under least squares most of its passes over the data."""

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.solvers.core.cells.slices import Slices
from shmbridge.solvers.core.rows.algebra import times_each
from shmbridge.solvers.core.rows.approximation import Approximation
from shmbridge.tensor import Matrix

LEAST_REMAINDER = 1e-4  # of a slice's measured loss. A smaller difference has lost too many digits


class QuadraticSlices:
    """QuadraticSlices stand in for the `Slices` of least squares, whose losses are quadratic in their rows.

    So the losses and their derivatives are measured at one point, and follow from that elsewhere. They are measured
    again only if a slice's loss has all but vanished since.
    """

    def __init__(self, slices: Slices, rows: Rows) -> None:
        """`rows` is the view of the factor, in float64, that the `slices` read."""
        self.least_losses = np.zeros(len(rows))
        self._slices = slices
        self._rows = np.asarray(rows, float)
        self._measured: tuple[Approximation, Matrix] | None = None

    def losses(self) -> Matrix:
        return self._around_rows()[1]

    def derivatives(self) -> tuple[Matrix, Matrix]:
        quadratic, _ = self._around_rows()
        return quadratic.gradients + times_each(self._rows - quadratic.rows, quadratic.hessians), quadratic.hessians

    def _around_rows(self) -> tuple[Approximation, Matrix]:
        """Return a quadratic that is accurate at the present rows, and the losses there."""
        if self._measured:
            quadratic, measured_losses = self._measured
            losses = measured_losses + quadratic.rises_to(self._rows)
            if np.array_equal(self._rows, quadratic.rows) or (losses >= LEAST_REMAINDER * measured_losses).all():
                return quadratic, losses
        quadratic = Approximation(self._rows.copy(), *self._slices.derivatives(), typical_entry=0)
        losses = self._slices.losses()
        self._measured = quadratic, losses
        return quadratic, losses.copy()
