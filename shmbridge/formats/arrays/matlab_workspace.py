"""Present the variables of a ``.mat`` file in one form, whatever its version.

scipy reads the versions up to 7.2. From 7.3 on they are HDF5 files, which h5py reads.
"""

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

# An array of each of these MATLAB classes takes at least so many bytes for each cell, and any other at least one.
_LEAST_CELL_BYTES = {"sparse": 0, "double": 8, "cell": 8, "struct": 8, "object": 8}


class Value(NamedTuple):
    """A Value is a variable or a field that is no structure, such as an array or a text. `load` returns its content."""

    shape: Shape
    dtype: np.dtype[Any]
    load: Callable[[], Any]

    @classmethod
    def non_numeric(cls) -> "Value":
        """Return a stand-in for something that is no array of numbers, and so is never chosen as the tensor."""
        return cls((), np.dtype(object), lambda: np.array(()))


class Structure(NamedTuple):
    """A Structure is one MATLAB struct or object. An array of several structs is a Value."""

    class_name: str
    fields: dict[str, "Value | Structure"]

    def load(self, name: str) -> NDArray[Any]:
        """Return the dense array in the field `name`, or raise InputError if there is none."""
        field = self.fields.get(name)
        array = field.load() if isinstance(field, Value) else None
        if not isinstance(array, np.ndarray):
            raise InputError(f"the field {name} of a Tensor Toolbox object is not a dense array")
        return array


@contextmanager
def workspace(file: InputFile) -> Iterator[dict[str, Value | Structure]]:
    """Yield the file's variables by name, without the libraries' own entries. Turn their errors into InputError."""
    path = os.fspath(file.path)
    try:
        if file.start.startswith(b"MATLAB 7."):  # Only HDF5 files begin so. Early ones say 7.0, and later ones 7.3.
            with h5py.File(path, "r") as opened:
                yield {name: _from_hdf5(opened[name]) for name in opened if not name.startswith("#")}
        else:
            loaded = _load_with_scipy(path)
            yield {name: _from_scipy(value) for name, value in loaded.items() if not name.startswith("__")}
    except InputError:
        raise
    except MemoryError as error:  # The sizes inside a structure cannot be checked until scipy has loaded it.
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


def _load_with_scipy(path: str) -> dict[str, Any]:
    """Load all variables of a file, after checking that each fits in memory."""
    with warnings.catch_warnings(action="ignore"):
        with suppress(TypeError):  # scipy can load a file with one of MATLAB's newer objects, but cannot list it.
            for name, shape, class_name in scipy_io.whosmat(path, appendmat=False):
                size = math.prod(map(int, shape)) * _LEAST_CELL_BYTES.get(class_name, 1)
                require_room(size, _described(name, shape))
        return dict(scipy_io.loadmat(path, appendmat=False))


def _from_scipy(value: Any) -> Value | Structure:
    """Wrap a variable or a field that scipy has loaded."""
    if scipy_sparse.issparse(value):
        return Value(value.shape, value.dtype, partial(_checked_sparse, value))
    if not isinstance(value, np.ndarray):
        return Value.non_numeric()
    if isinstance(value, scipy_io.matlab.MatlabOpaque | scipy_io.matlab.MatlabFunction):
        return Value.non_numeric()
    if value.dtype.names and value.size == 1:
        fields = {name: _from_scipy(value[name].item()) for name in value.dtype.names}
        return Structure(getattr(value, "classname", "struct"), fields)
    return Value(value.shape, value.dtype, lambda: value)


def _checked_sparse(matrix: Any) -> Any:
    """Return a sparse matrix once its indices are known to be sound. scipy's conversions trust them."""
    if matrix.format == "csc":
        matrix.check_format()
    return matrix


def _from_hdf5(member: Any) -> Value | Structure:
    """Wrap a dataset or a group of h5py, without reading its data."""
    class_name = np.bytes_(member.attrs.get("MATLAB_class", b"")).decode()
    if "MATLAB_sparse" in member.attrs:
        rows = int(member.attrs["MATLAB_sparse"])
        columns = member["jc"].size - 1
        return Value((rows, columns), np.dtype(float), partial(_read_sparse, member, (rows, columns)))
    if isinstance(member, h5py.Group):
        return Structure(class_name, {name: _from_hdf5(member[name]) for name in member})
    # An empty array stores its shape, and one of the newer objects stores numbers that refer to its contents.
    if "MATLAB_empty" in member.attrs or "MATLAB_object_decode" in member.attrs:
        return Value.non_numeric()
    if class_name == "char":
        return Value((), np.dtype(str), partial(_read_text, member))
    return Value(member.shape[::-1], member.dtype, partial(_read_dense, member))


def _read_text(dataset: Any) -> NDArray[Any]:
    """Read a text, which MATLAB stores as an array of UTF-16 code units."""
    code_units = _read_dense(dataset).astype("<u2")
    return np.array(code_units.tobytes().decode("utf-16-le"))


def _read_dense(dataset: Any) -> NDArray[Any]:
    """Read an array, which HDF5 holds with its axes reversed."""
    size = math.prod(dataset.shape) * dataset.dtype.itemsize
    require_room(size, _described(dataset.name.lstrip("/"), dataset.shape[::-1]))
    return np.asarray(dataset[...].T)


def _read_sparse(group: Any, shape: Shape) -> Any:
    """Read a matrix that is stored as compressed sparse columns. A matrix of zeros stores neither values nor rows."""
    values = _read_dense(group["data"]).ravel() if "data" in group else np.empty(0)
    rows = _read_dense(group["ir"]).ravel() if "ir" in group else np.empty(0)
    column_starts = _read_dense(group["jc"]).ravel()
    return _checked_sparse(scipy_sparse.csc_array((values, rows, column_starts), shape))


def _described(name: str, shape: Shape) -> str:
    """Return the words for an array in a message."""
    return f"the {format_shape(shape)} array {name!r:.80}"
