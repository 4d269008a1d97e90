"""To and from xarray, scipy, pydata/sparse, pyttb and TensorLy. Each is imported only to make one of its objects."""

import logging
import math
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrays.labelled import from_xarray
from shmbridge.formats.models.families import family_of
from shmbridge.on_demand import library
from shmbridge.tensor import DenseTensor, Fitted, Model, SparseTensor, Tensor, TuckerModel
from shmbridge.tensor.missing import all_missing

log = logging.getLogger(__name__)


def as_tensor(x: Any) -> Tensor:
    """From a numpy array, which is also TensorLy's tensor, or a sparse or dense array of one of the libraries."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, np.ndarray):
        return DenseTensor(x)
    if _is_from(x, "xarray"):
        return from_xarray(x)
    if _is_from(x, "scipy") and hasattr(x, "tocoo"):
        return SparseTensor((entries := x.tocoo()).coords, entries.data, x.shape)
    if _is_from(x, "sparse"):
        if x.fill_value != 0:
            raise InputError(f"cells that are not stored must be 0, but the fill value is {x.fill_value}")
        return SparseTensor((entries := x.asformat("coo")).coords, entries.data, x.shape)
    if _is_from(x, "pyttb") and hasattr(x, "subs"):
        return SparseTensor(x.subs.reshape(-1, len(x.shape)).T, x.vals.ravel(), x.shape)
    if _is_from(x, "pyttb") and hasattr(x, "data"):
        return DenseTensor(x.data)
    hint = "; sb.from_table makes one of a table" * hasattr(x, "columns")
    raise InputError(f"expected a sparse or dense tensor, found {type(x).__name__}{hint}")


def model_from(source: Any) -> Fitted:
    if isinstance(source, Fitted):
        return source
    if _is_from(source, "pyttb") and hasattr(source, "core"):
        matrices = (each.toarray() if hasattr(each, "toarray") else each for each in source.factor_matrices)
        return TuckerModel(np.array(source.core.double()), map(np.array, matrices))
    if _is_from(source, "tensorly") and hasattr(source, "core"):
        return TuckerModel(np.array(source.core), map(np.array, source.factors))
    if hasattr(source, "factor_matrices") and hasattr(source, "weights"):
        weights, factors = source.weights, source.factor_matrices
    elif (_is_from(source, "tensorly") and hasattr(source, "weights")) or (type(source) is tuple and len(source) == 2):
        weights, factors = source
    else:
        raise InputError(f"expected a Model or the name of a model file, found {type(source).__name__}")
    factors = [np.array(factor) for factor in factors]
    return Model(np.ones(factors[0].shape[-1:]) if weights is None else np.array(weights), factors)


def to_scipy(x: Tensor) -> Any:
    """A ``coo_array``."""
    x = _for_export(x)
    return library("scipy.sparse").coo_array((x.values, tuple(x.coords)), shape=x.shape, copy=True)


def to_pydata(x: Tensor) -> Any:
    """A ``sparse.COO``."""
    x = _for_export(x)
    return library("sparse").COO(x.coords.astype(np.intp), x.values.copy(), x.shape, has_duplicates=False, sorted=True)


def to_pyttb(x: Tensor | Fitted) -> Any:
    """An ``sptensor``, a ``tensor``, a ``ktensor`` or a ``ttensor``."""
    pyttb = library("pyttb")
    if isinstance(x, Fitted):
        return _exported(x, pyttb)
    if isinstance(x := as_tensor(x), DenseTensor):
        return pyttb.tensor(np.array(x.array, float, order="F"), copy=False)
    x = _for_export(x)
    return pyttb.sptensor(x.coords.T.astype(np.int64), x.values.astype(float)[:, None], x.shape)


def to_tensorly(x: Tensor | Fitted) -> Any:
    """A ``CPTensor``, a ``TuckerTensor``, a tensor of the current backend, or its sparse module's ``sparse.COO``."""
    tensorly = library("tensorly")
    if isinstance(x, Fitted):
        return _exported(x, tensorly)
    return tensorly.tensor(x.array) if isinstance(x := as_tensor(x), DenseTensor) else to_pydata(x)


def as_sparse(x: Any) -> SparseTensor:
    tensor = as_tensor(x)
    return tensor.to_sparse() if isinstance(tensor, DenseTensor) else tensor


def _exported(model: Fitted, module: Any) -> Any:
    if module.__name__ not in (family := family_of(model)).exports:
        raise InputError(f"{module.__name__} has no {family.name} models")
    tell_of_lost_offsets(model)
    return family.exports[module.__name__](module, model)


def tell_of_lost_offsets(content: object) -> None:
    if isinstance(content, Model) and content.offsets is not None:
        log.warning("that form has no place for the model's offsets, so it stands for the centred data")


def _for_export(x: Any) -> SparseTensor:
    tensor = as_sparse(x)
    missing = all_missing(None, tensor)
    count = math.prod(tensor.shape) - tensor.nnz if missing.unlisted else missing.cells.shape[1]
    if count:
        log.warning("that library has no missing cells, so %d become zeros", count)
    return tensor


def _is_from(x: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(x).__mro__)
