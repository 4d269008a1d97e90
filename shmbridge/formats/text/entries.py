"""One block of text to coordinates and values. pyarrow does the parsing."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import Block
from shmbridge.formats.text.dialect import BLANKS, PADDING, TABLE_HINT, Dialect
from shmbridge.tensor.boxes.box import MAX_INDEX, Shape

Entries = tuple[NDArray[Any], NDArray[np.float64]]

_NO_COMMA = "a value with no thousands separator and no decimal comma"
_THOUSANDS = r"^\d{1,3}\.\d{3}$"
DECIMAL = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"


class Limits(NamedTuple):
    lowest: int = 0
    highest: Shape | None = None  # index in each mode, where a header declares the shape
    allows_nan: bool = False


def parse_entries(block: Block, dialect: Dialect, limits: Limits) -> Entries:
    """A clean block takes one call; any other is taken apart, which also finds the line to blame."""
    coords, values = _parse_clean(block, dialect, limits) or _parse_untidy(block, dialect, limits)
    return coords.astype(np.int32) if coords.max(initial=0) < 2**31 else coords, values


def _parse_clean(block: Block, dialect: Dialect, limits: Limits) -> Entries | None:
    if not dialect.delimiter.isascii():
        return None
    types = {f"i{mode}": pa.int64() for mode in range(dialect.order)} | {"value": pa.float64()}
    try:
        table = csv.read_csv(
            pa.py_buffer(block.data),
            csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(block.data) + 1),
            csv.ParseOptions(delimiter=dialect.delimiter, quote_char=False),
            csv.ConvertOptions(column_types=types, null_values=[]),
        )
    except pa.ArrowInvalid:
        return None
    *columns, values = (column.to_numpy() for column in table.columns)
    coords = np.stack(columns)
    in_range = values.size and limits.lowest <= coords.min() and all(coords.max(1) <= (limits.highest or MAX_INDEX - 1))
    return (coords, values) if in_range and np.isfinite(values).all() else None


def _parse_untidy(block: Block, dialect: Dialect, limits: Limits) -> Entries:
    lines = pc.replace_substring_regex(pa.array(block.lines()), r"#.*|^\s*(//|%).*", "")
    lines = pc.utf8_rtrim(lines, PADDING + dialect.delimiter)  # so a row of empty cells is blank
    filled = pc.greater(pc.binary_length(lines), 0)
    lines, numbers = lines.filter(filled), block.first_line + np.flatnonzero(filled.to_numpy(zero_copy_only=False))

    def require(good: Any, found: Any, expected: str, hint: str = "") -> None:
        if not (good := np.asarray(good)).all():
            bad = int(good.argmin())
            raise InputError(f"line {numbers[bad]}: expected {expected}, found {found[bad].as_py()!r:.80}{hint}")

    def decimals(fields: Any, expected: str, hint: str = "") -> NDArray[np.float64]:
        require(pc.match_substring_regex(fields, DECIMAL), fields, expected, hint)
        return np.asarray(pc.cast(fields, pa.float64()))

    def indices(fields: Any, highest: int | None) -> NDArray[np.int64]:
        expected = f"a whole index from {limits.lowest} to {'2^62' if highest is None else highest}"
        try:
            column = np.asarray(pc.cast(fields, pa.int64()))
        except pa.ArrowInvalid:  # numpy.savetxt writes 1.0e+00
            if dialect.delimiter == ";":
                require(pc.invert(pc.match_substring_regex(fields, _THOUSANDS)), fields, "no thousands separator")
            hint = "" if limits.highest else f"; {TABLE_HINT}"
            floats = decimals(fields, expected, hint)
            require((floats == np.floor(floats)) & (np.abs(floats) < 2**53), fields, expected, hint)
            column = floats.astype(np.int64)
        require(
            (limits.lowest <= column) & (column <= (MAX_INDEX - 1 if highest is None else highest)), fields, expected
        )
        return column

    if dialect.delimiter in BLANKS:
        rows = pc.ascii_split_whitespace(pc.utf8_ltrim(lines, PADDING))
    else:
        rows = pc.split_pattern(lines, dialect.delimiter)
    if dialect.delimiter == ",":
        require(pc.invert(pc.match_substring_regex(lines, r"""(^|,) *["'][^"',]*\d,\d""")), lines, _NO_COMMA)
    width = dialect.order + 1
    require(pc.equal(pc.list_value_length(rows), width), lines, f"{width} fields, as on line {dialect.line}")
    *columns, last = (pc.utf8_trim(pc.list_element(rows, k), PADDING) for k in range(width))
    coords = np.stack(list(map(indices, columns, limits.highest or [None] * len(columns))))
    last = pc.replace_substring(last, "\u2212", "-")
    if dialect.delimiter == ";":  # spreadsheets use semicolons where the comma is the decimal mark
        if pc.any(pc.match_substring(last, ",")).as_py():
            require(pc.invert(pc.match_substring(last, ".")), last, "no point in a value, since others have commas")
        last = pc.replace_substring(last, ",", ".", max_replacements=1)
    require(pc.invert(pc.match_substring(last, ",")), last, _NO_COMMA)
    values = decimals(last, "a number as the value")
    require(np.isfinite(values) | (np.isnan(values) & limits.allows_nan), last, "a finite value")
    return coords, values
