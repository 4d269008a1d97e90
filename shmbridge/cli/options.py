"""The options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.errors import InputError
from shmbridge.jobs.consumer.output import named_for_round
from shmbridge.kernels.losses import spellings
from shmbridge.solvers.options import DEFAULT_RANK, SWEEP_STARTS, AlsOptions, GcpOptions
from shmbridge.solvers.settings import SAMPLERS

Input = Annotated[Path, Argument(metavar="INPUT", help="A tensor file in any format, or a table with --modes.")]
Partition = Annotated[str, Option(metavar="balanced|uniform", help="Boxes of equal nonzeros, or of equal widths.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="MODEL.npz", help="Save the model here. {round} is the round's number."),
]
CheckpointEvery = Annotated[float | None, Option(metavar="S", help="Between checkpoints. Default: 3 minutes at most.")]
Init = Annotated[Path | None, Option(metavar="MODEL", help="Start from this model, or resume from this checkpoint.")]

_FIT: dict[str, tuple[type, str, str]] = {
    "rank": (str, "R", f"The model's rank, or a list such as 2,4,8 to choose from. Default: {DEFAULT_RANK}."),
    "method": (str, "als|apr|gcp|ht", "Default: als, or the best method for --loss. ht is hierarchical Tucker."),
    "loss": (str, "NAME", f"One of {spellings()}."),
    "seed": (int, "S", f"Default: {AlsOptions.seed}."),
    "max_iters": (int, "N", f"Iterations, or for gcp epochs. Default: {AlsOptions.max_iters}."),
    "tol": (
        float,
        "X",
        f"0 runs every iteration. Default: {AlsOptions.tol:g} (als), {GcpOptions.tol:g} (apr, gcp). "
        "ht: the relative error to meet.",
    ),
    "threads": (int, "T", "Per proc. Default: the usable cores, shared among the procs."),
    "device": (str, "cpu|gpu", "gpu needs the gpu extra. The procs of a node take its GPUs in turn."),
    "dtype": (str, "float32|float64", f"Of the factors while solving. Default: {AlsOptions.dtype}."),
    "memory": (str, "SIZE", "Per proc, such as 4G: what may be spent on speed, sorted copies of the tensor included."),
    "starts": (int, "N", f"Keep the best of N starts. Default: 1, or {SWEEP_STARTS} with a list of ranks."),
    "missing": (
        str,
        "unlisted|nan|FILE|none",
        "Unknown cells: those not listed, those with NaN, or those in a file.",
    ),
    "nonneg": (bool, "", "Keep the factors non-negative."),
    "ridge": (float, "X", "als: add X times the factors' squared norms to the squared error."),
    "sampler": (str, "NAME", f"gcp: {', '.join(SAMPLERS)}. Default: {GcpOptions.sampler}."),
    "samples": (int, "N", "gcp: per stratum and step, over all procs. Default: 0.3% of the nonzeros, at least 1000."),
    "epoch_iters": (int, "N", f"gcp: steps per epoch. Default: {GcpOptions.epoch_iters}."),
    "rate": (float, "X", "gcp: Adam's first rate. Default: scaled to the data."),
}


_INPUT: dict[str, tuple[type, str, str]] = {
    "index_base": (int, "0|1", "Default: as the header or the indices show."),
    "modes": (str, "A,B,C", "For a table: the columns that make the modes, by name or from 1."),
    "value": (str, "COLUMN", "For a table: the column to sum. Default: count the rows."),
    "labels": (Path, "DIR", "A folder of .map files. Default: NAME.labels beside the input."),
}

Command = Callable[..., None]


def _with_options(argument: str, table: dict[str, tuple[type, str, str]]) -> Callable[[Command], Command]:
    """Adds the options of `table` to a command, which gets those that were given as one `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {name: value for name in table if (value := arguments.pop(name)) is not None}
            command(**arguments, **{argument: given})

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != argument]
        for name, (kind, metavar, text) in table.items():
            option = Option(f"--{name.replace('_', '-')}", metavar=metavar or None, help=text)
            typed = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=typed))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


with_fit_options, with_input_options = _with_options("fit", _FIT), _with_options("reading", _INPUT)


def refuse_to_overwrite(output: Path | None, *others: Path | str | None) -> None:
    taken = {os.path.realpath(other) for other in others if other}
    if output and taken.intersection(map(os.path.realpath, (output, named_for_round(output, 1)))):
        raise InputError(
            f"the output {output} is also the input, the metadata or the missing cells; choose another name"
        )
