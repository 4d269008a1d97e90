"""Print a command's result on standard output, as JSON for programs or as lines and tables for people."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shmbridge.cli.display import in_columns, say
from shmbridge.cli.progress import clear_progress
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import Section
from shmbridge.jobs.explain import unit_of
from shmbridge.jobs.summary import quality
from shmbridge.parallel.world import launched_proc
from shmbridge.tensor import Fitted
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.diagnostics import as_percent, core_in_words, with_telling_cores

# The phases of a fit, in their order. Its JSON has the seconds of each, with 0 for one that did not take place.
PHASES = ("read", "partition", "publish", "attach", "prepare", "solve")


class _Column(NamedTuple):
    """A _Column says how a table shows one figure."""

    title: str
    as_text: Callable[[Any], str]

    def cell(self, value: Any) -> str:
        return "" if value is None else self.as_text(value)


def show_result(
    result: Mapping[str, Any], lines: Mapping[str, object], as_json: bool, sections: Iterable[Section] = ()
) -> None:
    """Print `result` as JSON, or else print the `lines` after their keys and then the `sections`. Only proc 0 does."""
    if launched_proc() != 0:
        return
    clear_progress()
    if as_json:
        say(json.dumps(result))
        return
    width = max(map(len, lines))
    for key, value in lines.items():
        say(f"{key:<{width}}  {value}")
    for heading, rows in sections:
        say("")
        if heading:
            say(heading)
        for line in in_columns(rows):
            say(line)


def show_fit(model: Fitted, output: Path | None, as_json: bool) -> None:
    """Print the report of the fit that made a model. `output` is where the model was saved, if it was."""
    seconds = dict.fromkeys(PHASES, 0.0) | model.report["seconds"]
    report = model.report | {"seconds": seconds}
    entries = "dense" if report["kind"] == "dense" else f"{report['nnz']:,} nonzeros"
    lines = {
        "tensor": f"{format_shape(report['shape'])}, {entries}",
        "model": _model_in_words(model),
        "procs": _procs_in_words(report),
        **quality(model),
        "seconds": ", ".join(f"{phase} {spent:.2f}" for phase, spent in seconds.items() if spent),
        "saved": str(output or "no; add -o MODEL.npz to keep the model"),
    }
    sections = [_ranks_table(model)] if report.get("sweep") else []
    show_result(report, lines, as_json, sections)


def _model_in_words(model: Fitted) -> str:
    """Return the model's size and how it was fitted, as in "rank 3 by als with momentum, seed 0"."""
    report = model.report
    text = f"{family_of(model).size(model)} by {report['method']}"
    if report.get("momentum"):
        text += " with momentum"
    if report.get("start") == "wide":
        text += " from a wide start"
    if unit_of(model):  # a method that does not iterate has no random start
        text += f", seed {report['seed']}"
    return text


def _procs_in_words(report: Mapping[str, Any]) -> str:
    """Return what the fit ran on, as in "4, with 2 thread(s) each, balance 1.02"."""
    text = f"{report['procs']}, with {report['settings']['threads']} thread(s) each"
    if report["procs"] > 1 and "balance" in report:
        text += f", balance {report['balance']:.2f}"
    if report["device"] != "cpu":
        text += f", on {report['device']}"
    return text


def _ranks_table(model: Fitted) -> Section:
    """Return a table with a row for each rank that the fit tried. A figure that no rank has gets no column."""
    figure = "loss" if model.fit is None else "fit"
    all_columns = {
        "rank": _Column("rank", str),
        "training": _Column(f"training {figure}", "{:.7g}".format),
        "held_out": _Column(f"held-out {figure}", "{:.7g}".format),
        "held_out_explained": _Column("explained", as_percent),
        "margin": _Column("margin", "{:.3%}".format),
        "agreement": _Column("starts agree", "{:.2f}".format),
        "halves": _Column("halves agree", "{:.2f}".format),
        "weakest": _Column("weakest", "{:.3%}".format),
        "core_consistency": _Column("core", core_in_words),
    }
    entries = with_telling_cores(model.report["sweep"]["ranks"])
    columns = {}
    for key, column in all_columns.items():
        if any(entry.get(key) is not None for entry in entries):
            columns[key] = column
    rows = [[column.title for column in columns.values()]]
    for entry in entries:
        rows.append([column.cell(entry.get(key)) for key, column in columns.items()])
    return Section("", rows)
