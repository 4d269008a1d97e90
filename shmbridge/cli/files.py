"""The commands that look at files: info, convert and show."""

import logging
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from shmbridge import on_demand
from shmbridge.cli import options, reports
from shmbridge.cli.display import show_result
from shmbridge.errors import InputError
from shmbridge.formats import writers
from shmbridge.formats.atomic import check_writable
from shmbridge.formats.models.factor_tables import save_factors, table_paths
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.model_file import load_model
from shmbridge.formats.reader import Source
from shmbridge.jobs.explain import save_plot, worst_cells
from shmbridge.jobs.read import read, read_content
from shmbridge.jobs.summary import quality
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DenseTensor, Fitted, Labels, Model, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.missing import Unlisted
from shmbridge.tensor.models.rebuilt import Rebuilt
from shmbridge.tensor.sparse import euclidean_norm

log = logging.getLogger(__name__)


@options.with_input_options
def info(source: options.Input, *, as_json: options.Json = False, reading: dict[str, Any]) -> None:
    """Describe a tensor file or a table."""
    tensor = read(source, **reading)
    values, missing = tensor.values, tensor.missing_cells.shape[1]
    if tensor.own_missing.unlisted == Unlisted.UNKNOWN:
        missing = Box.whole(tensor.shape).cells - tensor.nnz
    if isinstance(tensor, DenseTensor) and tensor.has_unknown:
        values = values[~np.isnan(values)]
        missing = tensor.array.size - values.size
    with np.errstate(over="ignore", invalid="ignore"):
        total, norm = float(values.sum(dtype=np.float64)), euclidean_norm(values)
    nnz = int(np.count_nonzero(values)) if tensor.is_dense else tensor.nnz
    is_sparse = isinstance(tensor, SparseTensor)
    result: dict[str, Any] = {
        "kind": "sparse" if is_sparse else "dense",
        "shape": list(tensor.shape),
        "nnz": nnz,
        "sum": total if np.isfinite(total) else None,  # JSON has no infinity
        "norm": norm if np.isfinite(norm) else None,
        "index_base": tensor.labels.base if is_sparse and "modes" not in reading else None,
    }
    lines = {
        "kind": result["kind"],
        "shape": format_shape(tensor.shape),
        "nnz": f"{nnz:,} ({100 * nnz / Box.whole(tensor.shape).cells:.3g}% of the cells)",
        "sum": f"{total:.10g}",
        "norm": f"{norm:.10g}",
    }
    if missing:
        result["missing"], lines["missing"] = missing, f"{missing:,} cells"
    if tensor.own_missing.unlisted == Unlisted.IN_DOUBT and nnz < Box.whole(tensor.shape).cells:
        lines["unlisted"] = "in doubt, since zero lies far outside the values"
    lines |= {} if result["index_base"] is None else {"index base": result["index_base"]}
    show_result(result, lines | _label_lines(tensor.labels), as_json)


def _label_lines(labels: Labels) -> dict[str, str]:
    return {
        f"mode {mode}": f"{name}: {texts[0]} to {texts[-1]}"
        for mode, (name, texts) in enumerate(labels.by_name().items())
        if texts
    }


@options.with_input_options
def convert(
    source: Annotated[Path, Argument(metavar="IN", help="A tensor, a table with --modes, or a model.")],
    target: Annotated[Path, Argument(metavar="OUT", help=".tns: FROSTT, .txt: Tensor Toolbox, .npz or .npy: binary.")],
    *,
    to: Annotated[str | None, Option(metavar="FORMAT", help=f"One of {', '.join(writers.WRITERS)}.")] = None,
    part: Annotated[
        str | None, Option("--slice", metavar="3,:,10:20", help="Of a model: rebuild only these cells, as in numpy.")
    ] = None,
    reading: dict[str, Any],
) -> None:
    """Write a tensor or a model in another format. As .npy, a model is the data that it predicts."""
    options.refuse_to_overwrite(target, source)
    if writers.format_for(target, to) != "npy" and part is not None:
        raise InputError(f"--slice rebuilds a model's data as .npy, and {target} is not that")
    check_writable(target)
    content = read_content(Source(source, **reading), Team())
    writers.write(content if part is None else _rebuilt(content, part), target, to)
    log.info("wrote %s", target)


def _rebuilt(model: Tensor | Fitted, part: str) -> Tensor:
    if not isinstance(model, Fitted):
        raise InputError("--slice applies to a model, and this file holds a tensor")
    try:
        key = tuple(_index(word.strip()) for word in part.strip("[] ").split(","))
    except (ValueError, TypeError):
        raise InputError(
            f"--slice takes an index or a range for each mode, as in 3,:,10:20; found {part!r:.80}"
        ) from None
    if not all((rebuilt := Rebuilt.of(model, key)).shape):
        raise InputError(f"--slice {part} has no cell of a {format_shape(model.shape)} model")
    return rebuilt.as_tensor()


def _index(word: str) -> object:
    if ":" in word:
        return slice(*(int(end) if end.strip() else None for end in word.split(":")))
    return ... if word == "..." else int(word)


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
        raise InputError(f"--{next(iter(reading), 'missing').replace('_', '-')} applies only with --worst INPUT")
    if overlay and not plot:
        raise InputError("--overlay applies only with --plot")
    model = load_model(path)
    for output in plot, *(table_paths(model, csv) if csv else ()):
        options.refuse_to_overwrite(output, path, worst, missing)
    family = family_of(model)
    model = family.standard(model)
    x = read(worst, missing=missing, **options.as_for(model, reading)) if worst else None
    if x is not None and isinstance(model, Model):
        model = on_demand.comparison.diagnosed(model, x, missing)
    described, sections = family.describe(model, top)
    result = {"shape": list(model.shape), **described}
    if slices is not None:
        if not (isinstance(model, Model) and model.diagnostics):
            raise InputError("--slices needs a CP model with diagnostics; give its data with --worst INPUT")
        mode = model.labels.mode_meant(slices)
        found, name = model.diagnostics.slices(mode), model.labels.names[mode]
        result["slices"][name] = [each._asdict() for each in found]
        sections = [reports.slice_table(name, found)]
    if x is not None:
        misfits = worst_cells(model, x, missing=missing)
        result["worst"] = [cell._asdict() for cell in misfits]
        sections.append(reports.misfit_table(model, misfits))
    if plot:
        save_plot(model, plot, overlay=overlay)
        drawn, held = len(family.column_titles(model)), max(factor.shape[1] for factor in model.factors)
        log.info("drew %s", f"the {drawn} largest {family.column}s in {plot}" if drawn < held else plot)
    if csv:
        save_factors(model, csv)
        log.info("wrote the factors to %s", csv)
    lines = {"model": f"{format_shape(model.shape)}, {family.size(model)}", **quality(model)}
    show_result(result, lines, as_json, reports.in_sections(sections))
