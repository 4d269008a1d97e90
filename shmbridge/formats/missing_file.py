"""What ``missing=`` can be, and the file that lists unknown cells and boxes by their labels or indices."""

import logging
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

log = logging.getLogger(__name__)

_WORDS = {"none": Missing(), "unlisted": Missing(unlisted=True), "nan": Missing(nan=True)}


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
        kinds = f"'unlisted', 'nan', a file, a Missing, a Box or a {format_shape(labels.shape)} boolean array"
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
    rows = [(number, fields) for number, fields in layout.rows() if not _is_comment(fields, labels, modes.get(0))]
    for number, fields in rows:
        if len(fields) <= max(modes) or any(field for place, field in enumerate(fields) if place not in modes):
            raise InputError(f"line {number}: expected a field for each name on line {layout.line}, found {fields}")
    return _from_rows(
        [(number, {mode: fields[place] for place, mode in modes.items()}) for number, fields in rows], labels
    )


def _is_comment(fields: list[str], labels: Labels, first_mode: int | None) -> bool:
    return fields[0].startswith("#") and (first_mode is None or labels.find(first_mode, fields[0]) is None)


def _from_indices(data: bytes, labels: Labels) -> Missing:
    """Rows of indices, counted as the input counts them. They may end with a value, as a tensor's entries do."""
    order = len(labels)
    rows: list[tuple[int, dict[int, str]]] = []
    header, blocks = split_header(iter([Block(re.sub(rb"\r\n?", b"\n", data), 1)])) if order > 1 else (None, None)
    block = next(blocks) if blocks else Block(data, 1)
    heading: list[str] = []
    for number, line in enumerate(block.lines(), block.first_line):
        fields = re.findall(r"""[^\s,;|"']+""", line.partition("#")[0])
        if fields and not rows and all(field.isidentifier() for field in fields):  # column names, or a title
            heading = fields
        elif fields:
            if len(fields) not in (order, order + 1):
                raise InputError(f"line {number}: expected {order} indices, or {_a_header(labels)}")
            if not rows:
                _refuse_doubtful(number, line, heading, len(fields), labels)
            rows.append((number, dict(enumerate(fields[:order]))))
    base = labels.base if header is None or header.base is None else header.base
    return _from_rows(rows, Labels(labels.shape, dict.fromkeys(labels.names), base))


def _refuse_doubtful(number: int, line: str, heading: list[str], width: int, labels: Labels) -> None:
    """The first row, if its numbers may be something other than indices."""
    if len(heading) == width - 1 >= len(labels):
        raise InputError(f"line {number}: the first column has no name, so it may be row numbers; remove it")
    if not heading and width > 1 and line.strip() == ",".join(map(str, range(width))):
        raise InputError(f"line {number}: this may be column names; remove it, or separate its indices with blanks")
    for mode, texts in enumerate(labels):
        plain = map(str, range(labels.base, labels.base + labels.shape[mode]))
        if texts and texts[0].isdigit() and texts != tuple(plain):
            raise InputError(
                f"the labels of {labels.names[mode]} are numbers too, so the file needs {_a_header(labels)}"
            )


def _a_header(labels: Labels) -> str:
    return f"a header that names some of {', '.join(labels.names)}"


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
            start, stop = labels.span(mode, first or None, last or None)
            log.info(
                "missing %s %s: %s to %s",
                labels.names[mode],
                text,
                *(labels.text(mode, i) for i in (start, stop - 1)),
                extra={"transient": True},
            )
            return start, stop
    return labels.matching(mode, text)
