"""This module makes the penalties that a fit's settings state. A whole fit and `transform` both get theirs here."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.solvers.core.penalties.by_mode import DataSize, ModeConstraints, SharedFactor, mean_shares
from shmbridge.solvers.core.penalties.constraints import RowScales
from shmbridge.solvers.core.penalties.penalty import Penalty
from shmbridge.solvers.core.penalties.ridge import Ridge
from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.preparation.scaling import cells_by_slice, weights_by_slice
from shmbridge.tensor import Matrix
from shmbridge.tensor.models.fitted import Scale

LEAST_UNIT = 1e-50  # of the largest slice of a scaled mode, so that weights can be divided by its square


class Stated(NamedTuple):
    """Stated holds the settings that state penalties, under their own names. `any` of it tells if there is one."""

    ridge: float = 0.0
    constraints: Mapping[int, str] = {}  # by the modes' numbers

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> "Stated":
        """Pick these out of all `settings` of a fit."""
        return cls(**{name: settings[name] for name in cls._fields if settings.get(name)})

    def penalties(
        self, factor_of: Callable[[int], SharedFactor], size: DataSize, scale: float, uneven_modes: Sequence[int]
    ) -> list[Penalty]:
        """Return the penalties for factors that fit the data times `scale`. The data's `size` is in those units too.

        In the `uneven_modes`, some slices may count for less than others.
        """
        penalties: list[Penalty] = []
        factor_of = cache(factor_of)
        for mode, text in self.constraints.items():
            asked = combination_in(text)
            uneven = {other: factor_of(other) for other in uneven_modes if other != mode and asked.has_penalty}
            penalties.append(ModeConstraints(mode, asked, factor_of(mode), size, uneven))
        if self.ridge:
            penalties.append(Ridge(self.ridge, scale, size.sum_of_squares))
        return penalties

    def penalties_of_fit(
        self,
        tensor: DistributedTensor,
        indices_of: Callable[[int], NDArray[np.int64]],
        rows_of: Callable[[int], Matrix],
        size: DataSize,
        scale: float,
    ) -> list[Penalty]:
        """Return the `penalties` for a whole fit of the `tensor`. Collective.

        For a mode, `indices_of` gives the indices of the rows that this proc owns, and `rows_of` their present values.
        """

        def factor_of(mode: int) -> SharedFactor:
            return SharedFactor(tensor.team, indices_of(mode), partial(rows_of, mode), _scales_of(tensor, mode))

        uneven_modes = range(len(tensor.shape)) if tensor.is_uneven else ()
        return self.penalties(factor_of, size, scale, uneven_modes)


def _scales_of(tensor: DistributedTensor, mode: int) -> RowScales:
    """Return the scales of all rows of one mode of the tensor that a solver sees. Collective."""
    length = tensor.shape[mode]
    weights = weights_by_slice(tensor, mode, cells_by_slice(tensor, mode)) if tensor.is_uneven else np.ones(length)
    return RowScales(units_of(mode, length, tensor.scale), weights / weights.mean())


def component_shares(tensor: DistributedTensor, model: Striped) -> Matrix:
    """Return the `mean_shares` of a finished model of the `tensor`, as components x modes. Collective."""
    by_mode = []
    for mode, stripe in enumerate(model.stripes):
        indices = np.arange(*stripe_of(model.shape[mode], model.team))
        by_mode.append(mean_shares(SharedFactor(model.team, indices, stripe.copy, _scales_of(tensor, mode))))
    return np.transpose(by_mode)


def units_of(mode: int, length: int, scale: Scale | None) -> Matrix:
    """Return what the model will multiply each of the mode's rows by, brought to a root mean square of 1."""
    return relative_units(scale.sizes, scale.sizes) if scale and scale.mode == mode else np.ones(length)


def relative_units(sizes: Matrix, fitted_sizes: Matrix) -> Matrix:
    """Return the `sizes` of some slices over the root mean square of those that a fit divided its slices by."""
    largest = fitted_sizes.max()
    fitted_units = np.maximum(fitted_sizes / largest, LEAST_UNIT)
    return np.asarray(np.maximum(sizes / largest, LEAST_UNIT) / np.sqrt(np.mean(fitted_units**2)))
