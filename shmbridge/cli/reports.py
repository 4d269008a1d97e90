"""Fits and models, in words."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from shmbridge.cli.display import in_columns, show_result
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import TableRows
from shmbridge.jobs.explain import unit_of
from shmbridge.solvers.report import Sweep
from shmbridge.tensor import Fitted
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.cancelling import in_words
from shmbridge.tensor.models.diagnostics import RELIABLE_CORE, Slice, as_percent, core_in_words

PHASES = ("read", "partition", "publish", "attach", "prepare", "solve")
AGREES = 0.9  # a match score from which two models tell the same story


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


def quality(model: Fitted) -> dict[str, str]:
    """Whatever the report says about how far to trust the model. Another program's may say nothing."""
    report, own, unit = model.report, family_of(model).quality(model), unit_of(model)
    if scale := model.scale:
        own["scaled"] = f"each slice of {model.labels.names[scale.mode]} to one size, for the fit and its figures"
    if not model.is_ours or (own and not unit):
        return own
    lines, ending = {}, f" after {report['iterations']} {unit}s ({model.stop_reason})" if unit else ""
    if model.fit is not None:
        lines["fit"] = f"{model.fit:.8f}{ending}"
    elif model.loss is not None:
        kind = f"{report['settings']['loss']}, {'exact' if report.get('loss_is_exact', True) else 'estimated'}"
        lines["loss"] = f"{model.loss:.8g} ({kind}){ending}"
    lines |= own | _scores_in_words(model)
    if columns := report.get("cancelling"):
        lines["beware"] = in_words(columns)
    if (sweep := report.get("sweep")) and sweep["best"] is None:
        lines["rank"] = (
            f"{report['rank']} was being tried when the sweep was stopped; the figure leaves out held-out cells"
        )
    elif sweep:
        lines["rank"] = _choice_in_words(sweep)
    if starts := report.get("starts"):
        others = [start["match"] for start in starts if start["seed"] != report["seed"]]
        lines["starts"] = (
            f"{sum(match >= AGREES for match in others)} of {len(others)} others found the same components "
            f"(match score {AGREES} or more); the mean score is {report['agreement']:.2f}"
        )
    return lines


def _scores_in_words(model: Fitted) -> dict[str, str]:
    if model.scores is None:
        return {}
    lines, report = {}, model.report
    if "skipped" in report:
        lines["steps"] = f"{len(model.scores):,} taken, {len(report['skipped']):,} skipped ({model.stop_reason})"
    if worst := worst_scores(model)[:3]:
        lines["scores"] = f"median {np.nanmedian(model.scores):.3g}; the worst are " + ", ".join(
            f"{label} ({score:.3g})" for label, score in worst
        )
    return lines


def worst_scores(model: Fitted) -> list[tuple[str, float]]:
    """Of a model that has scores."""
    scores, mode = np.asarray(model.scores), model.report["scored_mode"]
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(~np.isnan(scores))]
    return [(model.labels.text(mode, index), float(scores[index])) for index in order.tolist()]


def _choice_in_words(sweep: Sweep) -> str:
    best, reliable, highest = sweep["best"], sweep.get("reliable"), sweep["ranks"][-1]["rank"]
    if sweep.get("saved") == "reliable":
        core = next(entry["core_consistency"] for entry in sweep["ranks"] if entry["rank"] == reliable)
        words = f"{reliable}, the highest whose components are reliable"
        words += " (by the halves alone, since core consistency is low throughout)" * (
            core is not None and core < RELIABLE_CORE
        )
        words += "; it also predicts best" if best == reliable else f"; {best} predicts best"
        return words + _untried_above(reliable, sweep)
    words = f"{best}, which predicts held-out cells best"
    if reliable:
        words += f", as completion needs; the highest whose components are reliable is {reliable}"
    elif "reliable" in sweep:
        words += "; no rank that was tried has reliable components"
    return words + ". It is still improving, so try higher ranks" * (best == highest)


def _untried_above(rank: Any, sweep: Sweep) -> str:
    following = next((entry["rank"] for entry in sweep["ranks"] if entry["rank"] > rank), None)
    if following is None:
        return ". Try higher ranks too"
    may_be_between = following > rank + 1 and sweep["best"] != rank
    return f". Try the ranks between {rank} and {following} too" if may_be_between else ""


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
        "core_consistency": ("core", core_in_words),
    }
    columns = {key: how for key, how in columns.items() if any(entry.get(key) is not None for entry in sweep["ranks"])}
    rows = [
        ["" if entry.get(key) is None else written(entry[key]) for key, (_, written) in columns.items()]
        for entry in sweep["ranks"]
    ]
    return [("", [[title for title, _ in columns.values()], *rows])]


def slice_table(name: str, slices: list[Slice]) -> tuple[str, TableRows]:
    rows = [(each.label, f"{each.residual:.4g}", f"{each.leverage:.3f}") for each in slices]
    return f"the slices of {name}, worst first", [(name, "residual", "leverage"), *rows]


def misfit_table(model: Fitted, misfits: list[Any]) -> tuple[str, TableRows]:
    rows = [(*cell.labels, f"{cell.value:.6g}", f"{cell.predicted:.4g}", f"{cell.excess:.4g}") for cell in misfits]
    return "the cells explained worst", [(*model.labels.names, "value", "model", "excess loss"), *rows]
