"""PyArrow's modules are imported on first use, since consumers never need them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.on_demand import OnDemand

pa = OnDemand("pyarrow")
pc = OnDemand("pyarrow.compute")
arrow_csv = OnDemand("pyarrow.csv")
parquet = OnDemand("pyarrow.parquet")


# Arrow loads pandas, if that is installed, whenever it converts from Python or to numpy. That takes longer than most
# tables take to read, and these functions avoid it.


def as_numpy(column: Any) -> NDArray[Any]:
    """Return an Arrow column of numbers or of flags, which has no nulls, as a read-only array."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_boolean(column.type):
        return as_numpy(column.cast(pa.uint8())).view(bool)
    return np.from_dlpack(column)


def in_arrow(numbers: NDArray[Any], arrow_type: Any) -> Any:
    """Wrap the numbers as an Arrow array of a type of their own size."""
    return pa.Array.from_buffers(arrow_type, len(numbers), [None, pa.py_buffer(np.ascontiguousarray(numbers))])


def arrow_texts(*texts: str) -> Any:
    """Return a few texts as an Arrow array."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def nulls_as(number: float, column: Any) -> NDArray[Any]:
    """Return an Arrow column of numbers as a read-only array, with this `number` for a null."""
    if column.null_count:
        column = pc.coalesce(column, in_arrow(np.array([number], float), pa.float64()).cast(column.type)[0])
    return as_numpy(column)
