"""Set a finished model against data: pair their labels, and measure how well it fits. This loads Numba."""

import logging
from typing import Any, Generic, NamedTuple, cast

import numpy as np

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.missing.setting import as_setting
from shmbridge.formats.models.families import family_of
from shmbridge.jobs.job import with_own_nan
from shmbridge.jobs.read import weighted
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.missing.unlisted import refuse_doubtful_zeros
from shmbridge.solvers.core.preparation.filling import as_dense
from shmbridge.solvers.judge.as_fitted import model_divided, scale_under, tensor_divided
from shmbridge.solvers.judge.diagnostics.diagnosis import LastPass
from shmbridge.solvers.judge.diagnostics.misfits import Misfit, worst
from shmbridge.solvers.judge.new_data.fitted import mean_weight_in
from shmbridge.solvers.request.requests import checked_settings
from shmbridge.tensor import DenseTensor, Fitted, Mask, Missing, Model, SparseTensor, Tensor
from shmbridge.tensor.labels.labels import printable
from shmbridge.tensor.labels.timekeeping import warn_of_other_time_zones
from shmbridge.tensor.losses import Loss, Mean
from shmbridge.tensor.missing import Marked, all_missing
from shmbridge.tensor.models.pairing import F, Pairing, with_rows

log = logging.getLogger(__name__)


class _Paired(NamedTuple, Generic[F]):
    """A _Paired is a model and data that have been narrowed to the labels that they share, in the same order."""

    model: F
    x: Tensor
    missing: Any  # the setting, for `x`
    loss: Loss
    rows: list[Any]  # for each mode, the indices that these rows have in the whole model


def worst_cells(
    model: Fitted, x: Tensor, count: int, missing: Any, loss: Loss | str | None, cell_weights: Any
) -> list[Misfit]:
    """Return the `count` cells of `x` that the model fits worst, each with its indices in the model."""
    return _worst_cells(_paired(model, x, missing, loss, cell_weights), count)


def _worst_cells(paired: _Paired[Any], count: int) -> list[Misfit]:
    unknown = all_missing(paired.missing, paired.x)
    only_listed = unknown.unlisted or paired.loss.needs_listed_cells
    mask = Mask(Marked(unknown, paired.x.shape), only_listed)
    misfits = []
    for misfit in worst(paired.model, paired.x, paired.loss, mask, count):
        cell = tuple(int(rows[index]) for rows, index in zip(paired.rows, misfit.cell, strict=True))
        misfits.append(misfit._replace(cell=cell))
    return misfits


def diagnosed(
    model: Fitted, x: Tensor, missing: Any, loss: Loss | str | None = None, cell_weights: Any = None
) -> Model:
    """Return a CP `model` in its standard form, with the diagnostics that it has on `x`."""
    if not isinstance(model, Model):
        raise InputError(f"diagnostics need a CP model, and this one is {family_of(model).name}")
    return _diagnosed(_paired(model, x, missing, loss, cell_weights))


def diagnosed_with_worst_cells(model: Fitted, x: Tensor, missing: Any, count: int) -> tuple[Fitted, list[Misfit]]:
    """Return what `diagnosed` does, and the worst cells of that result. The data are paired, and warned of, once.

    A model of another family than CP stays as it is.
    """
    paired = _paired(model, x, missing, None, None)
    if not isinstance(model, Model):
        return model, _worst_cells(paired, count)
    model = _diagnosed(paired)
    rows = [range(length) for length in model.shape]
    return model, _worst_cells(paired._replace(model=model, rows=rows), count)


def _diagnosed(paired: _Paired[Any]) -> Model:
    model: Model = paired.model
    _, x, asked, chosen, _ = paired
    check_judges(chosen, model)
    centred, asked = without_offsets(model, x, asked)
    model = model.normalized()
    judged = model
    scale = scale_under(model, chosen)
    if scale:  # The fit saw its data divided by these sizes, and is judged in the same units.
        judged = model_divided(model, scale)
        centred = tensor_divided(centred, scale)
    tensor, _ = as_observed(DistributedTensor.alone(centred), asked, chosen)
    if model.labels.are_plain:
        model.labels = x.labels
    with Threads(default_threads(tensor.team)) as threads, OneBlasThread():
        last_pass = LastPass(tensor, cast(Striped, Striped.of(judged, tensor.team)), chosen, threads)
        return model.diagnosed(last_pass.diagnostics())


