"""This module makes the penalties that a fit's settings state. A whole fit and `transform` both get theirs here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmbridge.solvers.core.penalties.by_mode import DataSize, ModeConstraints, SharedFactor
from shmbridge.solvers.core.penalties.penalty import Penalty
from shmbridge.solvers.core.penalties.ridge import Ridge
from shmbridge.solvers.core.penalties.setting import combination_in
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

    def penalties(self, factor_of: Callable[[int], SharedFactor], size: DataSize, scale: float) -> list[Penalty]:
        """Return the penalties for factors that fit the data times `scale`. The data's `size` is in those units too."""
        penalties: list[Penalty] = []
        for mode, text in self.constraints.items():
            penalties.append(ModeConstraints(mode, combination_in(text), factor_of(mode), size))
        if self.ridge:
            penalties.append(Ridge(self.ridge, scale, size.sum_of_squares))
        return penalties


def units_of(mode: int, length: int, scale: Scale | None) -> Matrix:
    """Return what the model will multiply each of the mode's rows by, brought to a root mean square of 1."""
    return relative_units(scale.sizes, scale.sizes) if scale and scale.mode == mode else np.ones(length)


def relative_units(sizes: Matrix, fitted_sizes: Matrix) -> Matrix:
    """Return the `sizes` of some slices over the root mean square of those that a fit divided its slices by."""
    largest = fitted_sizes.max()
    fitted_units = np.maximum(fitted_sizes / largest, LEAST_UNIT)
    return np.asarray(np.maximum(sizes / largest, LEAST_UNIT) / np.sqrt(np.mean(fitted_units**2)))
