"""Text that is one list of numbers after its header: dense tensors, and Tensor Toolbox's ktensor."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.reading import InputFile, Reader
from shmbridge.formats.text.blocks import Block
from shmbridge.formats.text.entries import DECIMAL
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.dense import DenseTensor
from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.models.cp import Model

_MATRIX = re.compile(rb"(?:fac)?matrix", re.IGNORECASE)


def _read_dense(file: InputFile) -> DenseTensor:
    """The first index is fastest, except in a ``matrix``, which is written row by row."""
    preamble, blocks = file.text
    shape, allows_nan = preamble.shape or (), file.source.missing is not None
    values = np.concatenate([_numbers(block, allows_nan) for block in blocks])
    if values.size != math.prod(shape):
        declared = f"a {format_shape(shape)} tensor has {math.prod(shape):,} values"
        raise InputError(f"{declared}, but the file holds {values.size:,}")
    return DenseTensor(values.reshape(shape, order="C" if preamble.format == "matrix" else "F"), Labels(shape, base=1))


def _read_ktensor(file: InputFile) -> Model:
    preamble, blocks = file.text
    shape, pieces = preamble.shape or (), list(blocks)
    line, sections = pieces[0].first_line, []
    for text in _MATRIX.split(_without_comments(b"".join(piece.data for piece in pieces))):
        sections.append(_numbers(Block(text, line), False))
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


def _numbers(block: Block, allows_nan: bool) -> NDArray[np.float64]:
    """A comma is a decimal mark only beside semicolons. A wrong guess cannot pass, since the count is declared."""
    data = _without_comments(block.data)
    data = data.replace(b",", b".") if b";" in data else data
    text = data.translate(bytes.maketrans(b",;|\"'", b"     ")).decode("utf-8-sig", errors="replace")
    lines = pc.utf8_split_whitespace(pa.array(text.replace("\u2212", "-").split("\n")))
    words = pc.list_flatten(lines)
    filled = pc.not_equal(words, "")
    words = words.filter(filled)
    try:
        values: NDArray[np.float64] = np.asarray(pc.cast(words, pa.float64()))
        good: Any = ~np.isinf(values) if allows_nan else np.isfinite(values)
    except pa.ArrowInvalid:
        values, good = np.empty(0), np.asarray(pc.match_substring_regex(words, DECIMAL))
    if values.size != len(words) or not good.all():
        bad = int(good.argmin())
        line = block.first_line + pc.list_parent_indices(lines).filter(filled)[bad].as_py()
        raise InputError(f"line {line}: expected a finite number, found {words[bad].as_py()!r:.80}")
    return values


DENSE = Reader(lambda file: file.text[0].format in ("tensor", "matrix", "Matrix Market array"), _read_dense)
KTENSOR = Reader(lambda file: file.text[0].format == "ktensor", _read_ktensor, holds_models=True)
