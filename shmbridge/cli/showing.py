"""This module has the command `show`, which describes, plots and exports a model."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge import on_demand
from shmbridge.cli import options
from shmbridge.cli.reports import show_result
from shmbridge.errors import InputError
from shmbridge.formats.models.factor_tables import save_factors, table_paths
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.family import Section
from shmbridge.formats.models.model_file import load_model
from shmbridge.jobs.explain import WORST_CELLS, save_plot
from shmbridge.jobs.summary import quality
from shmbridge.tensor import Fitted, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.diagnostics import Slice

log = logging.getLogger(__name__)


@options.with_input_options
def show(
    path: Annotated[Path, Argument(metavar="MODEL", help="A model file, or ktensor text.")],
    *,
    top: Annotated[int, Option(metavar="N", min=1, help="Labels to list for each mode.")] = 5,
    plot: Annotated[Path | None, Option(metavar="OUT.png", help="Draw the components and the convergence.")] = None,
    overlay: Annotated[bool, Option("--overlay", help="With --plot: one panel for each mode's components.")] = False,
    csv: Annotated[Path | None, Option(metavar="DIR", help="Write the labelled factors here.")] = None,
    slices: Annotated[str | None, Option(metavar="MODE", help="List this mode's slices, the worst first.")] = None,
    worst: Annotated[Path | None, Option(metavar="INPUT", help="Judge by this data, and list its worst cells.")] = None,
    missing: Annotated[str | None, Option(metavar="FILE", help="With --worst: the cells that were unknown.")] = None,
    as_json: options.Json = False,
    reading: dict[str, Any],
) -> None:
    """Print a model's components by their labels."""
    if not worst and (reading or missing):
        needless_option = next(iter(reading), "missing").replace("_", "-")
        raise InputError(f"--{needless_option} applies only with --worst INPUT")
    if overlay and not plot:
        raise InputError("--overlay applies only with --plot")
    model = load_model(path)
    csv_files = table_paths(model, csv) if csv else []
    for output in plot, *csv_files:
        options.refuse_to_overwrite(output, path, worst, missing, reading.get("cell_weights"))

    family = family_of(model)
    model = family.standard(model)
    misfits = None
    if worst:
        tensor = options.read_for_model(worst, model, reading, missing)
        model, misfits = on_demand.comparison.diagnosed_with_worst_cells(model, tensor, missing, WORST_CELLS)

    description, sections = family.describe(model, top)
    result = {"shape": list(model.shape), **description}
    if slices is not None:
        name, all_slices = _slices_of(model, slices)
        result["slices"][name] = [each._asdict() for each in all_slices]
        sections = [_slice_table(name, all_slices)]  # this replaces the components
    if misfits is not None:
        result["worst"] = [cell._asdict() for cell in misfits]
        sections.append(_misfit_table(model, misfits))

    if plot:
        _draw(model, plot, overlay)
    if csv:
        save_factors(model, csv)
        log.info("wrote the factors to %s", csv)
    lines = {"model": f"{format_shape(model.shape)}, {family.size(model)}", **quality(model)}
    show_result(result, lines, as_json, sections)


def _slices_of(model: Fitted, mode_given: str) -> tuple[str, list[Slice]]:
    """Return the name of the mode that the user gave, and its slices with the worst first."""
    if not (isinstance(model, Model) and model.diagnostics):
        raise InputError("--slices needs a CP model with diagnostics; give its data with --worst INPUT")
    mode = model.labels.mode_meant(mode_given)
    return model.labels.names[mode], model.diagnostics.slices(mode)


def _slice_table(name: str, slices: list[Slice]) -> Section:
    header = (name, "residual", "leverage")
    rows = [(each.label, f"{each.residual:.4g}", f"{each.leverage:.3f}") for each in slices]
    return Section(f"the slices of {name}, worst first", [header, *rows])


def _misfit_table(model: Fitted, misfits: list[Any]) -> Section:
    """Return a table of the cells that `worst_cells` found."""
    header = (*model.labels.names, "value", "model", "excess loss")
    rows = [(*cell.labels, f"{cell.value:.6g}", f"{cell.predicted:.4g}", f"{cell.excess:.4g}") for cell in misfits]
    return Section("the cells explained worst", [header, *rows])


def _draw(model: Fitted, path: Path, overlay: bool) -> None:
    """Save the model's plot, and tell the user if it leaves out some of the factors' columns."""
    save_plot(model, path, overlay=overlay)
    family = family_of(model)
    columns_drawn = len(family.column_titles(model))
    columns = max(factor.shape[1] for factor in model.factors)
    if columns_drawn < columns:
        log.info("drew the %d largest %ss in %s", columns_drawn, family.column, path)
    else:
        log.info("drew %s", path)
