"""The verb that sets new data against a fitted model."""

from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.models.families import family_of
from shmbridge.jobs.comparison import check_judges, check_zeros, fitted_with, tell_of_unseen, without_offsets
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.penalties.setting import is_bounded
from shmbridge.solvers.judge.new_data.weighed import transformed
from shmbridge.solvers.judge.report import REPORT_VERSION
from shmbridge.tensor import DenseTensor, Fitted, Labels, Missing, Model, SparseTensor, Tensor, TuckerModel
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.labels import default_names, printable
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.models.alignment import modes_named
from shmbridge.tensor.models.pairing import Pairing, with_rows

# As measured, beside the new rows.
BYTES_PER_INDEX = 17
BYTES_PER_SLICE = 300


def transform(model: Fitted, x: Any, mode: int | str, missing: Any, loss: Loss | str | None) -> Fitted:
    if not isinstance(model, Model | TuckerModel):
        raise InputError(f"new data need a CP or a Tucker model, and this one is {family_of(model).name}")
    if len(model.shape) < 2:
        raise InputError("new data need a model of at least two modes")
    free, x = model.labels.mode_meant(mode), as_tensor(x)
    asked, chosen = fitted_with(model, x, missing, loss)
    if isinstance(model, Model):
        check_judges(chosen, model)
    if len(x.shape) == len(model.shape) - 1:
        x, asked = _as_one_slice(x, asked, free, model.labels.names[free])
    _require_room(model, x, free)
    pairing = Pairing.of(model.labels, x.labels, not x.is_dense, free)
    unseen, own = pairing.unseen(model.labels.names), x.labels[pairing.modes[free]]
    tell_of_unseen(unseen)
    whole, part = _with_mode(model.labels, free, own, len(pairing.rows[free]), x.labels.base), model
    if x.is_dense:  # which says nothing of the labels that it lacks, where a sparse tensor has zeros
        shared = [np.arange(model.shape[k]) if k == free else rows for k, rows in enumerate(pairing.shared)]
        part, pairing = with_rows(model, shared), pairing.narrowed()
    had_entries = _slices_with_entries(x, pairing.modes[free])
    x = pairing.tensor(x, _with_mode(part.labels, free, own, whole.shape[free], x.labels.base))
    asked = pairing.missing(asked) if isinstance(asked, Missing) else asked
    if isinstance(model, Model) and model.centred_mode not in (None, free):
        raise InputError(
            f"this model has offsets for each slice of {printable(model.labels.names[free])}, and none for new ones"
        )
    check_zeros(model, x, asked, chosen)
    centred, asked = without_offsets(part, x, asked)
    settings = {**(model.report.get("settings", {}) if model.is_ours else {}), "loss": chosen.name}
    constraints = {str(mode): text for mode, text in (settings.get("constraints") or {}).items()}
    nonneg = bool(settings.get("nonneg")) or is_bounded(constraints.get(str(free)))
    with OneBlasThread():
        rows, figures = transformed(part, centred, free, chosen, asked, nonneg)
    for index in had_entries - _slices_with_entries(x, free):  # all of them at unseen labels
        figures["scores"][index] = None
    rank = model.rank if isinstance(model, Model) else list(model.ranks)
    report = {"shmbridge": REPORT_VERSION, "method": "transform", "shape": list(whole.shape), "rank": rank}
    report |= {"settings": settings, "scored_mode": free, "unseen": unseen, **figures}
    report |= {"unlisted": model.report["unlisted"]} if "unlisted" in model.report else {}
    report |= {"needs_mean": True} if chosen.hides_its_mean else {}
    report |= {"scale": scale.as_data()} if (scale := model.scale) and scale.mode != free else {}
    result = model.with_factors([*model.factors[:free], rows, *model.factors[free + 1 :]])
    result.report, result.labels, result.mean = report, whole, model.mean or chosen.mean_for_model
    if isinstance(model, Model) and isinstance(result, Model):
        result.offsets = model.offsets
    return result


def _require_room(model: Model | TuckerModel, x: Tensor, free: int) -> None:
    """Refuse modes that are too long for memory: every index is paired, and every slice gets a row and a score."""
    if len(x.shape) != len(model.shape):  # pairing refuses that
        return
    slices = x.shape[modes_named(model.labels, x.labels).index(free)]
    row_bytes = 8 * model.factors[free].shape[1]
    size = BYTES_PER_INDEX * sum(x.shape) + (BYTES_PER_SLICE + 2 * row_bytes) * slices
    require_memory(Team(), size, f"scoring a {format_shape(x.shape)} tensor")


def _slices_with_entries(x: Tensor, mode: int) -> set[int]:
    return set(np.unique(x.coords[mode]).tolist()) if isinstance(x, SparseTensor) else set()


def _with_mode(labels: Labels, mode: int, texts: Any, length: int, base: int) -> Labels:
    shape = (*labels.shape[:mode], length, *labels.shape[mode + 1 :])
    return Labels(
        shape,
        labels.by_name() | {labels.names[mode]: texts},
        base if labels.are_plain else labels.base,
        labels.timekeeping,
    )


def _as_one_slice(x: Tensor, asked: Any, mode: int, name: str) -> tuple[Tensor, Any]:
    """Data that lack the mode get it, with one index."""
    shape, named = (*x.shape[:mode], 1, *x.shape[mode:]), list(x.labels.by_name().items())
    named.insert(mode, (name, None))
    is_named = x.labels.names != default_names(len(x.shape)) and name not in x.labels.names
    labels = x.labels.with_texts(shape, dict(named) if is_named else [texts for _, texts in named])
    if isinstance(asked, Missing):
        cells = np.insert(asked.cells.reshape(len(x.shape), -1), mode, 0, axis=0)
        boxes = np.insert(asked.boxes.reshape(-1, len(x.shape), 2), mode, (0, 1), axis=1)
        asked = Missing(cells, boxes, unlisted=asked.unlisted, nan=asked.nan)
    if isinstance(x, DenseTensor):
        return DenseTensor(np.expand_dims(x.array, mode), labels), asked
    coords, missing_cells = (np.insert(cells, mode, 0, axis=0) for cells in (x.coords, x.missing_cells))
    return SparseTensor(coords, x.values, shape, labels, missing_cells=missing_cells, unlisted=x.unlisted), asked
