"""The verbs that explain a model: a picture of it, its diagnostics, and the cells of its data that it fits worst."""

from typing import TYPE_CHECKING, Any

from shmbridge import on_demand
from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.models.model_file import as_model
from shmbridge.formats.models.plot import figure_of, picture_format
from shmbridge.solvers.request.table import METHODS
from shmbridge.tensor import Fitted
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.models.diagnostics import Diagnostics

if TYPE_CHECKING:
    from shmbridge.solvers.judge.diagnostics.misfits import Misfit


def save_plot(model: Any, path: PathLike, *, overlay: bool = False) -> None:
    """`Fitted.plot` as PNG, SVG or PDF, by the name's suffix."""
    kind = picture_format(path)
    with replacing(path) as file:
        plot(as_model(model), overlay).savefig(file, format=kind)


def plot(model: Fitted, overlay: bool) -> Any:
    return figure_of(model, unit_of(model), overlay)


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
    Modes and labels are paired by name, only those in both count, and `cell` has the model's indices.
    """
    if not (isinstance(count, int) and count > 0):
        raise InputError(f"the count of cells is a whole number above 0, found {count!r}")
    return on_demand.comparison.worst_cells(as_model(model), as_tensor(x), count, missing, loss)


def diagnose(model: Any, x: Any, *, missing: Any = None, loss: Loss | str | None = None) -> Diagnostics:
    """How much of `x` a CP model explains, whoever fitted it, and which slices it explains worst.

    The loss is by default that of the fit, with any `scale`. The components are in the order of ``model.normalized()``.
    """
    diagnostics = on_demand.comparison.diagnosed(as_model(model), as_tensor(x), missing, loss).diagnostics
    assert diagnostics
    return diagnostics
