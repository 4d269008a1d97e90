"""This module holds `transform`, which sets new data against a fitted model."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.models.families import family_of
from shmbridge.jobs.comparison import (
    check_judges,
    check_zeros,
    fitted_with,
    tell_of_unseen,
    weighted_like_fit,
    without_offsets,
)
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.penalties.setting import without_penalties
from shmbridge.solvers.core.penalties.stated import Stated
from shmbridge.solvers.judge.new_data.penalties import RowSettings
from shmbridge.solvers.judge.new_data.transform import transformed
from shmbridge.solvers.judge.report import REPORT_VERSION
from shmbridge.tensor import DenseTensor, Fitted, Labels, Missing, Model, SparseTensor, Tensor, TuckerModel
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.labels import default_names, printable
from shmbridge.tensor.losses import GAUSSIAN, Loss
from shmbridge.tensor.models.alignment import modes_named
from shmbridge.tensor.models.pairing import Pairing, with_rows

log = logging.getLogger(__name__)

# As measured, beside the new rows.
BYTES_PER_INDEX = 17
BYTES_PER_SLICE = 300


def transform(
    model: Fitted, x: Any, mode: int | str, missing: Any, loss: Loss | str | None, cell_weights: Any
) -> Fitted:
    """Return the model of `x` that has new rows in one mode, as `Fitted.transform` describes."""
    if not isinstance(model, Model | TuckerModel):
        raise InputError(f"new data need a CP or a Tucker model, and this one is {family_of(model).name}")
    if len(model.shape) < 2:
        raise InputError("new data need a model of at least two modes")
    free = model.labels.mode_meant(mode)
    x = as_tensor(x)
    missing, loss = fitted_with(model, x, missing, loss)
    x = weighted_like_fit(model, x, cell_weights, missing, loss)
    if isinstance(model, Model):
        check_judges(loss, model)
    if len(x.shape) == len(model.shape) - 1:
        x, missing = _as_one_slice(x, missing, free, model.labels.names[free])
    _require_room(model, x, free)
    paired = _paired(model, x, missing, free)
    if isinstance(model, Model) and model.centred_mode not in (None, free):
        name = printable(model.labels.names[free])
        raise InputError(
            f"this model has offsets for each slice of {name}, and none for new ones; "
            "only the mode that was given as `center` can take new slices"
        )
    check_zeros(model, paired.x, paired.missing, loss)
    centred, missing = without_offsets(paired.model, paired.x, paired.missing)
    settings = _settings_under(model, loss)
    with OneBlasThread():
        rows, figures = transformed(model, paired.model, centred, free, loss, missing, _row_settings(model, settings))
    for index in paired.emptied_slices:
        figures["scores"][index] = None

    result = model.with_factors([*model.factors[:free], rows, *model.factors[free + 1 :]])
    result.report = _report(model, free, paired, settings, loss) | figures
    result.labels = paired.labels
    result.mean = model.mean or loss.mean_for_model
    if isinstance(model, Model) and isinstance(result, Model):
        result.offsets = model.offsets
    return result


class _Paired(NamedTuple):
    """_Paired has a model and new data whose indices mean the same, in every mode but the free one."""

    model: Model | TuckerModel
    x: Tensor
    missing: Any
    labels: Labels  # of the result: the whole model's, with those of the new slices
    unseen: dict[str, int]  # how many labels of the data were left out, by mode
    emptied_slices: set[int]  # whose entries were all at such labels


def _paired(model: Model | TuckerModel, x: Tensor, missing: Any, free: int) -> _Paired:
    """Pair modes by name and indices by label. A sparse tensor has zeros at the labels that it lacks.

    A dense tensor says nothing of them, so the model loses those indices instead.
    """
    pairing = Pairing.of(model.labels, x.labels, not x.is_dense, free)
    unseen = pairing.unseen(model.labels.names)
    tell_of_unseen(unseen)
    new_texts = x.labels[pairing.modes[free]]
    length = len(pairing.rows[free])
    labels = _with_mode(model.labels, free, new_texts, length, x.labels.base)
    if x.is_dense:
        shared = [np.arange(model.shape[k]) if k == free else rows for k, rows in enumerate(pairing.shared)]
        model = with_rows(model, shared)
        pairing = pairing.on_shared_rows()
    had_entries = _slices_with_entries(x, pairing.modes[free]) if unseen else set()
    x = pairing.tensor(x, _with_mode(model.labels, free, new_texts, length, x.labels.base))
    missing = pairing.missing(missing) if isinstance(missing, Missing) else missing
    emptied_slices = had_entries - _slices_with_entries(x, free) if unseen else set()
    return _Paired(model, x, missing, labels, unseen, emptied_slices)


def _settings_under(model: Fitted, loss: Loss) -> dict[str, Any]:
    """Return the settings of the model's fit, for new data under this `loss`.

    The strengths of penalties are in units of the fit's loss, so under another only the hard limits stay.
    """
    of_fit = model.report.get("settings", {}) if model.is_ours else {}
    fitted_under = of_fit.get("loss", GAUSSIAN.name)
    settings = {**of_fit, "loss": loss.name}
    if loss.name == fitted_under:
        return settings
    kept = Stated(constraints=without_penalties(settings.get("constraints") or {}))._asdict()
    dropped = {name: value for name, value in kept.items() if settings.get(name) and settings[name] != value}
    if dropped:
        names = " and ".join(map(as_keyword, dropped))
        log.warning("dropped the penalties of %s, which go with the loss of the fit only", names)
    return settings | dropped


def _row_settings(model: Fitted, settings: dict[str, Any]) -> RowSettings:
    """A report that was saved as JSON has the modes' numbers as text."""
    constraints = {int(mode): text for mode, text in (settings.get("constraints") or {}).items()}
    stated = Stated.among(settings | {"constraints": constraints})
    return RowSettings(bool(settings.get("nonneg")), stated, model.is_ours and settings.get("prior") != "none")


