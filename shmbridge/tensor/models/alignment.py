"""Put a model's modes and rows in the order of other labels, such as those of a table that has since grown."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.labels.labels import Labels, loosely
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted, Matrix

Indices = NDArray[np.intp]

# This stands in for the index of a label that the other side lacks. As an index, it picks a row that was appended.
UNMATCHED = -1
# The settings that change the data along one mode before a fit.
PREPARATIONS = ("center", "scale")


class _MatchedFactor(NamedTuple):
    """A _MatchedFactor is a model's factor, with the row that belongs to each label of some other mode."""

    factor: Matrix
    rows: Indices  # A label that the model lacks has `UNMATCHED`.


def modes_named(source: Labels, target: Labels) -> list[int]:
    """Return, for each mode of `target`, the mode of `source` with its name. The rest are paired in their order."""
    # Letter case and blanks are ignored, unless they are all that tells two of the names apart.
    are_loosely_distinct = len(set(map(loosely, source.names))) == len(source)
    comparable = loosely if are_loosely_distinct else str
    unpaired = {comparable(name): mode for mode, name in enumerate(source.names)}
    namesakes = [unpaired.pop(comparable(name), None) for name in target.names]
    rest = (mode for mode in range(len(source)) if mode not in namesakes)
    return [next(rest) if mode is None else mode for mode in namesakes]


def label_keys(labels: Labels, mode: int) -> list[str]:
    """Return the labels of a mode in the form in which they are compared. A mode without labels gives none."""
    return [labels.key(mode, text) for text in labels[mode] or ()]


def find_labels(source: Labels, source_mode: int, target: Labels, target_mode: int) -> Indices | None:
    """Return the index in a mode of `target` for each label in a mode of `source`, or `UNMATCHED` if it has none.

    Return None if labels repeat in either mode, or if the target's mode has none.
    """
    keys = label_keys(source, source_mode)
    index_by_key = {key: index for index, key in enumerate(label_keys(target, target_mode))}
    if len(set(keys)) < len(keys) or len(index_by_key) < target.shape[target_mode]:
        return None
    # The very same text wins. Dates can read one way on one side and be in doubt on the other, so their keys differ.
    index_by_text = {text: index for index, text in enumerate(target[target_mode] or ())}
    indices = []
    for text, key in zip(source[source_mode] or (), keys, strict=True):
        indices.append(index_by_text.get(text, index_by_key.get(key, UNMATCHED)))
    return np.array(indices)


def covering_ranges(indices: Indices) -> list[tuple[int, int]]:
    """Return the fewest half-open ranges that hold exactly these indices, leaving out any that is `UNMATCHED`."""
    ascending = np.sort(indices[indices != UNMATCHED])
    after_gaps = np.flatnonzero(np.diff(ascending) > 1) + 1
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(ascending, after_gaps) if run.size]


def aligned(guess: Fitted, labels: Labels) -> Fitted:
    """Return the guess with its modes and rows in the order of `labels`. A new label gets its factor's mean row.

    If its shape then suits the `labels`, the result carries them, so that aligning it again changes nothing.
    """
    if guess.labels == labels or len(guess.labels) != len(labels):
        return guess
    modes = modes_named(guess.labels, labels)
    factors = []
    for factor, rows in _matched_factors(guess, labels):
        with_mean_row = np.vstack([factor, factor.mean(axis=0)])  # `UNMATCHED` picks this last row
        factors.append(with_mean_row[rows])
    result = guess.rearranged(modes, factors)
    if result.shape == labels.shape:
        result.labels = labels
    if preparation := preparation_behind(guess):
        result.report["settings"] = {name: modes.index(mode) for name, mode in preparation.items()}
    return result


def preparation_behind(guess: Fitted) -> dict[str, int]:
    """Return the modes in which the data of a guess were centred and scaled, by the names of those settings.

    They are read from the report, since a guess can travel without its offsets.
    """
    settings = guess.report.get("settings")
    if not isinstance(settings, dict):
        return {}
    modes = {name: settings.get(name) for name in PREPARATIONS}
    return {name: mode for name, mode in modes.items() if type(mode) is int and 0 <= mode < len(guess.shape)}


def on_common_labels(a: Model, b: Model) -> tuple[Model, Model]:
    """Return both models with only the rows whose labels they share, and with the modes and rows in `a`'s order."""
    if a.labels == b.labels or len(a.shape) != len(b.shape):
        return a, b
    a_factors = []
    b_factors = []
    for a_factor, (b_factor, b_rows) in zip(a.factors, _matched_factors(b, a.labels), strict=True):
        is_shared = b_rows != UNMATCHED
        # A mode that goes by position may differ in length. That is left for the caller to refuse.
        a_factors.append(a_factor[is_shared] if len(b_rows) == len(a_factor) else a_factor)
        b_factors.append(b_factor[b_rows[is_shared]])
    return Model(a.weights, a_factors), Model(b.weights, b_factors)


def _matched_factors(model: Fitted, labels: Labels) -> list[_MatchedFactor]:
    """Return the model's factor for each mode of `labels`, with the factor's row for each label.

    A mode goes by position if it has no label in common with the model, or if a label repeats.
    """
    matched = []
    for target_mode, model_mode in enumerate(modes_named(model.labels, labels)):
        rows = find_labels(labels, target_mode, model.labels, model_mode)
        if rows is None or (rows == UNMATCHED).all():
            rows = np.arange(model.shape[model_mode])
        matched.append(_MatchedFactor(model.factors[model_mode], rows))
    return matched
