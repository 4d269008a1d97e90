"""Carry missing cells over from one round's tensor to the next, whose labels may differ or be in another order."""

from itertools import product

import numpy as np

from shmbridge.errors import InputError
from shmbridge.tensor.labels.labels import Labels, default_names
from shmbridge.tensor.missing import Missing
from shmbridge.tensor.models.alignment import UNMATCHED, Indices, covering_ranges, find_labels, modes_named

_GIVE_AGAIN = 'give missing again, or missing="none"'  # Every refusal here ends with this advice.


def with_labels_kept(new: Labels, old: Labels) -> Labels:
    """Return the `new` labels, filled in from the `old` ones wherever they have no texts or no names.

    So parts that were allocated without labels are taken to have the last ones. Their lengths must allow that.
    """
    if len(new) != len(old):
        raise InputError(f"the missing cells were given for {len(old)} modes, and there are {len(new)}; {_GIVE_AGAIN}")
    old_modes = modes_named(old, new)
    texts = list(new)
    for new_mode, old_mode in enumerate(old_modes):
        if old[old_mode] and not texts[new_mode]:
            if old.shape[old_mode] != new.shape[new_mode]:
                raise InputError(
                    f"the missing cells go by the labels of {old.names[old_mode]}, "
                    f"which now has none and another length; {_GIVE_AGAIN}"
                )
            texts[new_mode] = old[old_mode]
    is_unnamed = new.names == default_names(len(new))
    names = [old.names[old_mode] for old_mode in old_modes] if is_unnamed else new.names
    return new.with_texts(new.shape, dict(zip(names, texts, strict=True)))


def moved(missing: Missing, old: Labels, new: Labels) -> Missing:
    """Return the cells of the `new` tensor that have the labels of those that were `missing` in the `old` one.

    In a mode without labels they keep their indices. Cells that the new tensor lacks are dropped. A box that covered
    a whole mode still does, and any other may fall into several boxes.
    """
    old_modes = modes_named(old, new)
    old_boxes = missing.boxes.reshape(-1, len(old), 2)
    cells = missing.cells.reshape(len(old), -1)[old_modes]
    ranges_by_mode = []  # for each mode, and in it for each old box, the ranges of new indices
    for new_mode, old_mode in enumerate(old_modes):
        old_length = old.shape[old_mode]
        new_length = new.shape[new_mode]
        new_indices = _new_indices(old, old_mode, new, new_mode)
        if new_indices is None:
            cells[new_mode] = np.where(cells[new_mode] < new_length, cells[new_mode], UNMATCHED)
        else:
            cells[new_mode] = new_indices[cells[new_mode]]
        old_ranges = old_boxes[:, old_mode].tolist()
        new_ranges = [_moved_range(start, stop, new_indices, old_length, new_length) for start, stop in old_ranges]
        ranges_by_mode.append(new_ranges)

    boxes: list[tuple[tuple[int, int], ...]] = []
    for ranges_of_one_box in zip(*ranges_by_mode, strict=True):
        boxes.extend(product(*ranges_of_one_box))
    is_kept = (cells != UNMATCHED).all(axis=0)
    return Missing(cells[:, is_kept], boxes, unlisted=missing.unlisted, nan=missing.nan)


def _new_indices(old: Labels, old_mode: int, new: Labels, new_mode: int) -> Indices | None:
    """Return each old label's new index, or `UNMATCHED` if it has none. Return None if the mode goes by position."""
    if not old[old_mode] or old[old_mode] == new[new_mode]:
        return None
    indices = find_labels(old, old_mode, new, new_mode)
    if indices is None:
        raise InputError(f"the missing cells cannot follow labels of {old.names[old_mode]} that repeat; {_GIVE_AGAIN}")
    return indices


def _moved_range(
    start: int, stop: int, new_indices: Indices | None, old_length: int, new_length: int
) -> list[tuple[int, int]]:
    """Return the half-open ranges to which the old indices from `start` up to `stop` have gone."""
    # In a mode of length 1, a range is taken to mean that one index, and not the whole mode.
    if old_length > 1 and (start, stop) == (0, old_length):
        return [(0, new_length)]
    if new_indices is not None:
        return covering_ranges(new_indices[start:stop])
    return [(start, min(stop, new_length))] if start < new_length else []