def _report(
    model: Model | TuckerModel, free: int, paired: _Paired, settings: dict[str, Any], loss: Loss
) -> dict[str, Any]:
    """Return the result's report, but for the figures of the new rows."""
    report = {
        "shmbridge": REPORT_VERSION,
        "method": "transform",
        "shape": list(paired.labels.shape),
        "rank": model.rank if isinstance(model, Model) else list(model.ranks),
        "settings": settings,
        "scored_mode": free,
        "unseen": paired.unseen,
    }
    report |= {
        name: model.report[name]
        for name in ("unlisted", "mean_cell_weight", "component_shares")
        if name in model.report
    }
    if size := model.report.get("data_size"):
        # The penalties go by a typical slice's norm. That stays, so the result transforms further data as `model` does.
        report["data_size"] = size | {"norm": size["norm"] * math.sqrt(paired.labels.shape[free] / model.shape[free])}
    if loss.hides_its_mean:
        report["needs_mean"] = True
    if model.scale and model.scale.mode != free:
        report["scale"] = model.scale.as_data()
    return report


def _require_room(model: Model | TuckerModel, x: Tensor, free: int) -> None:
    """Refuse modes that are too long for memory: every index is paired, and every slice gets a row and a score."""
    if len(x.shape) != len(model.shape):  # pairing refuses that
        return
    slices = x.shape[modes_named(model.labels, x.labels).index(free)]
    row_bytes = 8 * model.factors[free].shape[1]
    size = BYTES_PER_INDEX * sum(x.shape) + (BYTES_PER_SLICE + 2 * row_bytes) * slices
    require_memory(Team(), size, f"scoring a {format_shape(x.shape)} tensor")


def _slices_with_entries(x: Tensor, mode: int) -> set[int]:
    return set(np.flatnonzero(np.bincount(x.coords[mode])).tolist()) if isinstance(x, SparseTensor) else set()


def _with_mode(labels: Labels, mode: int, texts: Any, length: int, base: int) -> Labels:
    """Return the `labels` with other `texts` and another `length` in one mode."""
    shape = (*labels.shape[:mode], length, *labels.shape[mode + 1 :])
    return Labels(
        shape,
        labels.by_name() | {labels.names[mode]: texts},
        base if labels.are_plain else labels.base,
        labels.timekeeping,
    )


def _as_one_slice(x: Tensor, asked: Any, mode: int, name: str) -> tuple[Tensor, Any]:
    """Give data that lack the mode one index in it, and return them with their setting for missing cells."""
    shape = (*x.shape[:mode], 1, *x.shape[mode:])
    named = list(x.labels.by_name().items())
    named.insert(mode, (name, None))
    is_named = x.labels.names != default_names(len(x.shape)) and name not in x.labels.names
    labels = x.labels.with_texts(shape, dict(named) if is_named else [texts for _, texts in named])
    if isinstance(asked, Missing):
        cells = np.insert(asked.cells.reshape(len(x.shape), -1), mode, 0, axis=0)
        boxes = np.insert(asked.boxes.reshape(-1, len(x.shape), 2), mode, (0, 1), axis=1)
        asked = Missing(cells, boxes, unlisted=asked.unlisted, nan=asked.nan)
    if isinstance(x, DenseTensor):
        weights = None if x.cell_weights is None else np.expand_dims(x.cell_weights, mode)
        return DenseTensor(np.expand_dims(x.array, mode), labels, cell_weights=weights), asked
    coords, missing_cells = (np.insert(cells, mode, 0, axis=0) for cells in (x.coords, x.missing_cells))
    listed = SparseTensor(coords, x.values, shape, labels, missing_cells=missing_cells, unlisted=x.unlisted)
    return listed.with_cell_weights(x.cell_weights), asked
