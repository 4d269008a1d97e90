"""Skewed count tensors with the sizes of three FROSTT tensors. Only their shapes and nonzero counts are real."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import shmbridge as sb

SIZES = {
    "chicago-crime-comm": ((6186, 24, 77, 32), 5_330_673),
    "lbnl-network": ((1605, 4198, 1631, 4209, 868131), 1_698_825),
    "nell-2": ((12092, 9184, 28818), 76_879_419),
}


def skewed(shape: tuple[int, ...], nnz: int) -> sb.SparseTensor:
    """In every mode, on its own, the k-th most popular index is drawn in proportion to about k^(-2/3)."""
    random = np.random.default_rng(0)
    popular = [random.permutation(length).astype(np.int32) for length in shape]
    coords, values = np.empty((len(shape), 0), np.int32), np.empty(0)
    while values.size < nnz:
        count = max(int(1.1 * (nnz - values.size)), nnz // 5)
        drawn = [indices[(indices.size * random.random(count) ** 3).astype(np.int32)] for indices in popular]
        x = sb.SparseTensor(np.hstack([coords, drawn]), np.append(values, np.ones(count)), shape)
        coords, values = x.coords, x.values
    kept = np.ones(values.size, bool)
    kept[random.choice(values.size, values.size - nnz, replace=False, shuffle=False)] = False
    return sb.SparseTensor(coords[:, kept], values[kept], shape)


def tensor_file(folder: Path, name: str, tenths: int = 10, shuffled: bool = False) -> Path:
    """FROSTT text with that many tenths of the nonzeros, written once."""
    path = folder / f"synthetic-{name}-{tenths}{'-shuffled' * shuffled}.tns"
    if not path.exists():
        shape, nnz = SIZES[name]
        x = skewed(shape, nnz * tenths // 10)
        lines = np.random.default_rng(0).permutation(x.nnz) if shuffled else slice(None)
        columns = [*(indices[lines] + 1 for indices in x.coords), x.values[lines]]
        table = pa.table(columns, names=list(map(str, range(len(columns)))))
        csv.write_csv(table, path.with_suffix(".part"), csv.WriteOptions(include_header=False, delimiter=" "))
        path.with_suffix(".part").rename(path)
    return path
