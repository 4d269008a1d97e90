"""New data for a model of either family, with the slices weighed as they were in its fit."""

from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.preparation.scaling import scale_of
from shmbridge.solvers.core.survey import sums_of
from shmbridge.solvers.judge.new_data.transform import Transformed, prior_for, rows_for
from shmbridge.solvers.judge.new_data.tucker import tucker_rows_for
from shmbridge.tensor import DenseTensor, Model, SparseTensor, Tensor, TuckerModel
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.models.fitted import Fitted, Scale
from shmbridge.tensor.models.pairing import F


def transformed(
    model: Model | TuckerModel, x: Tensor, mode: int, loss: Loss, missing: Any, nonneg: bool
) -> Transformed:
    """`x` has the lengths of the model's other modes. Its own slices of `mode` get their own sizes."""
    is_squares = loss.is_least_squares
    scale = scale_under(model, loss)
    tensor = DistributedTensor.alone(x)
    if isinstance(model, TuckerModel) and (not is_squares or as_observed(tensor, missing, loss)[0].mask):
        raise InputError("a Tucker model takes new data by least squares only, and without missing cells")
    if scale:
        model = model_divided(model, scale)
        if scale.mode == mode:
            observed = as_observed(tensor, missing, loss)[0]
            with Threads(1) as threads:
                sums_of(observed, loss, threads, may_be_zeros=True)  # which refuses values that are not finite
            scale = scale_of(observed, mode)
        x = tensor_divided(x, scale)
    if isinstance(model, TuckerModel):
        rows, figures = tucker_rows_for(model, x, mode)
    else:
        rows, figures = rows_for(model, x, mode, loss, missing, prior_for(model, mode, loss), nonneg)
    if scale and scale.mode == mode:
        return Transformed(rows * scale.sizes[:, None], figures | {"scale": scale.as_data()})
    return Transformed(rows, figures)


def scale_under(model: Fitted, loss: Loss) -> Scale | None:
    """Return the sizes that the model's fit divided the slices by, if it is to be judged by least squares again."""
    return model.scale if loss.is_least_squares else None


def model_divided(model: F, scale: Scale) -> F:
    """Return the model of the divided data, without labels or offsets."""
    sizes = [scale.sizes[:, None] if mode == scale.mode else 1.0 for mode in range(len(model.shape))]
    result = model.with_factors([factor / size for factor, size in zip(model.factors, sizes, strict=True)])
    if isinstance(model, Model) and isinstance(result, Model):
        result.variances = tuple(each / size / size for each, size in zip(model.variances, sizes, strict=False))
    return result


def tensor_divided(x: Tensor, scale: Scale) -> Tensor:
    """Return the tensor with its slices divided by their sizes, and without labels."""
    if isinstance(x, DenseTensor):
        return DenseTensor(x.array / np.expand_dims(scale.sizes, [k for k in range(len(x.shape)) if k != scale.mode]))
    values = x.values / scale.sizes[x.coords[scale.mode]]
    return SparseTensor(x.coords, values, x.shape, missing_cells=x.missing_cells, unlisted=x.unlisted)
