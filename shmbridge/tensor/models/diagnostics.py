"""How well a CP model describes its data. docs/diagnostics.md has the definitions."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.tensor.models.fitted import Fitted, Matrix

RELIABLE_CORE = 50  # the least core consistency
SINGULAR = 1e-12  # of the largest eigenvalue of a factor's Gram matrix


class Slice(NamedTuple):
    position: int  # in its mode, from 0
    label: str
    residual: float  # its deviance for each cell, over that of the whole tensor
    leverage: float


class Diagnostics:
    """Shares are of the deviance about a constant, which for least squares is the variance."""

    def __init__(self, model: Fitted, figures: Mapping[str, Any]) -> None:
        self._model, self._slices = model, figures["slices"]
        self.explained: float = figures["explained"]
        self.component_explained: list[float] = figures["component_explained"]
        self.core_consistency: float | None = figures["core_consistency"]

    def slices(self, mode: int | str) -> list[Slice]:
        """Of a mode, by its name or its number from 0: the worst first."""
        labels = self._model.labels
        mode = labels.mode(mode) if isinstance(mode, str) else mode
        if not isinstance(mode, Integral) or mode not in range(len(labels)):
            raise InputError(f"expected a mode's name, or its number from 0 to {len(labels) - 1}; found {mode!r:.80}")
        found, pulls = self._slices[mode], leverages(self._model.factors[mode])
        pairs = zip(found["positions"], found["residuals"], strict=True)
        return [Slice(place, labels.text(mode, place), residual, float(pulls[place])) for place, residual in pairs]

    def __repr__(self) -> str:
        core = "" if self.core_consistency is None else f", core consistency {core_in_words(self.core_consistency)}"
        return f"<Diagnostics: {as_percent(self.explained)} explained{core}>"


def leverages(factor: Matrix) -> Matrix:
    """The diagonal of the projection on its columns: how far each row decides the components by itself."""
    peaks = np.abs(factor).max(axis=0)
    peaked = factor / np.where(peaks > 0, peaks, 1)
    return np.asarray(np.einsum("ir,ir->i", peaked @ np.linalg.pinv(peaked.T @ peaked, SINGULAR, True), peaked))


def as_percent(share: float) -> str:
    """With enough digits to show what is left, near 100%."""
    return f"{share:.{int(np.clip(-np.log10(max(abs(1 - share), 1e-9)), 1, 4))}%}"


def core_in_words(consistency: float) -> str:
    """How far it lies under zero says nothing more."""
    return f"{consistency:.1f}" if consistency >= 0 else "under 0"
