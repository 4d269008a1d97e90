"""This module has the command `info`, which describes a tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.cli import options
from shmbridge.cli.reports import show_result
from shmbridge.jobs.read import read
from shmbridge.tensor import Box, DenseTensor, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.missing import Unlisted
from shmbridge.tensor.sparse import euclidean_norm


@options.with_input_options
def info(source: options.Input, *, as_json: options.Json = False, reading: dict[str, Any]) -> None:
    """Describe a tensor file or a table."""
    tensor = read(source, **reading)
    cells = Box.whole(tensor.shape).cells
    values, missing_count = _known_values(tensor)
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(values.sum(dtype=np.float64))
        norm = euclidean_norm(values)
    nnz = int(np.count_nonzero(values)) if tensor.is_dense else tensor.nnz
    is_sparse = isinstance(tensor, SparseTensor)
    has_indices = is_sparse and "modes" not in reading  # a table has labels in their place

    result: dict[str, Any] = {
        "kind": "sparse" if is_sparse else "dense",
        "shape": list(tensor.shape),
        "nnz": nnz,
        "sum": total if np.isfinite(total) else None,  # JSON has no infinity
        "norm": norm if np.isfinite(norm) else None,
        "index_base": tensor.labels.base if has_indices else None,
    }
    lines = {
        "kind": result["kind"],
        "shape": format_shape(tensor.shape),
        "nnz": f"{nnz:,} ({100 * nnz / cells:.3g}% of the cells)",
        "sum": f"{total:.10g}",
        "norm": f"{norm:.10g}",
    }
    if missing_count:
        result["missing"] = missing_count
        lines["missing"] = f"{missing_count:,} cells"
    if tensor.own_missing.unlisted == Unlisted.IN_DOUBT and nnz + missing_count < cells:
        lines["unlisted"] = "in doubt, since zero lies far outside the values"
    if tensor.cell_weights is not None:
        result["cell_weights"], lines["cell weights"] = _weights_described(tensor.cell_weights)
    if has_indices:
        lines["index base"] = tensor.labels.base
    for mode, (name, texts) in enumerate(tensor.labels.by_name().items()):
        if texts:
            lines[f"mode {mode}"] = f"{name}: {texts[0]} to {texts[-1]}"
    show_result(result, lines, as_json)


def _weights_described(weights: NDArray[Any]) -> tuple[dict[str, Any], str]:
    """Return the range of the weights and the number that are 0, for programs and in words."""
    least = float(weights.min())
    largest = float(weights.max())
    zeros = weights.size - int(np.count_nonzero(weights))
    words = f"from {least:.6g} to {largest:.6g}"
    if zeros:
        words += f"; {zeros:,} cell(s) have 0, and count as missing"
    return {"min": least, "max": largest, "zeros": zeros}, words


def _known_values(tensor: Tensor) -> tuple[NDArray[Any], int]:
    """Return the stored values that are known, and the number of cells that are missing."""
    values = tensor.values
    if isinstance(tensor, DenseTensor) and tensor.has_unknown:
        known = values[~np.isnan(values)]
        return known, tensor.array.size - known.size
    if tensor.own_missing.unlisted == Unlisted.UNKNOWN:
        return values, Box.whole(tensor.shape).cells - tensor.nnz
    return values, tensor.missing_cells.shape[1]
