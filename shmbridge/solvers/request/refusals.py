"""Tensors and devices that a method's record rules out."""

import os
from typing import Any

from shmbridge import on_demand
from shmbridge.errors import InputError, spelled
from shmbridge.formats.models.families import family_of
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.record import Method
from shmbridge.tensor import Box, Fitted, Missing, Tensor
from shmbridge.tensor.missing import all_missing


def check_missing(method: Method, missing: Any) -> None:
    """Cells that are not given by name may turn out to be none, once there is a tensor to read them against."""
    if isinstance(missing, str | os.PathLike | Missing) and not method.takes_missing and _names_cells(missing):
        raise InputError(
            f"{spelled('missing')} does not apply to the method {method.name}, which needs every cell to be known"
        )


def check_guess(method: Method, family: str) -> None:
    if not method.takes_guess:
        raise InputError(f"the method {method.name} takes no guess as `init`")
    if family != method.family:
        raise InputError(f"the initial guess must be a {method.family} model for this method, and it is {family:.40}")


def check_suits(
    options: Options, tensor: Tensor | DistributedTensor, guess: Fitted | None, has_checkpoints: bool
) -> None:
    method, kind, on_gpu = options.method, "dense" if tensor.is_dense else "sparse", options.device == "gpu"
    check_missing(method, options.missing)
    if kind not in method.tensors:
        needs = f"the method {method.name} needs a {method.tensors[0]} tensor"
        raise InputError(f"{needs}, and this one is {kind}" + "; it is never densified" * (kind == "sparse"))
    if on_gpu and (lacking := _lacking_on_gpu(options, kind)):
        raise InputError(f"`device='gpu'` does not do {lacking}; the cpu does")
    if (on_gpu or not method.takes_missing) and _names_cells(all_missing(options.missing, tensor)):
        who = "`device='gpu'`" if method.takes_missing else f"the method {method.name}"
        other = "the cpu" if method.takes_missing else "a whole CP fit"
        raise InputError(
            f"{who} does not do missing cells, and this tensor has some of its own; "
            f"use {other}, or take them as zeros with `missing='none'`"
        )
    if guess:
        check_guess(method, family_of(guess).name)
    options.check_suits(tensor.shape, tensor.is_dense)
    if has_checkpoints and not method.unit:
        raise InputError(f"the method {method.name} does not iterate, so it has no checkpoints")
    if Box.whole(tensor.shape).cells > method.most_cells:
        raise InputError(f"{method.name} takes tensors of up to {method.most_cells:g} cells")


def check_device(name: str | None) -> None:
    """Find out before the data are read that there is no GPU."""
    if name == "gpu":
        on_demand.gpu_device.gpu_count()


def _names_cells(missing: Any) -> bool:
    return (missing.name if isinstance(missing, Missing) else missing) not in (None, "none")


def _lacking_on_gpu(options: Options, kind: str) -> str | None:
    method = options.method
    if options.ranks or options.loss.needs_listed_cells or _names_cells(options.missing):
        return "missing cells or rank sweeps"
    if kind not in method.gpu_tensors:
        return f"{method.name} of {kind} tensors"
    return next((f"{method.name} with {spelled(name)}" for name in method.cpu_settings if getattr(options, name)), None)
