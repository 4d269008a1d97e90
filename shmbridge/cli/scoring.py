"""The command that sets new data against a model: score."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.cli import options, reports
from shmbridge.cli.display import show_result
from shmbridge.formats.atomic import check_writable
from shmbridge.formats.models.model_file import load_model, save_model
from shmbridge.jobs.read import read
from shmbridge.jobs.summary import quality, worst_scores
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
    options.refuse_to_overwrite(output, path, source, missing)
    model = load_model(path)
    name = model.labels.names[model.labels.mode_meant(mode)]
    if output:
        check_writable(output)
    as_fitted = model.report.get("settings", {}).get("missing") if model.is_ours else None
    x = read(source, missing=missing or (as_fitted if as_fitted == "nan" else None), **options.as_for(model, reading))
    new = model.transform(x, mode, missing=missing, loss=loss)
    if output:
        save_model(new, output)
    worst, unseen = worst_scores(new), new.report["unseen"]
    result: dict[str, Any] = {key: new.report[key] for key in ("shape", "fit", "loss", "unseen") if key in new.report}
    result |= {"mode": name, "slices": [{"label": label, "score": value} for label, value in worst]}
    lines = {"data": format_shape(new.shape), **quality(new)}
    lines |= {"unseen": ", ".join(f"{count:,} label(s) of {of}" for of, count in unseen.items())} if unseen else {}
    if count := new.report["scores"].count(None):
        lines["unscored"] = f"{count:,} slice(s), whose cells are all missing or at unseen labels"
    table = [(name, "score"), *((label, f"{value:.4g}") for label, value in worst[:top])]
    heading = "the worst first; a score counts standard deviations from what is usual"
    show_result(result, lines, as_json, reports.in_sections([(heading, table)]))
