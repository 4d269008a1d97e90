"""Explain a model, by a picture of it, by its diagnostics, or by the cells of its data that it fits worst."""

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

if TYPE_CHECKING:  # This module loads Numba.
    from shmbridge.solvers.judge.diagnostics.misfits import Misfit

WORST_CELLS = 10  # are listed by default


def save_plot(model: Any, path: PathLike, *, overlay: bool = False) -> None:
    """Save the figure that `model.plot` draws to `path`, as PNG, SVG or PDF according to the suffix.

    With `overlay`, each mode's components share one panel. This needs matplotlib. `model` may also be the path of a
    saved model, or a model of pyttb or TensorLy.
    """
    file_format = picture_format(path)
    with replacing(path) as file:
        plot(as_model(model), overlay).savefig(file, format=file_format)


def plot(model: Fitted, overlay: bool) -> Any:
    """Return a matplotlib figure of the model's factors and of its fit."""
    return figure_of(model, unit_of(model), overlay)


def unit_of(model: Fitted) -> str | None:
    """Return the word for one entry in the history of the model's fit, such as "iteration" or "epoch".

    Return None if the method does not iterate, or if another program fitted the model.
    """
    if not model.is_ours:
        return None
    name = model.report["method"]
    if name not in METHODS:  # A later release may have saved the model.
        return "iteration"
    return METHODS[name].unit


def worst_cells(
    model: Any,
    x: Any,
    count: int = WORST_CELLS,
    *,
    missing: Any = None,
    loss: Loss | str | None = None,
    cell_weights: Any = None,
) -> list["Misfit"]:
    """Return the `count` cells of the tensor `x` that `model` fits worst, the worst first. Zeros count as cells too.

    Cells are ranked by their excess, which is their loss above the least that their value allows. For least squares,
    that is the squared error. Each result has the fields `cell`, `labels`, `value`, `predicted` and `excess`.

    `missing` names cells to leave out, and `loss` is the loss to judge by. Both are as for `decompose`, and default to
    those of the model's fit. Any `cell_weights` multiply the excesses.

    If both the model and `x` have labels, their modes and labels are paired by name, and only the labels that both have
    count. `cell` has the model's indices.
    """
    if not (isinstance(count, int) and count > 0):
        raise InputError(f"the count of cells is a whole number above 0, found {count!r}")
    return on_demand.comparison.worst_cells(as_model(model), as_tensor(x), count, missing, loss, cell_weights)


def diagnose(
    model: Any, x: Any, *, missing: Any = None, loss: Loss | str | None = None, cell_weights: Any = None
) -> Diagnostics:
    """Measure how much of the tensor `x` a CP model explains, and which slices it explains worst.

    Any program may have fitted the model, which may also be given as the path of its file. The result has `explained`,
    `component_explained`, `core_consistency` and the method `slices`. Its components are in the order of
    ``model.normalized()``.

    `missing` names cells to leave out, and `loss` is the loss to judge by. Both are as for `decompose`, and default to
    those of the model's fit. Under least squares, `x` is scaled as the fit's slices were, if they were. Any
    `cell_weights` are those of `x`.
    """
    diagnostics = on_demand.comparison.diagnosed(as_model(model), as_tensor(x), missing, loss, cell_weights).diagnostics
    assert diagnostics
    return diagnostics
