"""Read Matrix Market text that leaves out one triangle of a symmetric or skew matrix, or the values of a pattern.

scipy's reader stops at the first character of a value that it does not know, so it takes 1.5D+01 and 1,5 for other
numbers. These files therefore go through the same parsers as those that list every value.
"""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.text.dialect import find_dialect
from shmbridge.formats.text.entries import Entries, Limits, read_entries
from shmbridge.formats.text.number_lists import numbers_in
from shmbridge.tensor import DenseTensor, Labels, Shape, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import format_shape

# For each symmetry, the sign in A[j, i] = sign * A[i, j]. It is 0 if the file lists both triangles.
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def _read(file: InputFile) -> Tensor:
    preamble, _ = file.text
    *_, layout, field, symmetry = preamble.format.split()
    shape = preamble.shape or ()
    if symmetry not in _MIRROR_SIGNS:
        raise InputError(f"expected one of {', '.join(_MIRROR_SIGNS)} in its first line, found {symmetry!r:.80}")
    sign = _MIRROR_SIGNS[symmetry]
    if len(shape) != 2 or (sign and shape[0] != shape[1]):
        raise InputError(f"a {symmetry} matrix cannot have the shape {format_shape(shape)}")
    if layout == "array" and field == "pattern":
        raise InputError("a pattern lists coordinates, so it cannot be an array")
    if layout == "array":
        return _read_triangle(file, shape, sign)
    coords, values = _read_pattern(file, shape) if field == "pattern" else _read_entries(file, shape)
    if values.size != preamble.entries:
        raise InputError(f"it declares {preamble.entries:,} entries, but holds {values.size:,}")
    if sign:
        coords, values = _mirrored(coords, values, sign)
    return SparseTensor(coords - 1, values, shape, Labels(shape, base=1))


def _read_triangle(file: InputFile, shape: Shape, sign: int) -> DenseTensor:
    """Read the lower triangle, column by column. A skew matrix leaves out its diagonal of zeros."""
    _, blocks = file.text
    allows_nan = file.source.missing is not None
    values = np.concatenate([numbers_in(block, allows_nan) for block in blocks])
    first_diagonal = 1 if sign < 0 else 0
    side = shape[0] - first_diagonal
    expected = side * (side + 1) // 2
    if values.size != expected:
        declared = f"the triangle of a {format_shape(shape)} matrix has {expected:,} values"
        raise InputError(f"{declared}, but the file holds {values.size:,}")
    matrix = np.zeros(shape)
    # A mask is filled row by row, and the rows of the upper triangle are the columns of the lower one.
    is_upper = ~np.tri(shape[0], k=first_diagonal - 1, dtype=bool)
    matrix[is_upper] = sign * values
    matrix.T[is_upper] = values
    return DenseTensor(matrix, Labels(shape, base=1))


def _read_entries(file: InputFile, highest: Shape) -> Entries:
    """Read lines of indices from 1 to `highest`, each followed by a number."""
    _, blocks = file.text
    dialect, first = find_dialect(blocks)
    if len(highest) == 1 and dialect.order != 1:
        raise InputError(f"line {dialect.line}: a pattern lists a row and a column, found {dialect.order + 1} fields")
    return read_entries(chain([first], blocks), dialect, Limits(lowest=1, highest=highest))


def _read_pattern(file: InputFile, shape: Shape) -> Entries:
    """Read lines of a row and a column, each of which stands for a 1. The column is parsed as if it were a value."""
    (rows,), columns = _read_entries(file, shape[:1])
    is_valid = (columns >= 1) & (columns <= shape[1]) & (columns % 1 == 0)
    if not is_valid.all():
        raise InputError(f"expected a whole column from 1 to {shape[1]}, found {columns[is_valid.argmin()]:.17g}")
    return Entries(np.stack([rows, columns.astype(np.int64)]), np.ones(rows.size))


def _mirrored(coords: NDArray[Any], values: NDArray[np.float64], sign: int) -> Entries:
    """Add the mirror image of each entry that is off the diagonal."""
    rows, columns = coords
    below = coords[:, rows > columns]
    above = coords[:, rows < columns]
    if below.size and above.size:
        listed_below = set(zip(*below.tolist(), strict=True))
        mirrored_from_above = set(zip(*above[::-1].tolist(), strict=True))
        twice = listed_below & mirrored_from_above
        if twice:
            raise InputError(f"it should list one triangle, but has both {min(twice)} and {min(twice)[::-1]}")
    is_off_diagonal = rows != columns
    mirror_coords = coords[::-1, is_off_diagonal]
    mirror_values = sign * values[is_off_diagonal]
    return Entries(np.hstack([coords, mirror_coords]), np.append(values, mirror_values))


def _is_packed(file: InputFile) -> bool:
    """Tell whether the file leaves out a triangle or its values. The preamble names other files "Matrix Market"."""
    preamble, _ = file.text
    return preamble.format.startswith("MatrixMarket")


PACKED = FileReader(_is_packed, _read, takes=("encoding",), reads_once=True)
