"""Recognise a step that the stream has taken before, by a few numbers that are kept of each.

Saved streams hold these numbers, so their formulas cannot change.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.solvers.methods.stream.steps.local_step import ByMode, LocalStep
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.tensor import Matrix, Part
from shmbridge.tensor.boxes.box import MAX_MODES

SUMMATION_TOLERANCE = 1e-12  # the relative difference that adding up the same data in another order can make
FLOAT32_TOLERANCE = 1e-7  # the relative difference that rounding them to float32 can make
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, which spreads consecutive numbers well


class Identity(NamedTuple):
    """An Identity tells one step's data from another's, whatever their storage and the order of their labels."""

    checksum: float  # Σ |x| + Σ x / 2 + ‖x‖, which is 0 only for a step of zeros
    fingerprint: float | None  # Σ w x / ‖x‖ for fixed random weights w, so it changes if values move. None if unknown
    is_float32: bool | None  # whether float32 holds every value exactly, whichever type they came in

    @classmethod
    def of(cls, step: LocalStep, rows: Sequence[ByMode], scale: float, totals: Totals) -> "Identity":
        """Return the identity of a `step`, whose values times `scale` have these `totals`. This is collective.

        `rows` has the factor rows of each part's indices.
        """
        weighted_sum = _weighted_sum(step, rows, scale)
        fingerprint = weighted_sum / math.sqrt(totals.squares) if 0 < totals.squares < math.inf else 0.0
        return cls(_checksum(step.unscaled_totals), fingerprint, _is_float32(step))

    def repeats(self, earlier: "Identity") -> bool:
        """Say whether this step has the data of an `earlier` one, or those data rounded to float32.

        The wider tolerance applies only where rounding is possible, since it would confuse steps on a large baseline.
        """
        may_be_rounded = self.is_float32 and not earlier.is_float32
        tolerance = FLOAT32_TOLERANCE if may_be_rounded else SUMMATION_TOLERANCE
        if not math.isclose(self.checksum, earlier.checksum, rel_tol=tolerance):
            return False
        if self.fingerprint is None or earlier.fingerprint is None:
            return True
        return abs(self.fingerprint - earlier.fingerprint) <= tolerance


def _checksum(totals: Totals) -> float:
    norm = math.sqrt(totals.squares) if totals.squares < math.inf else 0
    return float(totals.magnitude + totals.sum / 2 + norm)


def _weighted_sum(step: LocalStep, rows: Sequence[ByMode], scale: float) -> float:
    """Return Σ w x over the step's scaled values, where a cell's w is the product of its factor rows' weights."""
    total = 0.0
    for (part, _, positions), own_rows in zip(step.parts, rows, strict=True):
        weights = [_row_weights(rows_of_mode, mode) for mode, rows_of_mode in enumerate(own_rows)]
        weights[-1] *= scale
        if isinstance(part, Part):
            total += math.prod(map(np.take, weights, positions)) @ part.values
        else:
            contracted = part.values
            for weights_of_mode in reversed(weights):
                contracted = np.einsum("...i,i", contracted, weights_of_mode)
            total += float(contracted)
    return float(step.tensor.team.sum(np.array([total]))[0])


def _row_weights(rows: Indices, mode: int) -> Matrix:
    """Return a hash of each row's number and its `mode`, spread evenly with mean 0 and variance 1."""
    keys = (rows.astype(np.uint64) * np.uint64(MAX_MODES) + np.uint64(mode + 1)) * GOLDEN
    from_0_to_1 = keys * (keys >> np.uint64(32)) * 2.0**-64
    return np.asarray((from_0_to_1 - 0.5) * math.sqrt(12))


def _is_float32(step: LocalStep) -> bool:
    wider_values = (run.values for run in step.tensor.runs() if run.values.dtype != np.float32)
    with np.errstate(over="ignore"):
        has_more_digits = any((values.astype(np.float32) != values).any() for values in wider_values)
    return not step.tensor.team.any(has_more_digits)
