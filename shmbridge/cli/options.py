"""The options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.errors import InputError
from shmbridge.kernels.losses import spellings
from shmbridge.solvers.options import DEFAULT_RANK, SAMPLERS, AlsOptions, GcpOptions

Input = Annotated[Path, Argument(metavar="INPUT", help="A FROSTT text file, plain or gzipped.")]
IndexBase = Annotated[int | None, Option(metavar="0|1", help="Default: 1, or 0 if any index is 0.")]
Partition = Annotated[str, Option(metavar="balanced|uniform", help="Boxes of equal nonzeros, or of equal widths.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="MODEL.npz", help="Save the model here.")]
CheckpointEvery = Annotated[float | None, Option(metavar="S", help="Also save to the output every S seconds.")]
Init = Annotated[Path | None, Option(metavar="MODEL", help="Start from this model, or resume from this checkpoint.")]

_FIT: dict[str, tuple[type, str, str]] = {
    "rank": (int, "R", f"The model's rank. Default: {DEFAULT_RANK}, or that of --init."),
    "method": (str, "als|apr|gcp", "Default: als, or the best method for --loss."),
    "loss": (str, "NAME", f"One of {spellings()}."),
    "seed": (int, "S", f"Default: {AlsOptions.seed}."),
    "max_iters": (int, "N", f"Iterations, or for gcp epochs. Default: {AlsOptions.max_iters}."),
    "tol": (float, "X", f"0 runs every iteration. Default: {AlsOptions.tol:g} (als), {GcpOptions.tol:g} (apr, gcp)."),
    "threads": (int, "T", "Per proc. Default: the usable cores, shared among the procs."),
    "dtype": (str, "float32|float64", f"Of the factors while solving. Default: {AlsOptions.dtype}."),
    "memory": (str, "SIZE", "Per proc, such as 4G: what may be spent on speed, sorted copies of the tensor included."),
    "nonneg": (bool, "", "gcp: keep the factors non-negative."),
    "sampler": (str, "NAME", f"gcp: {', '.join(SAMPLERS)}. Default: {GcpOptions.sampler}."),
    "samples": (int, "N", "gcp: per stratum and step, over all procs. Default: 0.3% of the nonzeros, at least 1000."),
    "epoch_iters": (int, "N", f"gcp: steps per epoch. Default: {GcpOptions.epoch_iters}."),
    "rate": (float, "X", "gcp: Adam's first rate. Default: scaled to the data."),
}


def with_fit_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the fit settings to a command, which gets those that were given as its `fit` argument."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        fit = {name: value for name in _FIT if (value := arguments.pop(name)) is not None}
        command(**arguments, fit=fit)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "fit"]
    for name, (kind, metavar, text) in _FIT.items():
        option = Option(f"--{name.replace('_', '-')}", metavar=metavar or None, help=text)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def refuse_to_overwrite(output: Path | None, *others: Path) -> None:
    if output and os.path.realpath(output) in map(os.path.realpath, others):
        raise InputError(f"the output {output} is also the input or the metadata; choose another name")
