"""Refuse the tensors, guesses and devices that a method's record rules out."""

import os
from typing import Any

import numpy as np

from shmbridge import on_demand
from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.models.families import family_of
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.preparation.filling import check_fillable
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.record import Method
from shmbridge.tensor import Box, Fitted, Missing, Tensor
from shmbridge.tensor.missing import all_missing


def check_missing(method: Method, missing: Any) -> None:
    """Refuse the setting `missing` if `method` needs every cell to be known.

    An array or a table passes for now, since it may turn out to mark no cell once there is a tensor to read it against.
    """
    can_tell_now = isinstance(missing, str | os.PathLike | Missing)
    if can_tell_now and not method.takes_missing and _marks_cells(missing):
        raise InputError(
            f"{as_keyword('missing')} does not apply to the method {method.name}, which needs every cell to be known"
        )


def check_guess(method: Method, family: str) -> None:
    """Refuse a guess of this `family` of models unless `method` can start from it."""
    if not method.takes_guess:
        raise InputError(f"the method {method.name} takes no guess as `init`")
    if family != method.family:
        raise InputError(f"the initial guess must be a {method.family} model for this method, and it is {family:.40}")


def check_suits(
    options: Options, tensor: Tensor | DistributedTensor, guess: Fitted | None, has_checkpoints: bool
) -> None:
    """Refuse a fit whose method cannot take this tensor, guess or device, or cannot make checkpoints."""
    method = options.method
    kind = "dense" if tensor.is_dense else "sparse"
    check_missing(method, options.missing)
    _check_kind(method, kind)
    if options.device == "gpu":
        lacking = _lacking_on_gpu(options, kind)
        if lacking:
            raise InputError(f"`device='gpu'` does not do {lacking}; the cpu does")
    has_missing = all_missing(options.missing, tensor).hides_any
    if has_missing:
        _check_missing_cells(options)
    if kind == "sparse" and (purpose := options.dense_copy_for(has_missing)):
        check_fillable(tensor.shape, purpose)
        kind = "dense"
    has_weights = tensor.has_weights if isinstance(tensor, DistributedTensor) else tensor.cell_weights is not None
    if has_weights:
        _check_takes_weights(options)
    if guess:
        check_guess(method, family_of(guess).name)
    options.check_suits(tensor.shape, kind == "dense")
    if has_checkpoints and not method.unit:
        raise InputError(f"the method {method.name} does not iterate, so it has no checkpoints")
    if Box.whole(tensor.shape).cells > method.most_cells:
        raise InputError(f"{method.name} takes tensors of up to {method.most_cells:g} cells")


def check_device(name: str | None) -> None:
    """Refuse the device "gpu" if there is none, so that this is known before the data are read."""
    if name == "gpu":
        on_demand.gpu_device.gpu_count()


def _check_kind(method: Method, kind: str) -> None:
    """Refuse a sparse or a dense tensor if `method` takes only the other `kind`."""
    if kind in method.tensors:
        return
    message = f"the method {method.name} needs a {method.tensors[0]} tensor, and this one is {kind}"
    if kind == "sparse":
        message += "; it is never densified"
    raise InputError(message)


def _check_missing_cells(options: Options) -> None:
    """Refuse missing cells, which the tensor may mark itself, if the method or the device cannot leave them out."""
    method = options.method
    if not method.takes_missing:
        unable = f"the method {method.name} does not do missing cells"
        advice = f"leave out {as_keyword('stream')}" if method.reads_steps else "use a CP method such as als"
    elif options.device == "gpu":
        unable = "`device='gpu'` does not do missing cells"
        advice = "use the cpu"
    else:
        return
    if options.loss.domain.contains(np.zeros(1)).all():
        advice += ", or take them as zeros with `missing='none'`"
    raise InputError(f"{unable}, and this tensor has some; {advice}")


def _check_takes_weights(options: Options) -> None:
    if not options.method.takes_weights:
        raise InputError(f"the method {options.method.name} takes no `cell_weights`; they need a whole CP fit")
    if options.device == "gpu":
        raise InputError("`device='gpu'` does not do `cell_weights`; the cpu does")
    if options.plain().get("sampler") == "semi-stratified":
        raise InputError("`sampler='semi-stratified'` counts all cells alike, so it takes no `cell_weights`")


def _marks_cells(missing: Any) -> bool:
    """Return whether this value of the setting `missing` says that some cells are unknown."""
    name = missing.name if isinstance(missing, Missing) else missing
    return name not in (None, "none")


def _lacking_on_gpu(options: Options, kind: str) -> str | None:
    """Return in words what a GPU cannot do of this fit to a sparse or dense tensor, or None if it can do it all."""
    method = options.method
    if options.ranks:
        return "rank sweeps"
    if _marks_cells(options.missing):
        return "missing cells"
    if options.loss.needs_listed_cells:
        return f"the loss {options.loss.name}, under which unlisted cells are missing cells"
    if kind not in method.gpu_tensors:
        return f"{method.name} of {kind} tensors"
    for name in method.cpu_settings:
        if getattr(options, name):
            return f"{method.name} with {as_keyword(name)}"
    return None
