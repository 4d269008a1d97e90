"""A model's rows, or missing cells, in the order of other labels, such as those of a table that has since grown."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.labels.labels import Labels, default_names, loosely
from shmbridge.tensor.missing import Missing
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted, Matrix

NEW = -1
PREPARATIONS = ("center", "scale")  # the settings that change the data along one mode before a fit
_GIVE_AGAIN = 'give missing again, or missing="none"'


def by_labels(model: Fitted, labels: Labels) -> list[tuple[Matrix, NDArray[np.intp]]]:
    """For each mode of `labels`: the model's factor, and its row for each label, or `NEW`.

    A mode with no label in common, or with a repeated one, goes by position.
    """
    pairs = []
    for place, mode in enumerate(modes_named(model.labels, labels)):
        ours, theirs = keys_of(model.labels, mode), keys_of(labels, place)
        rows = {key: row for row, key in enumerate(ours)}
        if len(rows) == len(ours) and len(set(theirs)) == len(theirs) and not rows.keys().isdisjoint(theirs):
            pairs.append((model.factors[mode], np.array([rows.get(key, NEW) for key in theirs])))
        else:
            pairs.append((model.factors[mode], np.arange(model.shape[mode])))
    return pairs


def modes_named(ours: Labels, theirs: Labels) -> list[int]:
    """Our mode for each of theirs. Those without a namesake keep their order."""
    key = loosely if len(set(map(loosely, ours.names))) == len(ours) else str
    free = {key(name): mode for mode, name in enumerate(ours.names)}
    named = [free.pop(key(name), None) for name in theirs.names]
    rest = (mode for mode in range(len(ours)) if mode not in named)
    return [next(rest) if mode is None else mode for mode in named]


def keys_of(labels: Labels, mode: int) -> list[str]:
    return [labels.key(mode, text) for text in labels[mode] or ()]


def aligned(guess: Fitted, labels: Labels) -> Fitted:
    """With the mean row for a new label. It takes the `labels`, so that aligning it again changes nothing."""
    if guess.labels == labels or len(guess.labels) != len(labels):
        return guess
    modes = modes_named(guess.labels, labels)
    factors = [np.vstack([factor, factor.mean(axis=0)])[rows] for factor, rows in by_labels(guess, labels)]
    result = guess.rearranged(modes, factors)
    if result.shape == labels.shape:
        result.labels = labels
    if preparation := preparation_behind(guess):
        result.report["settings"] = {name: modes.index(mode) for name, mode in preparation.items()}
    return result


def preparation_behind(guess: Fitted) -> dict[str, int]:
    """Return the modes in which its data were centred and scaled, by the names of those settings.

    The report tells, since a guess can travel without its offsets.
    """
    settings = guess.report.get("settings")
    if not isinstance(settings, dict):
        return {}
    modes = {name: settings.get(name) for name in PREPARATIONS}
    return {name: mode for name, mode in modes.items() if type(mode) is int and 0 <= mode < len(guess.shape)}


def in_common(a: Model, b: Model) -> tuple[Model, Model]:
    """Both, over the labels that they share."""
    if a.labels == b.labels or len(a.shape) != len(b.shape):
        return a, b
    pairs = by_labels(b, a.labels)
    ours = (f[rows != NEW] if len(rows) == len(f) else f for f, (_, rows) in zip(a.factors, pairs, strict=True))
    return Model(a.weights, ours), Model(b.weights, (factor[rows[rows != NEW]] for factor, rows in pairs))


def with_labels_kept(new: Labels, old: Labels) -> Labels:
    """Parts that were allocated without labels are taken to have the last ones, if their lengths allow."""
    if len(new) != len(old):
        raise InputError(f"the missing cells were given for {len(old)} modes, and there are {len(new)}; {_GIVE_AGAIN}")
    modes, texts = modes_named(old, new), list(new)
    for place, mode in enumerate(modes):
        if old[mode] and not texts[place]:
            if old.shape[mode] != new.shape[place]:
                raise InputError(
                    f"the missing cells go by the labels of {old.names[mode]}, which now has none and another length; "
                    f"{_GIVE_AGAIN}"
                )
            texts[place] = old[mode]
    names = [old.names[mode] for mode in modes] if new.names == default_names(len(new)) else new.names
    return new.with_texts(new.shape, dict(zip(names, texts, strict=True)))


def moved(missing: Missing, old: Labels, new: Labels) -> Missing:
    """To the same labels, or in a mode without labels to the same indices. A box over a whole mode stays so."""
    modes = modes_named(old, new)
    cells, runs = missing.cells.reshape(len(old), -1)[modes], []
    for place, mode in enumerate(modes):
        length, spans = new.shape[place], missing.boxes.reshape(-1, len(old), 2)[:, mode].tolist()
        places = _places(old, mode, new, place)
        cells[place] = np.where(cells[place] < length, cells[place], NEW) if places is None else places[cells[place]]
        whole = [0, old.shape[mode]] if old.shape[mode] > 1 else None
        runs.append([[(0, length)] if span == whole else _runs(span, places, length) for span in spans])
    boxes = [box for per_mode in zip(*runs, strict=True) for box in product(*per_mode)]
    return Missing(cells[:, (cells != NEW).all(axis=0)], boxes, unlisted=missing.unlisted, nan=missing.nan)


def _places(old: Labels, mode: int, new: Labels, place: int) -> NDArray[np.intp] | None:
    """Each old label's new index, or `NEW` if it has none. None if the mode goes by position."""
    if not old[mode] or old[mode] == new[place]:
        return None
    ours, theirs = keys_of(old, mode), {key: index for index, key in enumerate(keys_of(new, place))}
    if len(set(ours)) < len(ours) or len(theirs) < new.shape[place]:
        raise InputError(f"the missing cells cannot follow labels of {old.names[mode]} that repeat; {_GIVE_AGAIN}")
    # Dates can read one way in one round and be in doubt in the next, and then only their text tells.
    as_typed = {text: index for index, text in enumerate(new[place] or ())}
    return np.array([as_typed.get(text, theirs.get(key, NEW)) for text, key in zip(old[mode] or (), ours, strict=True)])


def _runs(span: list[int], places: NDArray[np.intp] | None, length: int) -> list[tuple[int, int]]:
    """Where a range of indices has gone."""
    if places is None:
        return [(span[0], min(span[1], length))] if span[0] < length else []
    return runs_at(places[slice(*span)])


def runs_at(indices: NDArray[np.intp]) -> list[tuple[int, int]]:
    """Ranges that cover those that are not `NEW`."""
    indices = np.sort(indices)
    pieces = np.split(indices := indices[indices != NEW], np.flatnonzero(np.diff(indices) > 1) + 1)
    return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if piece.size]
