"""Check a tensor and sum its values, before any solver runs. Nothing that was mapped from a producer is trusted."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.nonzeros import cells
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads, require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.solvers.core.regions import Region, duplicate_error
from shmbridge.tensor import DensePart, Mask, Matrix
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.losses import GAUSSIAN, REAL, Loss
from shmbridge.tensor.part import Run

_TAME = 2**20  # Values within this factor of 1 need no scaling, which spares the kernels a multiplication.
_MOST_EXPONENT = 1000  # of a scale, so that both the scale and its inverse are normal floats


class Sums(NamedTuple):
    """Sums describe the values times `scale`, a power of two that brings the largest magnitude near 1.

    In each sum, a value counts as many times as its cell's weight says.
    """

    scale: float
    largest: float
    sum_of_squares: float
    sum_of_magnitudes: float
    sum: float


@dataclass(frozen=True)
class Survey:
    """A Survey says which factor rows the data need, and has all the fields of their `Sums`."""

    used: NDArray[np.bool_]  # the rows of the stack that this proc's nonzeros touch
    solved: NDArray[np.bool_]  # the same, or all rows if that of an empty slice need not be zero
    scale: float
    largest: float
    sum_of_squares: float
    sum_of_magnitudes: float
    sum: float


class ValueSums(NamedTuple):
    """ValueSums are the sums and the largest magnitude of some entries' values."""

    largest: float  # magnitude
    sum_of_squares: float
    sum_of_magnitudes: float
    sum: float

    @property
    def sums(self) -> Matrix:
        """Return the three sums as an array, to add up over procs."""
        return np.array([self.sum_of_squares, self.sum_of_magnitudes, self.sum])


def check_contents(tensor: DistributedTensor, loss: Loss = GAUSSIAN, threads: Threads | None = None) -> None:
    """Check indices, duplicates and values, as `survey` does, but fill no memory for unused rows. Collective."""
    with nullcontext(threads) if threads else Threads(default_threads(tensor.team)) as working:
        check_indices(tensor, working)
        sums_of(tensor, loss, working)


def check_indices(tensor: DistributedTensor, threads: Threads) -> None:
    """Check indices and duplicates alone. Collective."""
    layout = Layout(tensor.occupied)
    require_memory(tensor.team, layout.count, f"checking a {format_shape(tensor.shape)} tensor")
    _used_rows(tensor, layout, threads)


def survey(
    tensor: DistributedTensor, layout: Layout, loss: Loss, threads: Threads, regions: Sequence[Region] = ()
) -> Survey:
    """Check indices, duplicates and values; if any proc finds a fault, all raise it.

    An unsorted part is checked by entering it in a table. A caller that needs those passes its `regions` to keep them.
    """
    used = _used_rows(tensor, layout, threads, regions)
    return Survey(used, used | tensor.needs_every_row, *sums_of(tensor, loss, threads))


def _used_rows(
    tensor: DistributedTensor, layout: Layout, threads: Threads, regions: Sequence[Region] = ()
) -> NDArray[np.bool_]:
    """Check indices and duplicates, and mark the rows of the stack that this proc's nonzeros touch. Collective."""
    used = np.zeros(layout.count, bool)
    with tensor.team.together():
        for share in tensor.mttkrp_shares:
            _check_indices(share, used, layout.shifts(share.part.base), threads)
        for region in regions or (Region(share.cells, share) for share in tensor.shares):
            if region.share and region.share.part.sorted_by is None:
                region.table(layout.shifts(region.share.part.base))
        for block in tensor.blocks:
            for first, (start, stop) in zip(layout.shifts(0), block.box, strict=True):
                used[first + start : first + stop] = True
    return used


def sums_of(tensor: DistributedTensor, loss: Loss, threads: Threads, may_be_zeros: bool = False) -> Sums:
    """Check the values, and return their sums over all procs. Collective."""
    with tensor.team.together():
        own = tally(tensor, loss, 1.0, threads)
    largest = max(tensor.team.gather_all(own.largest))
    if not (largest or may_be_zeros):
        raise InputError("the tensor is all zeros, so there is nothing to fit")
    if tensor.unstored_count and not loss.domain.contains(np.zeros(1)).all():
        raise InputError(
            f"the {loss.name} loss needs every cell to be {loss.domain.description}, "
            f"but {tensor.unstored_count:,} cells are not listed, and so are 0; "
            "`missing='unlisted'` takes them as unknown"
        )
    scale = scale_for(largest)
    if scale != 1:
        own = tally(tensor, loss, scale, threads)
    return Sums(scale, largest * scale, *tensor.team.sum(own.sums).tolist())


def scale_for(largest: float) -> float:
    """Return the power of two that brings the `largest` magnitude near 1, or 1 if it is near enough."""
    if 1 / _TAME <= largest <= _TAME:
        return 1.0
    _, exponent = math.frexp(largest)
    return 2.0 ** -min(max(exponent, -_MOST_EXPONENT), _MOST_EXPONENT)


def tally(tensor: DistributedTensor, loss: Loss, scale: float, threads: Threads, hints: bool = True) -> ValueSums:
    """Check this proc's values, and return their largest magnitude as it is, and their sums times `scale`.

    With `hints`, the error for a NaN names the setting for missing cells.
    """

    def of_run(run: Run) -> ValueSums:
        values = run.values.astype(np.float64, copy=False)
        lowest, highest = float(values.min()), float(values.max())
        if not (math.isfinite(lowest) and math.isfinite(highest)) or loss.domain is not REAL:
            _check_values(run, loss, tensor.mask, hints)
        if scale != 1:
            values = values * scale
        with np.errstate(all="ignore"):  # sums that overflow are taken again with a scale
            weighted = run.weighted(values)
            total = float(weighted.sum())
            absolute_total = total if lowest >= 0 else float(np.abs(weighted).sum())
            return ValueSums(max(highest, -lowest), float(weighted @ values), absolute_total, total)

    by_run = np.array([ValueSums(0.0, 0.0, 0.0, 0.0), *threads.map_in_runs(of_run, tensor.runs(), 2**18)])
    with np.errstate(all="ignore"):
        return ValueSums(float(by_run[:, 0].max()), *by_run[:, 1:].sum(axis=0).tolist())


def _check_indices(share: Share, used: NDArray[np.bool_], shifts: tuple[int, ...], threads: Threads) -> None:
    """Refuse indices outside the box, and in a sorted part any duplicates or disorder. Mark the rows in `used`."""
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


def _check_values(run: Run, loss: Loss, mask: Mask | None, hints: bool) -> None:
    """Refuse a value that is not finite, or else one outside the loss's domain, unless the mask hides it."""
    is_finite = np.isfinite(run.values)
    are_finite = is_finite.all()
    is_good = loss.domain.contains(run.values) if are_finite else is_finite
    if is_good.all():
        return
    if mask:  # a dense block has zeros in its hidden cells
        is_good = is_good | mask.hides(run.coords - run.base)
        if is_good.all():
            return
    bad = int(is_good.argmin())
    found = f"found {run.values[bad]:g} at {tuple(run.coords[:, bad].tolist())}, counting from {run.base}"
    if are_finite:
        raise InputError(f"the {loss.name} loss needs every value to be {loss.domain.description}, {found}")
    if hints and isinstance(run.part, DensePart) and np.isnan(run.values[bad]):
        found += "; `missing='nan'` takes such cells as unknown"
    raise InputError(f"values must be finite, {found}")
