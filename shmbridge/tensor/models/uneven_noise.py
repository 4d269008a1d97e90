"""Correct the variances of a CP model's entries for noise that differs by slice.

A fit takes all cells to be equally noisy. But an entry is as uncertain as the cells that decide it are noisy.
"""

from collections.abc import Sequence

import numpy as np

from shmbridge.tensor.models.fitted import Matrix


def column_sums(rows: Matrix, slice_noise: Matrix) -> Matrix:
    """Return two rows, with the sums of u a^2 and of a^2 down each column a, where u is the noise of each slice.

    Both add up over pieces of a factor.
    """
    squares = rows * rows
    return np.array([slice_noise @ squares, squares.sum(axis=0)])


def corrected_variances(variances: Sequence[Matrix], slice_noise: Sequence[Matrix], sums: Matrix) -> list[Matrix]:
    """Return the `variances` of each factor under the `slice_noise`, given each mode's `column_sums`.

    A variance is multiplied by the noise u of its own slice, and for each other mode by sum(u a^2) / sum(a^2) over the
    component's column a there.
    """
    weighted = sums[:, 0]
    plain = sums[:, 1]
    column_noise = np.divide(weighted, plain, out=np.ones_like(plain), where=plain > 0)
    corrected = []
    for mode, (matrix, noise) in enumerate(zip(variances, slice_noise, strict=True)):
        multiples = np.outer(noise, np.delete(column_noise, mode, axis=0).prod(axis=0))
        multiples[noise == 1] = 1  # Such a slice has no known cell, so its variances are those of the prior.
        corrected.append(matrix * multiples)
    return corrected
