"""The options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.cli.display import with_options
from shmbridge.errors import InputError
from shmbridge.formats.tables.bins import column_and_bin
from shmbridge.jobs.consumer.output import named_for_round
from shmbridge.solvers.request.help import help_for
from shmbridge.solvers.request.requests import all_settings
from shmbridge.tensor import Fitted
from shmbridge.tensor.missing import Unlisted

Input = Annotated[
    Path, Argument(metavar="INPUT", help="A tensor file in any format, or a table with --modes. - is standard input.")
]
Partition = Annotated[str, Option(metavar="balanced|uniform", help="Boxes of equal nonzeros, or of equal widths.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Output = Annotated[
    Path | None,
    Option("--output", "-o", metavar="MODEL.npz", help="Save the model here. {round} is the round's number."),
]
CheckpointEvery = Annotated[float | None, Option(metavar="S", help="Between checkpoints. Default: 3 minutes at most.")]
Init = Annotated[Path | None, Option(metavar="MODEL", help="Start from this model, or resume from this checkpoint.")]

_FIT = {name: (setting.check.kind, setting.metavar, help_for(name)) for name, setting in all_settings().items()}
_INPUT: dict[str, tuple[type, str, str]] = {
    "index_base": (int, "0|1", "Default: as the header or the indices show."),
    "modes": (
        str,
        "A,B,C",
        "For a table: the columns that make the modes, by name or from 1. A time takes a bin, as in date:day.",
    ),
    "value": (str, "COLUMN", "For a table: the column to sum. Default: count the rows."),
    "aggregate": (str, "sum|mean", "For a table's value: how the rows of one cell are combined. Default: sum."),
    "timezone": (str, "ZONE", "For bins of times: the clock that they follow, such as Europe/Zurich."),
    "variable": (str, "NAME", "The array or the sheet to read, if the file has several."),
    "encoding": (str, "NAME", "Of text that is not UTF-8, such as cp1252 or utf-16."),
    "labels": (Path, "DIR", "A folder of .map files. Default: NAME.labels beside the input."),
}

Command = Callable[..., None]


def _adding(argument: str, table: dict[str, tuple[type, str, str]]) -> Callable[[Command], Command]:
    """Adds the options of `table` to a command, which gets those that were given as one `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {name: value for name in table if (value := arguments.pop(name)) is not None}
            command(**arguments, **{argument: given})

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != argument]
        for name, (kind, metavar, text) in table.items():
            flag = name.replace("_", "-")
            option = Option(
                f"--{flag}" + f"/--no-{flag}" * (kind is bool), metavar=metavar or None, help=with_options(text)
            )
            typed = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=typed))
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


with_fit_options, with_input_options = _adding("fit", _FIT), _adding("reading", _INPUT)


def as_for(model: Fitted, reading: dict[str, Any]) -> dict[str, Any]:
    """Return the options for reading new data, which by default have the zone and the means of the model's table."""
    defaults = {}
    zones = {kept.zone for kept in model.labels.timekeeping.values() if kept.zone and not kept.is_local}
    if zones and any(column_and_bin(mode)[1] for mode in reading.get("modes", "").split(",")):
        defaults["timezone"] = zones.pop()
    if model.is_ours and model.report.get("unlisted") == Unlisted.UNKNOWN and "value" in reading:
        defaults["aggregate"] = "mean"
    return defaults | reading


def refuse_to_overwrite(output: Path | None, *others: Path | str | None) -> None:
    taken = {os.path.realpath(other) for other in others if other}
    if output and taken.intersection(map(os.path.realpath, (output, named_for_round(output, 1)))):
        raise InputError(
            f"the output {output} is also the input, the metadata or the missing cells; choose another name"
        )
