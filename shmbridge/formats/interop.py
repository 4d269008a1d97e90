"""Convert tensors and models to and from the objects of xarray, scipy, pydata/sparse, pyttb and TensorLy.

A library is imported only to make one of its objects. To recognise one, we look at where its class was defined.
"""

import logging
import math
from typing import Any

import numpy as np

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.arrays.labelled import from_xarray
from shmbridge.formats.models.families import family_of
from shmbridge.on_demand import library
from shmbridge.tensor import DenseTensor, Fitted, Model, SparseTensor, Tensor, TuckerModel
from shmbridge.tensor.missing import all_missing

log = logging.getLogger(__name__)


def as_tensor(x: Any) -> Tensor:
    """Return `x` as a SparseTensor or a DenseTensor.

    `x` may be one of those, a numpy array (which is also TensorLy's tensor), or a sparse or dense array of xarray,
    scipy, pydata/sparse or pyttb.
    """
    if isinstance(x, Tensor):
        return x
    if isinstance(x, np.ndarray):
        return DenseTensor(x)
    if _is_from(x, "xarray"):
        return from_xarray(x)
    if _is_from(x, "scipy") and hasattr(x, "tocoo"):
        entries = x.tocoo()
        return SparseTensor(entries.coords, entries.data, x.shape)
    if _is_from(x, "sparse"):
        if x.fill_value != 0:
            raise InputError(f"cells that are not stored must be 0, but the fill value is {x.fill_value}")
        entries = x.asformat("coo")
        return SparseTensor(entries.coords, entries.data, x.shape)
    if _is_from(x, "pyttb") and hasattr(x, "subs"):
        return SparseTensor(x.subs.reshape(-1, len(x.shape)).T, x.vals.ravel(), x.shape)
    if _is_from(x, "pyttb") and hasattr(x, "data"):
        return DenseTensor(x.data)
    hint = "; sb.from_table makes one of a table" if hasattr(x, "columns") else ""
    raise InputError(f"expected a sparse or dense tensor, found {type(x).__name__}{hint}")


def model_from(source: Any) -> Fitted:
    """Return `source` as one of our models.

    `source` may be one already, a CP or Tucker model of pyttb or TensorLy, or a pair of weights and factors in which
    the weights may be None.
    """
    if isinstance(source, Fitted):
        return source
    if _is_from(source, "pyttb") and hasattr(source, "core"):
        matrices = (each.toarray() if hasattr(each, "toarray") else each for each in source.factor_matrices)
        return TuckerModel(np.array(source.core.double()), map(np.array, matrices))
    if _is_from(source, "tensorly") and hasattr(source, "core"):
        return TuckerModel(np.array(source.core), map(np.array, source.factors))
    is_tensorly_cp = _is_from(source, "tensorly") and hasattr(source, "weights")
    is_pair = type(source) is tuple and len(source) == 2
    if hasattr(source, "factor_matrices") and hasattr(source, "weights"):  # as pyttb's ktensor has
        weights = source.weights
        factors = source.factor_matrices
    elif is_tensorly_cp or is_pair:
        weights, factors = source
    else:
        raise InputError(f"expected a Model or the name of a model file, found {type(source).__name__}")
    factors = [np.array(factor) for factor in factors]
    if weights is None:
        weights = np.ones(factors[0].shape[-1:])
    return Model(np.array(weights), factors)


def to_scipy(x: Tensor) -> Any:
    """Return a copy of the tensor `x` as a ``scipy.sparse.coo_array``."""
    x = _sparse_for_export(x)
    return library("scipy.sparse").coo_array((x.values, tuple(x.coords)), shape=x.shape, copy=True)


def to_pydata(x: Tensor) -> Any:
    """Return a copy of the tensor `x` as a ``sparse.COO`` of pydata/sparse."""
    x = _sparse_for_export(x)
    return library("sparse").COO(x.coords.astype(np.intp), x.values.copy(), x.shape, has_duplicates=False, sorted=True)


def to_pyttb(x: Tensor | Fitted) -> Any:
    """Return a tensor as pyttb's ``sptensor`` or ``tensor``, and a model as its ``ktensor`` or ``ttensor``."""
    pyttb = library("pyttb")
    if isinstance(x, Fitted):
        return _export_model(x, pyttb)
    x = _for_export(x)
    if isinstance(x, DenseTensor):
        return pyttb.tensor(np.array(x.array, float, order="F"), copy=False)
    x = _sparse_for_export(x)
    return pyttb.sptensor(x.coords.T.astype(np.int64), x.values.astype(float)[:, None], x.shape)


def to_tensorly(x: Tensor | Fitted) -> Any:
    """Return `x` in the form that TensorLy takes.

    A model becomes a ``CPTensor`` or a ``TuckerTensor``, a dense tensor one of the current backend, and a sparse
    tensor the ``sparse.COO`` that TensorLy's sparse module uses.
    """
    tensorly = library("tensorly")
    if isinstance(x, Fitted):
        return _export_model(x, tensorly)
    x = _for_export(x)
    return tensorly.tensor(x.array) if isinstance(x, DenseTensor) else to_pydata(x)


def as_sparse(x: Any) -> SparseTensor:
    """Return anything that `as_tensor` takes as a SparseTensor."""
    tensor = as_tensor(x)
    return tensor.to_sparse() if isinstance(tensor, DenseTensor) else tensor


def refuse_to_drop_weights(x: Tensor, target: str) -> None:
    """Refuse a tensor with cell weights, for which the `target` of a conversion has no place."""
    if x.cell_weights is not None:
        raise InputError(
            f"{target} has no place for cell weights; read the tensor without {as_keyword('cell_weights')}, or in "
            "Python take x.with_cell_weights(None), and keep the weights in a file or an array of their own"
        )


def _for_export(x: Any) -> Tensor:
    tensor = as_tensor(x)
    refuse_to_drop_weights(tensor, "that library")
    return tensor


def _export_model(model: Fitted, module: Any) -> Any:
    """Return `model` as an object of the library `module`, if that has models of its family."""
    family = family_of(model)
    if module.__name__ not in family.exports:
        raise InputError(f"{module.__name__} has no {family.name} models")
    warn_of_lost_offsets(model)
    return family.exports[module.__name__](module, model)


def warn_of_lost_offsets(content: object) -> None:
    """Warn if `content` is a centred model. Call this when it goes into a form that cannot hold the offsets."""
    if isinstance(content, Model) and content.offsets is not None:
        log.warning("that form has no place for the model's offsets, so it stands for the centred data")


def _sparse_for_export(x: Any) -> SparseTensor:
    """Return `x` as a SparseTensor, and warn if it has missing cells, which another library will take for zeros."""
    tensor = as_sparse(_for_export(x))
    missing = all_missing(None, tensor)
    count = math.prod(tensor.shape) - tensor.nnz if missing.unlisted else missing.cells.shape[1]
    if count:
        log.warning("that library has no missing cells, so %d become zeros", count)
    return tensor


def _is_from(x: Any, package: str) -> bool:
    """Tell whether the class of `x`, or one of its bases, is defined in `package`."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(x).__mro__)
