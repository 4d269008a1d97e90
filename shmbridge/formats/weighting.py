"""Give a tensor the weights that a user passes as ``cell_weights=``, in an array or in another tensor."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.reader import Procs, together
from shmbridge.limits import require_room
from shmbridge.tensor import Box, Coords, DenseTensor, Labels, Missing, Shape, SparseTensor, Tensor
from shmbridge.tensor.cell_weights import as_cell_weights, check_cell_weights, check_spreads_over, means_no_weights
from shmbridge.tensor.labels.labels import default_names, printable
from shmbridge.tensor.missing import Marked, Unlisted

log = logging.getLogger(__name__)

BYTES_PER_INDEX = 40  # of a cell that becomes an entry, while it is listed and sorted


def with_cell_weights(x: Tensor, given: Any, only_listed: bool = False, team: Procs | None = None) -> Tensor:
    """Return `x` with the `given` weights in place of any that it has. None keeps those, and "none" drops them.

    A zero of a sparse tensor that gets a weight becomes a stored zero. That is not so if the fit takes `only_listed`
    cells, or the tensor itself says that the others are unknown, since storing it would make it known.

    With a `team`, the call is collective. Each proc has a share of a sparse `x`, and all of the weights.
    """
    if given is None:
        return x
    if means_no_weights(given):
        return x.with_cell_weights(None)
    with together(team):
        weights = _as_weights_of(x, given)
        if isinstance(x, DenseTensor):
            return x.with_cell_weights(_as_array(weights, x.shape))
    if not (only_listed or x.unlisted == Unlisted.UNKNOWN):
        x = _with_zeros_stored(x, weights, team)
    with together(team):
        return x.with_cell_weights(_at(weights, x.coords, x.shape))


def _as_weights_of(x: Tensor, given: Any) -> Tensor:
    """Return the weights as a tensor, and refuse one whose cells are not those of `x`."""
    try:
        weights = as_tensor(given)
    except InputError as error:
        raise InputError(f"`cell_weights` takes an array or a sparse tensor like the data: {error}") from None
    if isinstance(weights, DenseTensor):
        weights = _with_modes_of(x.labels, weights)
    own = weights.shape
    if not weights.is_dense and len(own) == len(x.shape):  # A list of cells ends at its last one, which may be early.
        own = tuple(map(max, own, x.shape))
    check_spreads_over(own, x.shape)
    if not weights.is_dense:  # A bad weight is refused even if its cell turns out not to need one.
        check_cell_weights(weights.values)
    if not (weights.labels.are_plain or x.labels.are_plain):
        _check_same_labels(weights.labels, x.labels)
    return weights


def _with_modes_of(data: Labels, weights: DenseTensor) -> DenseTensor:
    """Give named `weights` the modes of the `data`, in their order, as area(lat, lon) needs for sst(time, lat, lon)."""
    texts = weights.labels.by_name()
    is_named = weights.labels.names != default_names(len(weights.shape))
    if not (is_named and texts.keys() <= set(data.names)):
        return weights
    own_modes = [weights.labels.names.index(name) for name in data.names if name in texts]
    new_modes = [mode for mode, name in enumerate(data.names) if name not in texts]
    array = np.expand_dims(weights.array.transpose(own_modes), new_modes)
    return DenseTensor(array, {name: texts.get(name) for name in data.names}, nan_is_missing=weights.nan_is_missing)


def _check_same_labels(of_weights: Labels, of_data: Labels) -> None:
    if of_weights.names != of_data.names:
        found, expected = (printable(", ".join(labels.names)) for labels in (of_weights, of_data))
        raise InputError(f"the cell weights have the modes {found}, but the tensor has {expected}")
    for name, own, theirs in zip(of_data.names, of_weights, of_data, strict=True):
        if own and theirs and own != theirs:
            raise InputError(f"the cell weights and the tensor have different labels for {printable(name)}")


def _as_array(weights: Tensor, shape: Shape) -> NDArray[Any]:
    """Return an array that broadcasts to the `shape`, with 1 wherever the `weights` have none."""
    if isinstance(weights, SparseTensor):
        require_room(Box.whole(shape).cells * weights.values.itemsize, "a weight for each cell")
        array = np.ones(shape, weights.values.dtype)
        array[tuple(weights.coords)] = weights.values
    else:
        array = np.where(np.isnan(weights.array), 1, weights.array) if weights.has_unknown else weights.array
    return as_cell_weights(array)


def _weighted_cells(weights: Tensor, shape: Shape) -> Coords:
    """Return the cells whose weights are not 1, as modes x count."""
    if isinstance(weights, SparseTensor):
        return np.asarray(weights.coords[:, weights.values != 1], np.int64)
    differs = _as_array(weights, shape) != 1
    count = np.count_nonzero(differs) * (Box.whole(shape).cells // differs.size)
    require_room(BYTES_PER_INDEX * len(shape) * count, f"listing the {count:,} cells that have weights")
    return np.array(np.nonzero(np.broadcast_to(differs, shape)))


def _with_zeros_stored(x: SparseTensor, weights: Tensor, team: Procs | None) -> SparseTensor:
    """Return `x` with an entry for each of its zeros whose weight is not 1. In a `team`, proc 0 gets those."""
    with together(team):
        cells = _weighted_cells(weights, x.shape)
        is_taken = _are_among(cells, x.coords, x.shape) | _are_among(cells, x.missing_cells, x.shape)
    if team:
        is_taken = team.sum(is_taken.astype(float)) > 0
    new = cells[:, ~is_taken]
    if not new.size or (team and team.proc):
        return x
    if x.unlisted == Unlisted.IN_DOUBT:  # Storing them would settle that doubt unasked.
        log.warning("left out the weights of %s unlisted cell(s), which may not be zeros", f"{new.shape[1]:,}")
        return x
    values = np.append(x.values, np.zeros(new.shape[1], x.values.dtype))
    return SparseTensor(np.hstack([x.coords, new]), values, x.shape, x.labels, missing_cells=x.missing_cells)


def _at(weights: Tensor, cells: Coords, shape: Shape) -> NDArray[Any]:
    """Return the weight of each of the `cells` of a tensor that has this `shape`."""
    if isinstance(weights, DenseTensor):
        return np.asarray(np.broadcast_to(_as_array(weights, shape), shape)[tuple(cells)])
    if np.array_equal(weights.coords, cells):
        return weights.values
    found = np.ones(cells.shape[1], weights.values.dtype)
    is_listed = _are_among(cells, weights.coords, shape)
    found[is_listed] = weights[tuple(cells[:, is_listed])]
    return found


def _are_among(cells: Coords, others: Coords, shape: Shape) -> NDArray[np.bool_]:
    """Mark the `cells` that are also among the `others`."""
    if np.array_equal(others, cells):  # as is usual, and quick to tell
        return np.ones(cells.shape[1], bool)
    return Marked(Missing(others), shape).contains(cells)
