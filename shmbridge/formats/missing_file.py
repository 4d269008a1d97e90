"""What ``missing=`` can be, and the file that lists unknown cells and boxes by their labels or indices."""

import os
import re
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.header import split_header
from shmbridge.formats.text import Block, blaming, whole
from shmbridge.tensor.box import Box, format_shape
from shmbridge.tensor.labels import Labels, loosely
from shmbridge.tensor.missing import Missing
from shmbridge.tensor.sparse import SparseTensor

_WORDS = {"none": Missing(), "unlisted": Missing(unlisted=True)}


def as_missing(given: Any, labels: Labels) -> Missing:
    """From a word, a file, a box, a sparse tensor's cells, or a boolean array that is true at unknown cells."""
    if isinstance(given, str) and given in _WORDS:
        return _WORDS[given]
    if isinstance(given, str | os.PathLike):
        with blaming(given):
            given = _read(given, labels)
    elif isinstance(given, Box):
        given = Missing(boxes=[given])
    elif isinstance(given, SparseTensor):
        given = Missing(given.coords)
    elif isinstance(given, np.ndarray) and given.dtype == bool and given.shape == labels.shape:
        given = Missing(np.nonzero(given))
    if not isinstance(given, Missing):
        kinds = f"'unlisted', a file, a Missing, a Box or a {format_shape(labels.shape)} boolean array"
        raise InputError(f"missing must be {kinds}, found {type(given).__name__}")
    given.check(labels.shape)
    return given


def with_missing(settings: dict[str, Any], labels: Labels) -> dict[str, Any]:
    """`settings`, with a `Missing` for whatever their ``missing`` was."""
    given = settings.get("missing")
    return settings if given is None else settings | {"missing": as_missing(given, labels)}


def _read(path: PathLike, labels: Labels) -> Missing:
    from shmbridge.formats.table_file import find_layout  # loads pyarrow

    data, known = whole(path), set(map(loosely, labels.names))
    layout = find_layout(data, lambda names: len(known.intersection(map(loosely, names))))
    if not known.intersection(map(loosely, layout.names)):
        return _from_indices(data, labels)
    named = {place: name for place, name in enumerate(layout.names) if name}
    modes = {place: labels.mode(name) for place, name in named.items()}
    rows = [(number, fields) for number, fields in layout.rows() if not fields[0].startswith("#")]
    for number, fields in rows:
        if len(fields) <= max(modes) or any(field for place, field in enumerate(fields) if place not in modes):
            raise InputError(f"line {number}: expected a field for each name on line {layout.line}, found {fields}")
    return _from_rows(
        [(number, {mode: fields[place] for place, mode in modes.items()}) for number, fields in rows], labels
    )


def _from_indices(data: bytes, labels: Labels) -> Missing:
    """Rows of indices, counted as the input counts them. They may end with a value, as a tensor's entries do."""
    order = len(labels)
    rows: list[tuple[int, dict[int, str]]] = []
    header, blocks = split_header(iter([Block(re.sub(rb"\r\n?", b"\n", data), 1)])) if order > 1 else (None, None)
    block = next(blocks) if blocks else Block(data, 1)
    for number, line in enumerate(block.lines(), block.first_line):
        fields = re.findall(r"""[^\s,;|"']+""", line.partition("#")[0])
        if fields and (rows or not all(field.isidentifier() for field in fields)):  # or column names, or a title
            if len(fields) not in (order, order + 1):
                names = ", ".join(labels.names)
                raise InputError(f"line {number}: expected {order} indices, or a header that names some of {names}")
            rows.append((number, dict(enumerate(fields[:order]))))
    base = labels.base if header is None or header.base is None else header.base
    return _from_rows(rows, Labels(labels.shape, dict.fromkeys(labels.names), base))


def _from_rows(rows: list[tuple[int, dict[int, str]]], labels: Labels) -> Missing:
    if not rows:
        raise InputError("it lists no cells")
    ranges = np.tile(np.array(Box.whole(labels.shape)), (len(rows), 1, 1))
    for mode in rows[0][1]:
        spans: dict[str, tuple[int, int]] = {}
        for number, fields in rows:
            if fields[mode] not in spans:
                try:
                    spans[fields[mode]] = _span(labels, mode, fields[mode])
                except InputError as error:
                    raise InputError(f"line {number}: {error}") from None
        ranges[:, mode] = [spans[fields[mode]] for _, fields in rows]
    is_cell = (np.diff(ranges) == 1).all(axis=(1, 2))
    return Missing(ranges[is_cell, :, 0].T, ranges[~is_cell])


def _span(labels: Labels, mode: int, text: str) -> tuple[int, int]:
    if labels.find(mode, text) is None:
        if text == "*":
            return 0, labels.shape[mode]
        first, dots, last = map(str.strip, text.partition(".."))
        if dots:
            return labels.span(mode, first or labels.text(mode, 0), last or labels.text(mode, labels.shape[mode] - 1))
    return (index := labels.index(mode, text)), index + 1
