"""This module says what a row solve of least squares returns."""

from typing import NamedTuple

from shmbridge.tensor import Matrix

# By the factors' type: eigenvalues below this share of the largest would only magnify the rounding of the MTTKRP.
SINGULAR = {"float64": 1e-12, "float32": 1e-7}


class Uncertainty(NamedTuple):
    """An Uncertainty has the sums over a mode's new rows and their variances that a learned prior needs."""

    column_sums: Matrix
    variance_sums: Matrix  # for each column
    expected_error: float  # what the variances of all modes add to the squared error, on average
    log_variances: float  # their sum


class Update(NamedTuple):
    """An Update describes a mode's new factor. It is the same on every proc."""

    gram: Matrix
    inner: float  # ⟨X, M⟩, the model's inner product with the data
    squares: float  # ‖M‖², over the observed cells
    uncertainty: Uncertainty | None = None  # if the terms had a prior
