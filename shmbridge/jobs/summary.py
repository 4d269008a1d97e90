"""How far to trust a model, in words for a terminal or a page."""

import html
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

AGREES = 0.9  # a match score from which two models tell the same story
TOP, MOST_SECTIONS = 5, 33  # of a model's entries, and of its components, on a page


def as_html(model: Fitted) -> str | None:
    """What `show` prints. Nothing where another proc holds the model."""
    family = family_of(model)
    try:
        sections = family.describe(model := family.standard(model), TOP).sections
    except ShmBridgeError:
        return None
    modes = ", ".join(model.labels.names)
    lines = {"model": f"{family.name}, {family.size(model)}", "shape": f"{format_shape(model.shape)}: {modes}"}
    details = (
        f"<details><summary>{_text(heading or 'nodes')}</summary>{_table(rows)}</details>"
        for heading, rows in sections[:MOST_SECTIONS]
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{_table((lines | quality(model)).items())}{"".join(details)}</div>'
    )


def _table(rows: Any) -> str:
    cells = ("".join(f'<td style="text-align: left">{_text(cell)}</td>' for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _text(value: object) -> str:
    """A notebook would take text between dollars for a formula, unless they are in different elements."""
    return html.escape(printable(str(value))).replace("$", "<span>$</span>")


def quality(model: Fitted) -> dict[str, str]:
    """Whatever the report says about how far to trust the model. Another program's may say nothing."""
    report, own, unit = model.report, family_of(model).quality(model), unit_of(model)
    if isinstance(model, Model) and model.centred_mode is not None:
        own["centred"] = f"across {model.labels.names[model.centred_mode]}, for the fit and its figures"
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
        words = f"{reliable}, the highest whose components are reliable"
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
