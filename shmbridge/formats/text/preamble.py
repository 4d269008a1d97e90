"""The lines with which Tensor Toolbox, Matrix Market and ParTI text declare what follows."""

import re
from collections.abc import Iterator
from copy import copy
from itertools import chain, islice, tee
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import Block
from shmbridge.formats.text.dialect import MAX_HEADINGS
from shmbridge.tensor import Shape
from shmbridge.tensor.boxes.box import MAX_MODES, checked_shape

SHAPE_COMMENT = "# shape:"  # keeps empty last slices in FROSTT text
WORD = re.compile(r"""[^\s,;|"']+""")  # whatever the delimiter
_MATRIX_MARKET = r"(matrix|tensor(?=.* (real|integer) general$)) (coordinate|array) (real|integer|pattern) [\w-]+"
_BANNER = re.compile(r"%%matrixmarket|^%+ *matrixmarket(?= +matrix +(coordinate|array) )")  # as specified, or mistyped
_BASES = {"indices-start-at-zero": 0, "indices-start-at-one": 1}


class Preamble(NamedTuple):
    format: str = "FROSTT"
    shape: Shape | None = None
    entries: int | None = None
    base: int | None = None


class _Line(NamedTuple):
    number: int
    words: list[str]
    end: int  # in the block's bytes


def split_preamble(blocks: Iterator[Block]) -> tuple[Preamble, Iterator[Block]]:
    """And the text after it."""
    first = next(blocks)
    (lines,) = tee(_lines(first), 1)  # which can be copied, to look ahead
    for line in islice(lines, MAX_HEADINGS + 1):  # titles may come first
        if parsed := _parse(line, lines):
            preamble, last = parsed
            return preamble, chain([Block(first.data[last.end :], last.number + 1)], blocks)
        if line.words[0][0].isdigit():
            break
    comment = re.match(rf"\W{{0,3}}{SHAPE_COMMENT}((?:[ \t,;]+\d{{1,19}})+)[ \t,;]*\n".encode(), first.data)
    shape = checked_shape(map(int, re.findall(rb"\d+", comment[1]))) if comment else None
    return Preamble(shape=shape), chain([first], blocks)


def _lines(block: Block) -> Iterator[_Line]:
    end = 0
    for number, raw in enumerate(block.data.split(b"\n"), block.first_line):
        end += len(raw) + 1
        text = raw.decode("utf-8-sig", errors="replace").lower()
        text = _BANNER.sub("matrixmarket", text)  # so that it is not taken for a comment
        if words := WORD.findall(re.split("#|//|%", text)[0]):
            yield _Line(number, words, end)


def _parse(line: _Line, rest: Iterator[_Line]) -> tuple[Preamble, _Line] | None:
    match line.words:
        case ["sptensor", *said] if not said or (len(said) == 1 and said[0].startswith("indices-")):
            if said and said[0] not in _BASES:
                raise InputError(f"line {line.number}: expected {' or '.join(_BASES)}, found {said[0]!r:.80}")
            shape, _ = _shape(rest)
            (entries,), last = _integers(rest, 1, "the number of entries")
            return Preamble("sptensor", shape, entries, _BASES[said[0]] if said else None), last
        case ["tensor" | "ktensor" | "matrix" as kind]:
            shape, last = _shape(rest)
            return Preamble(kind, shape), last
        case ["matrixmarket", *said]:
            if not re.fullmatch(_MATRIX_MARKET, banner := " ".join(said)):
                raise InputError(f"this kind of Matrix Market text has no real tensor that we can read: {banner!r:.80}")
            sizes, last = _integers(rest, None, "the shape")
            name = "Matrix Market array" if (is_array := "array" in said) else "Matrix Market"
            name = name if said[-1] == "general" and "pattern" not in said else f"MatrixMarket {banner}"
            return Preamble(
                name, checked_shape(sizes[: None if is_array else -1]), None if is_array else sizes[-1]
            ), last
        case [order, entries] if _is_sized(order, entries, list(islice(copy(rest), 2))):
            lengths, last = _integers(rest, None, "the shape")
            return Preamble("FROSTT", checked_shape(lengths), int(entries)), last
        case [word] if word.isdecimal() and len(word) < 3 and 1 <= int(word) <= MAX_MODES:
            shape, last = _shape(chain([line], rest))
            return Preamble("ParTI", shape), last
    return None


def _is_sized(order: str, entries: str, following: list[_Line]) -> bool:
    """Whether ``order nnz`` comes before a shape and an entry, and is not itself an entry of one mode."""
    return (order + entries).isdecimal() and [str(len(line.words) - k) for k, line in enumerate(following)] == [
        order
    ] * 2


def _shape(lines: Iterator[_Line]) -> tuple[Shape, _Line]:
    (order,), line = _integers(lines, 1, "the number of modes")
    lengths, last = _integers(lines, order, f"the lengths of the {order} modes of line {line.number}")
    return checked_shape(lengths), last


def _integers(lines: Iterator[_Line], count: int | None, what: str) -> tuple[list[int], _Line]:
    """Of the next line."""
    if (line := next(lines, None)) is None:
        raise InputError(f"the file ends before {what}")
    if count not in (None, len(line.words)) or not all(re.fullmatch(r"\d{1,19}", word) for word in line.words):
        raise InputError(f"line {line.number}: expected {what}, found {' '.join(line.words)!r:.80}")
    return list(map(int, line.words)), line
