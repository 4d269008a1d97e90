"""Hold and word the figures that say how well a CP model describes its data. docs/diagnostics.md defines them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.tensor.models.fitted import Fitted, Matrix

# A core consistency of at least this, which is half of the highest possible, speaks for the model.
_RELIABLE_CORE = 50
# A component may be spare if dropping it loses less than this share of the variance.
_FAINT_SHARE = 1e-3
# An eigenvalue of a Gram matrix that is under this share of the largest is mostly rounding, and counts as zero.
SINGULAR = 1e-12


class Slice(NamedTuple):
    """A Slice says how well a model describes the cells that have one index in one mode.

    - `position` is that index, from 0, and `label` is its label.
    - `residual` is the slice's deviance for each observed cell, over that of the whole tensor. So 1 is average.
    - `leverage`, from 0 to 1, says how far the slice's row decides the components by itself.
    """

    position: int
    label: str
    residual: float
    leverage: float


class Diagnostics:
    """A Diagnostics says how well a CP model describes its data. `Model.diagnostics` and `diagnose` return one.

    The deviance is how far the loss lies above the least that the data's values allow. For least squares it is the
    squared error, so the shares below are then shares of the variance.

    - `explained` is 1 - D / D0, where D is the model's deviance and D0 is that of the best constant.
    - `component_explained` has each component's part of `explained`. These add up to it, and one may be negative.
    - `core_consistency` is near 100 if the data want no interactions between components (Bro and Kiers 2003).
    - `weakest` is the least share that is lost by dropping one component, if the others may make up for it.

    The last two are None unless the loss is least squares. They are also None if unlisted cells are missing, or if they
    would cost too much to find.
    """

    def __init__(self, model: Fitted, figures: Mapping[str, Any]) -> None:
        """Take the diagnostics of a `model` from `figures`, which has them under the keys of a report."""
        self._model = model
        self._slices = figures["slices"]
        self.explained: float = figures["explained"]
        self.component_explained: list[float] = figures["component_explained"]
        self.core_consistency: float | None = figures["core_consistency"]
        self.weakest: float | None = figures.get("weakest")

    def slices(self, mode: int | str) -> list[Slice]:
        """Return the slices of a mode, which is given by its name or its number from 0, with the worst first.

        A fit's report keeps only the 1,000 worst of each mode. `diagnose` gives them all.
        """
        labels = self._model.labels
        if isinstance(mode, str):
            mode = labels.mode(mode)
        if not isinstance(mode, Integral) or mode not in range(len(labels)):
            raise InputError(f"expected a mode's name, or its number from 0 to {len(labels) - 1}; found {mode!r:.80}")
        measured = self._slices[mode]
        row_leverages = leverages(self._model.factors[mode])
        return [
            Slice(position, labels.text(mode, position), residual, float(row_leverages[position]))
            for position, residual in zip(measured["positions"], measured["residuals"], strict=True)
        ]

    def __repr__(self) -> str:
        consistency = telling_core(self.core_consistency, self.weakest)
        core = "" if consistency is None else f", core consistency {core_in_words(consistency)}"
        return f"<Diagnostics: {as_percent(self.explained)} explained{core}>"


def has_spare_component(consistency: float | None, weakest: float | None) -> bool:
    """Return whether a model has a component that explains next to nothing, and its core consistency is low too.

    Neither shows that alone. A faint component may be a true one, and the core consistency of a good model is low
    wherever its columns are nearly dependent, as they are when the rank nears a mode's length.
    """
    if consistency is None or weakest is None:
        return False
    return consistency < _RELIABLE_CORE and weakest < _FAINT_SHARE


def telling_core(consistency: float | None, weakest: float | None) -> float | None:
    """Return the core consistency if it speaks for the model or shows a spare component, and otherwise None."""
    if consistency is None:
        return None
    is_telling = consistency >= _RELIABLE_CORE or has_spare_component(consistency, weakest)
    return consistency if is_telling else None


def with_telling_cores(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the figures of each rank that a fit tried, with the core consistency only where `telling_core` has it."""
    return [
        entry | {"core_consistency": telling_core(entry.get("core_consistency"), entry.get("weakest"))}
        for entry in ranks
    ]


def leverages(factor: Matrix) -> Matrix:
    """Return the leverage of each row of a factor A. That is the diagonal of A (A'A)^+ A', with the pseudo-inverse."""
    # Scaling the columns leaves the result as it is, and keeps the Gram matrix from overflowing.
    peaks = np.abs(factor).max(axis=0)
    bounded = factor / np.where(peaks > 0, peaks, 1)
    inverse_gram = np.linalg.pinv(bounded.T @ bounded, SINGULAR, hermitian=True)
    return np.asarray(np.einsum("ir,ir->i", bounded @ inverse_gram, bounded))


def as_percent(share: float) -> str:
    """Return a share as a percentage. It gets one to four decimals, so that near 100% the rest still shows."""
    rest = max(abs(1 - share), 1e-9)  # the logarithm needs more than zero
    decimals = int(np.clip(-np.log10(rest), 1, 4))
    return f"{share:.{decimals}%}"


def core_in_words(consistency: float) -> str:
    """Return a core consistency as text. A negative one is only "under 0", since its size says nothing more."""
    return f"{consistency:.1f}" if consistency >= 0 else "under 0"
