"""The pass over the data that comes before any solver: trust nothing that was mapped."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu import cells
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads, require_memory
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.core.factors.layout import Layout
from shmbridge.solvers.core.regions import Region, duplicate_error
from shmbridge.tensor import DensePart, Mask, Matrix
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.losses import GAUSSIAN, REAL, Loss
from shmbridge.tensor.part import Run

_TAME = 2**20  # values of such sizes need no scaling, which spares the kernels a multiplication


class Sums(NamedTuple):
    """The last fields of a `Survey`."""

    scale: float
    largest: float
    sum_of_squares: float
    sum_of_magnitudes: float
    sum: float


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


def check_contents(tensor: DistributedTensor, loss: Loss = GAUSSIAN, threads: Threads | None = None) -> None:
    """Check indices, duplicates and values, as `survey` does, but fill no memory for unused rows. Collective."""
    layout = Layout(tensor.occupied)
    require_memory(tensor.team, layout.count, f"checking a {format_shape(tensor.shape)} tensor")
    with nullcontext(threads) if threads else Threads(default_threads(tensor.team)) as working:
        _used_rows(tensor, layout, working)
        sums_of(tensor, loss, working)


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
        for share in tensor.walked:
            _check_indices(share, used, layout.shifts(share.part.base), threads)
        for region in regions or (Region(share.cells, share) for share in tensor.shares):
            if region.share and region.share.part.sorted_by is None:
                region.table(layout.shifts(region.share.part.base))
        for block in tensor.blocks:
            for first, (start, stop) in zip(layout.shifts(0), block.box, strict=True):
                used[first + start : first + stop] = True
    return used


def sums_of(tensor: DistributedTensor, loss: Loss, threads: Threads, may_be_zeros: bool = False) -> Sums:
    """Check the values too."""
    with tensor.team.together():
        own = tally(tensor, loss, 1.0, threads)
    largest = max(tensor.team.gather_all(float(own[:, 0].max())))
    if not (largest or may_be_zeros):
        raise InputError("the tensor is all zeros, so there is nothing to fit")
    if tensor.zeros and not loss.domain.contains(np.zeros(1)).all():
        raise InputError(
            f"the {loss.name} loss needs every cell to be {loss.domain.description}, "
            f"but {tensor.zeros:,} cells are not listed, and so are 0; `missing='unlisted'` takes them as unknown"
        )
    scale = scale_for(largest)
    own = own if scale == 1 else tally(tensor, loss, scale, threads)
    return Sums(scale, largest * scale, *tensor.team.sum(own[:, 1:].sum(0)).tolist())


def scale_for(largest: float) -> float:
    return 1.0 if 1 / _TAME <= largest <= _TAME else 2.0 ** -min(max(math.frexp(largest)[1], -1000), 1000)


def tally(tensor: DistributedTensor, loss: Loss, scale: float, threads: Threads, hints: bool = True) -> Matrix:
    """A row for each run of this proc's entries: its largest magnitude, and its sums as in `Survey`.

    An error `hints` at the setting for missing cells.
    """

    def of_run(run: Run) -> list[Any]:
        values = run.values.astype(np.float64, copy=False)
        lowest, highest = float(values.min()), float(values.max())
        if not (math.isfinite(lowest) and math.isfinite(highest)) or loss.domain is not REAL:
            _check_values(run, loss, tensor.mask, hints)
        values = values if scale == 1 else values * scale
        with np.errstate(all="ignore"):  # then they are tallied again, scaled
            total = values.sum()
            return [max(highest, -lowest), values @ values, total if lowest >= 0 else np.abs(values).sum(), total]

    runs = tensor.runs()
    spans = threads.spans(0, len(runs), 2**18)
    tallies = threads.map(lambda span: [of_run(run) for run in runs[slice(*span)]], spans)
    return np.array([[0.0] * 4, *chain.from_iterable(tallies)])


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


def _check_values(chunk: Run, loss: Loss, mask: Mask | None, hints: bool) -> None:
    finite = (good := np.isfinite(chunk.values)).all()
    if (good := loss.domain.contains(chunk.values) if finite else good).all():
        return
    if mask and (good := good | mask.hides(chunk.coords - chunk.base)).all():  # a dense block has zeros there
        return
    bad = int(good.argmin())
    hint = "; for CP, `missing='nan'` takes such cells as unknown" * (hints and isinstance(chunk.part, DensePart))
    found = f"found {chunk.values[bad]:g} at {tuple(chunk.coords[:, bad].tolist())}, counting from {chunk.base}"
    if not finite:
        raise InputError(f"values must be finite, {found}{hint if np.isnan(chunk.values[bad]) else ''}")
    raise InputError(f"the {loss.name} loss needs every value to be {loss.domain.description}, {found}")
