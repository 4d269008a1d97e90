"""A model's rows in the order of other labels, such as those of a table that has since grown."""

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.fitted import Matrix
from shmbridge.tensor.labels import Labels, loosely
from shmbridge.tensor.model import Model

NEW = -1


def by_labels(model: Model, labels: Labels) -> list[tuple[Matrix, NDArray[np.intp]]]:
    """For each mode of `labels`: the model's factor, and its row for each label, or `NEW`.

    Modes go by name if the names are the same. A mode with no label in common, or a repeated one, goes by position.
    """
    names, wanted = (list(map(loosely, each.names)) for each in (model.labels, labels))
    are_same = sorted(names) == sorted(set(wanted))
    pairs = []
    for place, mode in enumerate(map(names.index, wanted) if are_same else range(len(names))):
        ours, theirs = model.labels[mode] or (), (labels[place] if len(names) == len(wanted) else None) or ()
        rows = {text: row for row, text in enumerate(ours)}
        if len(rows) == len(ours) and len(set(theirs)) == len(theirs) and not rows.keys().isdisjoint(theirs):
            pairs.append((model.factors[mode], np.array([rows.get(text, NEW) for text in theirs])))
        else:
            pairs.append((model.factors[mode], np.arange(model.shape[mode])))
    return pairs


def aligned(guess: Model, labels: Labels) -> Model:
    """With the mean row for a new label."""
    if guess.labels.are_plain or guess.labels == labels:
        return guess
    factors = (np.vstack([factor, factor.mean(axis=0)])[rows] for factor, rows in by_labels(guess, labels))
    return Model(guess.weights, factors)


def in_common(a: Model, b: Model) -> tuple[Model, Model]:
    """Both, over the labels that they share."""
    if b.labels.are_plain or a.labels == b.labels or len(a.shape) != len(b.shape):
        return a, b
    pairs = by_labels(b, a.labels)
    ours = (f[rows != NEW] if len(rows) == len(f) else f for f, (_, rows) in zip(a.factors, pairs, strict=True))
    return Model(a.weights, ours), Model(b.weights, (factor[rows[rows != NEW]] for factor, rows in pairs))
