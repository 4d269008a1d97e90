"""Fits and models, in words."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shmbridge.cli.display import in_columns, show_result
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import TableRows
from shmbridge.jobs.explain import unit_of
from shmbridge.jobs.summary import quality
from shmbridge.tensor import Fitted
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.diagnostics import Slice, as_percent, core_in_words, with_telling_cores

PHASES = ("read", "partition", "publish", "attach", "prepare", "solve")


def show_fit(model: Fitted, output: Path | None, as_json: bool) -> None:
    report = model.report | {"seconds": dict.fromkeys(PHASES, 0.0) | model.report["seconds"]}
    entries = "dense" if report["kind"] == "dense" else f"{report['nnz']:,} nonzeros"
    seed = f", seed {report['seed']}" if unit_of(model) else ""
    means = " with momentum" * report.get("momentum", False) + " from a wide start" * (report.get("start") == "wide")
    lines = {
        "tensor": f"{format_shape(report['shape'])}, {entries}",
        "model": f"{family_of(model).size(model)} by {report['method']}{means}{seed}",
        "procs": f"{report['procs']}, with {report['settings']['threads']} thread(s) each"
        + f", balance {report.get('balance', 1):.2f}" * (report["procs"] > 1 and "balance" in report)
        + f", on {report['device']}" * (report["device"] != "cpu"),
        **quality(model),
        "seconds": ", ".join(f"{phase} {spent:.2f}" for phase, spent in report["seconds"].items() if spent),
        "saved": str(output or "no; add -o MODEL.npz to keep the model"),
    }
    show_result(report, lines, as_json, in_sections(_sweep_table(model)))


def in_sections(sections: Iterable[tuple[str, TableRows]]) -> list[str]:
    return [line for heading, rows in sections for line in ["", *[heading] * bool(heading), *in_columns(rows)]]


def _sweep_table(model: Fitted) -> list[tuple[str, TableRows]]:
    if not (sweep := model.report.get("sweep")):
        return []
    figure = "loss" if model.fit is None else "fit"
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "rank": ("rank", str),
        "training": (f"training {figure}", "{:.7g}".format),
        "held_out": (f"held-out {figure}", "{:.7g}".format),
        "held_out_explained": ("explained", as_percent),
        "margin": ("margin", "{:.3%}".format),
        "agreement": ("starts agree", "{:.2f}".format),
        "halves": ("halves agree", "{:.2f}".format),
        "weakest": ("weakest", "{:.3%}".format),
        "core_consistency": ("core", core_in_words),
    }
    entries = with_telling_cores(sweep["ranks"])
    columns = {key: how for key, how in columns.items() if any(entry.get(key) is not None for entry in entries)}
    rows = [
        ["" if entry.get(key) is None else written(entry[key]) for key, (_, written) in columns.items()]
        for entry in entries
    ]
    return [("", [[title for title, _ in columns.values()], *rows])]


def slice_table(name: str, slices: list[Slice]) -> tuple[str, TableRows]:
    rows = [(each.label, f"{each.residual:.4g}", f"{each.leverage:.3f}") for each in slices]
    return f"the slices of {name}, worst first", [(name, "residual", "leverage"), *rows]


def misfit_table(model: Fitted, misfits: list[Any]) -> tuple[str, TableRows]:
    rows = [(*cell.labels, f"{cell.value:.6g}", f"{cell.predicted:.4g}", f"{cell.excess:.4g}") for cell in misfits]
    return "the cells explained worst", [(*model.labels.names, "value", "model", "excess loss"), *rows]
