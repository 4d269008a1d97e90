"""Take the wholly unknown slices out of a table's tensor, for the fits that cannot leave out missing cells."""

import logging
import math

import numpy as np

from shmbridge.tensor import Labels, SparseTensor, Tensor
from shmbridge.tensor.sparse import distinct

log = logging.getLogger(__name__)


def without_unknown_slices(x: Tensor) -> Tensor:
    """Return `x` without the labels whose cells are all missing, if that leaves no missing cell. Otherwise return `x`.

    Such slices take no part in a fit, so a method that needs every cell to be known can fit the rest.
    """
    if not (isinstance(x, SparseTensor) and x.missing_cells.size and all(x.labels)):
        return x
    missing = distinct(x.missing_cells, x.shape)
    cells = math.prod(x.shape)
    are_known = []
    for listed, indices, length in zip(x.coords, missing, x.shape, strict=True):
        is_known = np.bincount(indices, minlength=length) < cells // length
        is_known[listed] = True
        are_known.append(is_known)
    shape = tuple(int(is_known.sum()) for is_known in are_known)
    if cells - math.prod(shape) < missing.shape[1]:
        return x

    log.warning("left out %s label(s) that have no value at all", f"{sum(x.shape) - sum(shape):,}")
    texts = {}
    coords = np.empty_like(x.coords)
    for mode, (name, is_known) in enumerate(zip(x.labels.names, are_known, strict=True)):
        texts[name] = [x.labels.text(mode, index) for index in np.flatnonzero(is_known).tolist()]
        coords[mode] = (np.cumsum(is_known) - 1)[x.coords[mode]]
    labels = Labels(shape, texts, x.labels.base, x.labels.timekeeping)
    return SparseTensor(coords, x.values, shape, labels, unlisted=x.unlisted, cell_weights=x.cell_weights)
