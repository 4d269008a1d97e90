"""Text that is one list of numbers after its header: dense tensors, and Tensor Toolbox's ktensor."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.text.blocks import Block
from shmbridge.formats.text.fields import Fields
from shmbridge.tensor import DenseTensor, Labels, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.labels.numerals import usual_mark

_MATRIX = re.compile(rb"(?:fac)?matrix", re.IGNORECASE)


def _read_dense(file: InputFile) -> DenseTensor:
    """The first index is fastest, except in a ``matrix``, which is written row by row."""
    preamble, blocks = file.text
    shape, allows_nan = preamble.shape or (), file.source.missing is not None
    values = np.concatenate([numbers_in(block, allows_nan) for block in blocks])
    if values.size != math.prod(shape):
        declared = f"a {format_shape(shape)} tensor has {math.prod(shape):,} values"
        raise InputError(f"{declared}, but the file holds {values.size:,}")
    return DenseTensor(values.reshape(shape, order="C" if preamble.format == "matrix" else "F"), Labels(shape, base=1))


def _read_ktensor(file: InputFile) -> Model:
    preamble, blocks = file.text
    shape, pieces = preamble.shape or (), list(blocks)
    line, sections = pieces[0].first_line, []
    for text in _MATRIX.split(_without_comments(b"".join(piece.data for piece in pieces))):
        sections.append(numbers_in(Block(text, line), False))
        line += text.count(b"\n")
    weights, *matrices = sections
    if len(matrices) != len(shape):
        raise InputError(f"expected a matrix for each of the {len(shape)} modes, found {len(matrices)}")
    rank = (matrices[0].size - 3) // shape[0]
    for mode, (numbers, length) in enumerate(zip(matrices, shape, strict=True)):
        if numbers[:3].tolist() != [2, length, rank] or numbers.size != 3 + length * rank:
            raise InputError(f"matrix {mode + 1} is not a whole {length} x R matrix, with the same R as the others")
    if weights.size != rank and (weights.size != rank + 1 or weights[0] != rank):  # SparTen leaves R out
        raise InputError(f"expected the rank, {rank}, and as many weights; found {weights.size} numbers")
    factors = [numbers[3:].reshape(-1, rank) for numbers in matrices]
    return Model(weights[weights.size - rank :], factors, labels=Labels(shape, base=1))


def _without_comments(data: bytes) -> bytes:
    return re.sub(rb"(?:#|//|(?m:^)%).*", b"", data) if any(mark in data for mark in (b"#", b"/", b"%")) else data


def numbers_in(block: Block, allows_nan: bool) -> NDArray[np.float64]:
    """Any comma that is not the decimal mark separates numbers. A wrong guess cannot pass: the count is declared."""
    data = _without_comments(block.data)
    comma = b"." if usual_mark(";" if b";" in data else " ") == "," else b" "
    text = data.translate(bytes.maketrans(b",;|\"'", comma + b"    ")).decode("utf-8-sig", errors="replace")
    lines = pc.utf8_split_whitespace(pa.array(text.split("\n")))
    filled = pc.not_equal(words := pc.list_flatten(lines), "")
    offsets = pc.list_parent_indices(lines).filter(filled)
    fields = Fields(words.filter(filled), lambda place: block.first_line + offsets[place].as_py())
    values = fields.numbers("a finite number")
    fields.require(np.isfinite(values) | (np.isnan(values) & allows_nan), "a finite number")
    return values


DENSE = FileReader(
    lambda file: file.text[0].format in ("tensor", "matrix", "Matrix Market array"),
    _read_dense,
    takes=("encoding",),
    reads_once=True,
)
KTENSOR = FileReader(
    lambda file: file.text[0].format == "ktensor",
    _read_ktensor,
    holds_models=True,
    takes=("encoding",),
    reads_once=True,
)
