"""This module weighs a model and its data as its fit did, which may have divided one mode's slices by their sizes."""

import numpy as np

from shmbridge.tensor import DenseTensor, Model, SparseTensor, Tensor
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.models.fitted import Fitted, Scale
from shmbridge.tensor.models.pairing import F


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
        sizes = np.expand_dims(scale.sizes, [k for k in range(len(x.shape)) if k != scale.mode])
        return DenseTensor(x.array / sizes, cell_weights=x.cell_weights)
    values = x.values / scale.sizes[x.coords[scale.mode]]
    return SparseTensor(
        x.coords, values, x.shape, missing_cells=x.missing_cells, unlisted=x.unlisted, cell_weights=x.cell_weights
    )
