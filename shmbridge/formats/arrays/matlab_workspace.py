"""The variables of a ``.mat`` file, in one form for all versions. scipy reads them up to 7.2, and h5py from 7.3."""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.reader import InputFile
from shmbridge.limits import require_room
from shmbridge.on_demand import OnDemand
from shmbridge.tensor import Shape
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.labels import printable

h5py = OnDemand("h5py")
scipy_io = OnDemand("scipy.io")
scipy_sparse = OnDemand("scipy.sparse")


class Value(NamedTuple):
    """A dense or sparse array, or a text."""

    shape: Shape
    dtype: np.dtype[Any]
    load: Callable[[], Any]

    @classmethod
    def other(cls, content: object = ()) -> "Value":
        """Return a value that is no array of numbers."""
        return cls((), np.dtype(object), lambda: np.array(content))


class Structure(NamedTuple):
    """A single structure, or an object."""

    class_name: str
    fields: dict[str, "Value | Structure"]

    def load(self, name: str) -> NDArray[Any]:
        """Return the array in one field."""
        field = self.fields.get(name)
        if not (isinstance(field, Value) and isinstance(array := field.load(), np.ndarray)):
            raise InputError(f"the field {name} of a Tensor Toolbox object is not a dense array")
        return array


@contextmanager
def workspace(file: InputFile) -> Iterator[dict[str, Value | Structure]]:
    """Give the file's variables by name, and turn the libraries' errors into ours."""
    path = os.fspath(file.path)
    try:
        if file.start.startswith(b"MATLAB 7."):  # early files of this kind say 7.0
            with h5py.File(path, "r") as opened:
                yield {name: _from_hdf5(opened[name]) for name in opened if not name.startswith("#")}
        else:
            yield {name: _from_scipy(value) for name, value in _loaded(path).items() if not name.startswith("__")}
    except InputError:
        raise
    except MemoryError as error:  # scipy shows the shapes inside a structure only by loading it
        raise InputError(f"it declares an array that needs more memory than is available: {error}") from None
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        RuntimeError,
        zlib.error,
        scipy_io.matlab.MatReadError,
    ) as error:
        raise InputError(f"this MATLAB file is damaged or cut short: {printable(str(error))}") from None


def _loaded(path: str) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        with suppress(TypeError):  # scipy can load a file with one of MATLAB's newer objects, but not list it
            for name, shape, class_name in scipy_io.whosmat(path, appendmat=False):
                cell_bytes = {"sparse": 0, "double": 8, "cell": 8, "struct": 8, "object": 8}.get(class_name, 1)
                require_room(math.prod(map(int, shape)) * cell_bytes, _described(name, shape))
        return dict(scipy_io.loadmat(path, appendmat=False))


def _from_scipy(value: Any) -> Value | Structure:
    if scipy_sparse.issparse(value):
        return Value(value.shape, value.dtype, partial(_checked, value))
    if not isinstance(value, np.ndarray) or isinstance(
        value, scipy_io.matlab.MatlabOpaque | scipy_io.matlab.MatlabFunction
    ):
        return Value.other()
    if value.dtype.names and value.size == 1:
        fields = {name: _from_scipy(value[name].item()) for name in value.dtype.names}
        return Structure(getattr(value, "classname", "struct"), fields)
    return Value(value.shape, value.dtype, lambda: value)


def _checked(matrix: Any) -> Any:
    """Return a sparse matrix once its indices are known to be sound. scipy's conversions trust them."""
    if matrix.format == "csc":
        matrix.check_format()
    return matrix


def _from_hdf5(member: Any) -> Value | Structure:
    class_name = np.bytes_(member.attrs.get("MATLAB_class", b"")).decode()
    if "MATLAB_sparse" in member.attrs:
        shape = int(member.attrs["MATLAB_sparse"]), member["jc"].size - 1
        return Value(shape, np.dtype(float), partial(_sparse_matrix, member, shape))
    if isinstance(member, h5py.Group):
        return Structure(class_name, {name: _from_hdf5(member[name]) for name in member})
    # An empty array stores its shape, and one of the newer objects stores numbers that refer to its contents.
    if "MATLAB_empty" in member.attrs or "MATLAB_object_decode" in member.attrs:
        return Value.other()
    if class_name == "char":
        return Value((), np.dtype(str), lambda: np.array(_dense(member).astype("<u2").tobytes().decode("utf-16-le")))
    return Value(member.shape[::-1], member.dtype, partial(_dense, member))


def _dense(dataset: Any) -> NDArray[Any]:
    """Read an array, which HDF5 holds with its axes reversed."""
    size = math.prod(dataset.shape) * dataset.dtype.itemsize
    require_room(size, _described(dataset.name.lstrip("/"), dataset.shape[::-1]))
    return np.asarray(dataset[...].T)


def _sparse_matrix(group: Any, shape: Shape) -> Any:
    """Read compressed columns. A matrix of zeros has neither values nor rows."""
    values, rows = (_dense(group[name]).ravel() if name in group else np.empty(0) for name in ("data", "ir"))
    return _checked(scipy_sparse.csc_array((values, rows, _dense(group["jc"]).ravel()), shape))


def _described(name: str, shape: Shape) -> str:
    return f"the {format_shape(shape)} array {name!r:.80}"
