"""Pair new data with a model: their modes by name, and their indices by label."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.dense import DenseTensor, Tensor
from shmbridge.tensor.labels.labels import Labels, printable
from shmbridge.tensor.missing import Coords, Missing
from shmbridge.tensor.models.alignment import UNMATCHED, Indices, covering_ranges, find_labels, modes_named
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted
from shmbridge.tensor.sparse import SparseTensor

F = TypeVar("F", bound=Fitted)


class Pairing(NamedTuple):
    """A Pairing maps the cells of some data to those of a model. Both lists have an item for each mode of the model."""

    modes: list[int]  # The data's mode that goes with this mode of the model.
    rows: list[Indices]  # The model's row for each index of that mode, or `UNMATCHED` for a label that it has not seen.

    @classmethod
    def of(cls, model: Labels, data: Labels, is_sparse: bool, free: int | None = None) -> "Pairing":
        """Return the pairing of a `model`'s labels with those of the `data`, or refuse them.

        In the model's mode `free`, whose rows are to be fitted anew, the data's indices stay as they are.
        """
        if len(model) != len(data):
            raise InputError(
                f"the model has shape {format_shape(model.shape)}, but the tensor has {format_shape(data.shape)}"
            )
        data_modes = np.argsort(modes_named(model, data)).tolist()  # argsort inverts the permutation
        rows = []
        for model_mode, data_mode in enumerate(data_modes):
            if model_mode == free:
                rows.append(np.arange(data.shape[data_mode]))
            elif model[model_mode] and data[data_mode] and model[model_mode] != data[data_mode]:
                rows.append(_rows_by_label(model, model_mode, data, data_mode))
            else:
                rows.append(_rows_by_position(model, model_mode, data, data_mode, is_sparse))
        return cls(data_modes, rows)

    def unseen(self, names: Sequence[str]) -> dict[str, int]:
        """Count the data's labels that the model lacks, under the `names` of its modes. Leave out counts of 0."""
        counts = (int(np.count_nonzero(rows == UNMATCHED)) for rows in self.rows)
        return {name: count for name, count in zip(names, counts, strict=True) if count}

    @property
    def shared(self) -> list[Indices]:
        """Return, for each mode, the model's rows whose labels the data have too, in the data's order."""
        return [rows[rows != UNMATCHED] for rows in self.rows]

    def on_shared_rows(self) -> "Pairing":
        """Return the pairing of the same data with a model that has only the `shared` rows."""
        renumbered = []
        for rows in self.rows:
            is_shared = rows != UNMATCHED
            renumbered.append(np.where(is_shared, np.cumsum(is_shared) - 1, UNMATCHED))
        return self._replace(rows=renumbered)

    def tensor(self, x: Tensor, labels: Labels) -> Tensor:
        """Return the data `x` with the model's modes and indices and these `labels`, without cells at unseen labels.

        A dense tensor keeps the order of its indices, so it needs a pairing from `on_shared_rows`.
        """
        if isinstance(x, SparseTensor):
            coords, is_seen = self._model_cells(x.coords)
            missing_cells, _ = self._model_cells(x.missing_cells)
            weights = None if x.cell_weights is None else x.cell_weights[is_seen]
            return SparseTensor(
                coords,
                x.values[is_seen],
                labels.shape,
                labels,
                missing_cells=missing_cells,
                unlisted=x.unlisted,
                cell_weights=weights,
            )
        weights = None if x.cell_weights is None else self._on_seen_cells(x.cell_weights)
        return DenseTensor(self._on_seen_cells(x.array), labels, cell_weights=weights)

    def _on_seen_cells(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an `array` like the dense data, with the model's order of modes and without the unseen labels."""
        array = array.transpose(self.modes)
        for mode, rows in enumerate(self.rows):
            is_seen = rows != UNMATCHED
            if not is_seen.all():  # `compress` always copies
                array = array.compress(is_seen, axis=mode)
        return array

    def missing(self, missing: Missing) -> Missing:
        """Return the data's `missing` cells with the model's modes and indices. A box may fall into several."""
        boxes: list[tuple[tuple[int, int], ...]] = []
        for data_box in missing.boxes.tolist():
            ranges_by_mode = []
            for data_mode, rows in zip(self.modes, self.rows, strict=True):
                start, stop = data_box[data_mode]
                ranges_by_mode.append(covering_ranges(rows[start:stop]))
            boxes.extend(product(*ranges_by_mode))
        cells, _ = self._model_cells(missing.cells.reshape(len(self.modes), -1))
        return Missing(cells, boxes, unlisted=missing.unlisted, nan=missing.nan)

    def _model_cells(self, coords: Coords) -> tuple[Coords, NDArray[np.bool_] | slice]:
        """Return the model's coordinates for those of the data's cells that it has, and an index that picks those."""
        keeps_modes = self.modes == sorted(self.modes)
        if keeps_modes and all(np.array_equal(rows, np.arange(rows.size)) for rows in self.rows):
            return coords, slice(None)
        mapped = np.array([rows[coords[data_mode]] for data_mode, rows in zip(self.modes, self.rows, strict=True)])
        is_seen = (mapped != UNMATCHED).all(axis=0)
        return mapped.compress(is_seen, axis=1), is_seen


def _rows_by_position(model: Labels, model_mode: int, data: Labels, data_mode: int, is_sparse: bool) -> Indices:
    """Pair each of the data's indices with the model's row of the same number. Refuse lengths that should agree."""
    model_length = model.shape[model_mode]
    data_length = data.shape[data_mode]
    # Without labels, a sparse tensor's mode just ends at its last nonzero. It may be shorter than the model's for
    # that reason, and longer if the model's has no labels either.
    ends_at_last_nonzero = is_sparse and not data[data_mode]
    may_differ = ends_at_last_nonzero and (data_length < model_length or not model[model_mode])
    if data_length != model_length and not may_differ:
        name = printable(model.names[model_mode])
        raise InputError(
            f"{name} has {model_length:,} indices in the model and {data_length:,} in the tensor, "
            "and no labels in both to pair them by"
        )
    indices = np.arange(data_length)
    return np.where(indices < model_length, indices, UNMATCHED)


def _rows_by_label(model: Labels, model_mode: int, data: Labels, data_mode: int) -> Indices:
    """Pair each of the data's indices with the model's row of the same label. Refuse modes that have none in common."""
    name = printable(model.names[model_mode])
    rows = find_labels(data, data_mode, model, model_mode)
    if rows is None:
        raise InputError(f"the labels of {name} repeat, so they cannot be paired")
    if (rows == UNMATCHED).all():
        found = f"the model has {model.text(model_mode, 0)!r:.40}, and the tensor {data.text(data_mode, 0)!r:.40}"
        raise InputError(f"the model and the tensor have different labels for {name}, with none in common: {found}")
    return rows


def with_rows(model: F, rows: Sequence[Indices]) -> F:
    """Return a model of only these `rows` of each factor, with their labels, variances, noise, offsets and scale."""
    if all(np.array_equal(kept, np.arange(length)) for kept, length in zip(rows, model.shape, strict=True)):
        return model
    result = model.with_factors([factor[kept] for factor, kept in zip(model.factors, rows, strict=True)])
    if isinstance(model, Model) and isinstance(result, Model):
        result.variances = tuple(matrix[rows[mode]] for mode, matrix in enumerate(model.variances))
        result.slice_noise = tuple(vector[rows[mode]] for mode, vector in enumerate(model.slice_noise))
        if model.offsets is not None:
            fibers = [[0] if mode == model.centred_mode else kept for mode, kept in enumerate(rows)]
            result.offsets = model.offsets[np.ix_(*fibers)]
    if scale := model.scale:
        result.report["scale"] = scale._replace(sizes=scale.sizes[rows[scale.mode]]).as_data()
    labels = model.labels
    texts = {}
    for mode, name in enumerate(labels.names):
        texts[name] = [labels.text(mode, row) for row in rows[mode].tolist()]
    result.labels = Labels(result.shape, texts, timekeeping=labels.timekeeping)
    return result
