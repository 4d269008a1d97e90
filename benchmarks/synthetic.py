"""Skewed count tensors: three with the sizes of FROSTT tensors, and five with long modes beside short ones."""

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
# The shape, about how many nonzeros, and the exponent of the long modes' power law.
LONG_AND_SHORT = {
    "long-last": ((140, 2, 100_000), 2_000_000, 1.0),
    "long-first": ((100_000, 24, 7, 60), 1_500_000, 1.0),
    "long-middle": ((40, 120_000, 100), 1_200_000, 0.8),
    "two-long": ((100_000, 90_000, 30), 2_000_000, 1.0),
    "two-long-5d": ((3, 80_000, 20, 110_000, 12), 1_000_000, 0.9),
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


def long_and_short(shape: tuple[int, ...], nnz: int, exponent: float) -> sb.SparseTensor:
    """The k-th most popular index is drawn in proportion to k^(-exponent) in a long mode, and k^(-1/2) in a short one.

    The first draws visit every index, as in a table whose labels are those that occur.
    """
    random = np.random.default_rng(0)
    weights = [(1.0 + random.permutation(length)) ** -(exponent if length > 1000 else 0.5) for length in shape]
    x = sb.SparseTensor([random.permutation(max(shape)) % length for length in shape], np.ones(max(shape)), shape)
    while x.nnz < nnz:
        count = max(nnz - x.nnz, nnz // 20)
        drawn = [random.choice(each.size, count, p=each / each.sum()) for each in weights]
        x = sb.SparseTensor(np.hstack([x.coords, drawn]), np.append(x.values, np.ones(count)), shape)
    return x


def tensor_file(folder: Path, name: str, tenths: int = 10, shuffled: bool = False) -> Path:
    """FROSTT text with that many tenths of the nonzeros, written once."""
    path = folder / f"synthetic-{name}-{tenths}{'-shuffled' * shuffled}.tns"
    if not path.exists():
        shape, nnz, *exponent = (SIZES | LONG_AND_SHORT)[name]
        x = (long_and_short if exponent else skewed)(shape, nnz * tenths // 10, *exponent)
        lines = np.random.default_rng(0).permutation(x.nnz) if shuffled else slice(None)
        columns = [*(indices[lines] + 1 for indices in x.coords), x.values[lines]]
        table = pa.table(columns, names=list(map(str, range(len(columns)))))
        csv.write_csv(table, path.with_suffix(".part"), csv.WriteOptions(include_header=False, delimiter=" "))
        path.with_suffix(".part").rename(path)
    return path
