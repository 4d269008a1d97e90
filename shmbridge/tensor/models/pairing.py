"""Other data beside a model: modes are paired by name, and indices by label."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.dense import DenseTensor, Tensor
from shmbridge.tensor.labels.labels import Labels, printable
from shmbridge.tensor.missing import Coords, Missing
from shmbridge.tensor.models.alignment import NEW, keys_of, modes_named, runs_at
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted
from shmbridge.tensor.sparse import SparseTensor

Indices = NDArray[np.intp]
F = TypeVar("F", bound=Fitted)


class Pairing(NamedTuple):
    """Each list has the model's modes in order."""

    modes: list[int]  # of the data
    rows: list[Indices]  # the model's for each of the data's indices, or `NEW`

    @classmethod
    def of(cls, ours: Labels, theirs: Labels, is_sparse: bool, free: int | None = None) -> "Pairing":
        """The `free` mode is not paired: all of its indices stay."""
        if len(ours) != len(theirs):
            raise InputError(
                f"the model has shape {format_shape(ours.shape)}, but the tensor has {format_shape(theirs.shape)}"
            )
        modes = np.argsort(modes_named(ours, theirs)).tolist()
        rows = [
            np.arange(theirs.shape[place]) if mode == free else _rows(ours, mode, theirs, place, is_sparse)
            for mode, place in enumerate(modes)
        ]
        return cls(modes, rows)

    def unseen(self, names: Sequence[str]) -> dict[str, int]:
        """How many of the data's labels the model lacks, in the modes that have such."""
        counts = (int(np.count_nonzero(rows == NEW)) for rows in self.rows)
        return {name: count for name, count in zip(names, counts, strict=True) if count}

    @property
    def shared(self) -> list[Indices]:
        """The model's rows that the data have, in the data's order."""
        return [rows[rows != NEW] for rows in self.rows]

    def narrowed(self) -> "Pairing":
        """For a model that has only the `shared` rows."""
        return self._replace(rows=[np.where(rows == NEW, NEW, np.cumsum(rows != NEW) - 1) for rows in self.rows])

    def tensor(self, x: Tensor, labels: Labels) -> Tensor:
        """Without what is unseen. A dense one needs a pairing that was `narrowed`."""
        if isinstance(x, SparseTensor):
            coords, is_seen = self._cells(x.coords)
            missing_cells = self._cells(x.missing_cells)[0]
            return SparseTensor(
                coords, x.values[is_seen], labels.shape, labels, missing_cells=missing_cells, unlisted=x.unlisted
            )
        array = x.array.transpose(self.modes)
        for mode, rows in enumerate(self.rows):
            array = array.compress(rows != NEW, axis=mode) if (rows == NEW).any() else array
        return DenseTensor(array, labels)

    def missing(self, missing: Missing) -> Missing:
        boxes = [
            box
            for old in missing.boxes.tolist()
            for box in product(*(runs_at(rows[slice(*old[place])]) for place, rows in zip(*self, strict=True)))
        ]
        cells = self._cells(missing.cells.reshape(len(self.modes), -1))[0]
        return Missing(cells, boxes, unlisted=missing.unlisted, nan=missing.nan)

    def _cells(self, coords: Coords) -> tuple[Coords, NDArray[np.bool_]]:
        moved = np.array([rows[coords[place]] for place, rows in zip(*self, strict=True)])
        is_seen = (moved != NEW).all(axis=0)
        return moved[:, is_seen], is_seen


def _rows(ours: Labels, mode: int, theirs: Labels, place: int, is_sparse: bool) -> Indices:
    name, length, count = printable(ours.names[mode]), ours.shape[mode], theirs.shape[place]
    if not (ours[mode] and theirs[place]) or ours[mode] == theirs[place]:
        may_differ = is_sparse and not theirs[place] and (count < length or not ours[mode])  # it ends with its data
        if count != length and not may_differ:
            raise InputError(
                f"{name} has {length:,} indices in the model and {count:,} in the tensor, "
                "and no labels in both to pair them by"
            )
        return np.where(np.arange(count) < length, np.arange(count), NEW)
    known, wanted = {key: row for row, key in enumerate(keys_of(ours, mode))}, keys_of(theirs, place)
    if len(known) < length or len(set(wanted)) < count:
        raise InputError(f"the labels of {name} repeat, so they cannot be paired")
    as_typed = {text: row for row, text in enumerate(ours[mode] or ())}
    rows = np.array(
        [as_typed.get(text, known.get(key, NEW)) for text, key in zip(theirs[place] or (), wanted, strict=True)]
    )
    if (rows == NEW).all():
        found = f"the model has {ours.text(mode, 0)!r:.40}, and the tensor {theirs.text(place, 0)!r:.40}"
        raise InputError(f"the model and the tensor have different labels for {name}, with none in common: {found}")
    return rows


def with_rows(model: F, rows: Sequence[Indices]) -> F:
    """Return the model of some of its slices, with its report, and their variances, offsets and sizes."""
    if all(np.array_equal(some, np.arange(length)) for some, length in zip(rows, model.shape, strict=True)):
        return model
    result, labels = model.with_factors([f[some] for f, some in zip(model.factors, rows, strict=True)]), model.labels
    if isinstance(model, Model) and isinstance(result, Model):
        result.variances = tuple(each[some] for each, some in zip(model.variances, rows, strict=False))
        if model.offsets is not None:
            fibers = [[0] if mode == model.centred_mode else some for mode, some in enumerate(rows)]
            result.offsets = model.offsets[np.ix_(*fibers)]
    if scale := model.scale:
        result.report["scale"] = scale._replace(sizes=scale.sizes[rows[scale.mode]]).as_data()
    texts = [[labels.text(mode, row) for row in some.tolist()] for mode, some in enumerate(rows)]
    result.labels = Labels(result.shape, dict(zip(labels.names, texts, strict=True)), timekeeping=labels.timekeeping)
    return result
