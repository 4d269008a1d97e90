"""Read text that is one list of numbers after its preamble: dense tensors, and Tensor Toolbox's ktensor."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrow import pa, pc
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.text.blocks import TextBlock
from shmbridge.formats.text.fields import Fields
from shmbridge.tensor import DenseTensor, Labels, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.numerals import usual_mark

# The word that begins each factor matrix of a ktensor.
_MATRIX = re.compile(rb"(?:fac)?matrix", re.IGNORECASE)
# The numbers between that word and the matrix's values: its order, which is 2, its rows and its columns.
_MATRIX_HEADER_SIZE = 3


def _read_dense(file: InputFile) -> DenseTensor:
    """Read a dense tensor. Its first index varies fastest, except in a ``matrix``, which is written row by row."""
    preamble, blocks = file.text
    shape = preamble.shape or ()
    allows_nan = file.source.missing is not None
    values = np.concatenate([numbers_in(block, allows_nan) for block in blocks])
    if values.size != math.prod(shape):
        declared = f"a {format_shape(shape)} tensor has {math.prod(shape):,} values"
        raise InputError(f"{declared}, but the file holds {values.size:,}")
    return DenseTensor(values.reshape(shape, order="C" if preamble.format == "matrix" else "F"), Labels(shape, base=1))


def _read_ktensor(file: InputFile) -> Model:
    """Read a CP model. It lists its rank R and its weights, and then a factor matrix for each mode, row by row."""
    preamble, blocks = file.text
    shape = preamble.shape or ()
    weights, *matrices = _ktensor_sections(list(blocks))
    if len(matrices) != len(shape):
        raise InputError(f"expected a matrix for each of the {len(shape)} modes, found {len(matrices)}")
    rank = (matrices[0].size - _MATRIX_HEADER_SIZE) // shape[0]
    for mode, (numbers, length) in enumerate(zip(matrices, shape, strict=True)):
        header = numbers[:_MATRIX_HEADER_SIZE].tolist()
        if header != [2, length, rank] or numbers.size != _MATRIX_HEADER_SIZE + length * rank:
            raise InputError(f"matrix {mode + 1} is not a whole {length} x R matrix, with the same R as the others")
    if weights.size == rank + 1 and weights[0] == rank:  # SparTen leaves R out, and the others write it
        weights = weights[1:]
    if weights.size != rank:
        raise InputError(f"expected the rank, {rank}, and as many weights; found {weights.size} numbers")
    factors = [numbers[_MATRIX_HEADER_SIZE:].reshape(-1, rank) for numbers in matrices]
    return Model(weights, factors, labels=Labels(shape, base=1))


def _ktensor_sections(blocks: list[TextBlock]) -> list[NDArray[np.float64]]:
    """Return the numbers before the first matrix of a ktensor, and then the numbers of each matrix."""
    data = _without_comments(b"".join(block.data for block in blocks))
    line = blocks[0].first_line
    sections = []
    for text in _MATRIX.split(data):
        sections.append(numbers_in(TextBlock(text, line), allows_nan=False))
        line += text.count(b"\n")
    return sections


def _without_comments(data: bytes) -> bytes:
    if not any(mark in data for mark in (b"#", b"/", b"%")):  # quicker than the pattern
        return data
    return re.sub(rb"(?:#|//|(?m:^)%).*", b"", data)


def numbers_in(block: TextBlock, allows_nan: bool) -> NDArray[np.float64]:
    """Return all the numbers in a block, however they are spread over its lines.

    A comma is the decimal mark if the block has semicolons, and otherwise it separates numbers. A wrong guess
    cannot go unnoticed, since the file declares how many numbers it has.
    """
    data = _without_comments(block.data)
    delimiter = ";" if b";" in data else " "
    comma_becomes = b"." if usual_mark(delimiter) == "," else b" "
    separators = b";|\"'"
    translation = bytes.maketrans(b"," + separators, comma_becomes + b" " * len(separators))
    text = data.translate(translation).decode("utf-8-sig", errors="replace")

    words_by_line = pc.utf8_split_whitespace(pa.array(text.split("\n")))
    words = pc.list_flatten(words_by_line)
    is_filled = pc.not_equal(words, "")
    line_offsets = pc.list_parent_indices(words_by_line).filter(is_filled)
    fields = Fields(words.filter(is_filled), lambda word: block.first_line + line_offsets[word].as_py())
    values = fields.numbers("a finite number")
    fields.require_finite(values, allows_nan, "a finite number")
    return values


def _is_dense(file: InputFile) -> bool:
    preamble, _ = file.text
    return preamble.format in ("tensor", "matrix", "Matrix Market array")


def _is_ktensor(file: InputFile) -> bool:
    preamble, _ = file.text
    return preamble.format == "ktensor"


DENSE = FileReader(_is_dense, _read_dense, takes=("encoding",), reads_once=True)
KTENSOR = FileReader(_is_ktensor, _read_ktensor, holds_models=True, takes=("encoding",), reads_once=True)
