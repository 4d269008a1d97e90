"""The pass over the data that comes before any solver: trust nothing that was mapped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu import cells
from shmbridge.kernels.cpu.threads import Threads
from shmbridge.kernels.losses import Loss
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.factors import stack_shifts
from shmbridge.solvers.options import GAUSSIAN
from shmbridge.solvers.regions import Region, duplicate_error
from shmbridge.tensor.box import Box
from shmbridge.tensor.part import Part

_CHUNK = 1 << 16
_TAME = 2**20  # values of such sizes need no scaling, which spares the kernels a multiplication


@dataclass(frozen=True)
class Survey:
    """Sums are of the values times `scale`, a power of two that brings the largest within `_TAME` of 1."""

    used: NDArray[np.bool_]  # the rows of the stack that this proc's nonzeros touch
    solved: NDArray[np.bool_]  # those, or all where an empty slice need not be zero
    scale: float
    largest: float
    sum_of_squares: float
    sum_of_magnitudes: float
    sum: float


def check_contents(tensor: DistributedTensor) -> None:
    with Threads(default_threads(tensor.team)) as threads:
        survey(tensor, tensor.occupied, GAUSSIAN, threads)


def survey(
    tensor: DistributedTensor, window: Box, loss: Loss, threads: Threads, regions: Sequence[Region] = ()
) -> Survey:
    """Check indices, duplicates and values; if any proc finds a fault, all raise it.

    An unsorted part is checked by entering it in a table. A caller that needs those passes its `regions` to keep them.
    """
    used = np.zeros(sum(window.lengths), bool)
    shares = [share for share in tensor.shares if share.nnz]
    with tensor.team.together():
        for share in shares:
            _check_indices(share, used, stack_shifts(window, share.part.base), threads)
        for region in regions or (Region(share.cells, share) for share in tensor.shares):
            if region.share and region.share.part.sorted_by is None:
                region.table(stack_shifts(window, region.share.part.base))
        chunks = [
            share.part.entries(start, min(start + _CHUNK, share.entries[1]))
            for share in shares
            for start in range(*share.entries, _CHUNK)
        ]
        largest = max((_checked_magnitude(chunk, loss) for chunk in chunks), default=0.0)
    largest = max(tensor.team.gather_all(largest))
    if not largest:
        raise InputError("the tensor is all zeros, so there is nothing to fit")
    if tensor.zeros and not loss.domain.contains(np.zeros(1)).all():
        raise InputError(
            f"the {loss.name} loss needs every cell to be {loss.domain.description}, "
            f"but {tensor.zeros:,} cells are not listed, and so are 0; --missing unlisted takes them as unknown"
        )
    scale = 1.0 if 1 / _TAME <= largest <= _TAME else 2.0 ** -min(max(math.frexp(largest)[1], -1000), 1000)
    sums = np.zeros(3)
    for chunk in chunks:
        values = np.multiply(chunk.values, scale, dtype=np.float64)
        sums += values @ values, np.abs(values).sum(), values.sum()
    return Survey(used, used | tensor.has_unknowns, scale, largest * scale, *tensor.team.sum(sums).tolist())


def _check_indices(share: Share, used: NDArray[np.bool_], shifts: tuple[int, ...], threads: Threads) -> None:
    part = share.part
    order = part.sorted_by or tuple(range(len(shifts)))
    arguments = used, part.coords, shifts, part.box.starts, part.box.stops, order, part.sorted_by is not None
    for fault, position in threads.map(lambda span: cells.scan(*arguments, span), threads.spans(*share.entries, 16)):
        if fault == cells.OUTSIDE:
            raise InputError(f"expected coordinates inside the box {part.box}, found {part.coordinate(position)}")
        if fault == cells.DUPLICATE:
            raise duplicate_error(part, position)
        if fault == cells.OUT_OF_ORDER:
            found = f"{part.coordinate(position)} after {part.coordinate(position - 1)}"
            raise InputError(f"expected a part sorted by modes {order}, as its header says, found {found}")


def _checked_magnitude(chunk: Part, loss: Loss) -> float:
    largest = float(np.abs(chunk.values).max())
    finite = math.isfinite(largest)
    if not (good := loss.domain.contains(chunk.values) if finite else np.isfinite(chunk.values)).all():
        bad = int(good.argmin())
        need = f"the {loss.name} loss needs every value to be {loss.domain.description}"
        where = f"{chunk.coordinate(bad)}, counting from {chunk.base}"
        raise InputError(f"{need if finite else 'values must be finite'}, found {chunk.values[bad]:g} at {where}")
    return largest
