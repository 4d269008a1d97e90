"""Changes to a stream's state as bytes, for its journal and its checkpoints. docs/files.md has the layout."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]  # its values are arrays, or what JSON can hold

_TYPES = {"f": np.dtype("<f8"), "i": np.dtype("<i8")}


def encoded(records: Sequence[Record]) -> bytes:
    """Such bytes can be joined."""
    pieces = []
    for record in records:
        arrays = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
        facts = {name: value for name, value in record.items() if name not in arrays}
        facts["arrays"] = [(name, array.dtype.kind, array.shape) for name, array in arrays.items()]
        pieces += [json.dumps(facts).encode(), b"\n"]
        pieces += [array.astype(_TYPES[array.dtype.kind], copy=False).tobytes() for array in arrays.values()]
    return b"".join(pieces)


def decoded(data: bytes) -> list[Record]:
    records, place = [], 0
    while place < len(data):
        record, place = json.loads(data[place : (end := data.index(b"\n", place))]), end + 1
        for name, kind, shape in record.pop("arrays"):
            record[name] = np.frombuffer(data, _TYPES[kind], math.prod(shape), place).reshape(shape).copy()
            place += record[name].nbytes
        records.append(record)
    return records
