"""Fits and models, in words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmbridge.cli.display import in_columns, show_result
from shmbridge.tensor.box import format_shape
from shmbridge.tensor.model import Matrix, Model, leading

PHASES = ("read", "partition", "publish", "attach", "prepare", "solve")
AGREES = 0.9  # a match score from which two models tell the same story


def show_fit(model: Model, output: Path | None, as_json: bool) -> None:
    report = model.report | {"seconds": dict.fromkeys(PHASES, 0.0) | model.report["seconds"]}
    lines = {
        "tensor": f"{format_shape(report['shape'])}, {report['nnz']:,} nonzeros",
        "model": f"rank {model.rank} by {report['method']}, seed {report['seed']}",
        "procs": f"{report['procs']}, with {report['settings']['threads']} thread(s) each",
        **quality(model),
        "seconds": ", ".join(f"{phase} {spent:.2f}" for phase, spent in report["seconds"].items() if spent),
        "saved": str(output or "no; add -o MODEL.npz to keep the model"),
    }
    show_result(report, lines, as_json, _sweep_table(model))


def quality(model: Model) -> dict[str, str]:
    """Whatever the report says about how far to trust the model. Another program's may say nothing."""
    report, lines = model.report, {}
    if "settings" not in report:
        return {}
    ending = (
        f"after {report['iterations']} {'epochs' if report['method'] == 'gcp' else 'iterations'} ({model.stop_reason})"
    )
    if model.fit is not None:
        lines["fit"] = f"{model.fit:.8f} {ending}"
    else:
        kind = f"{report['settings']['loss']}, {'exact' if report['loss_is_exact'] else 'estimated'}"
        lines["loss"] = f"{model.loss:.8g} ({kind}) {ending}"
    if sweep := report.get("sweep"):
        verdict = "the score is still improving, so try higher ranks" if sweep["still_improving"] else "it is the best"
        lines["rank"] = f"{sweep['best']}, chosen on held-out cells; {verdict}"
    if starts := report.get("starts"):
        others = [start["match"] for start in starts if start["seed"] != report["seed"]]
        lines["starts"] = (
            f"{sum(match >= AGREES for match in others)} of {len(others)} others found the same components "
            f"(match score {AGREES} or more); the mean score is {report['agreement']:.2f}"
        )
    return lines


def _sweep_table(model: Model) -> list[str]:
    if not (sweep := model.report.get("sweep")):
        return []
    figure = "loss" if model.fit is None else "fit"
    rows = [
        (
            entry["rank"],
            f"{entry['held_out']:.7g}",
            f"{entry['training']:.7g}",
            "" if entry["agreement"] is None else f"{entry['agreement']:.2f}",
        )
        for entry in sweep["ranks"]
    ]
    return ["", *in_columns([("rank", f"held-out {figure}", f"training {figure}", "agreement"), *rows])]


def components(model: Model, top: int) -> list[dict[str, Any]]:
    """Each one's weight, and in each mode its largest entries by label."""
    agreement, labels = model.report.get("component_agreement"), model.labels

    def largest(mode: int, column: Matrix) -> list[dict[str, Any]]:
        return [{"label": labels.text(mode, index), "value": float(column[index])} for index in leading(column, top)]

    return [
        {
            "weight": weight,
            "agreement": agreement[component] if agreement else None,
            "modes": {name: largest(mode, model.factors[mode][:, component]) for mode, name in enumerate(labels.names)},
        }
        for component, weight in enumerate(model.weights.tolist())
    ]


def component_lines(described: list[dict[str, Any]]) -> Iterator[str]:
    for number, component in enumerate(described, start=1):
        agreement = "" if component["agreement"] is None else f", agreement {component['agreement']:.2f}"
        yield from ("", f"component {number}: weight {component['weight']:.6g}{agreement}")
        yield from in_columns(
            ("", name, ", ".join(f"{entry['label']} ({entry['value']:.2g})" for entry in entries))
            for name, entries in component["modes"].items()
        )


def misfit_lines(model: Model, misfits: list[Any]) -> list[str]:
    rows = [(*cell.labels, f"{cell.value:.6g}", f"{cell.predicted:.4g}", f"{cell.excess:.4g}") for cell in misfits]
    return [
        "",
        "the cells explained worst",
        *in_columns([(*model.labels.names, "value", "model", "excess loss"), *rows]),
    ]
