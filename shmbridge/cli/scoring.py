"""This module has the command `score`, which rates the slices of new data against a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.cli import options
from shmbridge.cli.reports import show_result
from shmbridge.formats.atomic import check_writable
from shmbridge.formats.models.family import Section
from shmbridge.formats.models.model_file import load_model, save_model
from shmbridge.jobs.summary import quality, worst_scores
from shmbridge.tensor import Fitted
from shmbridge.tensor.boxes.box import format_shape


@options.with_input_options
def score(
    path: Annotated[Path, Argument(metavar="MODEL", help="A CP or Tucker model file, or ktensor text.")],
    source: options.Input,
    *,
    mode: Annotated[str, Option("--mode", metavar="MODE", help="The mode whose slices are new: a name, or from 0.")],
    top: Annotated[int, Option(metavar="N", min=1, help="Slices to list. --json has them all.")] = 20,
    missing: Annotated[str | None, Option(metavar="unlisted|nan|FILE|none", help="Default: as in the fit.")] = None,
    loss: Annotated[str | None, Option(metavar="NAME", help="Default: as in the fit.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="NEW.npz", help="Save the data's model.")] = None,
    as_json: options.Json = False,
    reading: dict[str, Any],
) -> None:
    """List how surprising each slice of new data is to a model, the worst first."""
    options.refuse_to_overwrite(output, path, source, missing, reading.get("cell_weights"))
    model = load_model(path)
    mode_name = model.labels.names[model.labels.mode_meant(mode)]
    if output:
        check_writable(output)
    tensor = options.read_for_model(source, model, reading, missing, loss)
    transformed = model.transform(tensor, mode, missing=missing, loss=loss)
    if output:
        save_model(transformed, output)
    _show_scores(transformed, mode_name, top, as_json)


def _show_scores(model: Fitted, mode_name: str, top: int, as_json: bool) -> None:
    """Print the scores of a `model` that `transform` returned. People get the `top` worst, and programs get all."""
    report = model.report
    worst = worst_scores(model)
    result: dict[str, Any] = {key: report[key] for key in ("shape", "fit", "loss", "unseen") if key in report}
    result["mode"] = mode_name
    result["slices"] = [{"label": label, "score": value} for label, value in worst]

    lines = {"data": format_shape(model.shape), **quality(model)}
    if report["unseen"]:
        lines["unseen"] = ", ".join(f"{count:,} label(s) of {name}" for name, count in report["unseen"].items())
    if unscored := report["scores"].count(None):
        lines["unscored"] = f"{unscored:,} slice(s), whose cells are all missing or at unseen labels"
    rows = [(label, f"{value:.4g}") for label, value in worst[:top]]
    heading = "the worst first; a score counts standard deviations from what is usual"
    show_result(result, lines, as_json, [Section(heading, [(mode_name, "score"), *rows])])
