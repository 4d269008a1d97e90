"""The two ways to put a tensor into shared memory: copy it in, or fill it in place."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmbridge import on_demand
from shmbridge.bridge.layout import MAX_GHOSTS
from shmbridge.bridge.parts import PartLayout
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.producer.dense_parts import own_boxes
from shmbridge.jobs.producer.distribute import Boxes
from shmbridge.jobs.producer.publication import Publication
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.settings import whole_number
from shmbridge.solvers.request.requests import checked_settings
from shmbridge.tensor import DenseTensor, Fitted, Labels, Stored, Tensor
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
    comm: Any = None,
    init: Fitted | PathLike | None = None,
    **fit: Any,
) -> Publication:
    """Copy `x` into shared memory, cut into `parts` boxes or into the caller's `boxes`, and raise READY.

    `init` and `fit` say what fit is wanted, as for `decompose`; the layout is as for `allocate`, and the parts are
    sorted as `sorted_by` says, by default as `x` is. With an mpi4py `comm`, every proc passes a share of the nonzeros,
    and the parts (by default one each) end up on the procs' own nodes. A dense tensor is cut into slabs.
    """
    shared = Publication(meta, comm)
    with shared.closing_on_error():
        layout: dict[str, Any] = {"index_type": index_type, "interleaved": interleaved, "sorted_by": sorted_by}
        dtype = checked_settings(fit).get("dtype", "float64")
        shared.load(x, parts, partition=partition, boxes=boxes, dtype=dtype, **layout)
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
    buffers: int = 1,
    when_full: str = "wait",
    labels: Labels | PerMode | None = None,
    comm: Any = None,
) -> Publication:
    """Create one empty part per box, of ``nnz[i]`` nonzeros. Fill `parts` in place, then `ask`, `wait` or `push`.

    Without `nnz` the parts are dense, in the `order` "C" (the default) or "F". Each one's `padded` has
    `ghosts` more cells on every side: one number, or one for each mode.

    There are `buffers` sets of parts. When none is free, `push` does as `when_full` says: "wait" or "skip".

    Boxes and coordinates count from `base`. `interleaved` stores coordinates as nnz x modes. `sorted_by` promises an
    order (slowest mode first), which consumers verify. With a `comm`, every proc passes its own boxes.
    """
    shared = Publication(meta, comm, buffers=buffers, when_full=when_full)
    with shared.closing_on_error():
        shape = checked_shape(shape)
        modes, dense = None if sorted_by is None else tuple(sorted_by), order or ("C" if nnz is None else None)
        indices = index_dtype(shape, base) if index_type is None else index_type
        widths = ghosts if isinstance(ghosts, Iterable) else [ghosts] * len(shape)
        widths = tuple(whole_number(0, MAX_GHOSTS).check("ghosts", width) for width in widths)
        layout = PartLayout(indices, value_type, base, interleaved, modes, dense, widths)
        shared.reallocate(shape, boxes, nnz, layout, labels=labels)
    return shared


def load_for_own_consumers(
    shared: Publication, x: Tensor, procs: int, partition: str, options: Options
) -> Stored | None:
    """A part for each proc, sorted to suit the fit. Returns any file that they are to fill them from."""
    if isinstance(x, DenseTensor) and x.stored:
        layout = PartLayout(np.int64, x.value_type(options.dtype), dense=x.order)
        nothing = [[(0, 0)] * len(x.shape)]  # a stream reads a few steps at a time
        boxes = nothing if options.method.reads_steps else own_boxes(x, shared.team, procs, None)
        shared.reallocate(x.shape, boxes, None, layout, labels=x.labels)
        return x.stored
    order = None
    if options.method.walks_nonzeros and options.device == "cpu" and not x.is_dense:  # it is copied anyway
        order = on_demand.plan.best_order(DistributedTensor.alone(x), options.rank, options.loss.is_least_squares)
    shared.load(x, procs, partition=partition, sorted_by=order, dtype=options.dtype)
    return None
