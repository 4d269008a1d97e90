"""The verbs that explain a model: a picture of it, its diagnostics, and the cells of its data that it fits worst."""

from typing import TYPE_CHECKING, Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.missing.setting import as_setting
from shmbridge.formats.models.families import family_of
from shmbridge.formats.models.model_file import as_model
from shmbridge.formats.models.plot import draw
from shmbridge.kernels.losses import Loss
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.methods import METHODS
from shmbridge.solvers.requests import checked_settings
from shmbridge.tensor import Fitted, Mask, Model, Tensor
from shmbridge.tensor.missing import Marked, all_missing
from shmbridge.tensor.models.diagnostics import Diagnostics
from shmbridge.tensor.models.means import Mean

if TYPE_CHECKING:
    from shmbridge.solvers.selection.misfits import Misfit


def save_plot(model: Any, path: PathLike) -> None:
    """Of the largest components, or the factors' first vectors, as PNG, SVG or PDF by the name's suffix."""
    draw(model := as_model(model), path, unit_of(model))


def unit_of(model: Fitted) -> str | None:
    """What the history of its fit counts, if that was ours and iterated."""
    if not model.is_ours:
        return None
    return METHODS[name].unit if (name := model.report["method"]) in METHODS else "iteration"  # of a later release


def worst_cells(
    model: Any, x: Any, count: int = 10, *, missing: Any = None, loss: Loss | str | None = None
) -> list["Misfit"]:
    """The cells of `x`, zeros included, where the model has the most loss beyond what their value makes unavoidable.

    Each has `cell`, `labels`, `value`, `predicted` and `excess`. The loss is by default that of the fit.
    """
    from shmbridge.solvers.selection.misfits import worst  # loads Numba

    if not (isinstance(count, int) and count > 0):
        raise InputError(f"the count of cells is a whole number above 0, found {count!r}")
    model, x = as_model(model), as_tensor(x)
    asked, chosen = _as_fitted(model, x, missing, loss)
    unknown = all_missing(asked, x.missing_cells)
    mask = Mask(Marked(unknown, x.shape), unknown.unlisted or chosen.needs_listed_cells)
    return worst(model, x, chosen, mask, count)


def diagnose(model: Any, x: Any, *, missing: Any = None, loss: Loss | str | None = None) -> Diagnostics:
    """How much of `x` a CP model explains, whoever fitted it, and which slices it explains worst.

    The loss is by default that of the fit. The components are in the order of ``model.normalized()``.
    """
    diagnostics = diagnosed(as_model(model), as_tensor(x), missing, loss).diagnostics
    assert diagnostics
    return diagnostics


def diagnosed(model: Fitted, x: Tensor, missing: Any, loss: Loss | str | None = None) -> Model:
    """In the standard form, with the diagnostics for `x`."""
    from shmbridge.solvers.missing.masked import as_observed  # these load Numba
    from shmbridge.solvers.selection.diagnosis import diagnosis

    if not isinstance(model, Model):
        raise InputError(f"diagnostics need a CP model, and this one is {family_of(model).name}")
    asked, chosen = _as_fitted(model, x, missing, loss)
    if chosen.to_mean == Mean() and model.to_mean() != Mean():
        raise InputError(f"this model's values are not the data's means, so the {chosen.name} loss cannot judge it")
    if chosen.bounds[0] >= 0 and min(factor.min() for factor in model.normalized().factors) < 0:
        raise InputError(f"the {chosen.name} loss needs factors that are not negative, and this model has some")
    model, (tensor, _) = model.normalized(), as_observed(DistributedTensor.alone(x), asked, chosen)
    if model.labels.are_plain:
        model.labels = x.labels
    with Threads(default_threads(tensor.team)) as threads, OneBlasThread():
        return model.diagnosed(diagnosis(tensor, model, chosen, threads))


def _as_fitted(model: Fitted, x: Tensor, missing: Any, loss: Loss | str | None) -> tuple[Any, Loss]:
    """The setting for missing cells, and the loss: as given, or else as in the model's report."""
    model.check_shape(x.shape, "the model")
    if any(ours and theirs and ours != theirs for ours, theirs in zip(model.labels, x.labels, strict=True)):
        raise InputError("the model and the tensor have different labels")
    settings = model.report.get("settings", {}) if model.is_ours else {}
    if missing is None and (missing := settings.get("missing")) == "marked":
        raise InputError("the model was fitted with cells marked as missing; give the same missing (--missing) again")
    if loss is None and (loss := settings.get("loss", "gaussian")) == "custom":
        raise InputError("the model was fitted with a loss of your own; give the same loss again")
    return as_setting(missing, x.labels), checked_settings({"loss": loss})["loss"]
