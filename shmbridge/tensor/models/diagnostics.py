"""How well a CP model describes its data. docs/diagnostics.md has the definitions."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.tensor.models.fitted import Fitted, Matrix

RELIABLE_CORE = 50  # the least core consistency
FAINT = 1e-3  # of the variance: a component that explains less by itself may be spare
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
        self.weakest: float | None = figures.get("weakest")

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
        consistency = telling_core(self.core_consistency, self.weakest)
        core = "" if consistency is None else f", core consistency {core_in_words(consistency)}"
        return f"<Diagnostics: {as_percent(self.explained)} explained{core}>"


def has_spare_component(core: float | None, weakest: float | None) -> bool:
    """Return whether a model has a component that explains next to nothing, and its core consistency is low too.

    Neither shows that alone. A faint component may be a true one, and the core of a good model is low wherever its
    columns are nearly dependent, as they are when the rank nears a mode's length.
    """
    return core is not None and weakest is not None and core < RELIABLE_CORE and weakest < FAINT


def telling_core(core: float | None, weakest: float | None) -> float | None:
    """Return the core consistency if it speaks for the model or shows a spare component, and otherwise None."""
    return core if core is not None and (core >= RELIABLE_CORE or has_spare_component(core, weakest)) else None


def with_telling_cores(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a sweep's figures by rank as they are shown, with core consistency only where it is telling."""
    return [
        entry | {"core_consistency": telling_core(entry.get("core_consistency"), entry.get("weakest"))}
        for entry in ranks
    ]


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
