"""Put a tensor into shared memory, by copying it in with `publish`, or by filling it in place after `allocate`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmbridge import on_demand
from shmbridge.bridge.layout import MAX_GHOSTS
from shmbridge.bridge.parts import PartLayout
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.producer.dense_parts import dense_layout, fill_weights, own_boxes
from shmbridge.jobs.producer.distribute import Boxes
from shmbridge.jobs.producer.publication import Publication
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.settings import whole_number
from shmbridge.solvers.request.requests import checked_settings, takes_only_listed
from shmbridge.tensor import Box, DenseTensor, Fitted, Labels, Stored, Tensor
from shmbridge.tensor.boxes.box import checked_shape
from shmbridge.tensor.labels.labels import PerMode
from shmbridge.tensor.sparse import index_dtype


def publish(
    x: Any,
    parts: int | None = None,
    meta: PathLike | None = None,
    *,
    partition: str = "balanced",
    boxes: Boxes | None = None,
    index_type: DTypeLike | None = None,
    interleaved: bool = False,
    sorted_by: Iterable[int] | None = None,
    cell_weights: Any = None,
    comm: Any = None,
    init: Fitted | PathLike | None = None,
    **fit: Any,
) -> Publication:
    """Copy the tensor `x` into shared memory, and ask a consumer for its model.

    Return a Publication, whose `wait` gives the model. Close it afterwards, or use it in a ``with`` statement::

        with sb.publish(x, parts=4, meta="x.meta", rank=16) as shared:
            model = shared.wait()

    Args:
        x: A tensor of shmbridge, a numpy array, or an array of xarray, scipy, pydata/sparse or pyttb.
        parts: How many boxes to cut the tensor into. The default is one for each proc. A dense tensor is cut into
            equal slabs across its longest mode.
        meta: The path for the metadata file, which consumers attach to. By default it goes into /dev/shm.
        partition: How to cut a sparse tensor: "balanced" evens out the nonzeros, and "uniform" the widths.
        boxes: Your own boxes, each a half-open (start, stop) pair for each mode. They must not overlap, and must hold
            every nonzero of a sparse tensor, or every cell of a dense one.
        index_type, interleaved: How to store the coordinates, as for `allocate`.
        sorted_by: The modes to sort each part's nonzeros by, the slowest first. By default they keep the order of `x`.
        cell_weights: How many times each cell's loss counts, as an array or a sparse tensor like `x`. They replace any
            that `x` has. With several procs, each gives those of its own share.
        comm: An mpi4py communicator whose procs publish together. Each passes its share of the nonzeros as `x`, and
            the parts end up on the procs' own nodes.
        init, **fit: The model to start from and the settings of the fit, as for `decompose`.
    """
    shared = Publication(meta, comm)
    with shared.closing_on_error():
        shared.load(
            x,
            parts,
            partition=partition,
            boxes=boxes,
            index_type=index_type,
            interleaved=interleaved,
            sorted_by=sorted_by,
            cell_weights=cell_weights,
            only_listed=takes_only_listed(fit),
            dtype=checked_settings(fit).get("dtype", "float64"),
        )
        shared.ask(init=init, **fit)
    return shared


def allocate(
    shape: Iterable[int],
    boxes: Boxes,
    nnz: Sequence[int] | None = None,
    meta: PathLike | None = None,
    *,
    index_type: DTypeLike | None = None,
    value_type: DTypeLike = np.float64,
    base: int = 0,
    interleaved: bool = False,
    sorted_by: Iterable[int] | None = None,
    order: str | None = None,
    ghosts: int | Iterable[int] = 0,
    cell_weights: bool = False,
    buffers: int = 1,
    when_full: str = "wait",
    labels: Labels | PerMode | None = None,
    comm: Any = None,
) -> Publication:
    """Create an empty part in shared memory for each of the `boxes`, for you to fill in place.

    Return a Publication. Fill its `parts`, and then call its `ask`, `wait` or `push`. Close it afterwards, or use it in
    a ``with`` statement::

        with sb.allocate(shape, boxes, nnz=[1000, 2500], meta="x.meta") as shared:
            for part in shared.parts:
                simulate(part.box, part.coords, part.values)
            shared.ask(rank=16)
            model = shared.wait()

    Args:
        shape: The shape of the whole tensor, or of one step of a stream.
        boxes: The box of each part, as a half-open (start, stop) pair for each mode. Boxes must not overlap, and the
            cells outside them are zeros.
        nnz: The number of nonzeros in each part. Their coordinates must be distinct, and inside the part's box.
            Without `nnz`, the parts are dense.
        meta: The path for the metadata file, which consumers attach to. By default it goes into /dev/shm.
        index_type: int32, uint32, int64 or uint64. The default is int32 if that suffices.
        value_type: float64 or float32, whatever the `dtype` of the fit.
        base: The first index of every mode, for boxes and coordinates.
        interleaved: Whether to store coordinates as nnz x modes. A part's `coords` is still indexed as modes x nnz.
        sorted_by: A promise that the nonzeros will be sorted by these modes, the slowest first. Consumers verify it.
        order: The order of a dense part's cells in memory: "C", which is the default, or "F".
        ghosts: How many more cells a dense part's `padded` has on every side of its `values`. Give one number, or one
            for each mode. No consumer reads those cells.
        cell_weights: Whether each part has `cell_weights`, an array like its `values` that says how many times each
            entry's loss counts. They all start at 1.
        buffers: How many sets of parts to make. With several, you can fill one while a consumer reads another.
        when_full: What `push` does when no set is free: "wait" for the consumer, or "skip" the step. Skipping takes at
            least three buffers.
        labels: A list of labels or None for each mode, or a dict of those by the modes' names.
        comm: An mpi4py communicator whose procs publish together. Each passes its own boxes.
    """
    shared = Publication(meta, comm, buffers=buffers, when_full=when_full)
    with shared.closing_on_error():
        shape = checked_shape(shape)
        sort_modes = None if sorted_by is None else tuple(sorted_by)
        if not order:
            order = "C" if nnz is None else None
        if index_type is None:
            index_type = index_dtype(shape, base)
        ghost_widths = _ghost_widths(ghosts, len(shape))
        layout = PartLayout(index_type, value_type, base, interleaved, sort_modes, order, ghost_widths)
        shared.reallocate(shape, boxes, nnz, layout, labels=labels, cell_weights=cell_weights)
    return shared


def _ghost_widths(ghosts: int | Iterable[int], mode_count: int) -> tuple[int, ...]:
    """Return the checked width of the ghosts in each mode. A single number stands for all modes."""
    widths = ghosts if isinstance(ghosts, Iterable) else [ghosts] * mode_count
    return tuple(whole_number(0, MAX_GHOSTS).check("ghosts", width) for width in widths)


def load_for_own_consumers(
    shared: Publication, x: Tensor, procs: int, partition: str, options: Options
) -> Stored | None:
    """Put `x` into `shared` for the consumers that this process launches, as one part for each of so many `procs`.

    If `x` is a dense tensor that is still in its file, the parts get only its cell weights, and this returns that file
    for the consumers to read. Otherwise it returns None.
    """
    if isinstance(x, DenseTensor) and x.stored:
        layout = dense_layout(x, options.dtype)
        empty_box = Box([(0, 0)] * len(x.shape))  # A stream reads a few steps at a time, so it needs no parts.
        boxes = [empty_box] if options.method.reads_steps else own_boxes(x, shared.team, procs, None)
        shared.reallocate(x.shape, boxes, None, layout, labels=x.labels)
        fill_weights(shared.parts, x)
        return x.stored
    sort_modes = None
    if options.method.walks_nonzeros and options.device == "cpu" and not x.is_dense:
        # The nonzeros are copied anyway, so they may as well be put in the order that makes the fit fastest.
        sort_modes = on_demand.plan.best_order(DistributedTensor.alone(x), options.rank, options.loss.is_least_squares)
    shared.load(x, procs, partition=partition, sorted_by=sort_modes, dtype=options.dtype)
    return None
