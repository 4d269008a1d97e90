"""Parse the first lines of Tensor Toolbox, Matrix Market, ParTI and FROSTT text, which declare what follows."""

import re
from collections.abc import Iterator
from copy import copy
from itertools import chain, islice, tee
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import TextBlock
from shmbridge.formats.text.dialect import MAX_HEADINGS
from shmbridge.tensor import Shape
from shmbridge.tensor.boxes.box import MAX_MODES, checked_shape

# FROSTT text has no header. A first line that begins like this gives its shape, so that empty last slices are kept.
SHAPE_COMMENT = "# shape:"
WORD = re.compile(r"""[^\s,;|"']+""")  # A field of a line, whatever the delimiter is.

# The start of a Matrix Market file's first line, as it is specified or as it is often mistyped.
_BANNER = re.compile(r"%%matrixmarket|^%+ *matrixmarket(?= +matrix +(coordinate|array) )")
# The rest of that line, for the kinds that can be read: the object, the layout, the field and the symmetry.
_READABLE_KINDS = r"(matrix|tensor(?=.* (real|integer) general$)) (coordinate|array) (real|integer|pattern) [\w-]+"
# The words with which GenTen follows "sptensor", and the index base that each declares.
_BASES = {"indices-start-at-zero": 0, "indices-start-at-one": 1}


class Preamble(NamedTuple):
    """A Preamble is what the first lines of a text file declare. A field is None if they do not declare it."""

    # The readers recognise their files by this name. A Matrix Market file that leaves out a triangle or its values
    # has "MatrixMarket" and the rest of its first line here.
    format: str = "FROSTT"
    shape: Shape | None = None
    entries: int | None = None
    base: int | None = None


class _Line(NamedTuple):
    """A line of the first block, as lower-case words and without its comment."""

    number: int
    words: list[str]
    end: int  # The offset in the block's bytes at which the next line begins.


def split_preamble(blocks: Iterator[TextBlock]) -> tuple[Preamble, Iterator[TextBlock]]:
    """Return a file's preamble, and the blocks of text after it."""
    first = next(blocks)
    (lines,) = tee(_lines(first), 1)  # unlike a generator, this can be copied to look ahead
    for line in islice(lines, MAX_HEADINGS + 1):  # titles may come first
        if parsed := _parse(line, lines):
            preamble, last_line = parsed
            rest_of_first = TextBlock(first.data[last_line.end :], last_line.number + 1)
            return preamble, chain([rest_of_first], blocks)
        if line.words[0][0].isdigit():  # the entries have begun
            break
    return Preamble(shape=_shape_in_comment(first.data)), chain([first], blocks)


def _shape_in_comment(data: bytes) -> Shape | None:
    """Return the shape that a first line such as ``# shape: 3 4 5`` gives. A byte order mark may come before it."""
    comment = re.match(rf"\W{{0,3}}{SHAPE_COMMENT}((?:[ \t,;]+\d{{1,19}})+)[ \t,;]*\n".encode(), data)
    if not comment:
        return None
    return checked_shape(map(int, re.findall(rb"\d+", comment[1])))


def _lines(block: TextBlock) -> Iterator[_Line]:
    """Yield the lines that hold more than a comment."""
    end = 0
    for number, raw in enumerate(block.data.split(b"\n"), block.first_line):
        end += len(raw) + 1
        text = raw.decode("utf-8-sig", errors="replace").lower()
        text = _BANNER.sub("matrixmarket", text)  # so that it is not taken for a comment
        before_comment = re.split("#|//|%", text)[0]
        if words := WORD.findall(before_comment):
            yield _Line(number, words, end)


def _parse(line: _Line, rest: Iterator[_Line]) -> tuple[Preamble, _Line] | None:
    """Return the preamble that begins with `line`, and its last line. Return None if no preamble begins so."""
    match line.words:
        case ["sptensor"]:
            return _parse_sptensor(rest, base=None)
        case ["sptensor", word] if word.startswith("indices-"):
            if word not in _BASES:
                raise InputError(f"line {line.number}: expected {' or '.join(_BASES)}, found {word!r:.80}")
            return _parse_sptensor(rest, _BASES[word])
        case ["tensor" | "ktensor" | "matrix" as kind]:
            shape, last_line = _next_shape(rest)
            return Preamble(kind, shape), last_line
        case ["matrixmarket", *words]:
            return _parse_matrix_market(words, rest)
        case [order, entries] if _are_order_and_count(order, entries, rest):
            lengths, last_line = _next_integers(rest, None, "the shape")
            return Preamble("FROSTT", checked_shape(lengths), int(entries)), last_line
        case [order] if order.isdecimal() and len(order) < 3 and 1 <= int(order) <= MAX_MODES:
            shape, last_line = _next_shape(chain([line], rest))
            return Preamble("ParTI", shape), last_line
    return None


def _parse_sptensor(lines: Iterator[_Line], base: int | None) -> tuple[Preamble, _Line]:
    """Read the order, the shape and the number of entries. Return the preamble, and its last line."""
    shape, _ = _next_shape(lines)
    (entries,), last_line = _next_integers(lines, 1, "the number of entries")
    return Preamble("sptensor", shape, entries, base), last_line


def _parse_matrix_market(words: list[str], lines: Iterator[_Line]) -> tuple[Preamble, _Line]:
    """Read the line of sizes below a banner that goes on with these `words`. Return the preamble, and that line."""
    kind = " ".join(words)
    if not re.fullmatch(_READABLE_KINDS, kind):
        raise InputError(f"this kind of Matrix Market text has no real tensor that we can read: {kind!r:.80}")
    is_array = "array" in words
    lists_every_value = words[-1] == "general" and "pattern" not in words
    sizes, last_line = _next_integers(lines, None, "the shape")
    if not lists_every_value:
        name = f"MatrixMarket {kind}"
    elif is_array:
        name = "Matrix Market array"
    else:
        name = "Matrix Market"
    if is_array:
        return Preamble(name, checked_shape(sizes)), last_line
    *lengths, entries = sizes
    return Preamble(name, checked_shape(lengths), entries), last_line


def _are_order_and_count(order: str, entries: str, rest: Iterator[_Line]) -> bool:
    """Tell whether two words are the order and the number of entries, and not an entry of a tensor with one mode.

    They are if a shape and an entry of that order follow them. This takes no line from `rest`.
    """
    following = list(islice(copy(rest), 2))
    if len(following) < 2 or not (order + entries).isdecimal():
        return False
    shape, entry = following
    return order == str(len(shape.words)) == str(len(entry.words) - 1)


def _next_shape(lines: Iterator[_Line]) -> tuple[Shape, _Line]:
    """Read a line with the order, and one with the lengths of the modes. Return the shape, and the second line."""
    (order,), order_line = _next_integers(lines, 1, "the number of modes")
    lengths, last_line = _next_integers(lines, order, f"the lengths of the {order} modes of line {order_line.number}")
    return checked_shape(lengths), last_line


def _next_integers(lines: Iterator[_Line], count: int | None, what: str) -> tuple[list[int], _Line]:
    """Return the integers of the next line, and that line. There must be `count` of them, unless that is None."""
    line = next(lines, None)
    if line is None:
        raise InputError(f"the file ends before {what}")
    are_integers = all(re.fullmatch(r"\d{1,19}", word) for word in line.words)  # a 64-bit one has at most 19 digits
    if count not in (None, len(line.words)) or not are_integers:
        raise InputError(f"line {line.number}: expected {what}, found {' '.join(line.words)!r:.80}")
    return list(map(int, line.words)), line
