"""The verbs that explain a model: a picture of it, and the cells of its data that it fits worst."""

from typing import TYPE_CHECKING, Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.missing.setting import as_setting
from shmbridge.formats.models.model_file import as_model
from shmbridge.formats.models.plot import draw
from shmbridge.kernels.losses import Loss
from shmbridge.solvers.methods import METHODS
from shmbridge.solvers.requests import checked_settings
from shmbridge.tensor import Fitted, Mask
from shmbridge.tensor.missing import Marked, all_missing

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

    model, x = as_model(model), as_tensor(x)
    model.check_shape(x.shape, "the model")
    if any(ours and theirs and ours != theirs for ours, theirs in zip(model.labels, x.labels, strict=True)):
        raise InputError("the model and the tensor have different labels")
    if not (isinstance(count, int) and count > 0):
        raise InputError(f"the count of cells is a whole number above 0, found {count!r}")
    settings = model.report.get("settings", {}) if model.is_ours else {}
    if missing is None and (missing := settings.get("missing")) == "marked":
        raise InputError("the model was fitted with cells marked as missing; give the same missing (--missing) again")
    if loss is None and (loss := settings.get("loss", "gaussian")) == "custom":
        raise InputError("the model was fitted with a loss of your own; give the same loss again")
    unknown = all_missing(as_setting(missing, x.labels), x.missing_cells)
    chosen = checked_settings({"loss": loss})["loss"]
    mask = Mask(Marked(unknown, x.shape), unknown.unlisted or chosen.needs_listed_cells)
    return worst(model, x, chosen, mask, count)
