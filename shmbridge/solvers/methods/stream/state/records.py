"""Encode changes to a stream's state as bytes, for its journal and its checkpoints. docs/files.md has the layout."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]  # one change to the state. Its values are arrays, or anything that JSON can hold

_STORED_TYPES = {"f": np.dtype("<f8"), "i": np.dtype("<i8")}  # by numpy's kind, and the same on every machine


def encoded(records: Sequence[Record]) -> bytes:
    """Return each record as a line of JSON followed by its arrays. The results of two calls can be concatenated."""
    chunks = []
    for record in records:
        arrays = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
        header = {name: value for name, value in record.items() if name not in arrays}
        header["arrays"] = [(name, array.dtype.kind, array.shape) for name, array in arrays.items()]
        chunks += [json.dumps(header).encode(), b"\n"]
        chunks += [array.astype(_STORED_TYPES[array.dtype.kind], copy=False).tobytes() for array in arrays.values()]
    return b"".join(chunks)


def decoded(data: bytes) -> list[Record]:
    """Return the records that `encoded` turned into `data`."""
    records = []
    offset = 0
    while offset < len(data):
        line_end = data.index(b"\n", offset)
        record = json.loads(data[offset:line_end])
        offset = line_end + 1
        for name, kind, shape in record.pop("arrays"):
            record[name] = np.frombuffer(data, _STORED_TYPES[kind], math.prod(shape), offset).reshape(shape).copy()
            offset += record[name].nbytes
        records.append(record)
    return records
