"""Fits and models, in words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmbridge.cli.display import in_columns, show_result
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.cp import Model, leading
from shmbridge.tensor.models.fitted import Fitted
from shmbridge.tensor.models.hierarchical import HtModel

PHASES = ("read", "partition", "publish", "attach", "prepare", "solve")
AGREES = 0.9  # a match score from which two models tell the same story


def show_fit(model: Fitted, output: Path | None, as_json: bool) -> None:
    report = model.report | {"seconds": dict.fromkeys(PHASES, 0.0) | model.report["seconds"]}
    entries = "dense" if report["kind"] == "dense" else f"{report['nnz']:,} nonzeros"
    lines = {
        "tensor": f"{format_shape(report['shape'])}, {entries}",
        "model": f"{size(model)} by {report['method']}" + f", seed {report['seed']}" * isinstance(model, Model),
        "procs": f"{report['procs']}, with {report['settings']['threads']} thread(s) each"
        + f", on {report['device']}" * (report["device"] != "cpu"),
        **quality(model),
        "seconds": ", ".join(f"{phase} {spent:.2f}" for phase, spent in report["seconds"].items() if spent),
        "saved": str(output or "no; add -o MODEL.npz to keep the model"),
    }
    show_result(report, lines, as_json, _sweep_table(model))


def size(model: Any) -> str:
    return (
        f"rank {model.rank}" if isinstance(model, Model) else f"ranks {', '.join(map(str, model.ranks.values())) or 1}"
    )


def quality(model: Fitted) -> dict[str, str]:
    """Whatever the report says about how far to trust the model. Another program's may say nothing."""
    report, lines = model.report, {}
    if isinstance(model, HtModel):
        lines["compression"] = f"{model.compression:,.1f} cells for each number"
        return lines | ({"error": f"{model.error:.6g}, relative to the norm"} if model.is_ours else {})
    if not model.is_ours:
        return {}
    ending = (
        f"after {report['iterations']} {'epochs' if report['method'] == 'gcp' else 'iterations'} ({model.stop_reason})"
    )
    if model.fit is not None:
        lines["fit"] = f"{model.fit:.8f} {ending}"
    else:
        kind = f"{report['settings']['loss']}, {'exact' if report['loss_is_exact'] else 'estimated'}"
        lines["loss"] = f"{model.loss:.8g} ({kind}) {ending}"
    if (sweep := report.get("sweep")) and sweep["best"] is None:
        lines["rank"] = (
            f"{report['rank']} was being tried when the sweep was stopped; the figure leaves out held-out cells"
        )
    elif sweep:
        verdict = "the score is still improving, so try higher ranks" if sweep["still_improving"] else "it is the best"
        lines["rank"] = f"{sweep['best']}, chosen on held-out cells; {verdict}"
    if starts := report.get("starts"):
        others = [start["match"] for start in starts if start["seed"] != report["seed"]]
        lines["starts"] = (
            f"{sum(match >= AGREES for match in others)} of {len(others)} others found the same components "
            f"(match score {AGREES} or more); the mean score is {report['agreement']:.2f}"
        )
    return lines


def _sweep_table(model: Fitted) -> list[str]:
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
    agreement, labels = model.is_ours and model.report.get("component_agreement"), model.labels
    return [
        {
            "weight": weight,
            "agreement": agreement[component] if agreement else None,
            "modes": {name: _largest(model, mode, component, top) for mode, name in enumerate(labels.names)},
        }
        for component, weight in enumerate(model.weights.tolist())
    ]


def _largest(model: Fitted, mode: int, column: int, top: int) -> list[dict[str, Any]]:
    values = model.factors[mode][:, column]
    return [{"label": model.labels.text(mode, index), "value": float(values[index])} for index in leading(values, top)]


def _listed(entries: list[dict[str, Any]]) -> str:
    return ", ".join(f"{entry['label']} ({entry['value']:.2g})" for entry in entries)


def nodes(model: HtModel, top: int) -> list[dict[str, Any]]:
    """Each one's rank and error, and for a leaf the largest entries of its first vector."""
    errors = {tuple(node["modes"]): node["error"] for node in model.report["nodes"]} if model.is_ours else {}
    return [
        {
            "modes": [model.labels.names[mode] for mode in node],
            "rank": rank,
            "error": errors.get(node),
            "first_vector": _largest(model, node[0], 0, top) if len(node) == 1 else [],
        }
        for node, rank in model.ranks.items()
    ]


def node_lines(described: list[dict[str, Any]]) -> list[str]:
    rows = [
        (
            ", ".join(node["modes"]),
            node["rank"],
            "" if node["error"] is None else f"{node['error']:.3g}",
            _listed(node["first_vector"]),
        )
        for node in described
    ]
    return ["", *in_columns([("node", "rank", "error", "first vector"), *rows])]


def component_lines(described: list[dict[str, Any]]) -> Iterator[str]:
    for number, component in enumerate(described, start=1):
        agreement = "" if component["agreement"] is None else f", agreement {component['agreement']:.2f}"
        yield from ("", f"component {number}: weight {component['weight']:.6g}{agreement}")
        yield from in_columns(("", name, _listed(entries)) for name, entries in component["modes"].items())


def misfit_lines(model: Fitted, misfits: list[Any]) -> list[str]:
    rows = [(*cell.labels, f"{cell.value:.6g}", f"{cell.predicted:.4g}", f"{cell.excess:.4g}") for cell in misfits]
    return [
        "",
        "the cells explained worst",
        *in_columns([(*model.labels.names, "value", "model", "excess loss"), *rows]),
    ]
