"""This module sets new data against a model of either family, with the slices weighed as they were in its fit."""

from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.penalties.stated import relative_units
from shmbridge.solvers.core.preparation.filling import as_dense
from shmbridge.solvers.core.preparation.scaling import scale_of
from shmbridge.solvers.core.survey import Sums, sums_of
from shmbridge.solvers.judge.as_fitted import model_divided, scale_under, tensor_divided
from shmbridge.solvers.judge.new_data.cp import NewRows
from shmbridge.solvers.judge.new_data.penalties import FitPenalties, RowSettings
from shmbridge.solvers.judge.new_data.scoring import Transformed
from shmbridge.solvers.judge.new_data.tucker import tucker_rows_for
from shmbridge.tensor import DenseTensor, Model, Tensor, TuckerModel
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.missing import all_missing


def transformed(
    model: Model | TuckerModel,
    part: Model | TuckerModel,
    x: Tensor,
    mode: int,
    loss: Loss,
    missing: Any,
    settings: RowSettings,
) -> Transformed:
    """Return the rows of `mode` for `x`, and their figures.

    `part` is the `model` without the indices that `x` lacks in its other modes. If the fit divided the slices of `mode`
    by their sizes, the new slices are divided by their own.
    """
    if isinstance(model, TuckerModel):
        _check_suits_tucker(x, loss)
        if not x.is_dense and all_missing(missing, x).hides_any:
            dense, missing = as_dense(DistributedTensor.alone(x), missing, "with missing cells, a Tucker model")
            x = DenseTensor(dense.blocks[0].values)
    with Threads(default_threads(Team())) as threads:
        units = np.ones(x.shape[mode])
        new_scale = None
        if scale := scale_under(part, loss):
            part = model_divided(part, scale)
            if scale.mode == mode:
                new_scale = scale_of(_checked(x, missing, loss, threads)[0], mode)
                units = relative_units(new_scale.sizes, scale.sizes)
            x = tensor_divided(x, new_scale or scale)
        tensor, data = _checked(x, missing, loss, threads)
        if isinstance(part, TuckerModel):
            rows, figures = tucker_rows_for(part, tensor, mode, data, threads)
        else:
            penalties = FitPenalties(_as_solved(model, loss), mode, settings)
            rows, figures = NewRows(part, tensor, mode, loss, data, threads).fit(penalties, units)
    if new_scale:
        return Transformed(rows * new_scale.sizes[:, None], figures | {"scale": new_scale.as_data()})
    return Transformed(rows, figures)


def _check_suits_tucker(x: Tensor, loss: Loss) -> None:
    if not loss.is_least_squares:
        raise InputError("a Tucker model takes new data by least squares only")
    if x.cell_weights is not None:
        raise InputError("a Tucker model takes new data only without `cell_weights`")


def _checked(x: Tensor, missing: Any, loss: Loss, threads: Threads) -> tuple[DistributedTensor, Sums]:
    """Return the tensor without its missing cells, and its sums. Zeros pass, since a lost day is to be scored too."""
    tensor, _ = as_observed(DistributedTensor.alone(x), missing, loss)
    return tensor, sums_of(tensor, loss, threads, may_be_zeros=True)


def _as_solved(model: Model | TuckerModel, loss: Loss) -> Model:
    """Return the CP model of the data as its fit saw them."""
    assert isinstance(model, Model)
    scale = scale_under(model, loss)
    return model_divided(model, scale) if scale else model
