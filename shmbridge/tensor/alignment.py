"""A model's rows in the order of other labels, such as those of a table that has since grown."""

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.fitted import Matrix
from shmbridge.tensor.labels import Labels, loosely
from shmbridge.tensor.model import Model

NEW = -1


def by_labels(model: Model, labels: Labels) -> list[tuple[Matrix, NDArray[np.intp]]]:
    """For each mode of `labels`: the model's factor, and its row for each label, or `NEW`.

    A mode with no label in common, or with a repeated one, goes by position.
    """
    pairs = []
    for place, mode in enumerate(_modes_named(model.labels, labels)):
        ours, theirs = _keys(model.labels, mode), _keys(labels, place)
        rows = {key: row for row, key in enumerate(ours)}
        if len(rows) == len(ours) and len(set(theirs)) == len(theirs) and not rows.keys().isdisjoint(theirs):
            pairs.append((model.factors[mode], np.array([rows.get(key, NEW) for key in theirs])))
        else:
            pairs.append((model.factors[mode], np.arange(model.shape[mode])))
    return pairs


def _modes_named(ours: Labels, theirs: Labels) -> list[int]:
    """Our mode for each of theirs. Those without a namesake keep their order."""
    key = loosely if len(set(map(loosely, ours.names))) == len(ours) else str
    free = {key(name): mode for mode, name in enumerate(ours.names)}
    named = [free.pop(key(name), None) for name in theirs.names]
    rest = (mode for mode in range(len(ours)) if mode not in named)
    return [next(rest) if mode is None else mode for mode in named]


def _keys(labels: Labels, mode: int) -> list[str]:
    return [labels.key(mode, text) for text in labels[mode] or ()]


def aligned(guess: Model, labels: Labels) -> Model:
    """With the mean row for a new label."""
    if guess.labels == labels or len(guess.labels) != len(labels):
        return guess
    factors = (np.vstack([factor, factor.mean(axis=0)])[rows] for factor, rows in by_labels(guess, labels))
    return Model(guess.weights, factors)


def in_common(a: Model, b: Model) -> tuple[Model, Model]:
    """Both, over the labels that they share."""
    if a.labels == b.labels or len(a.shape) != len(b.shape):
        return a, b
    pairs = by_labels(b, a.labels)
    ours = (f[rows != NEW] if len(rows) == len(f) else f for f, (_, rows) in zip(a.factors, pairs, strict=True))
    return Model(a.weights, ours), Model(b.weights, (factor[rows[rows != NEW]] for factor, rows in pairs))
