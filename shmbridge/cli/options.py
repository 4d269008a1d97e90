"""Define and check the options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from shmbridge.cli.display import with_options
from shmbridge.errors import InputError
from shmbridge.formats.reader import Source
from shmbridge.formats.tables.bins import column_and_bin
from shmbridge.jobs.consumer.output import named_for_round
from shmbridge.jobs.read import read_tensor
from shmbridge.solvers.request.help import help_for
from shmbridge.solvers.request.requests import all_settings, takes_only_listed
from shmbridge.tensor import Fitted, Tensor
from shmbridge.tensor.losses import loss_in_report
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

Command = Callable[..., None]


class _OptionSpec(NamedTuple):
    """An _OptionSpec describes an option that a decorator adds to commands."""

    kind: type
    metavar: str  # What stands for the value in the help, or "" for a flag.
    help: str


# These tables have each option under its Python keyword.
_FIT_OPTIONS = {
    name: _OptionSpec(setting.check.kind, setting.metavar, help_for(name)) for name, setting in all_settings().items()
}
_INPUT_OPTIONS = {
    "index_base": _OptionSpec(int, "0|1", "Default: as the header or the indices show."),
    "modes": _OptionSpec(
        str,
        "A,B,C",
        "For a table: the columns that make the modes, by name or from 1. A time takes a bin, as in date:day.",
    ),
    "value": _OptionSpec(str, "COLUMN", "For a table: the column to sum. Default: count the rows."),
    "aggregate": _OptionSpec(
        str, "sum|mean", "For a table's value: how the rows of one cell are combined. Default: sum."
    ),
    "cell_weights": _OptionSpec(
        str, "FILE|COLUMN", "How many times each cell's loss counts: a tensor of the same cells, or a table's column."
    ),
    "timezone": _OptionSpec(str, "ZONE", "For bins of times: the clock that they follow, such as Europe/Zurich."),
    "variable": _OptionSpec(str, "NAME", "The array or the sheet to read, if the file has several."),
    "encoding": _OptionSpec(str, "NAME", "Of text that is not UTF-8, such as cp1252 or utf-16."),
    "labels": _OptionSpec(Path, "DIR", "A folder of .map files. Default: NAME.labels beside the input."),
}


def with_fit_options(command: Command) -> Command:
    """Give a command an option for each setting of a fit. Its parameter `fit` gets those that were given."""
    return _with_option_group(command, "fit", _FIT_OPTIONS)


def with_input_options(command: Command) -> Command:
    """Give a command the options for reading a file. Its parameter `reading` gets those that were given."""
    return _with_option_group(command, "reading", _INPUT_OPTIONS)


def _with_option_group(command: Command, group: str, specs: dict[str, _OptionSpec]) -> Command:
    """Return a command that has an option for each of the `specs`, in place of its parameter named `group`.

    That parameter gets a dict of the options that the user gave.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in specs}
        arguments[group] = {name: value for name, value in values.items() if value is not None}
        command(**arguments)

    # typer finds a command's options in its signature and its annotations.
    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != group]
    parameters += [_as_parameter(name, spec) for name, spec in specs.items()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _as_parameter(name: str, spec: _OptionSpec) -> inspect.Parameter:
    """Return the parameter from which typer makes an option. Its default, None, shows that it was not given."""
    word = name.replace("_", "-")
    flags = f"--{word}/--no-{word}" if spec.kind is bool else f"--{word}"
    option = Option(flags, metavar=spec.metavar or None, help=with_options(spec.help))
    kind = spec.kind
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_defaults_from(model: Fitted, reading: dict[str, Any]) -> dict[str, Any]:
    """Return the options for `reading` new data, with defaults that read a table as the model's own table was read.

    Times are binned in the same zone, and the rows of a cell are averaged if those of the model's table were.
    """
    defaults = {}
    zones = {kept.zone for kept in model.labels.timekeeping.values() if kept.zone and not kept.is_local}
    modes = reading.get("modes", "").split(",")
    if zones and any(binning for _, binning in map(column_and_bin, modes)):
        defaults["timezone"] = zones.pop()
    # A table of means leaves its unlisted cells unknown, which is how the report shows that it was one.
    was_averaged = model.is_ours and model.report.get("unlisted") == Unlisted.UNKNOWN
    if was_averaged and "value" in reading:
        defaults["aggregate"] = "mean"
    return defaults | reading


def source_for_fit(path: Path, reading: dict[str, Any], fit: dict[str, Any]) -> Source:
    """Return the input of a fit with these settings. A dense tensor may stay in its file."""
    return Source(path, missing=fit.get("missing"), only_listed=takes_only_listed(fit), in_place=True, **reading)


def read_for_model(
    path: Path, model: Fitted, reading: dict[str, Any], missing: str | None, loss: str | None = None
) -> Tensor:
    """Read data that are to be set against a `model`. The settings `missing` and `loss` default to those of its fit."""
    of_fit = model.report.get("settings", {}) if model.is_ours else {}
    # The reader refuses NaN unless it is told that NaN marks missing cells.
    if missing is None and of_fit.get("missing") in ("nan", "unlisted"):
        missing = of_fit["missing"]
    only_listed = loss_in_report((loss or of_fit.get("loss", "")).lower()).needs_listed_cells
    return read_tensor(Source(path, missing=missing, only_listed=only_listed, **with_defaults_from(model, reading)))


def refuse_to_overwrite(output: Path | None, *inputs: Path | str | None) -> None:
    """Refuse an `output` that is the same file as one of the `inputs`, as it is written or with round 1 filled in."""
    input_paths = {os.path.realpath(path) for path in inputs if path}
    if output and any(os.path.realpath(path) in input_paths for path in (output, named_for_round(output, 1))):
        raise InputError(
            f"the output {output} is also the input, the metadata, the missing cells or the cell weights; "
            "choose another name"
        )
