"""Say in words how far to trust a model, for a terminal or for a notebook."""

import html
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmbridge.errors import ShmBridgeError
from shmbridge.formats.models.families import family_of
from shmbridge.jobs.explain import unit_of
from shmbridge.solvers.judge.report import Sweep
from shmbridge.tensor import Fitted, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.labels import printable
from shmbridge.tensor.models.cancelling import in_words
from shmbridge.tensor.models.undetermined import undetermined_in_words

AGREEING_MATCH = 0.9  # From this factor match score on, two starts count as having found the same components.

# These keep a summary short enough to read.
WORST_SCORES_SHOWN = 3
TOP_ENTRIES_SHOWN = 5  # of each column of a factor, in a notebook
MOST_SECTIONS_SHOWN = 33  # in a notebook; a CP model has about one for each component


def as_html(model: Fitted) -> str | None:
    """Return what ``shmbridge show`` prints, as HTML. Return None on a proc that does not hold the model's factors."""
    family = family_of(model)
    try:
        model = family.standard(model)
        sections = family.describe(model, TOP_ENTRIES_SHOWN).sections
    except ShmBridgeError:
        return None
    modes = ", ".join(model.labels.names)
    lines = {"model": f"{family.name}, {family.size(model)}", "shape": f"{format_shape(model.shape)}: {modes}"}
    lines |= quality(model)
    details = "".join(
        f"<details><summary>{_escaped(heading or 'nodes')}</summary>{_table(rows)}</details>"
        for heading, rows in sections[:MOST_SECTIONS_SHOWN]
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{_table(lines.items())}{details}</div>'


def _table(rows: Iterable[Iterable[object]]) -> str:
    return f"<table>{''.join(map(_table_row, rows))}</table>"


def _table_row(row: Iterable[object]) -> str:
    cells = "".join(f'<td style="text-align: left">{_escaped(cell)}</td>' for cell in row)
    return f"<tr>{cells}</tr>"


def _escaped(value: object) -> str:
    """Return `value` as HTML. Each dollar gets an element of its own, or a notebook would see a formula between two."""
    return html.escape(printable(str(value))).replace("$", "<span>$</span>")


def quality(model: Fitted) -> dict[str, str]:
    """Return what a model and its report say about how far to trust it, as lines of text by their headings.

    The report of a model that another program fitted is not read, so the result may be empty.
    """
    model_lines = family_of(model).quality(model) | _preparation_lines(model)
    unit = unit_of(model)
    # A method that does not iterate has no course of a fit to tell, so its family's lines say it all.
    if not model.is_ours or (model_lines and not unit):
        return model_lines
    report = model.report
    lines = _fit_lines(model, unit) | model_lines | _score_lines(model)
    if columns := report.get("cancelling"):
        lines["beware"] = in_words(columns)
    if clause := undetermined_in_words(model):
        lines["unsure"] = clause
    if sweep := report.get("sweep"):
        lines["rank"] = _rank_in_words(sweep, report["rank"])
    if report.get("starts"):
        lines["starts"] = _starts_in_words(report)
    return lines


def _preparation_lines(model: Fitted) -> dict[str, str]:
    """Return the lines that say how the data were centred and scaled before the fit."""
    lines = {}
    if isinstance(model, Model) and model.centred_mode is not None:
        lines["centred"] = f"across {model.labels.names[model.centred_mode]}, for the fit and its figures"
    if scale := model.scale:
        lines["scaled"] = f"each slice of {model.labels.names[scale.mode]} to one size, for the fit and its figures"
    return lines


def _fit_lines(model: Fitted, unit: str | None) -> dict[str, str]:
    """Return the line with the model's fit, or else with its loss. `unit` is the method's word for an iteration."""
    report = model.report
    ending = f" after {report['iterations']} {unit}s ({model.stop_reason})" if unit else ""
    if model.fit is not None:
        return {"fit": f"{model.fit:.8f}{ending}"}
    if model.loss is not None:
        accuracy = "exact" if report.get("loss_is_exact", True) else "estimated"
        return {"loss": f"{model.loss:.8g} ({report['settings']['loss']}, {accuracy}){ending}"}
    return {}


def _score_lines(model: Fitted) -> dict[str, str]:
    """Return the lines about a stream's steps, and about the scores of a model that has any."""
    if model.scores is None:
        return {}
    lines = {}
    if "skipped" in model.report:
        skipped = model.report["skipped"]
        lines["steps"] = f"{len(model.scores):,} taken, {len(skipped):,} skipped ({model.stop_reason})"
    if worst := worst_scores(model)[:WORST_SCORES_SHOWN]:
        listed = ", ".join(f"{label} ({score:.3g})" for label, score in worst)
        lines["scores"] = f"median {np.nanmedian(model.scores):.3g}; the worst are {listed}"
    return lines


def worst_scores(model: Fitted) -> list[tuple[str, float]]:
    """Return the label and the score of each scored slice, the highest score first. The model must have scores."""
    scores = np.asarray(model.scores)
    mode = model.report["scored_mode"]
    scored_count = np.count_nonzero(~np.isnan(scores))
    order = np.argsort(-scores, kind="stable")[:scored_count]  # NaN sorts last.
    return [(model.labels.text(mode, index), float(scores[index])) for index in order.tolist()]


def _starts_in_words(report: Mapping[str, Any]) -> str:
    """Say how well the other starts agree with the one that gave the model."""
    matches = [start["match"] for start in report["starts"] if start["seed"] != report["seed"]]
    agreeing = sum(match >= AGREEING_MATCH for match in matches)
    return (
        f"{agreeing} of {len(matches)} others found the same components "
        f"(match score {AGREEING_MATCH} or more); the mean score is {report['agreement']:.2f}"
    )


def _rank_in_words(sweep: Sweep, rank: int) -> str:
    """Say why a `sweep` over ranks gave a model of this `rank`, and which other ranks are worth trying."""
    best = sweep["best"]
    if best is None:
        return f"{rank} was being tried when the sweep was stopped; the figure leaves out held-out cells"
    reliable = sweep.get("reliable")
    if sweep.get("saved") == "reliable":
        words = f"{reliable}, the highest whose components are reliable"
        words += "; it also predicts best" if best == reliable else f"; {best} predicts best"
        return words + _advice_on_ranks_above(reliable, sweep)

    words = f"{best}, which predicts held-out cells best"
    if reliable:
        words += f", as completion needs; the highest whose components are reliable is {reliable}"
    elif "reliable" in sweep:  # A report without this key says nothing about reliability.
        words += "; no rank that was tried has reliable components"
    highest_tried = sweep["ranks"][-1]["rank"]
    if best == highest_tried:
        words += ". It is still improving, so try higher ranks"
    return words


def _advice_on_ranks_above(rank: Any, sweep: Sweep) -> str:
    """Return a sentence to append if the sweep left out ranks just above `rank` that may be better, or else nothing."""
    higher = [entry["rank"] for entry in sweep["ranks"] if entry["rank"] > rank]
    if not higher:
        return ". Try higher ranks too"
    next_tried = higher[0]
    if next_tried > rank + 1 and sweep["best"] != rank:
        return f". Try the ranks between {rank} and {next_tried} too"
    return ""