def without_offsets(model: Fitted, x: Tensor, asked: Any) -> tuple[Tensor, Any]:
    """Return `x` less a centred model's offsets, and the setting `missing` for that tensor in place of `asked`."""
    if not isinstance(model, Model) or model.offsets is None:
        return x, asked
    dense, asked = as_dense(DistributedTensor.alone(x), asked, "`center`")
    (block,) = dense.blocks
    return DenseTensor(block.values - model.offsets, x.labels, cell_weights=block.cell_weights), asked


def check_judges(loss: Loss, model: Model) -> None:
    """Refuse a `loss` that does not apply to the values of `model`."""
    if loss.to_mean == Mean() and model.to_mean() != Mean():
        raise InputError(f"this model's values are not the data's means, so the {loss.name} loss cannot judge it")
    if loss.bounds[0] >= 0 and min(factor.min() for factor in model.normalized().factors) < 0:
        raise InputError(f"the {loss.name} loss needs factors that are not negative, and this model has some")


def tell_of_unseen(unseen: dict[str, int]) -> None:
    """Warn of the labels that were left out. `unseen` has their count by the name of each mode."""
    if unseen:
        counts = " and ".join(f"{count:,} of {printable(name)}" for name, count in unseen.items())
        log.warning("left out the labels that the model has not seen: %s", counts)


def check_zeros(model: Fitted, x: Tensor, asked: Any, loss: Loss) -> None:
    """Refuse a table's doubtful zeros as a fit does, unless those of the model's own data were plain zeros."""
    had_zeros = model.is_ours and model.report.get("kind") != "dense" and "unlisted" not in model.report
    if isinstance(x, SparseTensor) and not had_zeros:
        refuse_doubtful_zeros(DistributedTensor.alone(x), asked, loss)


def _paired(model: F, x: Tensor, missing: Any, loss: Loss | str | None, cell_weights: Any) -> _Paired[F]:
    """Pair the modes and labels of `model` and `x` by name. If either has no labels, they must have the same shape."""
    asked, chosen = fitted_with(model, x, missing, loss)
    x = weighted_like_fit(model, x, cell_weights, asked, chosen)
    rows: list[Any] = [range(length) for length in x.shape]
    if not (any(model.labels) and any(x.labels)):
        model.check_shape(x.shape, "the model")
    elif model.labels != x.labels:
        pairing = Pairing.of(model.labels, x.labels, not x.is_dense)
        tell_of_unseen(pairing.unseen(model.labels.names))
        rows = pairing.shared
        model = with_rows(model, rows)
        on_shared_rows = pairing.on_shared_rows()
        asked = on_shared_rows.missing(asked) if isinstance(asked, Missing) else asked
        x = on_shared_rows.tensor(x, model.labels)
    check_zeros(model, x, asked, chosen)
    return _Paired(model, x, asked, chosen, rows)


def weighted_like_fit(model: Fitted, x: Tensor, given: Any, asked: Any, loss: Loss) -> Tensor:
    """Return `x` with the weights that are `given`, or with its own. `asked` is its setting `missing`.

    If it has none although the model's data had, its cells get their mean weight, so that the fit's penalties and its
    prior keep their strength beside them. Unlisted zeros can only count once, and so the entries among them do too.
    """
    only_listed = all_missing(asked, x).unlisted or loss.needs_listed_cells
    x = weighted(x, given, only_listed)
    mean_weight = mean_weight_in(model)
    if x.cell_weights is not None or not mean_weight:
        return x
    if given is None:
        log.warning("the model was fitted with %s, but all cells of these data count alike", as_keyword("cell_weights"))
    if isinstance(x, DenseTensor):
        return x.with_cell_weights(np.full([1] * len(x.shape), mean_weight))
    return x.with_cell_weights(np.full(x.nnz, mean_weight)) if only_listed else x


def fitted_with(model: Fitted, x: Tensor, missing: Any, loss: Loss | str | None) -> tuple[Any, Loss]:
    """Return the setting `missing` for `x`, and the loss. Each is as given, or else as in the fit that made `model`."""
    warn_of_other_time_zones(model.labels.timekeeping, x.labels.timekeeping, x.labels.names)
    settings = model.report.get("settings", {}) if model.is_ours else {}
    if missing is None:
        missing = settings.get("missing")
        if missing == "marked":
            raise InputError(
                "the model was fitted with cells marked as missing; give the same `missing` again, or this data's"
                " own, or none"
            )
    if loss is None:
        loss = settings.get("loss", "gaussian")
        if loss == "custom":
            raise InputError("the model was fitted with a loss of your own; give the same loss again")
    asked = as_setting(missing, x.labels)
    if isinstance(x, DenseTensor) and x.nan_is_missing:
        asked = with_own_nan(asked, [x.array], Team())
    return asked, checked_settings({"loss": loss})["loss"]
